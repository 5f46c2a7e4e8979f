"""Find where in a tensor the wrong elements lie. A tail, a row and a stride point to different bugs."""

from __future__ import annotations

import math

import numpy as np

from cinnbisect.agent.common.compare import Element, Tolerance
from cinnbisect.model.result import ErrorMap
from cinnbisect.model.tensor import CHUNK, Array, Tensor
from cinnbisect.numerics.compare import limits, off_elements, widen

MAX_ROWS, MAX_COLUMNS = 64, 128
WORST = 8
# A few elements fit some pattern by chance, so a stride or a run is named only from this many on.
MIN_PATTERN = 4


def _percentages(shares: Array) -> bytes:
    """Only none is 0, and only all is 100."""
    return np.where(shares == 1, 100, np.minimum(np.ceil(shares * 100), 99)).astype(np.uint8).tobytes()


class _Bins:
    """Counts along one axis, in at most ``limit`` bins of nearly equal width."""

    def __init__(self, size: int, limit: int) -> None:
        self.size, self.count = size, min(size, limit)
        self.widths = np.diff(-(-np.arange(self.count + 1) * size // self.count))

    def of(self, indices: Array) -> Array:
        return indices if self.count == self.size else indices * self.count // self.size


class _Spread:
    """The range of some indices, and the largest step on which all of them lie."""

    def __init__(self) -> None:
        self.first, self.last, self.step = -1, -1, 0

    def add(self, indices: Array) -> None:
        low, high = int(indices.min()), int(indices.max())
        origin = low if self.first < 0 else self.first
        if self.step != 1:
            self.step = math.gcd(self.step, int(np.gcd.reduce(indices - origin)))
        self.first, self.last = min(origin, low), max(self.last, high)

    @property
    def places(self) -> int:
        return (self.last - self.first) // (self.step or 1) + 1


class _Axis:
    def __init__(self, size: int) -> None:
        self.bins, self.spread = _Bins(size, MAX_COLUMNS), _Spread()
        self.off = np.zeros(self.bins.count, np.int64)

    def add(self, indices: Array, counts: Array | None = None) -> None:
        self.spread.add(indices)
        self.off += np.bincount(self.bins.of(indices), counts, self.bins.count).astype(np.int64)

    def pattern(self, off: int, total: int) -> str:
        """Describe where along this axis the wrong elements lie, unless chance could have put them there."""
        spread, size = self.spread, self.bins.size
        share = spread.places / size
        if share == 1 or (share**off > 1e-3 and off < share * total):
            return ""
        if not spread.step:
            return f"index {spread.first}"
        if spread.step > 1 and spread.places == 2:
            return f"indices {spread.first} and {spread.last}"
        if spread.step > 1:
            return f"indices {spread.first} to {spread.last} in steps of {spread.step}"
        if spread.last == size - 1:
            return f"the last {spread.places:,} indices"
        return f"indices {spread.first} to {spread.last}"


class _Mapper:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.size, self.off = shape, math.prod(shape), 0
        self.axes = {number: _Axis(size) for number, size in enumerate(shape) if size > 1}
        width = shape[max(self.axes)] if self.axes else 1
        self.rows, self.columns = _Bins(self.size // width, MAX_ROWS), _Bins(width, MAX_COLUMNS)
        self.cells = np.zeros(self.rows.count * self.columns.count, np.int64)
        self.spread = _Spread()
        self.worst: list[tuple[float, int, str, str]] = []  # minus the gap, position, base, other

    def add(self, positions: Array, base: Array, other: Array) -> None:
        """Take some wrong elements, with their row-major positions in rising order."""
        self.off += positions.size
        self.spread.add(positions)
        rows = positions // self.columns.size
        columns = positions - rows * self.columns.size
        cells = self.rows.of(rows) * self.columns.count + self.columns.of(columns)
        self.cells += np.bincount(cells, minlength=self.cells.size)
        self._add_to_axes(rows, columns)
        self._keep_worst(positions, base, other)

    def _add_to_axes(self, rows: Array, columns: Array) -> None:
        if not self.axes:
            return
        *outer, last = self.axes.values()
        last.add(columns)
        counts = np.bincount(rows - rows[0])
        touched = np.flatnonzero(counts)
        rest = touched + rows[0]
        for axis in reversed(outer):
            rest, indices = np.divmod(rest, axis.bins.size)
            axis.add(indices, counts[touched])

    def _keep_worst(self, positions: Array, base: Array, other: Array) -> None:
        gaps = np.abs(widen(other) - widen(base))
        gaps[np.isnan(gaps)] = np.inf
        if len(self.worst) == WORST and gaps.max() <= -self.worst[-1][0]:
            return
        rank = max(gaps.size - WORST, 0)
        least = np.partition(gaps, rank)[rank]
        chosen = [*np.flatnonzero(gaps > least), *np.flatnonzero(gaps == least)[:WORST]]
        found = [(-float(gaps[at]), int(positions[at]), str(base[at]), str(other[at])) for at in chosen]
        self.worst = sorted(self.worst + found)[:WORST]

    def _pattern(self) -> list[str]:
        off, spread = self.off, self.spread
        if off == self.size:
            return ["every element is off"]
        if off == 1:
            return ["a single element is off"]
        found = []
        if off == spread.places and spread.step == 1 and spread.last == self.size - 1:
            found.append(f"a tail: exactly the last {off:,} elements, from position {spread.first:,}")
        elif off == spread.places and off >= MIN_PATTERN:
            kind = (
                "one run: every element" if spread.step == 1 else f"a stride: one element in {spread.step:,}"
            )
            found.append(f"{kind} from position {spread.first:,} to {spread.last:,}")
        if len(self.axes) > 1 or not found:
            texts = ((number, axis.pattern(off, self.size)) for number, axis in self.axes.items())
            found += [f"only at {text} of axis {number}" for number, text in texts if text]
        if off > 0.9 * self.size:
            return ["nearly every element is off", *found]
        return found or [f"{off:,} elements, with no exact tail, row or stride"]

    def finish(self) -> ErrorMap:
        areas = np.outer(self.rows.widths, self.columns.widths)
        axes = {
            number: _percentages(axis.off / (axis.bins.widths * (self.size // axis.bins.size)))
            for number, axis in self.axes.items()
        }
        worst = [
            Element(tuple(int(i) for i in np.unravel_index(position, self.shape)), base, other)
            for _, position, base, other in self.worst
        ]
        cells = list(map(_percentages, self.cells.reshape(areas.shape) / areas))
        return ErrorMap(
            self.shape, self.off, self._pattern(), self.rows.size, self.columns.size, cells, axes, worst
        )


def _surely_agrees(base: Array, other: Array, atol: float) -> bool:
    """A quick test that most chunks pass. The exact one is slow, since it converts them to float64."""
    return base.dtype.name in ("float32", "float64") and float(np.abs(other - base).max()) < 0.99 * atol


def error_map(base: Tensor, other: Tensor, tolerance: Tolerance) -> ErrorMap | None:
    """Stream two stored tensors of one type. Return None if no element is off."""
    if not base.size:
        return None
    rtol, atol = limits(base, tolerance)
    mapper = _Mapper(base.shape)
    with np.errstate(all="ignore"):
        for number, (left, right) in enumerate(zip(base.chunks(), other.chunks(), strict=True)):
            if not _surely_agrees(left, right, atol):
                at = np.flatnonzero(off_elements(left, right, rtol, atol))
                if at.size:
                    mapper.add(at + number * CHUNK, left[at], right[at])
    return mapper.finish() if mapper.off else None
