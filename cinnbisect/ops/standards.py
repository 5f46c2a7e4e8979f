"""The rules that turn an output's figures into pass, warning or error: ours, and PaddleAPEX's."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import msgspec

from cinnbisect.agent.common.agreement import HALF_PRECISION, machine_epsilon
from cinnbisect.model.comparison import Tolerance
from cinnbisect.model.tensor import Tensor, is_inexact
from cinnbisect.numerics.compare import DEFAULT_RTOL, compare
from cinnbisect.ops.draw_inputs import coarsest
from cinnbisect.ops.metrics import HALF, Metrics, Widened, measure
from cinnbisect.report import wording

Grade = Literal["pass", "unchecked", "warning", "error"]
BY_SEVERITY: tuple[Grade, ...] = ("pass", "warning", "unchecked", "error")

# An output's sensitivity is how far one rounding of each input moves it, in units of epsilon. A kernel
# rounds many times, so it may be off by this many times as much. Half-precision kernels sum in float32.
_ROUNDINGS, _HALF_ROUNDINGS = 8, 2
# The default `atol` would pass a tensor whose small elements are all wrong. So it is an error if more than
# this share of the elements is clearly off, unless they are so few that it may be chance.
_CLEARLY_OFF_SHARE, _CLEARLY_OFF_COUNT = 0.1, 8
# An agreeing output gets a warning beyond this share of `rtol`, but never for one rounding on each side.
_WARNING_SHARE, _WARNING_ROUNDINGS = 0.1, 2
# PaddleAPEX's: the shares of zeros may differ by less than the gap, and smaller tensors are not judged.
_DROPOUT_GAP, _DROPOUT_SIZE = 0.1, 100
_DROPOUT_DEVIATIONS = (
    5  # two honest masks differ by this many standard deviations less than once in a million
)
# PaddleAPEX's: a cosine up to the first is an error, and otherwise a largest error below the second passes.
_APEX_COSINE, _APEX_SMALL_ERROR = 0.99, 1e-3
# PaddleAPEX's limits on the ratio of two errors. Balance is reported, and decides nothing.
APEX_LIMITS = {"small_error_rate": 2, "rmse": 2, "max_rel_error": 10, "mean_rel_error": 2}
RATIOS = (*APEX_LIMITS, "max_abs_error", "balance")
# The same limits, without the relative errors, which the element nearest to zero would decide.
_OUR_LIMITS = {"rmse": 2, "max_abs_error": 10}
_OUR_WARNING_RATIO = 1.5  # PaddleAPEX warns above 1, which one of two equally good devices always exceeds
_PEAK_TO_RMS = (
    4  # sensitivity is that of the worst element, and a typical one moves less by about this factor
)


class GradeWithReason(NamedTuple):
    grade: Grade
    message: str = ""
    error: float | None = 0.0  # the `rtol` that would pass, where a rule knows it


@dataclass
class OutputPair:
    """One output of a call on two sides, with one shape and dtypes of one family."""

    base: Tensor
    other: Tensor
    input_dtype: str = ""  # the least exact that went in on either side
    sensitivity: float = 0.0

    @cached_property
    def metrics(self) -> Metrics:
        return measure(self.base, self.other)

    @property
    def dtype(self) -> str:
        return coarsest((self.base.dtype, self.other.dtype, self.input_dtype))


def exact(metrics: Metrics) -> GradeWithReason:
    if not metrics.unequal:
        return GradeWithReason("pass")
    return GradeWithReason(
        "error", f"{round(metrics.unequal * metrics.size):,} of {metrics.size:,} elements differ", None
    )


def default(outputs: OutputPair, tolerance: Tolerance) -> GradeWithReason:
    """The project's rule of agreement, at the less exact of the two precisions."""
    metrics, dtype = outputs.metrics, outputs.dtype
    if not is_inexact(outputs.base.dtype):
        return exact(metrics)
    rtol = DEFAULT_RTOL[dtype] if tolerance.rtol is None else tolerance.rtol
    found = compare(Widened(outputs.base), Widened(outputs.other), Tolerance(rtol, tolerance.atol))
    by_default, needed = tolerance == Tolerance(), found.needed_rtol
    if not found.agrees:
        problem = wording.difference(msgspec.structs.replace(found, dtype=outputs.other.dtype))
    elif by_default and metrics.clearly_off > max(_CLEARLY_OFF_SHARE * metrics.size, _CLEARLY_OFF_COUNT):
        problem = f"{metrics.clearly_off:,} of {metrics.size:,} elements, all small, are off by more than 1%"
    elif found.error > max(_WARNING_SHARE * rtol, _WARNING_ROUNDINGS * machine_epsilon(dtype)):
        return GradeWithReason("warning", f"within the tolerance, but off by up to {found.error:.2g}", needed)
    else:
        return GradeWithReason("pass", "", needed)
    rounding = (
        (_HALF_ROUNDINGS if machine_epsilon(dtype) > HALF_PRECISION else _ROUNDINGS)
        * machine_epsilon(dtype)
        * outputs.sensitivity
    )
    if by_default and not metrics.not_finite_unequal and found.max_abs <= rounding:
        return GradeWithReason("warning", f"rounding to {dtype} can move it as much: {problem}", needed)
    return GradeWithReason("error", problem, needed)


