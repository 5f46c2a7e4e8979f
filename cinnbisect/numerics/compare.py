"""The one comparator. It streams both tensors, so its memory does not grow with their size.

The rule for single elements is in ``agent.common.agreement``, since the agent's watch applies it too.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from cinnbisect.agent.common import agreement, summary
from cinnbisect.agent.common.agreement import DEFAULT_RTOL as DEFAULT_RTOL
from cinnbisect.agent.common.agreement import off_elements as off_elements
from cinnbisect.agent.common.agreement import type_name as type_name
from cinnbisect.agent.common.agreement import widen as widen
from cinnbisect.model.comparison import Comparison, Element, Tolerance
from cinnbisect.model.tensor import CHUNK, Array, Tensor, UnkeptTensor, is_inexact

# The sum of a block's rounding errors stays within this many standard deviations.
SUMMARY_DEVIATIONS = 6


def rms_of(tensor: Tensor) -> float:
    """Return the root mean square of the finite elements."""
    if tensor.rms is None:
        tensor.rms = summary.rms([summary.norm(chunk) for chunk in tensor.chunks()])
    return tensor.rms


def scale_of(tensor: Tensor) -> float:
    """Return the size of a typical element: the RMS, leaving out an attention mask's huge entries."""
    if not is_inexact(tensor.dtype):
        return 0.0
    if tensor.scale is None:
        rms = rms_of(tensor)
        tensor.scale = agreement.unmasked_rms(tensor.chunks, rms) if tensor.stored else rms
    return tensor.scale


def limits(base: Tensor, tolerance: Tolerance) -> tuple[float, float]:
    """Return the ``rtol`` and ``atol`` that apply to a tensor."""
    return agreement.limits(base.dtype, scale_of(base), tolerance.rtol, tolerance.atol)


def compare(base: Tensor, other: Tensor, tolerance: Tolerance) -> Comparison:
    """Compare ``other`` with ``base``, whose magnitudes set the scale. Shapes are never broadcast."""
    dtype, shape = other.dtype, other.shape
    if isinstance(base, UnkeptTensor) and base.value is not None and base.value in other.compared:
        return _as_seen_in_memory(other.compared[base.value], tolerance)
    if (base.dtype, base.shape) != (dtype, shape):
        return Comparison(False, dtype, shape, None, type_name(base.dtype, base.shape), off=other.size)
    if base is other or (base.digest is not None and base.digest == other.digest) or not base.size:
        return Comparison(True, dtype, shape, 0.0, identical=True)
    if not (base.stored and other.stored):
        return _compare_summaries(base, other, tolerance)
    rtol, atol = limits(base, tolerance)
    totals = _Totals(rtol, atol, scale_of(base), tolerance.atol is None)
    # `strict` also runs both readers to their ends, where they check what they read.
    for number, (left, right) in enumerate(zip(base.chunks(), other.chunks(), strict=True)):
        totals.add(number * CHUNK, left, right)
    return totals.result(dtype, shape)


