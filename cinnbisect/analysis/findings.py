"""Gather the walks of all calls into groups and findings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from cinnbisect.analysis.align.by_structure import Unit
from cinnbisect.analysis.align.calls import CallPair, ProgramPair
from cinnbisect.analysis.error_paths import NO_FAULT, CallPaths, ErrorPaths, FaultSite
from cinnbisect.analysis.held_ops import Holding, held_ops
from cinnbisect.analysis.walk.body_walk import BodyWalk
from cinnbisect.analysis.walk.repeats import families
from cinnbisect.analysis.walk.walk import Fault, GroupState, Walk
from cinnbisect.model.graph import Graph, Node, Source
from cinnbisect.model.reasons import Reason
from cinnbisect.model.result import Check, Finding, Group, Pair
from cinnbisect.numerics.error_map import error_map


def _sources(nodes: Iterable[Node]) -> list[Source]:
    """A sum of gradients has no line of its own, so its borrowed one is given only for want of others."""
    placed = [node for node in nodes if node.source]
    own = [node for node in placed if not node.origin.endswith(".sum")] or placed
    return list(dict.fromkeys(node.source for node in own if node.source))


def _kernel_names(programs: ProgramPair, units: Iterable[Unit]) -> list[str]:
    nodes = programs.alignment.kernels.nodes
    return [name for unit in units for name in [nodes[index].name for index in unit.kernels] or [unit.name]]


def _shown_ops(programs: ProgramPair, unit: Unit, indices: Iterable[int]) -> list[int]:
    """Leave out constants, and the forward ops that a backward group's replay had to repeat."""
    nodes = programs.alignment.ops.nodes
    ours = [index for index in sorted(set(indices)) if nodes[index].block == unit.block or index in unit.ops]
    return [index for index in ours if nodes[index].kind != "constant"] or ours


@dataclass
class _Sighting:
    site: FaultSite
    finding: Finding
    first: _Sighting | None = None  # the first sighting of the same fault, if this is a later one


