"""Compare two runs, whatever their source, and give the verdict."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from cinnbisect.analysis.align.calls import CallPair, pair_calls
from cinnbisect.analysis.findings import Tally
from cinnbisect.analysis.walk.blame import DOUBTFUL, Search
from cinnbisect.analysis.walk.judge import UNEXPLAINED, Judge, Replayer
from cinnbisect.analysis.walk.value_map import Ledger
from cinnbisect.analysis.walk.walk import Walk
from cinnbisect.model.result import Coverage, Result, Tolerance, Verdict
from cinnbisect.model.run import Call, Run, RunInfo

# With most of a program unjudged, the absence of a finding says little.
MIN_COVERAGE = 0.5


def _search(pair: CallPair, ledger: Ledger) -> Walk:
    search = Search(ledger)
    search.run()
    if pair.base_index is None and pair.programs.base.ops is pair.programs.other.kernels:
        search.set_aside(list(search.outcomes), "unchecked", "the base run never ran this program")
    return search


def diff_runs(
    base: Run,
    other: Run,
    tolerance: Tolerance | None = None,
    replayer: Replayer | None = None,
    walker: Callable[[CallPair, Ledger], Walk] = _search,
) -> Result:
    """Find the groups of ``other`` that make an error. Without a replayer, no finding is confirmed."""
    tolerance = tolerance or Tolerance()
    pairs, missed = pair_calls(base, other)
    tally = Tally()
    fed: list[tuple[int, str]] = []
    turns: Counter[tuple[int, int, int]] = Counter()
    for pair in pairs:
        programs, call = pair.programs, pair.call
        judge = Judge(programs.base, pair.base_values, tolerance, replayer)
        walk = walker(
            pair, Ledger(programs.alignment, programs.cutter, call.tensors, judge, programs.learned)
        )
        turn = turns[call.rank, call.process, call.step]
        turns[call.rank, call.process, call.step] += 1
        tally.add(pair, turn, walk)
        if turn == 0 and not fed:
            fed = _different_data(pair, judge)
    findings = tally.findings()
    result = Result(
        verdict="match",
        profile=other.info.profile,
        findings=findings,
        coverage=tally.coverage(),
        base=base.info,
        other=other.info,
        tolerance=tolerance,
        steps=sorted({call.step for call in other.calls}),
        ranks=sorted({call.rank for call in other.calls}),
        groups=tally.groups,
    )
    result.verdict, result.reason = _verdict(result, pairs, missed)
    result.notices = list(other.info.notices)
    result.notices += [text for step, text in fed if not findings or findings[0].step >= step]
    if result.verdict != "crash":
        result.notices += _unpaired(pairs, missed)
    return result


def inconclusive(base: RunInfo, other: RunInfo, reason: str) -> Result:
    """Return the result for runs that were not compared at all."""
    coverage = Coverage()
    return Result(
        verdict="inconclusive",
        profile=other.profile,
        reason=reason,
        coverage=coverage,
        base=base,
        other=other,
    )


def _different_data(pair: CallPair, judge: Judge) -> list[tuple[int, str]]:
    """Look at the first call of a step, whose inputs no compiled code has touched."""
    alignment, call = pair.programs.alignment, pair.call
    watched = ("input:", "param:") if call.step == 0 else ("input:",)
    for label, value in alignment.kernels.inputs.items():
        if label.startswith(watched) and value in call.tensors and value in alignment.inputs:
            seen = judge.against_base(alignment.inputs[value], call.tensors[value])
            if seen is not None and not seen.agrees:
                how = "each group was judged by replay" if judge.can_replay else "judging it needs replay"
                what = label.replace("param:", "parameter ").replace(":", " ")
                return [
                    (call.step, f"the runs were fed different data ({what} at step {call.step}), so {how}")
                ]
    return []


def _unpaired(pairs: list[CallPair], missed: list[Call]) -> list[str]:
    notices = []
    if alone := [pair.call for pair in pairs if pair.base_index is None]:
        notices.append(f"{len(alone)} calls have no twin in the base run; the first is {_place(alone[0])}")
    if missed:
        notices.append(
            f"{len(missed)} calls were made by the base run alone; the first is {_place(missed[0])}"
        )
    return notices


def _place(call: Call) -> str:
    return f"{call.program.name} at step {call.step} on rank {call.rank}"


def why_unusable(base: RunInfo) -> str:
    """Say why a base run cannot serve as the reference, if it cannot."""
    return f"the base run failed: {base.detail}" if base.ending in ("failed", "timeout") else ""


def _verdict(result: Result, pairs: list[CallPair], missed: list[Call]) -> tuple[Verdict, str]:
    base, other = result.base, result.other
    if reason := why_unusable(base):
        return "inconclusive", reason
    if other.ending in ("failed", "timeout") and not other.excuse:
        return (
            ("crash", other.detail)
            if base.ending != "incomplete"
            else ("inconclusive", _incomplete("base", base))
        )
    if result.findings:
        return "mismatch", ""
    if other.excuse:
        return "inconclusive", f"the compiled run failed ({other.detail}), but {other.excuse}"
    for name, info in (("base", base), ("compiled", other)):
        if info.ending == "incomplete":
            return "inconclusive", _incomplete(name, info)
    if not pairs:
        return "inconclusive", other.detail or "nothing was compiled"
    if all(pair.base_index is None for pair in pairs):
        return (
            "inconclusive",
            base.detail or "the runs have no program in common; were they made by the same script?",
        )
    reason = _what_is_missing(result, pairs, missed)
    return ("inconclusive", reason) if reason else ("match", "")


def _what_is_missing(result: Result, pairs: list[CallPair], missed: list[Call]) -> str:
    """Say why the absence of a finding is not yet a match."""
    # Other data may lead a step through other programs, and a run may have been asked for other steps.
    detours = {(p.call.rank, p.call.process, p.call.step) for p in pairs if p.base_index is None}
    for call in missed:
        asked = not result.other.steps or any(
            first <= call.step <= last for first, last in result.other.steps
        )
        if asked and (call.rank, call.process, call.step) not in detours:
            return f"the compiled run lacks the call of {_place(call)}"
    for group in result.groups:
        for check in group.checks:
            # With no finding, a doubt that was passed on has no fault to account for it.
            if check.reason.startswith((UNEXPLAINED, DOUBTFUL)):
                return f"group {group.id} could not be judged at step {check.step}: {check.reason}"
    coverage = result.coverage
    if not coverage.checked or coverage.checked < MIN_COVERAGE * coverage.groups:
        reasons = Counter(entry.reason for entry in coverage.unchecked).most_common(1)
        why = f", mostly because {reasons[0][0]}" if reasons else ""
        return f"only {coverage.checked} of {coverage.groups} groups could be checked{why}"
    return ""


def _incomplete(name: str, info: RunInfo) -> str:
    return f"the {name} run is incomplete: {info.detail or 'its recording was killed'}"
