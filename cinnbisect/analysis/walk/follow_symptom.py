"""Find the kernel behind a symptom when no group's output is outside the tolerance.

A kernel can be within ``rtol`` and still ruin the loss, if what follows amplifies its error: the variance
`mean(x * x) - mean(x) ** 2` does that to a mean that went through float16. So each kernel is judged again
without any tolerance, against nothing but the rounding error of its own ops. A cure then shows whether
such a kernel matters. It also finds the kernels whose fault the recording does not hold, such as one in
a loop's first iteration.
"""

from __future__ import annotations

import math

from cinnbisect.agent.common.watch import CureTrials, Symptom
from cinnbisect.analysis.align.by_structure import Unit
from cinnbisect.analysis.align.subgraphs import Cut
from cinnbisect.analysis.walk.judge import Ruling
from cinnbisect.analysis.walk.walk import Fault, Walk
from cinnbisect.model.reasons import Code, Reason
from cinnbisect.model.result import Pair
from cinnbisect.model.tensor import UnkeptTensor

# If more kernels than this must be replaced together, the cure alone says too little about each of them.
MAX_BY_CURE_ALONE = 3

_INEXACT = "it is within the tolerance, but far less accurate than its ops"
_CURE_ALONE = "only the cure shows it; the recorded tensors look right"
_NOT_THE_CAUSE = Reason(Code.INPUTS_DIFFER, "the compiler left it alone, and the fault is in other kernels")


def follow_symptom(walk: Walk, symptom: Symptom, cure: CureTrials | None) -> bool:
    """Return whether the symptom is rounding after all. Only one that is within the tolerance can be."""
    if symptom.error:
        _blame_the_raiser(walk, symptom, cure)
    elif cure is not None and cure.minimal:
        return (
            _blame_what_cures(walk, set(cure.minimal), not symptom.within_tolerance)
            and symptom.within_tolerance
        )
    elif not walk.faults and (symptom.within_tolerance or not (cure and cure.repeats)):
        return _suspect_least_accurate(walk, not symptom.within_tolerance) and symptom.within_tolerance
    return False


def _blame_the_raiser(walk: Walk, symptom: Symptom, cure: CureTrials | None) -> None:
    """The kernel left no output, so only structure can say which ops it stands for."""
    value_map, alignment = walk.value_map, walk.alignment
    unit = next((u for u in alignment.units if symptom.kernel in u.kernels and not u.name), None)
    if unit is None:
        return
    # The executor prepares all kernels before it runs one. If none ran, any of them may have raised.
    made = (value for other in alignment.units if other.phase == unit.phase for value in other.outputs)
    if cure and not any(trial.cures for trial in cure.trials) and value_map.tensors.keys().isdisjoint(made):
        return
    attempt, wanted = value_map.prepare(unit), []
    for value in unit.outputs:
        declared = alignment.kernels.values[value]
        alike = [known for known in attempt.inside if alignment.ops.values[known] == declared]
        for known in (unit.anchors.get(value) or alike[::-1])[:1]:
            value_map.settle(value, {known: UnkeptTensor(declared.dtype, declared.shape, None)})
            wanted.append(known)
    evidence = "on the same inputs the uncompiled program does not raise"
    fault = Fault([unit], Ruling("wrong", confirmed=True), value_map.cut(attempt, wanted), None)
    fault.note, fault.kind, fault.evidence = f"it raises {symptom.error}", "raises", evidence
    walk.blame(fault)


def _suspect_least_accurate(walk: Walk, is_certain: bool) -> bool:
    """Return whether all are cleared. Without a cure, nothing shows that a kernel explains the symptom."""
    changed = (unit for unit in walk.outcomes if not unit.survivor and unit.kernels)
    judged = [_judge_strictly(walk, unit, is_certain) for unit in changed]
    if faults := [fault for fault, _ in judged if fault]:
        worst = max(faults, key=_error_ratio)
        worst.ruling.confirmed = False
        walk.blame(worst)
    return all(cleared for _, cleared in judged)


