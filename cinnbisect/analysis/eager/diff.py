"""Compare a run with an eager one.

Each pair of calls gets the eager call's graph for both sides, so ``walk_runs`` can pair the calls and
gather the findings. Afterwards these are pointed back at the static run's own calls, ops and values.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from cinnbisect.analysis.align.calls import CallPair
from cinnbisect.analysis.align.subgraphs import Cut
from cinnbisect.analysis.diff import walk_runs
from cinnbisect.analysis.eager.compare_call import Meeting
from cinnbisect.analysis.eager.locate_line import IN_ORDER_FLAG, REORDERED, Halves, Parting, rule
from cinnbisect.analysis.eager.match_tensors import StaticCall, is_function, lines_of, static_calls
from cinnbisect.analysis.verdict import (
    Assessment,
    has_crashed,
    not_compared,
    why_unusable,
)
from cinnbisect.analysis.walk.judge import Ruling
from cinnbisect.analysis.walk.value_map import Ledger
from cinnbisect.analysis.walk.walk import Fault, Outcome, Walk
from cinnbisect.model.reasons import Code, Reason
from cinnbisect.model.result import Finding, Group, Pair, Tolerance
from cinnbisect.model.run import Call, Run

_ENDED_WELL = ("finished", "stopped")


def is_eager(run: Run) -> bool:
    return bool(run.info.settings.get("eager"))


def diff_programs(base: Run, other: Run, diff: Callable[[Run, Run], Assessment]) -> Assessment:
    """Call ``diff`` on two runs without the functions' records, which only an eager run can answer."""
    left, right = ([i for i, call in enumerate(run.calls) if not is_function(call)] for run in (base, other))
    result = diff(
        Run(base.info, [base.calls[i] for i in left]), Run(other.info, [other.calls[i] for i in right])
    )
    for check in (check for group in result.groups for check in group.checks):
        check.call, check.base_call = right[check.call], _at(left, check.base_call)
    for finding in result.findings:
        finding.call, finding.base_call = right[finding.call], _at(left, finding.base_call)
    return result


def _at(positions: list[int], index: int | None) -> int | None:
    return None if index is None else positions[index]


def diff_with_eager(base: Run, other: Run, tolerance: Tolerance) -> Assessment:
    """Find the lines at which ``other`` parts from the eager run ``base``."""
    functions, strays = static_calls(other)
    if reason := _why_incomparable(base, other, functions, strays):
        return not_compared(base.info, other.info, reason)
    meetings, alone = _meet(base, functions, tolerance)
    rulings = _rule(meetings, base, other)
    tensors = {meeting.eager: meeting.base for meeting in meetings}
    eager = Run(base.info, [replace(call, tensors=tensors.get(call, call.tensors)) for call in base.calls])
    calls = [replace(m.eager, tensors={v: twin.tensor for v, twin in m.twins.items()}) for m in meetings]
    first = {meeting.eager.program: meeting for meeting in reversed(meetings)}

    def walker(pair: CallPair, ledger: Ledger) -> Walk:
        meeting = meetings[pair.index]
        return _walk(meeting, rulings[meeting], ledger, first[meeting.eager.program] is meeting)

    result = walk_runs(eager, Run(other.info, calls), tolerance, walker=walker)
    for finding in result.findings:
        meeting = meetings[finding.call]
        _describe(finding, result.groups[finding.group], meeting, rulings[meeting][finding.phase].parting)
    for group in result.groups:
        _point_at_static(group, meetings)
    _add_notices(result, alone, strays)
    if doubt := _doubt(rulings, other):
        result.rule_out_match(doubt, first=True)
    return result


def _why_incomparable(base: Run, other: Run, functions: list[StaticCall], strays: list[Call]) -> str:
    if not is_eager(base):
        return "the eager run can only be the base. Give the two the other way round"
    if why_unusable(base.info) or not base.calls:
        return why_unusable(base.info) or base.info.detail or "the eager run called no to_static function"
    if strays and not functions and other.info.ending in _ENDED_WELL:
        return (
            f"the {other.info.profile} run was not recorded for comparison with an eager one. "
            "Record it with --profile static, or with a profile that has `base: eager`"
        )
    return ""


