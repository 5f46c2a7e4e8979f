"""The rules that turn an output's figures into pass, warning or error: ours, and PaddleAPEX's."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from cinnbisect.agent.common.agreement import HALF_PRECISION, machine_epsilon
from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.model.tensor import Tensor, is_inexact
from cinnbisect.numerics.compare import DEFAULT_RTOL, compare
from cinnbisect.ops.draw_inputs import coarsest
from cinnbisect.ops.metrics import HALF, SHARES, Metrics, Widened, measure
from cinnbisect.report import wording

Figures = Mapping[str, float | None]  # fields of `Metrics`, by name
Grade = Literal["pass", "unchecked", "warning", "error"]
BY_SEVERITY: tuple[Grade, ...] = ("pass", "warning", "unchecked", "error")
_FAILING: tuple[Grade, ...] = ("error", "warning")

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
_DROPOUT_DEVIATIONS = 5  # two fair masks differ by this many standard deviations once in a million
# PaddleAPEX's: a cosine up to the first is an error, and otherwise a largest error below the second passes.
_APEX_COSINE, _APEX_SMALL_ERROR = 0.99, 1e-3
# PaddleAPEX's limits on the ratio of two errors. Balance is reported, and decides nothing.
APEX_LIMITS = {"small_error_rate": 2, "rmse": 2, "max_rel_error": 10, "mean_rel_error": 2}
RATIOS = (*APEX_LIMITS, "max_abs_error", "balance")
# The same limits, without the relative errors, which the element nearest to zero would decide.
_OUR_LIMITS = {"rmse": 2, "max_abs_error": 10}
_OUR_WARNING_RATIO = 1.5  # PaddleAPEX warns above 1, which one of two equally good devices always exceeds
_PEAK_TO_RMS = 4  # sensitivity is the worst element's, and a typical one moves this many times less


class StandardRuling(NamedTuple):
    grade: Grade
    message: str = ""
    error: float | None = 0.0  # the `rtol` that would pass, where a rule knows it


PASS = StandardRuling("pass")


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


def exact(metrics: Metrics) -> StandardRuling:
    count = round((metrics.unequal or 0) * metrics.size)
    return StandardRuling("error", f"{count:,} of {metrics.size:,} elements differ", None) if count else PASS


def default(outputs: OutputPair, tolerance: Tolerance) -> StandardRuling:
    """The project's rule of agreement, at the less exact of the two precisions."""
    metrics, dtype = outputs.metrics, outputs.dtype
    if not is_inexact(outputs.base.dtype):
        return exact(metrics)
    rtol = DEFAULT_RTOL[dtype] if tolerance.rtol is None else tolerance.rtol
    found = compare(Widened(outputs.base), Widened(outputs.other), Tolerance(rtol, tolerance.atol))
    by_default, needed = tolerance == Tolerance(), found.needed_rtol
    if not found.agrees:
        problem = wording.difference(dataclasses.replace(found, dtype=outputs.other.dtype))
    elif by_default and metrics.clearly_off > max(_CLEARLY_OFF_SHARE * metrics.size, _CLEARLY_OFF_COUNT):
        problem = f"{metrics.clearly_off:,} of {metrics.size:,} elements, all small, are off by more than 1%"
    elif found.error > max(_WARNING_SHARE * rtol, _WARNING_ROUNDINGS * machine_epsilon(dtype)):
        return StandardRuling("warning", f"within the tolerance, but off by up to {found.error:.2g}", needed)
    else:
        return StandardRuling("pass", "", needed)
    step = machine_epsilon(dtype)
    rounding = (_HALF_ROUNDINGS if step > HALF_PRECISION else _ROUNDINGS) * step * outputs.sensitivity
    if by_default and not metrics.not_finite_unequal and found.max_abs <= rounding:
        return StandardRuling("warning", f"rounding to {dtype} can move it as much: {problem}", needed)
    return StandardRuling("error", problem, needed)


