"""The one comparator, on plain arrays. ``numerics/compare.py`` feeds it tensors that are on the disk."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from . import agreement
from .agreement import Array, Copy, is_inexact, numbers, widen

PIECE = 1 << 16  # elements; a few buffers of this size stay in the processor's cache


@dataclass(frozen=True)
class Tolerance:
    """``None`` means the default: ``rtol`` by dtype, and ``atol = rtol * RMS(base)``."""

    rtol: float | None = None
    atol: float | None = None

    @property
    def is_default(self) -> bool:
        return self.rtol is None and self.atol is None


@dataclass(frozen=True)
class Element:
    """One position of two tensors. The values are text, because JSON has no NaN and no complex numbers."""

    index: tuple[int, ...]
    base: str
    other: str


@dataclass(frozen=True)
class Comparison:
    """How a tensor differs from the base's."""

    agrees: bool
    dtype: str
    shape: tuple[int, ...]
    needed_rtol: float | None  # the smallest that would pass; None if none would
    base_type: str = ""  # such as "float32[2,3]", set when the shapes or dtypes differ
    identical: bool = False
    summarized: bool = False  # judged from summaries, so `off` counts blocks of elements
    off: int = 0
    worst: Element | None = None  # set when they disagree
    max_abs: float = 0.0  # this and the next two are over the finite elements
    mean_abs: float = 0.0
    base_rms: float = 0.0  # without an attention mask's entries
    base_nan: int = 0
    other_nan: int = 0
    base_inf: int = 0
    other_inf: int = 0

    @property
    def error(self) -> float:
        return math.inf if self.needed_rtol is None else self.needed_rtol


def same_type(left: Copy, right: Copy) -> bool:
    return (left[1], left[0].shape) == (right[1], right[0].shape)


def identical(left: Copy, right: Copy) -> bool:
    """Say whether two tensors have the same bits. This stops at the first piece that differs."""
    pairs = zip(pieces(left[0]), pieces(right[0]))
    return left is right or (same_type(left, right) and all(a.tobytes() == b.tobytes() for a, b in pairs))


def pieces(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1)
    return (flat[start : start + PIECE] for start in range(0, flat.size, PIECE))


def of_other_type(
    base_dtype: str, base_shape: Iterable[int], dtype: str, shape: tuple[int, ...]
) -> Comparison:
    base_type = agreement.type_name(base_dtype, base_shape)
    return Comparison(False, dtype, shape, None, base_type, off=math.prod(shape))


def compare_arrays(base: Copy, other: Copy, tolerance: Tolerance) -> Comparison:
    """Compare ``other`` with ``base``, whose magnitudes set the scale. Shapes are never broadcast."""
    dtype, shape = other[1], other[0].shape
    if not same_type(base, other):
        return of_other_type(base[1], base[0].shape, dtype, shape)
    if identical(base, other):
        return Comparison(True, dtype, shape, 0.0, identical=True)
    left, right = numbers(base), numbers(other)
    return compare_pieces(zip(pieces(left), pieces(right)), dtype, shape, agreement.scale_of(left), tolerance)


def compare_pieces(
    pairs: Iterable[tuple[Array, Array]],
    dtype: str,
    shape: tuple[int, ...],
    scale: float,
    tolerance: Tolerance,
) -> Comparison:
    """Compare two tensors of one type, which come piece by piece, so that memory does not grow with them."""
    rtol, atol = agreement.limits(dtype, scale, tolerance.rtol, tolerance.atol)
    totals, start = _Totals(rtol, atol, scale, tolerance.atol is None), 0
    for base, other in pairs:
        totals.add(start, base, other)
        start += base.size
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
        off = agreement.off_elements(base, other, self.rtol, self.atol)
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
