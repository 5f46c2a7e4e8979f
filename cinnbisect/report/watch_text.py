"""In words: a result's symptom, and what a match does and does not cover."""

from __future__ import annotations

from cinnbisect.model.graph import describe_label
from cinnbisect.model.result import Result
from cinnbisect.model.watch import Symptom, Watch
from cinnbisect.report.wording import difference, plural

Rows = list[tuple[str, str]]


def symptom_line(symptom: Symptom, result: Result) -> str:
    rank = f" on rank {symptom.rank}" if len(result.ranks) > 1 else ""
    call = f", call {symptom.turn + 1}" if symptom.turn else ""
    return (
        f"{describe_label(symptom.result)} of {symptom.program} is wrong at step {symptom.step}{call}{rank}"
    )


def symptom_rows(symptom: Symptom) -> Rows:
    change = difference(symptom.output) if symptom.output else "the call wrote to it"
    others = f"; {plural(symptom.others, 'more result')} of the call too" if symptom.others else ""
    return [("change", change + others)]


def coverage_rows(result: Result) -> Rows:
    """Say what a match stands for."""
    watch, changed = result.watch, result.coverage.changed
    rows = []
    if watch is not None and watch.calls and watch.calls == watch.unchanged:
        rows.append(
            ("changed", "nothing: the compiler left every program as it was, so this tests none of it")
        )
    elif changed is not None:
        how = f"the compiler made or changed {changed:,} of {plural(result.coverage.groups, 'group')}"
        rows.append(("changed", how))
    if watch is not None and watch.watched:
        rows.append(("watched", _watched(watch)))
    if result.other.command and result.other.ending in ("finished", "stopped"):
        stopped = "was stopped after these steps; --watch all lets it run to its end"
        ending = "ran to its end" if result.other.ending == "finished" else stopped
        rows.append(("script", ending if watch else ending.partition(";")[0]))
    if watch is not None and watch.rounded:
        rows.append(("drift", _drift(watch)))
    return rows


def _watched(watch: Watch) -> str:
    steps = ",".join(str(first) if first == last else f"{first}-{last}" for first, last in watch.steps)
    one = len(watch.steps) == 1 and watch.steps[0][0] == watch.steps[0][1]
    parts = [f"in step{'' if one else 's'} {steps}"] if steps else []
    if watch.sampled_steps:
        parts.append(f"in a sample of {plural(watch.sampled_steps, 'earlier step')}")
    compiled = plural(max(watch.calls - watch.unchanged, watch.watched), "compiled call")
    return f"the results of {watch.watched:,} of {compiled} agree, {' and '.join(parts)}"


def _drift(watch: Watch) -> str:
    amplified = f", which the program itself amplifies in {watch.amplified:,}" if watch.amplified else ""
    return (
        f"{plural(watch.rounded, 'call')} differ{'s' if watch.rounded == 1 else ''} by rounding, at most "
        f"{watch.largest_rounding:.1g}{amplified}. Each step builds on the last, so two loss curves can part "
        "with no fault"
    )
