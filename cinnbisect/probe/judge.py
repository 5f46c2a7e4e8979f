"""Decide whether a Predictor is right, by comparing its outputs with those of an unoptimised one."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import Struct

from cinnbisect.agent.common.agreement import DEFAULT_RTOL
from cinnbisect.agent.common.predictor_config import Setting
from cinnbisect.model.comparison import Comparison, Tolerance
from cinnbisect.model.tensor import Array, ArrayTensor, Tensor, is_inexact
from cinnbisect.numerics.compare import compare
from cinnbisect.numerics.rounding import Replays, epsilon, nudged, weigh
from cinnbisect.probe.predictor import Case, Prediction, PredictorWorker
from cinnbisect.report import wording
from cinnbisect.search.journal import TrialOutcome, crash_cause

# To see how far rounding alone moves the outputs, the inputs are moved by these multiples of a rounding
# error. The larger ones cross any near tie, as in a top-k, that another order of summation could cross.
NUDGES = (1, -1, 16, -16)
HALF_PRECISION_NUDGES = (1, -1)  # one rounding error is already up to 0.8%
_HALF_PRECISIONS = {"Half": "float16", "Bfloat16": "bfloat16"}  # by their names in `Config.Precision`


class Answer(Struct):
    """``unknown`` means that the unoptimised Predictor failed, so there was nothing to compare with."""

    outcome: Literal["agrees", "differs", "crashes", "unknown"]
    shows_finding: bool | None = None  # None where there is no finding, or the outputs cannot tell
    calls: int = 0  # how many were compared
    call: int | None = None  # the first that differs or crashes
    output: str = ""
    comparison: Comparison | None = None
    detail: str = ""
    text: str = ""
    rounded: bool = False  # an output is past the tolerance, but moving the inputs by rounding does as much

    @property
    def is_wrong(self) -> bool:
        return self.outcome in ("differs", "crashes")

    def describe(self) -> str:
        when = f" at call {self.call}" if self.call else ""
        if self.comparison is not None:
            how = f"{self.output}, {wording.difference(self.comparison)}"
            return f"the optimised Predictor differs from the unoptimised{when} in {how}"
        if self.outcome == "crashes":
            return f"only the optimised Predictor fails{when}, with {self.detail}"
        if self.outcome == "unknown":
            return f"the Predictor could not be checked: {self.detail}"
        text = f"the optimised Predictor agrees with the unoptimised in {wording.plural(self.calls, 'call')}"
        return text + (", but for differences that rounding the inputs also causes" if self.rounded else "")

    def as_trial_of(self, sought: Answer) -> TrialOutcome:
        """A trial is bad only if it fails in the way that is sought, and good only if nothing is wrong."""
        if self.outcome == "agrees":
            return TrialOutcome("good")
        same = self.outcome == sought.outcome and crash_cause(self.detail) == crash_cause(sought.detail)
        return TrialOutcome("bad" if same else "cannot tell", text=self.describe())


def half_precision(settings: Sequence[Setting]) -> str:
    """Return the 16-bit dtype in which some settings make a float32 model compute, if they do."""
    for setting in settings:
        if setting.method.endswith("_bfloat16"):
            return "bfloat16"
        for value in (*setting.args, *setting.kwargs.values()):
            if isinstance(value, dict) and value.get("precision") in _HALF_PRECISIONS:
                return _HALF_PRECISIONS[value["precision"]]
    return ""


class PredictorJudge:
    def __init__(self, worker: PredictorWorker, case: Case, tolerance: Tolerance) -> None:
        self.worker, self.case, self.tolerance = worker, case, tolerance
        half = half_precision(case.settings)
        if half and tolerance.rtol is None:  # the outputs are float32, but were not computed so
            self.tolerance = Tolerance(DEFAULT_RTOL[half], tolerance.atol)
        dtypes = {value.type.dtype for value in case.model.program.values.values() if value.type}
        self._narrow = bool(half or dtypes & set(_HALF_PRECISIONS.values()))
        self._epsilon = epsilon(name for name in {half or "float32", *dtypes} if "float8" not in name)

    @functools.cached_property
    def reference(self) -> Prediction:
        return self.worker.predict(self.case, self.case.reference)

    def predict(self, more: Sequence[Setting] = ()) -> Prediction:
        return self.worker.predict(self.case, [*self.case.settings, *more])

    def trial(self, settings: Sequence[Setting]) -> Answer:
        """Judge a new Predictor that has these settings, in place of the case's."""
        if self.reference.failure:
            return Answer("unknown", detail=self.reference.failure)
        return self.answer(self.worker.predict(self.case, settings))

    def answer(self, found: Prediction) -> Answer:
        if self.reference.failure:
            return Answer("unknown", detail=self.reference.failure)
        compared, rounded = len(found.outputs), False
        for call, outputs in enumerate(found.outputs):
            for number, name in enumerate(self.case.model.program.outputs):
                seen = compare(self.reference.outputs[call][number], outputs[number], self.tolerance)
                if not seen.agrees and not self._is_rounding(call, number, outputs[number]):
                    return Answer("differs", calls=compared, call=call, output=name, comparison=seen)
                rounded |= not seen.agrees
        if not found.failure:
            return Answer("agrees", calls=compared, rounded=rounded)
        if found.interrupted:
            return Answer("unknown", calls=compared, detail=found.failure)
        return Answer("crashes", calls=compared, call=compared, detail=found.failure)

    def _is_rounding(self, call: int, number: int, found: Tensor) -> bool:
        expected = self.reference.outputs[call][number]
        moved = [sample.outputs[call][number] for sample in self._on_nudged_inputs]
        if any(compare(tensor, found, self.tolerance).agrees for tensor in moved):
            return True  # this alone can excuse another shape, such as one more detected box
        if (expected.dtype, expected.shape) != (found.dtype, found.shape):
            return False
        alike = [tensor for tensor in moved if tensor.shape == expected.shape]
        return weigh(Replays(found, expected, None, alike, self._epsilon), self.tolerance) is None

    @functools.cached_property
    def _on_nudged_inputs(self) -> list[Prediction]:
        samples = []
        for size in HALF_PRECISION_NUDGES if self._narrow else NUDGES:
            step = size * self._epsilon
            calls = [
                {name: _nudged(array, step) for name, array in feeds.items()} for feeds in self.case.calls
            ]
            samples.append(self.worker.predict(self.case.replace(calls=calls), self.case.reference))
        return [sample for sample in samples if not sample.failure]


def _nudged(array: Array, step: float) -> Array:
    """Whole numbers stay, since they may be sizes or masks: an image's height of 640 must not become 639."""
    if not is_inexact(array.dtype.name):
        return array
    return np.where(array == np.round(array), array, nudged(ArrayTensor(array), step, wide=False).array())
