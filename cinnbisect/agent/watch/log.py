"""What the watch saw, in the terms of ``cinnbisect.model.watch.WatchLog``."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np

from ..pir.graph import Json
from ..pir.ir import Copy
from .differences import numbers

MAX_POINTS = 2000  # of the curve; past this, neighbours are merged


class WatchLog:
    def __init__(self) -> None:
        self.calls = self.unchanged = self.watched = self.rounded = self.amplified = 0
        self.sampled_steps: set[int] = set()
        self.unwatched: Counter[str] = Counter()  # calls, by reason
        self.undecided = ""
        self.symptom: Json | None = None
        self.overwrites: list[Json] = []
        self._steps: list[list[int]] = []  # the ranges in which every call was watched
        self._largest = 0.0
        self._curve: list[Json] = []

    def add_call(self, step: int, sampled: bool) -> None:
        self.watched += 1
        if sampled:
            self.sampled_steps.add(step)
        elif self._steps and self._steps[-1][1] >= step - 1:
            self._steps[-1][1] = step
        else:
            self._steps.append([step, step])

    def add_rounding(self, error: float) -> None:
        self._largest = max(self._largest, min(error, 1e308))

    def add_point(self, step: int, error: float, outputs: tuple[Copy, Copy] | None) -> None:
        """Keep each step's largest error, and the mean of the first output as expected and as it came."""
        if not self._curve or self._curve[-1]["step"] != step:
            if len(self._curve) == MAX_POINTS:
                pairs = zip(self._curve[::2], self._curve[1::2])
                self._curve = [max(pair, key=lambda point: point["error"]) for pair in pairs]
            self._curve.append({"step": step, "error": -1.0})
        point = self._curve[-1]
        if outputs is not None and (error >= point["error"] or "expected" not in point):
            point["expected"], point["actual"] = map(_mean, outputs)
        point["error"] = max(point["error"], min(error, 1e308))

    def as_json(self) -> Json:
        return {
            "calls": self.calls,
            "unchanged": self.unchanged,
            "watched": self.watched,
            "rounded": self.rounded,
            "amplified": self.amplified,
            "largest_rounding": self._largest,
            "steps": self._steps,
            "sampled_steps": len(self.sampled_steps),
            "unwatched": self.unwatched,
            "undecided": self.undecided,
            "curve": self._curve,
            "symptom": self.symptom,
            "overwrites": self.overwrites,
        }


def _mean(copy: Copy) -> float | None:
    with np.errstate(all="ignore"):
        mean = float(numbers(copy).real.sum(dtype=np.float64)) / max(copy[0].size, 1)
    return mean if math.isfinite(mean) else None
