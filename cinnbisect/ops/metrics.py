"""The figures that describe how an output differs from another's. ``standards`` judges them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cinnbisect.agent.common.agreement import machine_epsilon
from cinnbisect.model.tensor import Array, Tensor, is_inexact
from cinnbisect.numerics.compare import off_elements, rms_of, widen
from cinnbisect.numerics.rounding import cosine

SHARES = (1e-2, 1e-3, 1e-4)  # PaddleAPEX reports the share of elements within each of these relative errors
_APEX_BFLOAT16_EPSILON = 2.0**-8  # half of the true one, kept so that the figures are PaddleAPEX's
HALF = ("float16", "bfloat16")
# PaddleAPEX judges values near zero by their absolute error. By whether the dtype is half precision: the
# size up to which a value counts as small, and the largest error that such a value may have.
_SMALL = {True: (1e-3, 1e-5), False: (1e-6, 1e-9)}
# An error is more than rounding if it exceeds this many times epsilon times the tensor's RMS.
# Cancellation, as in gelu's tail, was seen to stay below that.
_BEYOND_ROUNDING = 16


class Widened(Tensor):
    """A floating tensor as float64, so that two precisions can be compared."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.shape = tensor, tensor.shape
        self.dtype = "complex128" if "complex" in tensor.dtype else "float64"

    def chunks(self) -> Iterator[Array]:
        return map(widen, self._tensor.chunks())


def family(dtype: str) -> str:
    return next((name for name in ("complex", "float", "int") if name in dtype), dtype)


@dataclass
class Metrics:
    """Errors are over the elements that are finite on both sides. Equal NaNs and infinities agree."""

    cosine: float | None = None  # None where a side is all zero
    max_abs_error: float | None = None
    within_1_percent: float | None = None
    within_0_1_percent: float | None = None
    within_0_01_percent: float | None = None
    rmse: float | None = None  # this and the next two leave out small values
    max_rel_error: float | None = None
    mean_rel_error: float | None = None
    small_error_rate: float | None = None
    balance: float | None = None
    unequal: float | None = None
    # The rest is not written to the table.
    size: int = 0
    base_zeros: int = 0
    other_zeros: int = 0
    moved_zeros: int = 0  # elements that are zero on one side alone
    not_finite: int = 0
    not_finite_unequal: int = 0
    clearly_off: int = 0  # by over 1% of themselves, and by more than rounding
    whole_rmse: float = 0.0
    base_rms: float = 0.0
    base_max: float = 0.0


COLUMNS = tuple(Metrics.__annotations__)[: tuple(Metrics.__annotations__).index("size")]


def measure(base: Tensor, other: Tensor) -> Metrics:
    """The tensors have one shape, at least one element, and dtypes of one family."""
    chunks, size = zip(base.chunks(), other.chunks(), strict=True), base.size
    if not is_inexact(base.dtype):
        return Metrics(unequal=sum(int(np.count_nonzero(a != b)) for a, b in chunks) / size, size=size)
    rms, counts, sums, largest = rms_of(Widened(base)), Counter[str](), np.zeros(6), np.zeros(3)
    with np.errstate(all="ignore"):
        for left, right in chunks:
            masks, terms, peaks = _tally(widen(left), widen(right), (base.dtype, other.dtype), rms)
            counts.update({name: int(np.count_nonzero(mask)) for name, mask in masks.items()})
            sums, largest = sums + terms, np.maximum(largest, peaks)
    product, left_squares, right_squares, squares, normal_squares, relative = map(float, sums)
    same_specials, normal = counts["not_finite"] - counts["not_finite_unequal"], max(counts["normal"], 1)
    found = Metrics(cosine(product, left_squares, right_squares), size=size, base_rms=rms)
    vars(found).update({name: count for name, count in counts.items() if name in vars(found)})
    shares = ((counts[str(share)] + same_specials) / size for share in SHARES)
    found.within_1_percent, found.within_0_1_percent, found.within_0_01_percent = shares
    found.max_abs_error, found.max_rel_error, found.base_max = map(float, largest)
    found.rmse = math.sqrt(normal_squares / normal) * (rms or 1.0)
    found.whole_rmse = math.sqrt(squares / size) * (rms or 1.0)
    found.mean_rel_error, found.unequal = relative / normal, counts["differing"] / size
    found.small_error_rate = counts["small_wrong"] / max(counts["small"], 1)
    found.balance = abs(counts["above"] - counts["below"]) / size
    return found


def _tally(
    base: Array, other: Array, dtypes: tuple[str, str], rms: float
) -> tuple[dict[str, Array], list[float], list[float]]:
    """Return, for one chunk, the elements to count, the terms to add up, and the largest values."""
    finite, differing = np.isfinite(base) & np.isfinite(other), off_elements(base, other, 0.0, 0.0)
    masks = {"differing": differing, "not_finite": ~finite, "not_finite_unequal": ~finite & differing}
    masks |= {"base_zeros": base == 0, "other_zeros": other == 0, "moved_zeros": (base == 0) != (other == 0)}
    base, other = base[finite], other[finite]
    gap, size = np.abs(other - base), np.abs(base)
    guard = _APEX_BFLOAT16_EPSILON if dtypes[1] == "bfloat16" else machine_epsilon(dtypes[0])
    small_size, small_error = _SMALL[dtypes[1] in HALF]
    relative, small = gap / (size + guard), size <= small_size
    masks |= {str(share): relative < share for share in SHARES}
    masks |= {"small": small, "small_wrong": small & (gap > small_error), "normal": ~small}
    masks |= {"above": other.real > base.real, "below": other.real < base.real}
    rounding = _BEYOND_ROUNDING * max(map(machine_epsilon, dtypes)) * rms
    masks["clearly_off"] = (gap > SHARES[0] * size) & (gap > rounding)
    left, right, gaps = (part / (rms or 1.0) for part in (base, other, gap))  # keeps the squares within range
    pairs = (left, right), (left, left), (right, right), (gaps, gaps), (gaps[~small], gaps[~small])
    terms = [*(np.vdot(*pair).real for pair in pairs), relative[~small].sum()]
    return masks, terms, [part.max(initial=0) for part in (gap, relative[~small], size)]