class Collector:
    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.changed: int | None = None  # see `Coverage`
        self._ids: dict[Unit, int] = {}
        self._holdings: dict[Unit, Holding] = {}  # for the kernels of a compiler that describes them
        self._findings: list[_Sighting] = []
        self._reasons: list[tuple[Group, Check, Reason]] = []
        self._calls: list[CallPaths] = []
        self._differing: list[tuple[CallPaths, Unit, Check, bool]] = []  # the flag is `GroupState.differs`

    def add(self, pair: CallPair, turn: int, walk: Walk) -> None:
        """``turn`` counts the calls of one rank within one step."""
        if isinstance(walk, BodyWalk) and any(unit not in self._ids for unit in walk.outcomes):
            self._holdings = held_ops(walk) | self._holdings
        paths = CallPaths.of(pair, turn, walk)
        self._calls.append(paths)
        for unit in pair.programs.alignment.units:
            outcome = walk.outcomes.get(unit)
            if outcome is None:
                continue
            group = self._group(pair.programs, unit, outcome, walk)
            call = pair.call
            check = Check(pair.index, pair.base_index, call.rank, call.step, outcome.status, outcome.error)
            check.reason, check.summarized = str(outcome.reason or ""), outcome.summarized
            check.replayed = outcome.replayed
            if outcome.reason is not None:
                self._reasons.append((group, check, outcome.reason))
            group.checks.append(check)
            may_differ = outcome.differs or pair.base_index is None
            if outcome.status in ("inherits", "wrong") or (may_differ and outcome.status == "agrees"):
                self._differing.append((paths, unit, check, outcome.differs))
        for first, *others in families(walk):
            finding = self._finding(pair, first, walk)
            finding.repeats = [self._ids[unit] for fault in others for unit in fault.units]
            finding.occurrences = 1 + len(others)
            for fault in (first, *others):
                stray = fault.kind == "overwrite" or any(unit.name for unit in fault.units)
                self._findings.append(_Sighting(FaultSite(paths, fault.units, stray), finding))

    def _group(self, programs: ProgramPair, unit: Unit, outcome: GroupState, walk: Walk) -> Group:
        alignment = programs.alignment
        if unit not in self._ids:
            self._ids[unit] = len(self.groups)
            kernels = [alignment.kernels.nodes[index] for index in unit.kernels]
            group = Group(
                len(self.groups), programs.other.name, unit.phase, _kernel_names(programs, [unit]), [], []
            )
            group.members = [name for node in kernels for name in node.members]
            group.kernel_nodes, group.function = list(unit.kernels), "".join(n.function for n in kernels[-1:])
            parents = (
                alignment.units[index] for index in alignment.graph.predecessors(alignment.position(unit))
            )
            group.parents = sorted(self._ids[parent] for parent in parents if parent in self._ids)
            group.inputs = _pairs(walk, (value for value in unit.inputs if value in walk.value_map.tensors))
            group.outputs = _pairs(walk, walk.value_map.recorded(unit))
            self.groups.append(group)
            if alignment.kernels is not alignment.ops:
                self.changed = (self.changed or 0) + (not unit.survivor and not unit.name)
        group = self.groups[self._ids[unit]]
        if holding := self._holdings.get(unit):
            group.op_nodes, group.role = holding.ops, holding.role
            _describe(group, [alignment.ops.nodes[index] for index in holding.serves or holding.ops])
            group.ops = [alignment.ops.nodes[index].name for index in holding.ops]
        elif not group.ops:
            group.op_nodes = _shown_ops(programs, unit, (*unit.ops, *outcome.ops))
            _describe(group, [alignment.ops.nodes[index] for index in group.op_nodes])
        return group

    def _finding(self, pair: CallPair, fault: Fault, walk: Walk) -> Finding:
        programs, unit, call = pair.programs, fault.units[-1], pair.call
        ops = programs.alignment.ops
        indices = [index for member in fault.units for index in (*member.ops, *walk.outcomes[member].ops)]
        indices = _shown_ops(programs, unit, indices)
        holdings = [self._holdings[member] for member in fault.units if member in self._holdings]
        if len(holdings) == len(fault.units) and fault.kind != "rewrite":
            indices = sorted({index for holding in holdings for index in holding.ops})
        elif not indices and fault.value and fault.value.base_value in ops.producers:
            indices = [ops.producers[fault.value.base_value]]  # a kernel was put in behind this op
        ordered = sorted(set(fault.units), key=programs.alignment.position)
        ruling, kernels = fault.ruling, _kernel_names(programs, ordered)
        finding = Finding(
            self._ids[unit], ruling.confirmed, call.rank, call.step, unit.phase, kernels, [], []
        )
        _describe(finding, [ops.nodes[index] for index in indices])
        finding.output, finding.proof, finding.note = ruling.comparison, ruling.proof, fault.note
        groups = [self.groups[self._ids[member]] for member in ordered]
        if holdings and not finding.sources:
            finding.sources, finding.layer = groups[-1].sources, groups[-1].layer
        if holdings and not indices:
            finding.note = finding.note or f"this kernel holds no op: it {groups[-1].role}"
        finding.functions = [group.function for group in groups if group.function]
        finding.source = _line_of_output(ops, fault, finding.sources)
        finding.kind, finding.evidence, finding.overwritten = fault.kind, fault.evidence, fault.overwritten
        check = groups[ordered.index(unit)].checks[-1]
        if ruling.comparison and fault.kind != "overwrite" and (check.replayed or check.error == 0):
            check.error, check.replayed = (
                ruling.comparison.needed_rtol,
                True,
            )  # the base has no such value
        kept = walk.judge.base.get(fault.value.base_value or 0) if fault.value else None
        if ruling.sides and not (kept and kept.stored) and not (finding.output and finding.output.base_type):
            finding.map = error_map(*ruling.sides, walk.judge.tolerance)
        finding.groups = [self._ids[member] for member in ordered]
        finding.call, finding.base_call, finding.value = pair.index, pair.base_index, fault.value
        finding.op_nodes, finding.steps, finding.ranks = fault.cut.ops, [call.step], [call.rank]
        holders = {known: value for value, reading in walk.value_map.readings.items() for known in reading}
        own = {
            known: v
            for member in ordered
            for v in member.inputs
            for known in walk.value_map.readings.get(v, ())
        }
        finding.feeds = [
            Pair((holders | own)[known], known) for known in sorted(fault.cut.feeds) if known in holders
        ]
        return finding

    def findings(self) -> list[Finding]:
        """Return one finding per fault, in execution order, and settle each group's status."""
        sightings = sorted(self._findings, key=lambda seen: (seen.site.moment, seen.finding.rank))
        distinct: list[_Sighting] = []
        for seen in sightings:
            seen.first = next((one for one in distinct if self._same_fault(one.finding, seen.finding)), None)
            if seen.first is None:
                distinct.append(seen)
            else:
                seen.first.finding = _merged(seen.first.finding, seen.finding)
        self._attribute_differences(sightings)
        for group in self.groups:
            _settle(group)
        heirs = Counter(group.cause for group in self.groups if group.status == "inherits")
        for seen in distinct:
            seen.finding.inherited_by = heirs[seen.finding.group]
        return [seen.finding for seen in distinct]

    def _same_fault(self, first: Finding, second: Finding) -> bool:
        if {*first.groups, *first.repeats} & {*second.groups, *second.repeats}:
            return True
        # A new shape or mode compiles the same code again, into groups of its own.
        again = self.groups[first.group].checks[0].call != self.groups[second.group].checks[0].call
        traits = [(f.phase, f.ops, f.sources, f.layer, len(f.kernels)) for f in (first, second)]
        return again and bool(first.sources) and traits[0] == traits[1]

    def _attribute_differences(self, sightings: list[_Sighting]) -> None:
        """What differs from the base run inherits the latest fault that can reach it, or else has drifted."""
        findings = [(seen.first or seen).finding for seen in sightings]
        causes = self._blamed_groups(sightings)
        blamed, sites = set(causes), [seen.site for seen in sightings]
        paths = ErrorPaths(self._calls, sites)
        for call, unit, check, differs in self._differing:
            number, fault = self._ids[unit], paths.fault_that_reaches(call, unit)
            if check.status == "wrong":
                if number in blamed:
                    continue
                # It was one of several suspects, and another call has cleared it. So it inherits the
                # error only if it comes after the culprit.
                fault = fault if fault != NO_FAULT and number > findings[fault].group else NO_FAULT
            elif check.status == "agrees" and not differs:  # the base run lacks this call
                fault = paths.fault_upstream(call, unit)
            elif fault == NO_FAULT and check.status == "inherits" and differs and not check.reason:
                # The walk has traced it to a fault by other means than edges, which an eager run lacks.
                if not sightings:
                    continue
                fault = max(paths.latest_fault_before(call, unit), 0)
            if fault == NO_FAULT:
                check.status = "unchecked" if check.reason else "agrees"
            else:
                check.status = "inherits"
                causes.setdefault(number, findings[fault].group)
        for number, cause in causes.items():
            self.groups[number].cause = cause

    def _blamed_groups(self, sightings: list[_Sighting]) -> dict[int, int]:
        """Return each with its finding's ``group``. Code that was compiled again is wrong there too."""
        blamed: dict[int, int] = {}
        for seen in sightings:
            finding, named = (seen.first or seen).finding, [self._ids[unit] for unit in seen.site.units]
            compiled_again = set(named).isdisjoint(finding.groups)
            blamed |= dict.fromkeys(named if compiled_again else finding.groups, finding.group)
        return blamed

    def unchecked(self) -> dict[int, Reason]:
        first = {group.id: reason for group, _, reason in reversed(self._reasons) if group.reason}
        return dict(sorted(first.items()))

    def doubts(self) -> list[str]:
        """Describe the checks that rule a match out, however many other groups were judged."""
        return [
            f"group {group.id} could not be judged at step {check.step}: {reason}. {reason.next_step}"
            for group, check, reason in sorted(self._reasons, key=lambda entry: entry[0].id)
            if reason.blocks_match
        ]


