"""Which settings may avoid a fault, how the smallest is found, and when it counts. The trials are fakes."""

from dataclasses import replace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cinnbisect.agent.common.watch import Symptom, Watch
from cinnbisect.model.graph import Graph, Node
from cinnbisect.model.result import Coverage, Result
from cinnbisect.model.run import Call, Program, Run, RunInfo
from cinnbisect.pipeline.advice import Denials
from cinnbisect.search.bisect.remedies import Remedies, search
from cinnbisect.search.bisect.trials import judge_trial
from cinnbisect.search.journal import TrialOutcome

CURED, MOVED, STAYS = TrialOutcome("good"), TrialOutcome("good", moved=True), TrialOutcome("bad")
BREAKS = TrialOutcome("cannot tell")
NAMES = "abcdefghijklmnop"
DENY, ALLOW = "FLAGS_deny_cinn_ops", "FLAGS_allow_cinn_ops"


def denials(flags=None, **counts):
    ops = Graph([Node(f"pd_op.{name}") for name, count in counts.items() for _ in range(count)], [])
    return Denials(Run(RunInfo("base", flags=flags or {}), [Call(Program("", "", ops, ops), {})]))


def best(trial, likely, others=""):
    advice = search(
        Remedies(lambda _, names: (names, ""), likely, others), None, lambda names, _: trial(names)
    )
    return advice and ("".join(advice.names), advice.smallest)


def test_only_names_that_strand_no_op_are_denied_and_the_likeliest_comes_first():
    members = "cinn_op.broadcast cinn_op.reshape pd_op.squeeze pd_op.full pd_op.add_n cinn_op.reduce_sum"
    ops = [*members.split(), "pd_op.exp", "pd_op.assign_out_", "pd_op.matmul"]
    assert denials(add=30, sum=5, exp=2, assign_out_=10).safe(ops) == ["assign_out_", "exp", "sum", "add"]


@pytest.mark.parametrize(
    ("flags", "flattens", "setting"),
    [
        ({DENY: "erf"}, 0, {DENY: "erf;slice"}),
        ({DENY: "erf"}, 1, {DENY: "erf;slice;flatten"}),
        ({DENY: "erf", ALLOW: "exp;slice"}, 0, {ALLOW: "exp"}),
        ({ALLOW: "slice"}, 0, {ALLOW: "none"}),
    ],
)
def test_the_users_own_lists_stay_and_slice_takes_flatten_along(flags, flattens, setting):
    assert denials(flags, flatten=flattens).variables(["slice"]) == setting


@given(st.sets(st.sampled_from(NAMES), min_size=1, max_size=2))
def test_up_to_two_guilty_types_among_sixteen_are_found(guilty):
    names, _ = best(lambda names: CURED if guilty <= set(names) else STAYS, NAMES)
    assert names == "".join(sorted(guilty))


def test_a_denial_that_only_moves_the_fault_is_the_last_resort():
    assert best(lambda n: CURED if "d" in n else MOVED if "a" in n else STAYS, "abcdef") == ("d", True)
    assert best(lambda n: MOVED if "c" in n else STAYS, "abcd") == ("c", True)


def test_single_types_are_tried_where_denying_all_breaks_the_program():
    assert best(lambda n: BREAKS if "b" in n else CURED if "c" in n else STAYS, "abcd") == ("c", True)


def test_a_type_outside_the_kernel_is_found_only_when_offered():
    found = [best(lambda n: CURED if "k" in n else STAYS, "ab", others) for others in ("", NAMES[2:])]
    assert found == [None, ("k", True)]


def test_advice_counts_only_if_no_result_is_wrong_and_enough_calls_were_right():
    symptom = Symptom(0, 0, "forward", "f", "key", "output:0", wrong_calls=3, calls=16)
    info = RunInfo("cinn")
    sought = Result(
        verdict="mismatch", profile="", coverage=Coverage(), base=info, other=info, symptom=symptom
    )

    def answer(repeated, **fields):
        return judge_trial(
            sought, msgspec.structs.replace(sought, watch=Watch(repeated=repeated), **fields), 34
        )

    assert answer(2).answer == "bad"
    assert answer(34, symptom=replace(symptom, result="output:1")).answer == "cannot tell"
    assert answer(34, verdict="inconclusive", reason="unwatched", symptom=None).answer == "cannot tell"
    assert answer(33, verdict="match", symptom=None).answer == "cannot tell"
    assert answer(34, verdict="match", symptom=None) == CURED