def _error_ratio(fault: Fault) -> float:
    proof = fault.ruling.proof
    if proof is None or proof.ops_error is None:
        return 0.0
    return proof.kernel_error / proof.ops_error if proof.kernel_error and proof.ops_error else math.inf


def _blame_what_cures(walk: Walk, kernels: set[int], is_certain: bool) -> bool:
    """Return whether all of the kernels are as accurate as their ops."""
    curing = [unit for unit in walk.outcomes if not unit.name and unit.kernels[-1] in kernels]
    blamed = {unit for fault in walk.faults for unit in fault.units}
    overwrites = any(fault.kind == "overwrite" for fault in walk.faults)  # which many replacements cure
    all_cleared, alone = True, is_certain and len(curing) <= MAX_BY_CURE_ALONE and not overwrites
    for unit in curing:
        members = [*walk.value_map.chain(unit, {}), unit]
        if blamed.intersection(members):
            continue
        fault, cleared = _judge_strictly(walk, unit, is_certain)
        all_cleared &= cleared
        # A kernel that is as accurate as its ops cures only because other rounding errors take its place.
        # But inside a loop, the recording holds only the last iteration.
        if fault is None and alone and (not cleared or "/" in unit.block):
            cut = Cut(walk.outcomes[unit].ops)
            fault = Fault(members, Ruling("wrong", confirmed=True), cut, None, "", "cure", _CURE_ALONE)
        if fault is not None:
            walk.blame(fault)
    if any(unit in curing for fault in walk.faults for unit in fault.units):
        for fault in list(walk.faults):
            if fault.kind == "value" and all(unit.survivor and unit not in curing for unit in fault.units):
                walk.withdraw(fault, _NOT_THE_CAUSE)
    return all_cleared


def _judge_strictly(walk: Walk, unit: Unit, is_certain: bool) -> tuple[Fault | None, bool]:
    """Return the fault if there is one, and whether every output was shown to be as good as its ops'."""
    value_map, strict = walk.value_map, walk.judge.strict(ranks=is_certain)
    attempt, cleared = value_map.prepare(unit), bool(value_map.recorded(unit))
    # The walk is over, so the kernel's own outputs are among the known values. They must not feed its ops.
    own = {known for value in unit.outputs for known in value_map.readings.get(value, ())}
    before = {known: tensor for known, tensor in value_map.known.items() if known not in own}
    # A value without a counterpart is judged together with its reader.
    paired = [value for value in value_map.recorded(unit) if value not in value_map.unpaired]
    for value in paired:
        rulings = []
        for base_value, tensor in value_map.readings.get(value, {}).items():
            cut = value_map.cutter.cut([base_value], attempt.own, attempt.inside, before)
            rulings.append((strict.rule(cut, base_value, tensor), cut, Pair(value, base_value)))
            if not cut.obstacle and _is_as_accurate(rulings[-1][0]):
                break
        else:
            cleared = False
            if rulings and all(ruling.confirmed and ruling.proof for ruling, _, _ in rulings):
                _, cut, pair = rulings[0]
                note = _INEXACT if _passes_the_tolerance(walk, cut, pair) else ""
                return Fault([*attempt.chain, unit], *rulings[0], note, "cure"), False
    return None, cleared


def _passes_the_tolerance(walk: Walk, cut: Cut, pair: Pair) -> bool:
    """The walk also passes over a kernel that is plainly wrong, if it reads another wrong kernel's output."""
    assert pair.base_value is not None
    tensor = walk.value_map.readings[pair.value][pair.base_value]
    return walk.judge.rule(cut, pair.base_value, tensor).status == "agrees"


def _is_as_accurate(ruling: Ruling) -> bool:
    """Without a tolerance, a kernel also differs from its ops if it is the more accurate of the two."""
    proof = ruling.proof
    if proof is None or proof.ops_error is None or proof.kernel_error is None:
        return ruling.status == "agrees"
    return proof.kernel_error <= proof.ops_error
