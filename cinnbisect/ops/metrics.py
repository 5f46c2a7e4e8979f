"""The figures that describe how an output differs from another's. ``standards`` judges them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cinnbisect.agent.common.agreement import machine_epsilon
from cinnbisect.model.tensor import Array, Tensor, is_inexact
from cinnbisect.numerics.compare import rms_of, widen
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


class _Sums:
    def __init__(self, base: Tensor, other: Tensor) -> None:
        self.rms = rms_of(Widened(base))
        self._scale = self.rms or 1.0  # keeps squares within range
        # Added to the divisor of a relative error, which may be zero.
        self._guard = _APEX_BFLOAT16_EPSILON if other.dtype == "bfloat16" else machine_epsilon(base.dtype)
        self._small, self._small_error = _SMALL[other.dtype in HALF]
        self._rounding = (
            _BEYOND_ROUNDING * max(machine_epsilon(base.dtype), machine_epsilon(other.dtype)) * self.rms
        )
        self.counts: Counter[str] = Counter()
        self.sums = np.zeros(6)
        self.largest = np.zeros(3)

    def add(self, base: Array, other: Array) -> None:
        finite, equal = (
            np.isfinite(base) & np.isfinite(other),
            (base == other) | (np.isnan(base) & np.isnan(other)),
        )
        masks = {"unequal": ~equal, "not_finite": ~finite, "not_finite_unequal": ~finite & ~equal}
        masks |= {
            "base_zeros": base == 0,
            "other_zeros": other == 0,
            "moved_zeros": (base == 0) != (other == 0),
        }
        base, other = base[finite], other[finite]
        gap, size = np.abs(other - base), np.abs(base)
        relative, small = gap / (size + self._guard), size <= self._small
        masks |= {str(share): relative < share for share in SHARES}
        masks |= {"small": small, "small_wrong": small & (gap > self._small_error), "normal": ~small}
        masks |= {"above": other.real > base.real, "below": other.real < base.real}
        masks["clearly_off"] = (gap > SHARES[0] * size) & (gap > self._rounding)
        self.counts.update({name: int(np.count_nonzero(mask)) for name, mask in masks.items()})
        left, right, gaps = base / self._scale, other / self._scale, gap / self._scale
        pairs = (left, right), (left, left), (right, right), (gaps, gaps), (gaps[~small], gaps[~small])
        self.sums += [*(np.vdot(*pair).real for pair in pairs), relative[~small].sum()]
        self.largest = np.maximum(
            self.largest, [part.max(initial=0) for part in (gap, relative[~small], size)]
        )

    def result(self, size: int) -> Metrics:
        counts, normal = self.counts, max(self.counts["normal"], 1)
        product, left, right, squares, normal_squares, relative = map(float, self.sums)
        same_specials = counts["not_finite"] - counts["not_finite_unequal"]
        first, second, third = ((counts[str(share)] + same_specials) / size for share in SHARES)
        named = (
            "base_zeros",
            "other_zeros",
            "moved_zeros",
            "not_finite",
            "not_finite_unequal",
            "clearly_off",
        )
        return Metrics(
            cosine=cosine(product, left, right),
            max_abs_error=float(self.largest[0]),
            within_1_percent=first,
            within_0_1_percent=second,
            within_0_01_percent=third,
            rmse=math.sqrt(normal_squares / normal) * self._scale,
            max_rel_error=float(self.largest[1]),
            mean_rel_error=relative / normal,
            small_error_rate=counts["small_wrong"] / max(counts["small"], 1),
            balance=abs(counts["above"] - counts["below"]) / size,
            unequal=counts["unequal"] / size,
            size=size,
            whole_rmse=math.sqrt(squares / size) * self._scale,
            base_rms=self.rms,
            base_max=float(self.largest[2]),
            **{name: counts[name] for name in named},
        )


def measure(base: Tensor, other: Tensor) -> Metrics:
    """The tensors have one shape, at least one element, and dtypes of one family."""
    chunks = zip(base.chunks(), other.chunks(), strict=True)
    if not is_inexact(base.dtype):
        return Metrics(
            unequal=sum(int(np.count_nonzero(a != b)) for a, b in chunks) / base.size, size=base.size
        )
    sums = _Sums(base, other)
    with np.errstate(all="ignore"):
        for left, right in chunks:
            sums.add(widen(left), widen(right))
    return sums.result(base.size)
