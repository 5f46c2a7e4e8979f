"""When two rows of NaN/Inf logs agree.

It is the comparator's rule, on the three numbers that a row has: the maximum, the minimum and the
mean. A log has no RMS, so the larger extreme sets the scale.
"""

from __future__ import annotations

import math
import statistics
from collections import deque

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.formats.foreign.nan_log import LogRow
from cinnbisect.numerics.compare import DEFAULT_RTOL

AGREES, NOISE, BASE_ONLY, OTHER_ONLY = "agrees", "noise", "base only", "other only"
NAN, OVERFLOW, DEPARTS = WRONG = "nan", "overflow", "departs"

_PRINTED = 2e-6  # the tolerance until a dtype is known: a log prints seven digits
_LARGEST = {"float16": 65504.0, "bfloat16": 3.389532e38, "float32": 3.402824e38}
# The loss scale also shows in ops without `_grad` in their name, such as the sums of gradients. A row
# may be scaled if it comes within this many rows of one that was.
_BACKWARD_ROWS = 64
# Where a sum is exactly zero, rounding leaves about 1e-7 of its terms in float32. A row below this share
# of the rows before it is taken for such a remainder. Half precision gets its default `rtol`.
_REMAINDER_SHARE = {"float16": 1e-2, "bfloat16": 3.2e-2, "float32": 1e-5}
_FLOAT64_REMAINDER_SHARE = 1e-12
_RECENT_ROWS = 9  # their median stands for the size of the terms, so that a few odd rows do not decide it
# Rounding can move a value onto zero or off it, as before a ReLU. So the counts of zeros may differ by
# a few elements, plus a share of the tensor.
_ZEROS_SLACK, _ZEROS_SHARE = 2, 0.1


def magnitude(row: LogRow) -> float:
    return row.max if row.max > -row.min else -row.min