def _meet(base: Run, functions: list[StaticCall], tolerance: Tolerance) -> tuple[list[Meeting], list[Call]]:
    """Pair the calls of a function in their order within a step. Return the static ones left over too."""
    waiting: dict[tuple[int, int, int, str], list[Call]] = defaultdict(list)
    for call in reversed(base.calls):
        waiting[call.rank, call.process, call.step, call.program.key].append(call)
    meetings, alone = [], []
    earlier: dict[tuple[int, int], list[StaticCall]] = defaultdict(list)
    for function in functions:
        call = function.call
        before = earlier[call.rank, call.process]
        if partners := waiting[call.rank, call.process, call.step, call.program.key]:
            meetings.append(Meeting(partners.pop(), function, tolerance, before))
        else:
            alone.append(call)
        before.append(function)
    return meetings, alone


def _has_gradients(call: Call) -> bool:
    return any(
        label.startswith("grad:") and v in call.tensors for label, v in call.program.ops.outputs.items()
    )


def _rule(meetings: list[Meeting], base: Run, other: Run) -> dict[Meeting, Halves]:
    rulings, parted_at = {}, math.inf
    in_order = other.info.flags.get(IN_ORDER_FLAG) == "True"
    for meeting in sorted(meetings, key=lambda meeting: meeting.eager.step):
        # A run that was cut short lacks gradients that it would have computed.
        sides = (base, meeting.eager), (other, meeting.static.call)
        backward = all(run.info.ending in _ENDED_WELL or _has_gradients(call) for run, call in sides)
        rulings[meeting] = rule(meeting, meeting.eager.step > parted_at, backward, in_order)
        if any(half.parting for half in rulings[meeting].values()):
            parted_at = min(parted_at, meeting.eager.step)
    _excuse_shared_gradients(rulings)
    return rulings


def _excuse_shared_gradients(rulings: dict[Meeting, Halves]) -> None:
    """A parameter's gradient sums all the calls that one backward pass goes through.

    So where no line shows the error, it may be that of another call that ends in the same gradient.
    """
    sums = {
        meeting: {meeting.base[value].digest for value in halves["backward"].trail if value in meeting.base}
        - {None}
        for meeting, halves in rulings.items()
    }
    for meeting, halves in rulings.items():
        half = halves["backward"]
        if half.parting is not None and half.parting.value == half.parting.result:
            rivals = (
                m
                for m in rulings
                if m is not meeting and any(h.parting or h.excuse is REORDERED for h in rulings[m].values())
            )
            if any(meeting.base[half.parting.value].digest in sums[rival] for rival in rivals):
                half.parting, half.excuse = (
                    None,
                    Reason(Code.INPUTS_DIFFER, "another call adds to the same gradient"),
                )


def _walk(meeting: Meeting, halves: Halves, ledger: Ledger, is_first: bool) -> Walk:
    """Give each line's tensor its outcome. One without a twin has none if the results vouch for it."""
    walk = Walk(ledger)
    for unit in ledger.alignment.units:
        half = halves[unit.phase]
        for value in unit.outputs[:1]:
            seen, parting = meeting.seen.get(value), half.parting
            outcome = Outcome(error=seen.needed_rtol if seen else None, ops=list(unit.ops))
            outcome.summarized = bool(seen and seen.summarized)
            if value in ledger.tensors:
                ledger.settle(value, {value: ledger.tensors[value]})
            if parting and value == parting.value:
                walk.outcomes[unit] = outcome
                ruling = Ruling("wrong", None, None if seen is None or seen.agrees else seen)
                walk.blame(Fault([unit], ruling, Cut(list(unit.ops)), None))
            elif value in meeting.cleared and seen:
                walk.outcomes[unit] = outcome
            elif value in half.wrong or (
                value in half.trail
                and value in meeting.base
                # Once a line has been judged, its drift in later calls is no gap in the coverage.
                and (value > parting.value if parting else is_first)
            ):
                outcome.status, outcome.reason, outcome.differs = "inherits", half.excuse, True
                walk.outcomes[unit] = outcome
    return walk


