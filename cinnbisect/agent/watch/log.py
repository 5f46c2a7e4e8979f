"""Keep the ledger of one process."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..common.agreement import Copy, numbers
from ..common.watch import CurvePoint, WatchFile

MAX_POINTS = 2000  # of the curve; past this, neighbours are merged


@dataclass
class WatchLog(WatchFile):
    def add_call(self, step: int, sampled: bool) -> None:
        self.watched += 1
        if sampled:
            self.sampled_steps += not self.curve or self.curve[-1].step != step
        elif self.steps and self.steps[-1][1] >= step - 1:
            self.steps[-1] = self.steps[-1][0], max(step, self.steps[-1][1])
        else:
            self.steps.append((step, step))

    def cover(self, calls: int = 1) -> None:
        self.covered = (self.covered or 0) + calls

    def skip(self, reason: str, calls: int = 1) -> None:
        self.unwatched[reason] = self.unwatched.get(reason, 0) + calls
        if not self.unwatched[reason]:
            del self.unwatched[reason]

    def add_rounding(self, error: float) -> None:
        self.largest_rounding = max(self.largest_rounding, min(error, 1e308))

    def add_point(self, step: int, error: float, outputs: tuple[Copy, Copy] | None) -> None:
        """Keep each step's largest error, and the mean of the first output as expected and as it came."""
        if not self.curve or self.curve[-1].step != step:
            if len(self.curve) == MAX_POINTS:
                pairs = zip(self.curve[::2], self.curve[1::2])
                self.curve = [max(pair, key=lambda point: point.error) for pair in pairs]
            self.curve.append(CurvePoint(step, 0.0))
        point = self.curve[-1]
        if outputs is not None and (error >= point.error or point.expected is None):
            point.expected, point.actual = map(_mean, outputs)
        point.error = max(point.error, min(error, 1e308))


def _mean(copy: Copy) -> float | None:
    with np.errstate(all="ignore"):
        mean = float(numbers(copy).real.sum(dtype=np.float64)) / max(copy[0].size, 1)
    return mean if math.isfinite(mean) else None