def _line_of_output(ops: Graph, fault: Fault, sources: list[Source]) -> Source | None:
    """A kernel's last op may belong to another output than the wrong one."""
    behind = (ops.nodes[index] for index in reversed(fault.cut.ops))
    return next((node.source for node in behind if node.source in sources), None)


def _pairs(walk: Walk, values: Iterable[int]) -> list[Pair]:
    return [Pair(value, next(iter(walk.value_map.readings.get(value, ())), None)) for value in values]


def _describe(target: Group | Finding, ops: list[Node]) -> None:
    target.ops, target.sources = [node.name for node in ops], _sources(ops)
    target.layer = next((node.layer for node in ops if node.layer), "")


def _merged(first: Finding, later: Finding) -> Finding:
    """Keep the first sighting, unless a later one is confirmed or narrower."""
    steps, ranks = sorted({*first.steps, *later.steps}), sorted({*first.ranks, *later.ranks})
    better = later.confirmed >= first.confirmed and set(later.groups) < set(first.groups)
    kept = later if better or later.confirmed > first.confirmed else first
    kept.steps, kept.ranks = steps, ranks
    return kept


def _settle(group: Group) -> None:
    statuses = {check.status for check in group.checks}
    group.status = min(statuses, key=("wrong", "inherits", "unchecked", "agrees").index)
    reasons = [check for check in group.checks if check.reason]
    if reasons and group.status != "wrong":
        some = len(reasons) < len(group.checks)
        group.reason = f"at step {reasons[0].step}, {reasons[0].reason}" if some else reasons[0].reason
