"""Lay out the page's chart of results against step. The template draws it, so it needs no script."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cinnbisect.agent.common.labels import OUTPUT
from cinnbisect.agent.common.watch import CurvePoint
from cinnbisect.model.result import Result
from cinnbisect.report import wording

# In pixels. The means are drawn in an upper panel, and the errors in a lower one.
LEFT, RIGHT = 70, 640
MEANS_TOP, MEANS_BOTTOM = 34, 88
ERRORS_TOP, ERRORS_BOTTOM = 130, 214
BAND = 14  # between the ends of the log scale and the levels of zero and infinity
MAX_MARKED = 60  # with more steps than this, only the symptom's gets a marker
INFINITE = 1e308  # JSON has no infinity, so the watch stores this

Tick = tuple[float, str]  # a position, and its label


@dataclass
class StepMark:
    x: float
    error_y: float
    expected_y: float | None
    actual_y: float | None
    not_finite: bool  # the compiled output is, although the uncompiled one is finite
    kind: str  # "agrees", "wrong", or "unchecked" where nothing has told the difference from rounding
    text: str


@dataclass
class StepChart:
    marks: list[StepMark]
    steps: list[Tick]
    means: list[Tick]
    errors: list[Tick]
    symptom_x: float | None


class _Scale:
    """Maps a range of numbers to one of pixels."""

    def __init__(self, numbers: Sequence[float], start: float, end: float) -> None:
        self.low, self.high = min(numbers, default=0), max(numbers, default=0)
        self._start, self._end = start, end

    def __call__(self, number: float) -> float:
        span = self.high / 2 - self.low / 2  # in halves, since the whole may overflow
        share = (number / 2 - self.low / 2) / span if span else 0.5
        return round(self._start + share * (self._end - self._start), 1)


def step_chart(result: Result) -> StepChart | None:
    points = result.watch.curve if result.watch else []
    if len(points) < 2:
        return None
    if result.symptom and result.symptom.result != f"{OUTPUT}0":  # the means are of a result that is right
        points = [CurvePoint(point.step, point.error) for point in points]
    wrong = [result.symptom.step] if result.symptom else []
    x = _Scale([*(point.step for point in points), *wrong], LEFT + 12, RIGHT - 12)
    means = [mean for point in points for mean in (point.expected, point.actual) if mean is not None]
    mean_y = _Scale(means, MEANS_BOTTOM, MEANS_TOP)
    powers = [math.log10(point.error) for point in points if 0 < point.error < INFINITE]
    decades = [-8, 0, *map(math.floor, powers), *map(math.ceil, powers)]
    power_y = _Scale(decades, ERRORS_BOTTOM - BAND, ERRORS_TOP + BAND)
    marks = [_mark(point, result, x, mean_y, power_y) for point in points]
    stride = 4 * math.ceil((power_y.high - power_y.low) / 12)
    levels = range(math.ceil(power_y.low / stride) * stride, int(power_y.high) + 1, stride)
    errors = [(power_y(power), f"1e{power}" if power else "1") for power in levels]
    return StepChart(
        marks,
        steps=[(x(step), str(step)) for step in _round_steps(int(x.low), int(x.high))],
        means=[(mean_y(mean), f"{mean:.4g}") for mean in sorted({mean_y.low, mean_y.high}) if means],
        errors=[(ERRORS_BOTTOM, "0"), *errors, (ERRORS_TOP, "∞")],
        symptom_x=x(wrong[0]) if wrong else None,
    )


def _round_steps(first: int, last: int) -> range:
    """Return at most about ten steps to label, at a round distance from each other."""
    decade = 10 ** max(len(str(last - first)) - 2, 0)
    distance = next(decade * factor for factor in (1, 2, 5, 10) if last - first <= 10 * decade * factor)
    return range(math.ceil(first / distance) * distance, last + 1, distance)


def _mark(point: CurvePoint, result: Result, x: _Scale, mean_y: _Scale, power_y: _Scale) -> StepMark:
    if 0 < point.error < INFINITE:
        error_y, error = power_y(math.log10(point.error)), wording.error_text(point.error)
    else:
        error_y, error = (ERRORS_TOP, "∞") if point.error > 0 else (ERRORS_BOTTOM, "0")
    text = f"step {point.step}: largest error {error}"
    means = point.expected, point.actual
    if means != (None, None):
        expected, actual = ("not finite" if mean is None else f"{mean:.6g}" for mean in means)
        text += f"; mean {expected} uncompiled, {actual} compiled"
    expected_y, actual_y = (None if mean is None else mean_y(mean) for mean in means)
    not_finite = point.actual is None and point.expected is not None
    return StepMark(x(point.step), error_y, expected_y, actual_y, not_finite, _kind(point, result), text)


def _kind(point: CurvePoint, result: Result) -> str:
    """After the first symptom the watch only measures, and no longer tests whether it sees rounding."""
    if result.symptom is not None and point.step >= result.symptom.step:
        return "wrong" if point.step == result.symptom.step else "unchecked"
    return "unchecked" if result.watch and result.watch.undecided else "agrees"
