"""Compare two runs, whatever their source, call by call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping

from cinnbisect.agent.common.compare import Comparison, Tolerance
from cinnbisect.agent.common.labels import describe_label
from cinnbisect.analysis.align.calls import CallPair, pair_calls
from cinnbisect.analysis.cure import plan_cure
from cinnbisect.analysis.findings import Collector
from cinnbisect.analysis.ledger import first_symptom
from cinnbisect.analysis.verdict import (
    Assessment,
    conclude,
    has_crashed,
)
from cinnbisect.analysis.walk.blame import BlamingWalk
from cinnbisect.analysis.walk.body_walk import BodyWalk
from cinnbisect.analysis.walk.follow_symptom import follow_symptom
from cinnbisect.analysis.walk.judge import Judge, Replayer
from cinnbisect.analysis.walk.overwrites import account_for_overwrites
from cinnbisect.analysis.walk.value_map import ValueMap
from cinnbisect.analysis.walk.walk import Walk
from cinnbisect.model.reasons import Code, Reason
from cinnbisect.model.result import Result
from cinnbisect.model.run import Call, Run, RunInfo
from cinnbisect.model.tensor import Tensor

# A call whose results are right needs no more proof. Replay pairs its inner values only if they have fewer
# elements than this, since that takes several times as long as the call did.
REPLAYED_ELEMENTS = 1 << 23


def _blaming_walk(pair: CallPair, value_map: ValueMap) -> Walk:
    program, watched = pair.programs.other, pair.call.watched and pair.call.symptom is None
    value_map.frugal = (
        watched and sum(tensor.size for tensor in pair.call.tensors.values()) > REPLAYED_ELEMENTS
    )
    value_map.has_symptom = pair.call.symptom is not None and not pair.call.symptom.within_tolerance
    search = BodyWalk(value_map, watched, program) if program.bodies else BlamingWalk(value_map, watched)
    search.run()
    if pair.base_index is None and pair.programs.base.ops is pair.programs.other.kernels:
        search.set_aside(
            list(search.outcomes),
            "unchecked",
            Reason(Code.NOT_RECORDED, "the base run never ran this program"),
        )
    return search


def diff_runs(
    base: Run, other: Run, tolerance: Tolerance | None = None, replayer: Replayer | None = None
) -> Result:
    return conclude(walk_runs(base, other, tolerance, replayer))


def walk_runs(
    base: Run,
    other: Run,
    tolerance: Tolerance | None = None,
    replayer: Replayer | None = None,
    walker: Callable[[CallPair, ValueMap], Walk] = _blaming_walk,
    compared: Mapping[tuple[Tensor, Tensor], Comparison] | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Assessment:
    """Find the groups of ``other`` that make an error. Without a replayer, no finding is confirmed.

    ``compared`` holds the comparisons that the caller has made already, by the base's tensor and the other's.
    """
    tolerance = tolerance or Tolerance()
    pairs, missed = pair_calls(base, other)
    if steps := [found.step for found in other.symptoms if not found.within_tolerance]:
        missed = [call for call in missed if call.step < min(steps)]  # a large model is recorded no further
    collector = Collector()
    fed: list[tuple[int, str]] = []
    turns: Counter[tuple[int, int, int]] = Counter()
    symptom, cure, is_rounding = first_symptom(other.symptoms, tolerance), None, False
    for number, pair in enumerate(pairs):
        progress(f"comparing call {number + 1} of {len(pairs)}")
        programs, call = pair.programs, pair.call
        judge = Judge(programs.base, pair.base_values, tolerance, replayer)
        judge.remember(compared or {})
        walk = walker(
            pair, ValueMap(programs.alignment, programs.cutter, call.tensors, judge, programs.learned)
        )
        _account_for_overwrites(walk, pair, base)
        if symptom is not None and call.symptom is symptom:
            is_rounding = follow_symptom(walk, symptom, call.cure)
            # Under `prim` the groups stand for ops of another program, which the agent cannot put in.
            cure = plan_cure(walk) if programs.alignment.ops is programs.other.ops else None
        turn = turns[call.rank, call.process, call.step]
        turns[call.rank, call.process, call.step] += 1
        collector.add(pair, turn, walk)
        if turn == 0 and not fed:
            fed = _different_data(pair, judge)
    findings = collector.findings()
    seen = Assessment(base.info, other.info, tolerance, collector.groups, findings, runs=(base, other))
    seen.steps, seen.ranks = sorted({c.step for c in other.calls}), sorted({c.rank for c in other.calls})
    seen.unchecked, seen.changed = collector.unchecked(), collector.changed
    seen.symptom, seen.cure, seen.symptom_is_rounding = symptom, cure, is_rounding and not findings
    seen.knew_the_cure = any(call.cure for call in other.calls)
    for text in (*_gaps(base.info, other.info, pairs, missed), *collector.doubts()):
        seen.rule_out_match(text)
    seen.notices = [text for step, text in fed if not findings or findings[0].step >= step]
    if not (has_crashed(other.info) or other.symptoms):
        seen.notices += _unpaired(pairs, missed, base.info)
    if any(call.overwrites for call in base.calls):
        seen.notices.append(
            "a kernel overwrites a live value in the base run too, which is a fault of to_static and not of "
            "the compiler. --profile static compares with eager mode (untried)"
        )
    return seen


def _account_for_overwrites(walk: Walk, pair: CallPair, base: Run) -> None:
    """A value that gets overwritten without the compiler too is not the compiler's fault."""
    if overwrites := pair.call.overwrites:
        in_base = {e.value for c in base.calls if c.program is pair.programs.base for e in c.overwrites}
        own = [
            entry
            for entry in overwrites
            if entry.step == pair.call.step
            and in_base.isdisjoint(walk.value_map.readings.get(entry.value, ()))
        ]
        account_for_overwrites(walk, overwrites, own)


