"""Find by numbers which base value a kernel's output stands for, where structure is silent."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.model.tensor import Array, Tensor, View, is_inexact
from cinnbisect.numerics import rounding
from cinnbisect.numerics.compare import compare, limits, off_elements, widen

# Several values may agree with one output, as a variance does with itself plus epsilon. Those
# within this factor of the closest are ties. So are all below the floor, a few float32 steps.
TIE_FACTOR, TIE_FLOOR = 10, 1e-6
GLANCE = 64  # elements that are compared first, which rules out most candidates at no cost
LOOK = 1 << 16  # elements by which the meanings of a wrong value are ranked


class Meaning(NamedTuple):
    """A compiler may pass a value between its kernels in another shape, or with the other sign."""

    value: int
    negated: bool = False


@dataclass
class Match:
    meaning: Meaning
    tensor: Tensor  # the kernel's output, as the base program would hold it
    error: float


def readings(tensor: Tensor, value: int, shape: tuple[int, ...]) -> Iterator[tuple[Meaning, Tensor]]:
    yield Meaning(value), tensor if shape == tensor.shape else View(tensor, shape)
    if is_inexact(tensor.dtype) and tensor.stored:
        yield Meaning(value, True), View(tensor, shape, negated=True)


def _head(tensor: Tensor) -> Array:
    return next(tensor.chunks(), np.empty(0))


def best_matches(tensor: Tensor, expected: Mapping[int, Tensor], tolerance: Tolerance) -> list[Match]:
    found = []
    for value, candidate in expected.items():
        if (candidate.dtype, candidate.size) != (tensor.dtype, tensor.size):
            continue
        rtol, atol = limits(candidate, tolerance)
        start = _head(candidate)[:GLANCE] if candidate.stored and tensor.stored else None
        for meaning, view in readings(tensor, value, candidate.shape):
            if start is not None and off_elements(start, _head(view)[:GLANCE], rtol, atol).any():
                continue
            comparison = compare(candidate, view, tolerance)
            if comparison.agrees:
                found.append(Match(meaning, view, comparison.error))
                break
    limit = max(TIE_FACTOR * min((match.error for match in found), default=0.0), TIE_FLOOR)
    return [match for match in found if match.error <= limit]


def is_blank(tensor: Tensor) -> bool:
    """Zeros and NaNs match unrelated values, and they are what an unwritten output holds."""
    if not tensor.stored:
        return tensor.rms == 0
    return not any(np.nan_to_num(widen(chunk), nan=0.0).any() for chunk in tensor.chunks())


def has_nan(tensor: Tensor) -> bool:
    return tensor.stored and any(np.isnan(widen(chunk)).any() for chunk in tensor.chunks())


class Likeness(NamedTuple):
    """How much a wrong tensor resembles what it might have been meant to be."""

    equal_share: float  # of the elements that are not zero in both
    cosine: float

    @property
    def distance(self) -> float:
        return min(1 - self.equal_share, 1 - self.cosine)


def likeness(expected: Tensor, tensor: Tensor, tolerance: Tolerance) -> Likeness:
    left, right = _head(expected)[:LOOK], _head(tensor)[:LOOK]
    equal = ~off_elements(left, right, *limits(expected, tolerance))
    left, right = (np.nan_to_num(widen(side).real, nan=0.0, posinf=0.0, neginf=0.0) for side in (left, right))
    nonzero = (left != 0) | (right != 0)
    with np.errstate(all="ignore"):
        cosine = rounding.cosine(float(left @ right), float(left @ left), float(right @ right)) or 0.0
    return Likeness(float(equal[nonzero].mean()) if nonzero.any() else 1.0, cosine)


@dataclass
class Learned:
    """What earlier calls showed of the unanchored values."""

    meanings: dict[int, set[Meaning]] = field(default_factory=dict)
    # A hash of the parameters at the time when each value was last matched.
    weights: dict[int, int] = field(default_factory=dict)
    invented: set[int] = field(default_factory=set)  # they match nothing, yet their readers came out right
    # The digests of an unpaired value and of its kernel's inputs, when a reader last came out right.
    cleared: dict[int, list[str | None]] = field(default_factory=dict)
    draws_tested: set[int] = field(default_factory=set)  # random values whose distribution was tested
