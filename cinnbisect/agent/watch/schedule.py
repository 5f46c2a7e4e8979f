"""Choose the calls to watch.

Every call is watched in the recorded steps, and after the last of them for as long as was asked. The
steps on the way to a late one are only sampled, since the user is waiting for that one.
"""

from __future__ import annotations

import math
import time
from collections import deque

import numpy as np

from ..common.settings import Settings
from .differences import numbers
from .execution import Tensors, read_all

THINNING = 1.5  # each sampled step is this much later than the last: 15 of the first 500
JUMP = 2  # an output this much larger or smaller than in any recent call is checked at once
RECENT_CALLS = 20


class Schedule:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._shapes: set[object] = set()
        self._sizes: dict[object, deque[float]] = {}
        self._sampled_step, self._next_sample = -1, 0
        self._deadline: float | None = None

    def is_sampled(self, step: int) -> bool:
        """Say whether a step is one of those of which not every call is watched."""
        return step < self._settings.last_step and not self._settings.records(step)

    def wants(self, step: int, program: object, inputs: Tensors) -> bool:
        if not self.is_sampled(step):
            return True
        if step >= self._next_sample:
            self._sampled_step, self._next_sample = step, max(step + 1, math.ceil(step * THINNING))
        shapes = program, *(tuple(t.shape) for label, t in inputs.items() if label.startswith("input:"))
        is_new = shapes not in self._shapes
        self._shapes.add(shapes)
        return is_new or step == self._sampled_step

    def jumps(self, program: object, outputs: Tensors) -> bool:
        """Say whether an output has just turned NaN, or left the range of its recent sizes."""
        jumped = False
        for label, copy in read_all(outputs).items():
            recent = self._sizes.setdefault((program, label), deque(maxlen=RECENT_CALLS))
            with np.errstate(all="ignore"):
                size = float(np.abs(numbers(copy)).sum(dtype=np.float64)) / max(copy[0].size, 1)
            if recent and math.isfinite(recent[-1]):
                jumped |= not min(recent) / JUMP <= size <= max(recent) * JUMP
            recent.append(size)
        return jumped

    def goes_on(self, step: int) -> bool:
        """Say whether to watch a step that comes after the last recorded one."""
        if self._deadline is None:
            self._deadline = time.monotonic() + self._settings.watch_seconds
        asked = step <= self._settings.last_step + self._settings.watch_steps
        return asked and time.monotonic() < self._deadline
