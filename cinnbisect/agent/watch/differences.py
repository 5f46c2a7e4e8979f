"""Compare the results of two executions of one call."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..common import agreement
from ..pir.graph import Json
from ..pir.ir import Copy
from .execution import Results

_PIECE = 1 << 16

Limits = tuple["float | None", "float | None"]  # the user's rtol and atol


@dataclass
class Difference:
    """A result that is outside the tolerance."""

    expected: Copy
    actual: Copy
    off: NDArray[np.bool_] | None  # None where the types differ
    scale: float = 0.0

    def errors(self, found: Copy) -> NDArray[Any]:
        """Return how far each element of some execution's result is from the expected one."""
        return agreement.relative_errors(numbers(self.expected), numbers(found), self.scale)

    def describe(self) -> Json:
        """Return the fields of ``cinnbisect.model.result.Comparison``."""
        (before, base_dtype), (after, dtype) = self.expected, self.actual
        found: Json = {"agrees": False, "dtype": dtype, "shape": list(after.shape), "needed_rtol": None}
        if self.off is None:
            return found | {"base_type": agreement.type_name(base_dtype, before.shape), "off": after.size}
        base, other = numbers(self.expected), numbers(self.actual)
        errors = np.where(self.off, self.errors(self.actual), -1.0)
        index = np.unravel_index(int(errors.argmax()), errors.shape)
        if agreement.is_inexact(dtype) and math.isfinite(errors[index]):
            found["needed_rtol"] = float(errors[index])
        found["worst"] = {
            "index": list(map(int, index)),
            "base": str(base[index]),
            "other": str(other[index]),
        }
        found["base_nan"], found["other_nan"] = (int(np.isnan(side).sum()) for side in (base, other))
        return found | {"off": int(self.off.sum())}


def numbers(copy: Copy) -> NDArray[Any]:
    return agreement.as_numbers(*copy)


def same_type(left: Copy, right: Copy) -> bool:
    return (left[1], left[0].shape) == (right[1], right[0].shape)


def identical(left: Copy, right: Copy) -> bool:
    if left[0].size > _PIECE and same_type(left, right) and (left[0] == right[0]).all():
        return True  # this spares two copies, but takes NaN for unequal to itself
    return same_type(left, right) and left[0].tobytes() == right[0].tobytes()


def _largest_gap(base: NDArray[Any], other: NDArray[Any]) -> float:
    """Work in pieces that fit the processor's cache. The result is NaN if any element is not finite."""
    left, right, largest = base.reshape(-1), other.reshape(-1), 0.0
    with np.errstate(all="ignore"):
        for start in range(0, left.size, _PIECE):
            gap = right[start : start + _PIECE] - left[start : start + _PIECE]
            found = float(np.abs(gap, out=gap).max())
            if not math.isfinite(found):
                return math.nan
            largest = max(largest, found)
    return largest


def compare(expected: Copy, actual: Copy, limits: Limits) -> tuple[float, Difference | None]:
    """Return the largest error, as a share of the tensor's scale, and the difference if it is too large."""
    if expected is actual or (expected[0].size <= _PIECE and identical(expected, actual)):
        return 0.0, None
    if not same_type(expected, actual):
        return math.inf, Difference(expected, actual, None)
    base, other = numbers(expected), numbers(actual)
    gap = _largest_gap(base, other) if base.dtype.kind == "f" else math.nan
    if gap == 0 or (math.isnan(gap) and identical(expected, actual)):
        return 0.0, None
    scale = agreement.scale_of(base)
    rtol, atol = agreement.limits(expected[1], scale, *limits)
    if scale and gap <= atol:  # the usual case, which needs no more passes over the tensor
        return gap / scale, None
    difference = Difference(expected, actual, agreement.off_elements(base, other, rtol, atol), scale)
    assert difference.off is not None
    return float(difference.errors(actual).max(initial=0.0)), difference if difference.off.any() else None


def compare_all(
    expected: Results, actual: Results, limits: Limits
) -> tuple[dict[str, float], dict[str, Difference]]:
    """Return each result's error, and the differences. A gradient that one side lacks counts as zero."""
    errors, differences = {}, {}
    for label in {**expected, **actual}:
        left, right = expected.get(label), actual.get(label)
        if left is None or right is None:
            if label.startswith("state:"):  # a large parameter, which one side has only as a checksum
                continue
            array, dtype = left or right  # type: ignore[misc]
            absent = np.zeros(array.shape if label.startswith("grad:") else (0,), array.dtype), dtype
            left, right = left or absent, right or absent
        errors[label], difference = compare(left, right, limits)
        if difference is not None:
            differences[label] = difference
    return errors, differences
