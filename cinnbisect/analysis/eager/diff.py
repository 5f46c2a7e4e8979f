"""Compare a whole run with an eager one.

``walk_runs`` turns judged calls into groups and findings, but it expects both sides to have the same
graph. So it is given a stand-in for the static run, in which each call has the eager call's graph and
holds the counterparts as its tensors. Afterwards the references in its result are translated to the
static run's own calls, ops and values.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from cinnbisect.analysis.align.calls import CallPair
from cinnbisect.analysis.align.subgraphs import Cut
from cinnbisect.analysis.diff import walk_runs
from cinnbisect.analysis.eager.compare_call import CallComparison
from cinnbisect.analysis.eager.locate_line import IN_ORDER_FLAG, REORDERED, CallJudgement, Culprit, judge_call
from cinnbisect.analysis.eager.match_tensors import StaticCall, is_function, lines_of, static_calls
from cinnbisect.analysis.eager.overwrites import blame_overwriter
from cinnbisect.analysis.verdict import (
    Assessment,
    has_crashed,
    not_compared,
    why_unusable,
)
from cinnbisect.analysis.walk.judge import Ruling
from cinnbisect.analysis.walk.value_map import ValueMap
from cinnbisect.analysis.walk.walk import Fault, GroupState, Walk
from cinnbisect.model.comparison import Tolerance
from cinnbisect.model.reasons import Code, Reason
from cinnbisect.model.result import Finding, Group, Pair
from cinnbisect.model.run import Call, Run

_ENDED_WELL = ("finished", "stopped")


def is_eager(run: Run) -> bool:
    return bool(run.info.settings.get("eager"))


def diff_programs(base: Run, other: Run, diff: Callable[[Run, Run], Assessment]) -> Assessment:
    """Call ``diff`` on the programs of two runs, neither of which is eager.

    A run made for comparison with eager mode also records each ``to_static`` function as a whole. Those
    records are left out here, and the call numbers in the result are translated back to those of the full
    runs.
    """
    left, right = ([i for i, call in enumerate(run.calls) if not is_function(call)] for run in (base, other))
    result = diff(
        Run(base.info, [base.calls[i] for i in left]),
        Run(other.info, [other.calls[i] for i in right], other.watches, other.symptoms),
    )
    for check in (check for group in result.groups for check in group.checks):
        check.call, check.base_call = right[check.call], _at(left, check.base_call)
    for finding in result.findings:
        finding.call, finding.base_call = right[finding.call], _at(left, finding.base_call)
    return result


def _at(positions: list[int], index: int | None) -> int | None:
    return None if index is None else positions[index]


def diff_with_eager(base: Run, other: Run, tolerance: Tolerance) -> Assessment:
    """Find the lines at which ``other`` first differs from the eager run ``base``."""
    functions, stray_programs = static_calls(other)
    if reason := _why_incomparable(base, other, functions, stray_programs):
        return not_compared(base.info, other.info, reason)
    compared_calls, unpaired = _compare_calls(base, functions, tolerance)
    judgements = _judge_calls(compared_calls, base, other)
    tensors = {compared.eager: compared.base for compared in compared_calls}
    eager = Run(base.info, [replace(call, tensors=tensors.get(call, call.tensors)) for call in base.calls])
    calls = [
        replace(m.eager, tensors={v: counterpart.tensor for v, counterpart in m.counterparts.items()})
        for m in compared_calls
    ]
    first = {compared.eager.program: compared for compared in reversed(compared_calls)}

    def walker(pair: CallPair, value_map: ValueMap) -> Walk:
        compared = compared_calls[pair.index]
        return _walk(compared, judgements[compared], value_map, first[compared.eager.program] is compared)

    result = walk_runs(eager, Run(other.info, calls), tolerance, walker=walker)
    for finding in result.findings:
        compared = compared_calls[finding.call]
        _describe(
            finding, result.groups[finding.group], compared, judgements[compared][finding.phase].culprit
        )
        blame_overwriter(finding, result.groups[finding.group], compared.static, compared.base, tolerance)
    for group in result.groups:
        _point_at_static(group, compared_calls)
    _add_notices(result, unpaired, stray_programs)
    if why_no_match := _why_no_match(judgements, other):
        result.rule_out_match(why_no_match, first=True)
    return result


def _why_incomparable(base: Run, other: Run, functions: list[StaticCall], stray_programs: list[Call]) -> str:
    if not is_eager(base):
        return "the eager run can only be the base. Give the two the other way round"
    if why_unusable(base.info) or not base.calls:
        return why_unusable(base.info) or base.info.detail or "the eager run called no to_static function"
    if stray_programs and not functions and other.info.ending in _ENDED_WELL:
        return (
            f"the {other.info.profile} run was not recorded for comparison with an eager one. "
            "Record it with --profile static, or with a profile that has `base: eager`"
        )
    return ""


def _compare_calls(
    base: Run, functions: list[StaticCall], tolerance: Tolerance
) -> tuple[list[CallComparison], list[Call]]:
    """Pair the calls of each function in their order within a step.

    Return the comparisons, and the static run's calls that have no eager call.
    """
    waiting: dict[tuple[int, int, int, str], list[Call]] = defaultdict(list)
    for call in reversed(base.calls):
        waiting[call.rank, call.process, call.step, call.program.key].append(call)
    compared_calls, unpaired = [], []
    earlier: dict[tuple[int, int], list[StaticCall]] = defaultdict(list)
    for function in functions:
        call = function.call
        before = earlier[call.rank, call.process]
        if partners := waiting[call.rank, call.process, call.step, call.program.key]:
            compared_calls.append(CallComparison(partners.pop(), function, tolerance, before))
        else:
            unpaired.append(call)
        before.append(function)
    return compared_calls, unpaired


def _has_gradients(call: Call) -> bool:
    return any(
        label.startswith("grad:") and v in call.tensors for label, v in call.program.ops.outputs.items()
    )


def _judge_calls(
    compared_calls: list[CallComparison], base: Run, other: Run
) -> dict[CallComparison, CallJudgement]:
    """Judge the calls in order of step, since a fault at one step makes all later steps differ."""
    judgements, first_wrong_step = {}, math.inf
    in_order = other.info.flags.get(IN_ORDER_FLAG) == "True"
    for compared in sorted(compared_calls, key=lambda compared: compared.eager.step):
        # If a run died before its backward pass, its missing gradients must not count as zeros.
        sides = (base, compared.eager), (other, compared.static.call)
        backward = all(run.info.ending in _ENDED_WELL or _has_gradients(call) for run, call in sides)
        judgements[compared] = judge_call(
            compared, compared.eager.step > first_wrong_step, backward, in_order
        )
        if any(judgement.culprit for judgement in judgements[compared].values()):
            first_wrong_step = min(first_wrong_step, compared.eager.step)
    _unblame_shared_gradients(judgements)
    return judgements


def _unblame_shared_gradients(judgements: dict[CallComparison, CallJudgement]) -> None:
    """Withdraw the blame for a wrong gradient that another call may have caused.

    A parameter's gradient is the sum over all the calls that one backward pass goes through, and each of
    them records that same sum. If nothing inside a call differs but the sum, and another call that adds
    to it is at fault or drew its random numbers in another order, the first call is not to blame.
    """
    sums = {
        compared: {
            compared.base[value].digest for value in by_phase["backward"].unmatched if value in compared.base
        }
        - {None}
        for compared, by_phase in judgements.items()
    }
    for compared, by_phase in judgements.items():
        judgement = by_phase["backward"]
        if judgement.culprit is not None and judgement.culprit.value == judgement.culprit.result:
            other_suspects = (
                m
                for m in judgements
                if m is not compared
                and any(h.culprit or h.why_unblamed is REORDERED for h in judgements[m].values())
            )
            if any(
                compared.base[judgement.culprit.value].digest in sums[suspect] for suspect in other_suspects
            ):
                judgement.culprit, judgement.why_unblamed = (
                    None,
                    Reason(Code.INPUTS_DIFFER, "another call adds to the same gradient"),
                )


def _walk(compared: CallComparison, by_phase: CallJudgement, value_map: ValueMap, is_first: bool) -> Walk:
    """Give each eager tensor of a call its outcome: agrees, wrong, or inherits an error.

    An unmatched tensor gets no outcome when no wrong result depends on it: ``to_static`` is free to
    compute the same results by other steps. ``is_first`` says that this is the function's first compared
    call.
    """
    walk = Walk(value_map)
    for unit in value_map.alignment.units:
        judgement = by_phase[unit.phase]
        for value in unit.outputs[:1]:
            comparison, culprit = compared.comparisons.get(value), judgement.culprit
            outcome = GroupState(error=comparison.needed_rtol if comparison else None, ops=list(unit.ops))
            outcome.summarized = bool(comparison and comparison.summarized)
            if value in value_map.tensors:
                value_map.settle(value, {value: value_map.tensors[value]})
            if culprit and value == culprit.value:
                walk.outcomes[unit] = outcome
                ruling = Ruling(
                    "wrong", None, None if comparison is None or comparison.agrees else comparison
                )
                walk.blame(Fault([unit], ruling, Cut(list(unit.ops)), None))
            elif value in compared.agreeing and comparison:
                walk.outcomes[unit] = outcome
            elif value in judgement.wrong or (
                value in judgement.unmatched
                and value in compared.base
                # With a culprit, the tensors after it inherit its error. Without one, the difference is
                # drift, which is listed as unchecked only if no earlier call has checked this line.
                and (value > culprit.value if culprit else is_first)
            ):
                outcome.status, outcome.reason, outcome.differs = "inherits", judgement.why_unblamed, True
                walk.outcomes[unit] = outcome
    return walk


def _describe(finding: Finding, group: Group, compared: CallComparison, culprit: Culprit | None) -> None:
    """Fill in a finding's ops, source lines and note from its culprit."""
    assert culprit is not None
    made = compared.static.made_at(finding.phase, lines_of(culprit.suspects))
    counterpart = compared.counterparts.get(culprit.value)
    if counterpart and counterpart.call != compared.static.index:
        made = [other for other in made if (other.call, other.value) <= (counterpart.call, counterpart.value)]
    agreeing_digests = {
        compared.counterparts[value].tensor.digest
        for value in compared.agreeing
        if value in compared.counterparts
    }
    nodes = [other.node for other in made if other.node and other.tensor.digest not in agreeing_digests]
    finding.kernels = group.kernels = list(dict.fromkeys(node.name for node in nodes))
    sources = (node.source for node in culprit.suspects if node.source)
    finding.sources = group.sources = list(dict.fromkeys(sources)) or finding.sources
    finding.note = culprit.note or "; ".join(_remarks(compared, culprit, bool(made)))
    finding.call = counterpart.call if counterpart else compared.static.index
    finding.value = Pair(counterpart.value, culprit.value) if counterpart else None
    finding.feeds = []