def _different_data(pair: CallPair, judge: Judge) -> list[tuple[int, str]]:
    """Look at the first call of a step, whose inputs no compiled code has touched."""
    alignment, call = pair.programs.alignment, pair.call
    watched = ("input:", "param:") if call.step == 0 else ("input:",)
    for label, value in alignment.kernels.inputs.items():
        if label.startswith(watched) and value in call.tensors and value in alignment.inputs:
            seen = judge.against_base(alignment.inputs[value], call.tensors[value])
            if seen is not None and not seen.agrees:
                text = f"the runs were fed different data ({describe_label(label)} at step {call.step})"
                if judge.can_replay:
                    text += ", so each group was judged by replay"
                elif judge.program.replay is not None:
                    text += ", so judging it needs replay"
                return [(call.step, text)]
    return []


def _was_asked_for(info: RunInfo, step: int) -> bool:
    return not info.steps or any(first <= step <= last for first, last in info.steps)


def _unpaired(pairs: list[CallPair], missed: list[Call], base: RunInfo) -> list[str]:
    """A call that was recorded for its symptom is expected to be alone."""
    notices, usual = [], (p for p in pairs if not (p.call.rerun or p.call.symptom or base.ended_early))
    if alone := [p.call for p in usual if p.base_index is None and _was_asked_for(base, p.call.step)]:
        notices.append(f"{len(alone)} calls were not made by the base run; the first is {_place(alone[0])}")
    if missed:
        notices.append(
            f"{len(missed)} calls were made by the base run alone; the first is {_place(missed[0])}"
        )
    return notices


def _place(call: Call) -> str:
    return f"{call.program.name} at step {call.step} on rank {call.rank}"


def _gaps(base: RunInfo, other: RunInfo, pairs: list[CallPair], missed: list[Call]) -> list[str]:
    """Say which calls were not compared although they should have been."""
    if not pairs:
        return [other.detail or "nothing was compiled"]
    if all(pair.base_index is None for pair in pairs):
        return [base.detail or "the runs have no program in common; were they made by the same script?"]
    # Other data may lead a step through other programs, and a run may have been asked for other steps.
    detours = {
        (p.call.rank, p.call.process, p.call.step) for p in pairs if p.base_index is None and not p.call.rerun
    }
    for call in missed:
        if _was_asked_for(other, call.step) and (call.rank, call.process, call.step) not in detours:
            return [
                f"the compiled run lacks the call of {_place(call)}. See in its log.txt what it did instead"
            ]
    return []