def _describe(finding: Finding, group: Group, meeting: Meeting, parting: Parting | None) -> None:
    assert parting is not None
    made = meeting.static.made_at(finding.phase, lines_of(parting.suspects))
    twin = meeting.twins.get(parting.value)
    if twin and twin.call != meeting.static.index:
        made = [other for other in made if (other.call, other.value) <= (twin.call, twin.value)]
    taken = {meeting.twins[value].tensor.digest for value in meeting.cleared if value in meeting.twins}
    nodes = [other.node for other in made if other.node and other.tensor.digest not in taken]
    finding.kernels = group.kernels = list(dict.fromkeys(node.name for node in nodes))
    sources = (node.source for node in parting.suspects if node.source)
    finding.sources = group.sources = list(dict.fromkeys(sources)) or finding.sources
    finding.note = parting.note or "; ".join(_remarks(meeting, parting, bool(made)))
    finding.call = twin.call if twin else meeting.static.index
    finding.value = Pair(twin.value, parting.value) if twin else None
    finding.feeds = []


def _remarks(meeting: Meeting, parting: Parting, has_ops: bool) -> list[str]:
    graph, remarks = meeting.graph, []
    result, function = graph.nodes[graph.producers[parting.result]], meeting.eager.program.name
    seen = meeting.seen.get(parting.result)
    if seen is None:
        remarks.append(f"only the eager run of {function} returns {result.name}")
    elif parting.value != parting.result:
        how = "its type" if seen.base_type else f"{seen.off:,} of {math.prod(seen.shape):,} elements"
        remarks.append(f"it reaches {result.name} of {function}, which differs in {how}")
    if parting.value not in meeting.twins and seen is not None:
        what = "nothing like it" if has_ops else "no op for this line whose result is used"
        remarks.append(f"the static run has {what}")
    if result.phase == "forward" and meeting.draws_otherwise():
        remarks.append("from the same seed, the runs drew different amounts of random numbers")
    return remarks


def _point_at_static(group: Group, meetings: list[Meeting]) -> None:
    """A group keeps its value only if that is the same value of the same program in every call."""
    value = meetings[group.checks[0].call].graph.nodes[group.op_nodes[0]].outputs[0]
    twins = [meetings[check.call].twins.get(value) for check in group.checks]
    for check, twin in zip(group.checks, twins):
        check.call = twin.call if twin else meetings[check.call].static.index
    group.inputs, group.outputs, group.kernel_nodes = [], [], []
    first = twins[0]
    if first and all(twin and twin.graph is first.graph and twin.value == first.value for twin in twins):
        group.outputs = [Pair(first.value, value)]
        group.kernel_nodes = [first.graph.producers[first.value]] if first.node else []
    if first and first.node and group.status != "wrong":
        group.kernels = [first.node.name]


def _add_notices(result: Assessment, alone: list[Call], strays: list[Call]) -> None:
    kinds = {
        "a function that the eager run did not make": alone,
        "a program outside any recorded function": strays,
    }
    for what, calls in kinds.items():
        if calls and not has_crashed(result.other):
            result.notices.append(
                f"not compared: {len(calls)} calls of {what}, such as {calls[0].program.name}"
            )


def _doubt(rulings: dict[Meeting, Halves], other: Run) -> str:
    """Say why the absence of a finding is no match, whatever the coverage."""
    if not rulings or other.info.ending not in _ENDED_WELL:
        return ""
    start = min(meeting.eager.step for meeting in rulings)
    for meeting, halves in rulings.items():
        for half in halves.values():
            if half.excuse is REORDERED or (half.excuse and meeting.eager.step == start):
                what, step = meeting.node(half.wrong[0]).name, meeting.eager.step
                return f"{what} of {meeting.eager.program.name} differs at step {step}, but {half.excuse}"
    if any(meeting.static.programs for meeting in rulings):
        return ""
    advice = ". SOT does that to graphs of fewer than 10 ops; set MIN_GRAPH_SIZE=0, or use full_graph=True"
    return f"nothing was compiled: the to_static functions ran eagerly{'' if is_eager(other) else advice}"