@dataclass
class _Totals:
    rtol: float
    atol: float
    scale: float
    atol_follows_rtol: bool
    off: int = 0
    needed: float = 0.0
    worst: tuple[float, int, str, str] = (-1.0, 0, "", "")  # badness, position, base, other
    max_abs: float = 0.0
    sum_abs: float = 0.0
    finite: int = 0
    specials: tuple[int, ...] = (0, 0, 0, 0)  # NaNs in the base and the other, then infinities

    def add(self, start: int, base: Array, other: Array) -> None:
        with np.errstate(all="ignore"):
            if not self._add_quickly(base, other):
                self._add_carefully(start, base, other)

    def _add_quickly(self, base: Array, other: Array) -> bool:
        """Take the usual chunk, which is finite and agrees, without widening it to float64."""
        if base.dtype.name in ("float16", "bfloat16"):
            base, other = base.astype(np.float32), other.astype(np.float32)
        if base.dtype.name not in ("float32", "float64") or not 1e-30 < self.scale < 1e30:
            return False
        gap = np.subtract(other, base)
        np.abs(gap, out=gap)
        largest = float(gap.max())
        if not largest < 1e30:
            return False
        ratios = self._ratios(gap, np.abs(base))
        needed = float(np.fmax.reduce(ratios, initial=0.0))
        if needed > 0.99 * self.rtol:  # near the limit, float32 arithmetic could decide wrongly
            return False
        self._count(needed, largest, float(np.einsum("i->", gap)), gap.size)  # a third of `sum`'s time
        return True

    def _ratios(self, gap: Array, sizes: Array) -> Array:
        """Return the ``rtol`` that each element needs, overwriting ``sizes``. Zero over zero is NaN."""
        if self.atol_follows_rtol:
            sizes += self.scale
            np.divide(gap, sizes, out=sizes)
        else:
            np.divide(gap - self.atol, sizes, out=sizes)
        return sizes

    def _add_carefully(self, start: int, base: Array, other: Array) -> None:
        off = off_elements(base, other, self.rtol, self.atol)
        left, right = widen(base), widen(other)
        finite = np.isfinite(left) & np.isfinite(right)
        gap = np.where(finite, np.abs(right - left), 0.0)
        if is_inexact(base.dtype.name):
            ratios = np.where(finite, self._ratios(gap, np.abs(left)), np.where(off, np.inf, 0.0))
        else:
            ratios = np.where(off, np.inf, 0.0)
        needed = float(np.fmax.reduce(ratios, initial=0.0))
        self._count(needed, float(gap.max()), float(gap.sum()), int(finite.sum()))
        if not finite.all():
            found = np.isnan(left), np.isnan(right), np.isinf(left), np.isinf(right)
            self.specials = tuple(n + int(mask.sum()) for n, mask in zip(self.specials, found))
        if off.any():
            self.off += int(off.sum())
            badness = np.where(off, np.where(finite, gap, np.inf), -1.0)
            at = int(badness.argmax())
            if badness[at] > self.worst[0]:
                self.worst = float(badness[at]), start + at, str(base[at]), str(other[at])

    def _count(self, needed: float, largest: float, total: float, finite: int) -> None:
        self.needed, self.max_abs = max(self.needed, needed), max(self.max_abs, largest)
        self.sum_abs += total
        self.finite += finite

    def result(self, dtype: str, shape: tuple[int, ...]) -> Comparison:
        _, position, base, other = self.worst
        index = tuple(int(i) for i in np.unravel_index(position, shape))
        base_nan, other_nan, base_inf, other_inf = self.specials
        return Comparison(
            agrees=not self.off,
            dtype=dtype,
            shape=shape,
            needed_rtol=self.needed if math.isfinite(self.needed) else None,
            off=self.off,
            worst=Element(index, base, other) if self.off else None,
            max_abs=min(self.max_abs, 1e308),
            mean_abs=min(self.sum_abs / max(self.finite, 1), 1e308),
            base_rms=self.scale,
            base_nan=base_nan,
            other_nan=other_nan,
            base_inf=base_inf,
            other_inf=other_inf,
        )


def _as_seen_in_memory(seen: Comparison, tolerance: Tolerance) -> Comparison:
    """``diff`` may ask for a tighter ``rtol`` than a value is known to pass. Nothing is known of it then."""
    if seen.agrees and tolerance.rtol is not None and tolerance.atol is None and seen.error > tolerance.rtol:
        return Comparison(False, seen.dtype, seen.shape, None, summarized=True)
    return seen


def _summary_of(tensor: Tensor) -> Array | None:
    if tensor.summary is not None:
        return tensor.summary.array()
    return np.concatenate([summary.summarize(chunk) for chunk in tensor.chunks()]) if tensor.stored else None


def _compare_summaries(base: Tensor, other: Tensor, tolerance: Tolerance) -> Comparison:
    """Judge tensors whose digests differ. Any element that is off moves its block's sums past ``atol``."""
    left, right = (_summary_of(base), _summary_of(other)) if is_inexact(base.dtype) else (None, None)
    if left is None or right is None or left.shape != right.shape:
        # Unequal integers differ. Of unequal floats nothing is known: neither agreement nor an error.
        return Comparison(
            False, other.dtype, other.shape, None, summarized=True, off=int(not is_inexact(base.dtype))
        )
    gaps = np.abs(right - left)
    gap = np.where(gaps[:, 2] > 0, np.inf, gaps[:, :2].max(axis=1))
    rms, largest = rms_of(base), float(gap.max())
    off = int(np.count_nonzero(~(gap <= limits(base, tolerance)[1])))
    # Half-precision rounding, summed over a block, passes `atol` by itself. Such a gap says nothing.
    step = agreement.rounding_step([base.dtype])
    rounding = SUMMARY_DEVIATIONS * math.sqrt(summary.BLOCK) * step * rms * (step > agreement.HALF_PRECISION)
    if off and largest <= rounding:
        return Comparison(False, other.dtype, other.shape, None, summarized=True)
    needed = largest / rms if rms and math.isfinite(largest) else (None if off else 0.0)
    return Comparison(not off, other.dtype, other.shape, needed, summarized=True, off=off, base_rms=rms)
