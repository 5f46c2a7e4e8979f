"""Choose the calls to watch on the way to a late step. They are a sample, since the user is waiting."""

from __future__ import annotations

import math
from collections import deque

import numpy as np

from ..common.agreement import numbers
from ..common.labels import INPUT
from .execution import Tensors, read_all

THINNING = 1.5  # each sampled step is this much later than the last: 15 of the first 500
JUMP = 2  # an output this much larger or smaller than in any recent call is checked at once
RECENT_CALLS = 20


class Schedule:
    def __init__(self) -> None:
        self._shapes: set[object] = set()
        self._sizes: dict[object, deque[float]] = {}
        self._sampled_step, self._next_sample = -1, 0

    def wants(self, step: int, program: object, inputs: Tensors) -> bool:
        if step >= self._next_sample:
            self._sampled_step, self._next_sample = step, max(step + 1, math.ceil(step * THINNING))
        shapes = program, *(tuple(t.shape) for label, t in inputs.items() if label.startswith(INPUT))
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