def _remarks(compared: CallComparison, culprit: Culprit, has_ops: bool) -> list[str]:
    graph, remarks = compared.graph, []
    result, function = graph.nodes[graph.producers[culprit.result]], compared.eager.program.name
    comparison = compared.comparisons.get(culprit.result)
    if comparison is None:
        remarks.append(f"only the eager run of {function} returns {result.name}")
    elif culprit.value != culprit.result:
        how = (
            "its type"
            if comparison.base_type
            else f"{comparison.off:,} of {math.prod(comparison.shape):,} elements"
        )
        remarks.append(f"it reaches {result.name} of {function}, which differs in {how}")
    if culprit.value not in compared.counterparts and comparison is not None:
        what = "nothing like it" if has_ops else "no op for this line whose result is used"
        remarks.append(f"the static run has {what}")
    if result.phase == "forward" and compared.draws_differently():
        remarks.append("from the same seed, the runs drew different amounts of random numbers")
    return remarks


def _point_at_static(group: Group, compared_calls: list[CallComparison]) -> None:
    """Translate a group's calls and values from the stand-in to the real static run.

    A group has room for one static value. It gets one only if the counterpart is the same value of the
    same program in every call.
    """
    value = compared_calls[group.checks[0].call].graph.nodes[group.op_nodes[0]].outputs[0]
    counterparts = [compared_calls[check.call].counterparts.get(value) for check in group.checks]
    for check, counterpart in zip(group.checks, counterparts):
        check.call = counterpart.call if counterpart else compared_calls[check.call].static.index
    group.inputs, group.outputs, group.kernel_nodes = [], [], []
    first = counterparts[0]
    if first and all(
        counterpart and counterpart.graph is first.graph and counterpart.value == first.value
        for counterpart in counterparts
    ):
        group.outputs = [Pair(first.value, value)]
        group.kernel_nodes = [first.graph.producers[first.value]] if first.node else []
    if first and first.node and group.status != "wrong":
        group.kernels = [first.node.name]


