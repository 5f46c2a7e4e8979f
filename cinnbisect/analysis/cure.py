"""Plan the cure of a symptom, and say what its trials mean for each finding.

To cure is to run the failing call again with a kernel's ops in its place. Only the walk knows which ops
those are, and only the agent has the compiled program. So the command plans, and the agent runs the trials.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from cinnbisect.agent.common.watch import CureRequest, CureTrials, Link, Replacement
from cinnbisect.analysis.align.by_structure import Unit
from cinnbisect.analysis.walk.repeats import MANY, families, likeness
from cinnbisect.analysis.walk.value_map import Reading
from cinnbisect.analysis.walk.walk import Walk
from cinnbisect.model.result import Finding, Group
from cinnbisect.model.tensor import Tensor, View


def plan_cure(walk: Walk) -> CureRequest | None:
    replacements = list(_replacements(walk))
    possible = {entry.kernels[-1] for entry in replacements}
    suspects = []
    for family in families(walk):
        units = [unit for fault in family for unit in fault.units]
        sets = [units]
        if len(family) >= MANY:  # then the others of its kind are wrong too, by less or unseen
            kinds = {likeness(walk, unit) for unit in units}
            sets.append([unit for unit in walk.outcomes if likeness(walk, unit) in kinds])
        suspects += [
            sorted(possible.intersection(u.kernels[-1] for u in found if not u.name)) for found in sets
        ]
    return CureRequest([kernels for kernels in suspects if kernels], replacements) if replacements else None


def _replacements(walk: Walk) -> Iterator[Replacement]:
    value_map, graph = walk.value_map, walk.alignment.kernels
    # The compiled value that holds each base value, among those that exist before the unit in hand.
    holders: dict[int, int] = {}
    known: Reading = {}

    def offer(value: int) -> None:
        for base_value, tensor in value_map.readings.get(value, {}).items():
            holders[base_value], known[base_value] = value, tensor

    for value in graph.inputs.values():
        offer(value)
    for unit in sorted((u for u in walk.alignment.units if not u.name), key=lambda unit: unit.kernels):
        writes_in_place = any(graph.nodes[index].writes_in_place for index in unit.kernels)
        if unit.kind == "compute" and unit in walk.outcomes and not writes_in_place:
            yield from _replacement(walk, unit, holders, known)
        for value in unit.outputs:
            offer(value)


def _replacement(walk: Walk, unit: Unit, holders: dict[int, int], known: Reading) -> Iterator[Replacement]:
    value_map = walk.value_map
    attempt, readings = value_map.prepare(unit), value_map.readings
    members = [*attempt.chain, unit]
    outputs = [
        _link(value, *next(iter(readings[value].items()))) for value in unit.outputs if readings.get(value)
    ]
    cut = value_map.cutter.cut([link.base_value for link in outputs], attempt.own, attempt.inside, known)
    own = {base: value for member in members for value in member.inputs for base in readings.get(value, ())}
    draws = any(walk.alignment.ops.nodes[index].kind == "random" for index in cut.ops)
    if outputs and not (cut.obstacle or draws) and all(base in own or base in holders for base in cut.feeds):
        feeds = [_link(own[b] if b in own else holders[b], b, tensor) for b, tensor in cut.feeds.items()]
        yield Replacement([index for member in members for index in member.kernels], feeds, outputs)


def _link(value: int, base_value: int, tensor: Tensor) -> Link:
    return Link(value, base_value, isinstance(tensor, View) and tensor.negated)


def note_cure(findings: list[Finding], groups: Sequence[Group], call: int, trials: CureTrials) -> None:
    """Say of each finding in the failing call whether replacing it cures. One that does not goes last."""
    for finding in findings:
        members = [
            groups[n]
            for n in (*finding.groups, *finding.repeats)
            if any(c.call == call for c in groups[n].checks)
        ]
        if members:
            kernels = {index for group in members for index in group.kernel_nodes}
            _count_unseen_repeats(finding, groups, call, trials)
            kernels |= {index for number in finding.repeats for index in groups[number].kernel_nodes}
            finding.cured, finding.cure = _outcome(kernels, trials)
    if any(finding.cured for finding in findings):
        findings.sort(key=lambda finding: finding.cured is False and finding.call == call)


def _count_unseen_repeats(finding: Finding, groups: Sequence[Group], call: int, trials: CureTrials) -> None:
    """Of a large model only the first wrong kernels are kept. The like ones that the cure took are added."""
    first, known = groups[finding.group], {*finding.groups, *finding.repeats}
    for group in groups if finding.occurrences >= MANY else ():
        is_like = (group.kernels, group.ops) == (first.kernels, first.ops) and group.id not in known
        unjudged = any(check.call == call and check.reason for check in group.checks)
        if is_like and unjudged and set(group.kernel_nodes) <= set(trials.minimal or ()):
            finding.repeats.append(group.id)
            finding.occurrences += 1


def _outcome(kernels: set[int], trials: CureTrials) -> tuple[bool | None, str]:
    if not trials.repeats:
        return None, "not tried: the result was right when the call ran again"
    alone = [trial.cures for trial in trials.trials if kernels.issuperset(trial.kernels)]
    if any(alone):
        return True, "with its unfused ops in place of this kernel, the call's results are right"
    if trials.minimal and kernels.intersection(trials.minimal):
        others = len(set(trials.minimal) - kernels)
        return True, f"the results are right only with this and {others} more kernels unfused"
    if alone:
        return False, "with its unfused ops in place of this kernel, the results are still wrong"
    return None, "not tried: its ops cannot be put into the compiled program"