class RowRules:
    """Judges one worker's rows in order. It has state, since the rows before a row set its tolerance."""

    def __init__(self, tolerance: Tolerance, loss_scale: float) -> None:
        self._fixed, self._atol, self._loss_scale = tolerance.rtol is not None, tolerance.atol, loss_scale
        self.rtol = _PRINTED if tolerance.rtol is None else tolerance.rtol
        self.dtypes: set[str] = set()
        self._backward_until = -1
        self._recent: deque[LogRow] = deque(maxlen=_RECENT_ROWS)
        self._shared: set[tuple[int, int, int]] = set()  # the non-finite tensors that both logs have

    def note_dtype(self, dtype: str) -> None:
        """Widen ``rtol`` for all later rows: a float32 op that reads a float16 result is no more exact."""
        self.dtypes.add(dtype)
        if not self._fixed:
            self.rtol = max(self.rtol, DEFAULT_RTOL.get(dtype, DEFAULT_RTOL["float32"]))

    def factor(self, base: LogRow, other: LogRow) -> float:
        """Return what the base's numbers are multiplied by: the loss scale, or 1."""
        header, scale = other.header, self._loss_scale
        if scale == 1 or header.gradient:
            return scale
        # The loss itself is scaled, and a gradient is scaled until the optimizer has undone that.
        if other.position <= self._backward_until or header.numel == 1 or "grad" in header.name.lower():
            size = magnitude(base)
            if abs(magnitude(other) - size * scale) * min(1 / scale, 1) < abs(magnitude(other) - size):
                return scale
        return 1.0

    def distance(self, base: LogRow, other: LogRow) -> float:
        """Return the largest difference, as a share of what is allowed. Up to 1 the rows agree."""
        if base.nan != other.nan or base.inf != other.inf:
            return math.inf
        factor = 1.0 if self._loss_scale == 1 else self.factor(base, other)
        high, low, mean = base.max * factor, base.min * factor, base.mean * factor
        size = high if high > -low else -low
        if self._atol is None and size > 0 and self.rtol:
            first = abs(other.max - high) / (size + abs(high))
            second = abs(other.min - low) / (size + abs(low))
            third = abs(other.mean - mean) / (size + abs(mean))
            if first + second + third < math.inf:  # all is finite
                return max(first, second, third) / self.rtol
        return self._careful_distance((high, low, mean), (other.max, other.min, other.mean))

    def _careful_distance(self, base: tuple[float, ...], other: tuple[float, ...]) -> float:
        size = max((abs(number) for number in base if math.isfinite(number)), default=0.0)
        atol, largest = self.rtol * size if self._atol is None else self._atol, 0.0
        for wanted, found in zip(base, other):
            if wanted == found or (math.isnan(wanted) and math.isnan(found)):
                continue
            allowed = atol + self.rtol * abs(wanted)
            if not (math.isfinite(wanted) and math.isfinite(found) and allowed):
                return math.inf
            largest = max(largest, abs(found - wanted) / allowed)
        return largest

    def judge(self, base: LogRow, other: LogRow, distance: float) -> str:
        if distance <= 1 and (base.zero_text == other.zero_text or self._zeros_agree(base, other)):
            status = AGREES
            if other.nan or other.inf:
                self._shared.add((other.header.numel, other.nan, other.inf))
        elif other.nan > base.nan:
            status = NAN
        elif other.inf > base.inf or self._is_beyond_range(base, other):
            status = OVERFLOW
        else:
            status = NOISE if self._is_noise(base, other) else DEPARTS
        if self._loss_scale != 1 and self.factor(base, other) != 1:
            self._backward_until = other.position + _BACKWARD_ROWS
        self._recent.append(base)
        return status

    def judge_unpaired(self, row: LogRow, in_base: bool) -> str:
        """Judge a row without a counterpart. It can be wrong only by holding a NaN or an infinity."""
        if not (row.nan or row.inf) or (row.header.numel, row.nan, row.inf) in self._shared:
            return BASE_ONLY if in_base else OTHER_ONLY
        # A row that only the base has may just mean that the other run ended sooner. But a cast that
        # overflows in the base alone is a real difference.
        if in_base:
            return DEPARTS if row.header.is_cast else BASE_ONLY
        return NAN if row.nan else OVERFLOW

    def only_passes_on(self, row: LogRow, in_base: bool) -> bool:
        """Say whether a row needs no counterpart, because it hands a value on to rows that are compared.

        That is a cast, a copy, an in-place op's second line, or the loss scaling that the user declared.
        """
        scales = row.header.scales and self._loss_scale != 1 and not in_base
        return row.header.is_cast or row.repeats or scales

    def _is_beyond_range(self, base: LogRow, other: LogRow) -> bool:
        largest = _LARGEST.get(other.header.dtype, math.inf)
        return largest < magnitude(base) * self.factor(base, other) < math.inf

    def _zeros_agree(self, base: LogRow, other: LogRow) -> bool:
        """Half precision flushes small values to zero, so zeros are counted only in runs without it."""
        if self.rtol > DEFAULT_RTOL["float32"] or not (base.zero_text and other.zero_text):
            return True
        gap = abs(int(base.zero_text) - int(other.zero_text))
        return gap <= _ZEROS_SLACK + _ZEROS_SHARE * base.header.numel

    def _is_noise(self, base: LogRow, other: LogRow) -> bool:
        """Say whether both rows are only the rounding error of a sum that is exactly zero.

        The gradient of the bias of attention's keys is such a sum.
        """
        if self._atol is not None or base.nan or base.inf or not self._recent:
            return False
        if not (base.min < 0 < base.max or base.header.numel == 1):
            return False
        share = _REMAINDER_SHARE.get(base.header.dtype, _FLOAT64_REMAINDER_SHARE)
        if magnitude(base) > share * max(magnitude(self._recent[0]), magnitude(self._recent[-1])):
            return False
        around = statistics.median_low(map(magnitude, self._recent))
        found = magnitude(other) / self.factor(base, other)
        return magnitude(base) <= share * around < math.inf and found <= self.rtol * around