def _add_notices(result: Assessment, unpaired: list[Call], stray_programs: list[Call]) -> None:
    kinds = {
        "a function that the eager run did not make": unpaired,
        "a program outside any recorded function": stray_programs,
    }
    for what, calls in kinds.items():
        if calls and not has_crashed(result.other):
            result.notices.append(
                f"not compared: {len(calls)} calls of {what}, such as {calls[0].program.name}"
            )


def _why_no_match(judgements: dict[CallComparison, CallJudgement], other: Run) -> str:
    """Return a reason why the runs are no match even if nothing is blamed, or "" if there is none.

    Results that differ at the first recorded step cannot be put down to training having drifted apart.
    """
    if not judgements or other.info.ending not in _ENDED_WELL:
        return ""
    start = min(compared.eager.step for compared in judgements)
    for compared, by_phase in judgements.items():
        for judgement in by_phase.values():
            if judgement.why_unblamed is REORDERED or (
                judgement.why_unblamed and compared.eager.step == start
            ):
                what, step = compared.node(judgement.wrong[0]).name, compared.eager.step
                function = compared.eager.program.name
                return f"{what} of {function} differs at step {step}, but {judgement.why_unblamed}"
    if any(compared.static.programs for compared in judgements):
        return ""
    advice = ". SOT does that to graphs of fewer than 10 ops; set MIN_GRAPH_SIZE=0, or use full_graph=True"
    return f"nothing was compiled: the to_static functions ran eagerly{'' if is_eager(other) else advice}"