def apex(outputs: OutputPair) -> StandardRuling:
    """PaddleAPEX's direct standard."""
    metrics, dtype = outputs.metrics, outputs.other.dtype
    if not is_inexact(dtype):
        return exact(metrics)
    if "complex" in dtype:
        return StandardRuling("error", "PaddleAPEX's standard does not compare complex numbers")
    if metrics.not_finite:
        return StandardRuling("error", "it holds NaN or Inf, which PaddleAPEX's standard never passes", None)
    if metrics.size > 1 and min(metrics.base_zeros, metrics.other_zeros) < metrics.size:
        if metrics.cosine is None:
            return StandardRuling("error", "one side is all zero")
        if metrics.cosine <= _APEX_COSINE:
            return StandardRuling("error", f"the cosine is {metrics.cosine:.4g}, not above {_APEX_COSINE}")
    if (metrics.max_abs_error or 0) < _APEX_SMALL_ERROR:
        return PASS
    within = metrics.within_1_percent, metrics.within_0_1_percent, metrics.within_0_01_percent
    shares = list(zip(SHARES, within))
    for grade, (limit, share) in zip(_FAILING, shares if dtype in HALF else shares[1:]):
        if not (share or 0) > 1 - limit:
            return StandardRuling(
                grade, f"only {100 * (share or 0):.6g}% of elements are within {100 * limit:g}%"
            )
    return PASS


def dropout(metrics: Metrics, strict: bool) -> StandardRuling:
    """Two masks can only be compared by how much they drop. ``strict`` is PaddleAPEX's rule."""
    before, after = metrics.base_zeros / metrics.size, metrics.other_zeros / metrics.size
    # The difference of two shares varies most at a rate of one half, with a variance of 0.5 / size.
    chance = 0 if strict else _DROPOUT_DEVIATIONS * math.sqrt(0.5 / metrics.size)
    if metrics.size >= _DROPOUT_SIZE and abs(after - before) >= max(_DROPOUT_GAP, chance):
        return StandardRuling("error", f"{before:.0%} zeros became {after:.0%}", None)
    return PASS if strict else StandardRuling("unchecked", "its masks differ, and drop about the same share")


def ratios(base: Figures, other: Figures) -> dict[str, float]:
    """Divide the other's errors by the base's. As in PaddleAPEX, 0/0 is 1 and x/0 is 10,000."""
    pairs = ((name, base.get(name), other.get(name)) for name in RATIOS)
    return {n: b / a if a else 1e4 if b else 1.0 for n, a, b in pairs if a is not None and b is not None}


def _by_ratio(found: Mapping[str, float], limits: Mapping[str, int], warn_above: float) -> StandardRuling:
    for grade, allowed in zip(_FAILING, (limits, dict.fromkeys(limits, warn_above))):
        if over := [name for name, limit in allowed.items() if not found.get(name, 0) <= limit]:
            told = ", ".join(f"{name} {found[name]:.3g} times" for name in over)
            return StandardRuling(grade, f"further from the reference than the base is: {told}")
    return PASS


def apex_three_way(dtype: str, base: Figures, other: Figures) -> StandardRuling:
    if dtype == "float64" or "complex" in dtype:
        return StandardRuling("unchecked", f"PaddleAPEX's three-way standard leaves out {dtype}")
    if not is_inexact(dtype) and other.get("unequal") is not None:
        return StandardRuling("error", "it differs from the reference", None) if other["unequal"] else PASS
    if is_inexact(dtype) and (found := ratios(base, other)).keys() & APEX_LIMITS:
        return _by_ratio(found, APEX_LIMITS, 1)
    return StandardRuling("unchecked", "it has no figures")


def default_three_way(base: OutputPair, other: OutputPair, tolerance: Tolerance) -> StandardRuling:
    """Grade the other side by how much further from the reference it is than the base.

    ``base`` and ``other`` each pair the reference with one side. The base's error counts as at least
    one rounding, since any error would be many times that of a base that happens to be exact.
    """
    before, after = default(base, tolerance), default(other, tolerance)
    if after.grade == "error" and before.grade != "error":
        return after._replace(message=f"against the reference, which the base agrees with: {after.message}")
    left, right = base.metrics, other.metrics
    more_unequal = not is_inexact(other.other.dtype) and (right.unequal or 0) > (left.unequal or 0)
    if more_unequal or right.not_finite_unequal > left.not_finite_unequal:
        return after
    step = machine_epsilon(other.dtype)
    rmse = max(left.whole_rmse, step * max(left.base_rms, other.sensitivity / _PEAK_TO_RMS) / 2)
    largest = max(left.max_abs_error or 0, step * max(left.base_max, other.sensitivity))
    figures = {"rmse": right.whole_rmse, "max_abs_error": right.max_abs_error or 0}
    found = ratios({"rmse": rmse, "max_abs_error": largest}, figures)
    ruling = _by_ratio(found, _OUR_LIMITS, _OUR_WARNING_RATIO)._replace(error=after.error)
    if ruling.grade == "pass" and after.grade == "error":
        return StandardRuling(
            "warning", f"both sides are far from the reference: {after.message}", after.error
        )
    return ruling
