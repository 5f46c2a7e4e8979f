"""The searches, against fake predicates."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cinnbisect.agent.common.minimize import (
    FLAKY_RUNS,
    Oracle,
    clean_calls_needed,
    needed_steps,
    smallest_cure,
    smallest_subset,
)
from cinnbisect.model.errors import InputError
from cinnbisect.search.journal import Journal, TrialOutcome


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


@given(pipelines(), st.lists(st.sets(st.integers(0, 59)), max_size=3))
def test_the_smallest_cure_is_found_whatever_was_thought_likely(pipeline, likely):
    (count, needed), asked = pipeline, []
    cure = smallest_cure(range(count), lambda chosen: asked.append(chosen) or needed <= set(chosen), likely)
    assert (cure.items, cure.complete) == (tuple(sorted(needed)), True)
    assert asked == list(cure.trials)
    assert () not in asked


def test_a_likely_item_that_cures_takes_one_trial():
    assert smallest_cure("abcdef", lambda chosen: "d" in chosen, ["d"]).trials == {("d",): True}


def test_when_trials_run_out_the_cure_is_the_smallest_set_that_was_seen_to_work():
    cure = smallest_cure("abcdefgh", lambda chosen: "c" in chosen, limit=3)
    assert (cure.items, cure.complete, len(cure.trials)) == (tuple("abcd"), False, 3)
    assert smallest_cure("abc", lambda _: False).items is None


def test_a_rarer_fault_takes_more_clean_calls_to_call_it_cured():
    assert [clean_calls_needed(*seen) for seen in [(16, 16), (1, 1), (3, 16)]] == [2, 13, 34]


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