def apex(outputs: OutputPair) -> GradeWithReason:
    """PaddleAPEX's direct standard."""
    metrics, dtype = outputs.metrics, outputs.other.dtype
    if not is_inexact(dtype):
        return exact(metrics)
    if "complex" in dtype:
        return GradeWithReason("error", "PaddleAPEX's standard does not compare complex numbers")
    if metrics.not_finite:
        return GradeWithReason("error", "it holds NaN or Inf, which PaddleAPEX's standard never passes", None)
    if metrics.size > 1 and min(metrics.base_zeros, metrics.other_zeros) < metrics.size:
        if metrics.cosine is None:
            return GradeWithReason("error", "one side is all zero")
        if metrics.cosine <= _APEX_COSINE:
            return GradeWithReason("error", f"the cosine is {metrics.cosine:.4g}, not above {_APEX_COSINE}")
    if (metrics.max_abs_error or 0) < _APEX_SMALL_ERROR:
        return GradeWithReason("pass")
    shares = [
        (1e-2, metrics.within_1_percent),
        (1e-3, metrics.within_0_1_percent),
        (1e-4, metrics.within_0_01_percent),
    ]
    grades: tuple[Grade, ...] = ("error", "warning")
    for grade, (limit, share) in zip(grades, shares if dtype in HALF else shares[1:]):
        if not (share or 0) > 1 - limit:
            return GradeWithReason(
                grade, f"only {100 * (share or 0):.6g}% of the elements are within {100 * limit:g}%"
            )
    return GradeWithReason("pass")


def dropout(metrics: Metrics, strict: bool) -> GradeWithReason:
    """Two masks can only be compared by how much they drop. ``strict`` is PaddleAPEX's rule."""
    before, after = metrics.base_zeros / metrics.size, metrics.other_zeros / metrics.size
    # The difference of two shares varies most at a rate of one half, with a variance of 0.5 / size.
    chance = 0 if strict else _DROPOUT_DEVIATIONS * math.sqrt(0.5 / metrics.size)
    if metrics.size >= _DROPOUT_SIZE and abs(after - before) >= max(_DROPOUT_GAP, chance):
        return GradeWithReason("error", f"{before:.0%} zeros became {after:.0%}", None)
    return (
        GradeWithReason("pass")
        if strict
        else GradeWithReason("unchecked", "its masks differ, and drop about the same share")
    )


def ratios(base: Mapping[str, float | None], other: Mapping[str, float | None]) -> dict[str, float]:
    """Divide the other's errors by the base's. As in PaddleAPEX, 0/0 is 1 and x/0 is 10,000."""
    pairs = ((name, base.get(name), other.get(name)) for name in RATIOS)
    return {
        name: b / a if a else 1e4 if b else 1.0 for name, a, b in pairs if a is not None and b is not None
    }


def _by_ratio(found: Mapping[str, float], limits: Mapping[str, int], warn_above: float) -> GradeWithReason:
    grades: tuple[Grade, ...] = ("error", "warning")
    for grade in grades:
        over = [
            n
            for n in limits
            if n in found and not found[n] <= (limits[n] if grade == "error" else warn_above)
        ]
        if over:
            told = ", ".join(f"{name} {found[name]:.3g} times" for name in over)
            return GradeWithReason(grade, f"further from the reference than the base is: {told}")
    return GradeWithReason("pass")


def apex_three_way(
    dtype: str, base: Mapping[str, float | None], other: Mapping[str, float | None]
) -> GradeWithReason:
    if not is_inexact(dtype):
        if other.get("unequal") is None:
            return GradeWithReason("unchecked", "it has no figures")
        return (
            GradeWithReason("error", "it differs from the reference", None)
            if other["unequal"]
            else GradeWithReason("pass")
        )
    if dtype == "float64" or "complex" in dtype:
        return GradeWithReason("unchecked", f"PaddleAPEX's three-way standard leaves out {dtype}")
    found = ratios(base, other)
    return (
        _by_ratio(found, APEX_LIMITS, 1)
        if found.keys() & APEX_LIMITS
        else GradeWithReason("unchecked", "it has no figures")
    )


def default_three_way(base: OutputPair, other: OutputPair, tolerance: Tolerance) -> GradeWithReason:
    """Grade the other side by how much further from the reference it is than the base.

    ``base`` and ``other`` each pair the reference with one side. The base's error counts as at least
    one rounding, since any error would be many times that of a base that happens to be exact.
    """
    before, after = default(base, tolerance), default(other, tolerance)
    if after.grade == "error" and before.grade != "error":
        return after._replace(message=f"against the reference, which the base agrees with: {after.message}")
    left, right = base.metrics, other.metrics
    if right.not_finite_unequal > left.not_finite_unequal or (
        not is_inexact(other.other.dtype) and (right.unequal or 0) > (left.unequal or 0)
    ):
        return after
    step = machine_epsilon(other.dtype)
    floors = (
        step * max(left.base_rms, other.sensitivity / _PEAK_TO_RMS) / 2,
        step * max(left.base_max, other.sensitivity),
    )
    found = ratios(
        {"rmse": max(left.whole_rmse, floors[0]), "max_abs_error": max(left.max_abs_error or 0, floors[1])},
        {"rmse": right.whole_rmse, "max_abs_error": right.max_abs_error or 0},
    )
    ruling = _by_ratio(found, _OUR_LIMITS, _OUR_WARNING_RATIO)._replace(error=after.error)
    if ruling.grade == "pass" and after.grade == "error":
        return GradeWithReason(
            "warning", f"both sides are far from the reference: {after.message}", after.error
        )
    return ruling
