"""Account for every compiled call. What is left over stands in the way of a match."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.agent.common.error_text import is_lack_of_memory
from cinnbisect.agent.common.watch import ALL_NAN, CurvePoint, Symptom, Watch
from cinnbisect.analysis.unit_tests import judge_tests
from cinnbisect.analysis.verdict import Assessment
from cinnbisect.model.run import Run, RunInfo

_COUNTS = ("calls", "unchanged", "watched", "repeated", "rounded", "amplified")
_BY_HAND = "Compare the script's losses with and without the compiler by hand"
_SMALLER_BATCH = "The uncompiled program runs beside the script's call, so give the script a smaller batch"


def account(seen: Assessment, base: Run, other: Run, base_is_eager: bool) -> None:
    """Add what the watches saw to the walk of two runs. Every kind of comparison of runs ends here."""
    seen.watch, seen.eager_watch = merged_watch(other.watches), merged_watch(other.eager_watches)
    _choose_symptom(seen, other)
    if other.info.late_step is not None:
        raised = (
            seen.symptom is not None and bool(seen.symptom.error) and seen.symptom.error in other.info.detail
        )
        other.info.excuse = "" if raised else other.info.excuse  # the reference has run that very call
    compare_endings(base.info, other.info)
    # The watch compares within one process, so it knows nothing of another build of Paddle.
    one_build = base.info.is_same_build(other.info)
    if base_is_eager and seen.eager_watch is not None:
        seen.watched_calls = set(range(len(other.calls)))
    elif seen.watch is not None and one_build:
        seen.watched_calls = {index for index, call in enumerate(other.calls) if call.watched}
    undecided = (watch.undecided for watch in (seen.watch, seen.eager_watch) if watch and watch.undecided)
    gaps = [f"{text}. {_SMALLER_BATCH if is_lack_of_memory(text) else _BY_HAND}" for text in undecided]
    if other.lacks_a_watch:
        gaps.append(
            "the compiled run has lost its watch.json, which held the verdict on its calls. Run it again"
        )
    if seen.watch is not None or not (base_is_eager and seen.eager_watch):
        by_groups = sum(
            not call.rerun and n not in seen.watched_calls and not call.is_function
            for n, call in enumerate(other.calls)
        )
        gaps.append(_uncovered(seen.watch if one_build else None, other.due_calls, by_groups))
    if seen.eager_watch is not None:
        due = seen.eager_watch.calls if seen.eager_watch.covered is not None else None
        gaps.append(_uncovered(seen.eager_watch, due, 0, " with eager mode"))
    if not other.info.bounded and other.info.ending == "stopped":
        gaps.append(_outlasted(other.info, seen.watch or seen.eager_watch if one_build else None))
    for text in filter(None, gaps):
        seen.rule_out_match(text)
    judge_tests(seen, other)


def _choose_symptom(seen: Assessment, other: Run) -> None:
    """A wrong kernel shows against eager mode too, so at one step the compiler's symptom comes first."""
    compiled = None if seen.symptom_is_rounding else first_symptom(other.symptoms, seen.tolerance)
    eager = first_symptom(other.eager_symptoms, seen.tolerance)
    certain = compiled is not None and (not compiled.within_tolerance or bool(seen.findings))
    is_first = eager is not None and not (
        certain and compiled is not None and _moment(compiled) <= _moment(eager)
    )
    seen.symptom = eager if is_first else compiled
    hidden = [found for found in (*other.symptoms, *other.eager_symptoms) if not found.within_tolerance]
    if hidden and seen.symptom is None:
        seen.rule_out_match(
            f"this --rtol passes the difference at step {hidden[0].step}, but the recording stopped "
            "watching there. Record again with this --rtol"
        )


def _moment(symptom: Symptom) -> tuple[int, bool]:
    return symptom.step, symptom.phase == "backward"


def compiler_fails_first(run: Run) -> bool:
    """Say whether the compiler's watch saw a symptom, and none against eager mode came before it."""
    eager = min(map(_moment, run.eager_symptoms), default=None)
    certain = (_moment(found) for found in run.symptoms if not found.within_tolerance)
    return any(eager is None or moment <= eager for moment in certain)


