"""Sum up what the processes of a run saw when they checked each call against the uncompiled program."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from cinnbisect.model.comparison import Tolerance
from cinnbisect.model.watch import CurvePoint, Symptom, Watch

_COUNTS = ("calls", "unchanged", "watched", "rounded", "amplified")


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
    return dataclasses.replace(
        shortest,
        **counts,
        largest_rounding=max(watch.largest_rounding for watch in watches),
        unwatched=dict(sum((Counter(watch.unwatched) for watch in watches), Counter())),
        undecided=next((watch.undecided for watch in watches if watch.undecided), ""),
        curve=[worst[step] for step in sorted(worst)],
    )


def first_symptom(symptoms: Sequence[Symptom], tolerance: Tolerance) -> Symptom | None:
    """``diff`` may be given a looser ``--rtol`` than the recording had, which then passes a symptom."""

    def passes(symptom: Symptom) -> bool:
        if symptom.output is None or symptom.others or tolerance.rtol is None or tolerance.atol is not None:
            return False
        return symptom.output.error <= tolerance.rtol

    return min(
        (symptom for symptom in symptoms if not passes(symptom)),
        key=lambda symptom: (symptom.step, symptom.phase == "backward", symptom.rank),
        default=None,
    )
