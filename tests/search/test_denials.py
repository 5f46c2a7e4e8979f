"""Which op types are denied to CINN, and how the fewest are found. The trials here are fakes."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cinnbisect.pipeline.advice import deniable, deny_list
from cinnbisect.search.bisect.denials import TRIALS_IN_BISECT, TRIALS_IN_RUN, DenialSearch
from cinnbisect.search.journal import TrialOutcome

CURED, MOVED, STAYS = TrialOutcome("good"), TrialOutcome("good", moved=True), TrialOutcome("bad")
BREAKS = TrialOutcome("cannot tell")
NAMES = list("abcdefghijklmnop")


def test_only_names_that_strand_no_op_are_denied_and_the_likeliest_comes_first():
    members = "cinn_op.broadcast cinn_op.reshape pd_op.squeeze pd_op.full pd_op.add_n cinn_op.reduce_sum"
    ops = [*members.split(), "pd_op.exp", "pd_op.assign_out_", "pd_op.matmul"]
    counts = Counter({"add": 30, "sum": 5, "exp": 2, "assign_out_": 10})
    assert deniable(ops, counts) == ["assign_out_", "exp", "sum", "add"]


@pytest.mark.parametrize(("flattens", "value"), [(0, "erf;slice"), (1, "erf;slice;flatten")])
def test_the_users_own_denials_stay_and_slice_takes_flatten_along(flattens, value):
    assert deny_list(["slice"], Counter(flatten=flattens), "erf") == value


@given(st.integers(1, len(NAMES)), st.integers(0, len(NAMES)))
def test_one_guilty_type_among_sixteen_is_found_within_the_trials_of_run(count, place):
    guilty = NAMES[place % count]
    search = DenialSearch(lambda names: CURED if guilty in names else STAYS, TRIALS_IN_RUN)
    assert (search.run(NAMES[:count]), search.complete) == ((guilty,), True)


def test_two_types_that_are_both_needed_are_both_named():
    search = DenialSearch(lambda names: CURED if {"b", "e"} <= set(names) else STAYS, TRIALS_IN_BISECT)
    assert search.run(NAMES[:6]) == ("b", "e")


def test_a_cure_wins_over_a_denial_that_only_moves_the_fault():
    search = DenialSearch(lambda names: CURED if "d" in names else MOVED if "a" in names else STAYS, 11)
    assert search.run(NAMES[:6]) == ("d",)


def test_a_denial_that_moves_the_fault_is_the_last_resort():
    search = DenialSearch(lambda names: MOVED if "c" in names else STAYS, TRIALS_IN_BISECT)
    assert search.run(NAMES[:4]) == ("c",)


def test_single_types_are_tried_where_denying_all_breaks_the_program():
    search = DenialSearch(lambda names: BREAKS if "b" in names else CURED if "c" in names else STAYS, 11)
    assert search.run(NAMES[:4]) == ("c",)


def test_a_type_outside_the_kernel_is_found_only_when_offered():
    found = [
        DenialSearch(lambda n: CURED if "k" in n else STAYS, 11).run("ab", rest) for rest in ("", NAMES[2:])
    ]
    assert found == [None, ("k",)]
