"""The searches, against fake predicates."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cinnbisect.model.errors import InputError
from cinnbisect.search.journal import Journal, TrialOutcome
from cinnbisect.search.minimize import needed_steps, smallest_subset
from cinnbisect.search.oracle import FLAKY_RUNS, Oracle


@st.composite
def pipelines(draw, culprits=3):
    count = draw(st.integers(1, 60))
    return count, frozenset(draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=culprits)))


def search(count, fake):
    oracle = Oracle(fake)
    oracle.note(tuple(range(count)), "bad")
    return needed_steps(count, oracle), oracle


def needing(culprits):
    return lambda choice: "bad" if culprits <= set(choice) else "good"


def trials(oracle):
    return sum(map(len, oracle.history.values())) - 1


@given(pipelines(culprits=4))
def test_all_culprits_are_found_with_a_bisection_each(pipeline):
    count, culprits = pipeline
    needed, oracle = search(count, needing(culprits))
    assert (needed.steps, needed.unsure, oracle.flaky) == (tuple(sorted(culprits)), (), False)
    assert trials(oracle) <= 1 + len(culprits) * (math.ceil(math.log2(count)) + 3)


@pytest.mark.parametrize("culprit", range(33))
def test_one_pass_of_33_takes_at_most_eight_trials(culprit):
    needed, oracle = search(33, needing({culprit}))
    assert needed.steps == (culprit,)
    assert trials(oracle) <= 8


@given(pipelines(), st.data())
def test_of_two_sufficient_sets_one_is_returned_whole(pipeline, data):
    count, first = pipeline
    second = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=3))
    needed, _ = search(count, lambda c: "bad" if first <= set(c) or second <= set(c) else "good")
    assert set(needed.steps) in (first, second)


@given(pipelines(), st.integers(), st.sampled_from(["cannot tell", "good"]))
def test_the_answer_is_bad_and_minimal_whatever_hides_the_fault(pipeline, seed, hidden):
    count, culprits = pipeline

    def fake(choice):
        hides = len(choice) < count and random.Random(f"{seed}{choice}").random() < 0.3
        return hidden if hides else needing(culprits)(choice)

    needed, _ = search(count, fake)
    assert fake(needed.steps) == "bad"
    for step in needed.steps if len(needed.steps) > 1 else ():
        answer = fake(tuple(other for other in needed.steps if other != step))
        assert answer == ("cannot tell" if step in needed.unsure else "good")


def test_a_pass_that_breaks_the_middle_of_the_list_is_not_blamed():
    def fake(choice):
        return "cannot tell" if 10 in choice and 30 not in choice else needing({5})(choice)

    assert search(33, fake)[0].steps == (5,)


@given(pipelines(), st.integers(0, 10**6))
def test_a_fault_that_shows_every_other_time_is_found_and_called_flaky(pipeline, seed):
    count, culprits = pipeline
    shows = iter([False, True] * 10**4)

    def fake(choice):
        return "bad" if culprits <= set(choice) and next(shows) else "good"

    needed, oracle = search(count, fake)
    assert (set(needed.steps), oracle.flaky) == (culprits, True)


def test_a_fault_that_shows_at_random_is_rarely_misplaced():
    right = 0
    for seed in range(300):
        rng = random.Random(seed)
        culprits = set(rng.sample(range(33), rng.randint(1, 2)))
        needed, _ = search(
            33, lambda c, r=rng, k=culprits: "bad" if k <= set(c) and r.random() < 0.5 else "good"
        )
        assert culprits <= set(needed.steps)
        right += culprits == set(needed.steps)
    assert right >= 270


def test_good_takes_many_runs_once_the_fault_is_known_to_be_flaky():
    answers = iter(["bad", "good", *["good"] * FLAKY_RUNS])
    oracle = Oracle(lambda _: next(answers))
    assert (oracle((0, 1)), oracle.again((0, 1)), oracle((0,))) == ("bad", "bad", "good")
    assert next(answers, None) is None


def test_a_trial_that_cannot_tell_is_tried_once_more():
    answers = iter(["cannot tell", "bad"])
    assert Oracle(lambda _: next(answers))((0,)) == "bad"


@given(pipelines(culprits=6))
def test_every_innocent_op_is_dropped(pipeline):
    count, guilty = pipeline
    assert smallest_subset(tuple(range(count)), Oracle(needing(guilty))) == tuple(sorted(guilty))


@given(pipeline=pipelines(), stop=st.integers(0, 6))
def test_a_resumed_search_repeats_no_trial(tmp_path_factory, pipeline, stop):
    (count, culprits), path, made = pipeline, tmp_path_factory.mktemp("out") / "journal", []

    def attempt(limit):
        journal = Journal(lambda _: None, path, "question")

        def trial(choice):
            if len(made) == limit:
                raise KeyboardInterrupt
            made.append(choice)
            return TrialOutcome(needing(culprits)(choice))

        return search(count, lambda c: journal.run("script", str(c), "", lambda: trial(c)).answer)

    try:
        attempt(stop)
    except KeyboardInterrupt:
        assert len(made) == stop
    needed, oracle = attempt(None)
    assert (set(needed.steps), len(made)) == (culprits, trials(oracle))


def test_a_journal_serves_only_its_own_question_and_only_whole(tmp_path):
    Journal(lambda _: None, tmp_path / "journal", "one")
    with pytest.raises(InputError, match="unfinished search of another"):
        Journal(lambda _: None, tmp_path / "journal", "two")
    (tmp_path / "journal").write_text("{")
    with pytest.raises(InputError, match=r"damaged.*--force"):
        Journal(lambda _: None, tmp_path / "journal", "one")