def _uncovered(watch: Watch | None, due: int | None, by_groups: int, against: str = "") -> str:
    """``by_groups`` counts the calls that were recorded and not watched. Their groups answer for them."""
    reasons = Counter(watch.unwatched if watch else {})
    if due is None or (watch is not None and watch.covered is None):  # the run counted only what it left out
        left = reasons.total() - by_groups
    else:
        left = due - (watch.covered or 0 if watch else 0) - by_groups
    if left <= 0:
        return ""
    start = f"{left:,} call{' was' if left == 1 else 's were'} not compared{against}"
    if not reasons:
        return (
            f"{start}, since only the first calls of a program in each recorded step were recorded. "
            "Use `run` with one build of Paddle and the default base, which watches every call"
        )
    reason = reasons.most_common(1)[0][0]
    if reason.endswith(ALL_NAN):
        return f"{start}: {reason}. Give the model inputs on which it is finite"
    advice = (
        "a --profile whose base is not eager" if against else "--steps to compare some steps group by group"
    )
    return f"{start}: {reason}. Give {advice}"


def _outlasted(info: RunInfo, watch: Watch | None) -> str:
    last = max(watch.steps[-1][1] if watch and watch.steps else 0, info.last_step - 1)
    further = "--watch all to go on to its end, or --watch N" if watch else "--steps"
    return (
        f"nothing is wrong in steps 0-{last}, but the script was stopped before its end. "
        f"Give {further} to say how many steps are enough"
    )


def compare_endings(base: RunInfo, other: RunInfo, got_that_far: bool = False) -> None:
    """Settle a failure that came after the recorded steps, if the base run has been there too."""
    if (
        other.late_step is None
        or other.ending == "finished"
        or not (got_that_far or base.exit_status is not None)
    ):
        return
    if not base.has_failed:
        other.excuse = ""
    elif base.detail == other.detail:
        other.notices.append(f"the script fails without the compiler too: {other.detail}")
        other.ending, other.excuse, other.log_tail = "finished", "", ""
    else:
        other.excuse = f"the base run fails too, in another way: {base.detail}. Mend that first"


def merged_watch(watches: Sequence[Watch]) -> Watch | None:
    if not watches:
        return None
    # Ranks stop at different moments. The steps that are reported are those that all of them covered.
    busy = [watch for watch in watches if watch.watched] or watches
    shortest = min(busy, key=lambda watch: sum(last - first + 1 for first, last in watch.steps))
    worst: dict[int, CurvePoint] = {}
    for point in sorted((point for watch in watches for point in watch.curve), key=lambda point: point.error):
        worst[point.step] = point
    counts: dict[str, Any] = {name: sum(getattr(watch, name) for watch in watches) for name in _COUNTS}
    covered = [watch.covered for watch in watches if watch.covered is not None]
    return dataclasses.replace(
        shortest,
        **counts,
        covered=sum(covered) if covered else None,
        largest_rounding=max(watch.largest_rounding for watch in watches),
        unwatched=dict(sum((Counter(watch.unwatched) for watch in watches), Counter())),
        undecided=next((watch.undecided for watch in watches if watch.undecided), ""),
        eager_error=next((watch.eager_error for watch in watches if watch.eager_error), ""),
        curve=[worst[step] for step in sorted(worst)],
    )


def first_symptom(symptoms: Sequence[Symptom], tolerance: Tolerance) -> Symptom | None:
    """``diff`` may be given a looser ``--rtol`` than the recording had, which then passes a symptom."""

    def passes(symptom: Symptom) -> bool:
        if symptom.output is None or tolerance.rtol is None or tolerance.atol is not None:
            return False
        return (symptom.within_tolerance or not symptom.others) and symptom.output.error <= tolerance.rtol

    def order(symptom: Symptom) -> tuple[bool, int, bool, int]:
        return symptom.within_tolerance, symptom.step, symptom.phase == "backward", symptom.rank

    return min((symptom for symptom in symptoms if not passes(symptom)), key=order, default=None)
