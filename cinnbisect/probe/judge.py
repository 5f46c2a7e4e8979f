"""Compare a Predictor's outputs with those of an unoptimised one, by the watch's rule for rounding."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from cinnbisect.agent.common.agreement import DEFAULT_RTOL, machine_epsilon
from cinnbisect.agent.common.compare import Comparison, Tolerance
from cinnbisect.agent.common.predictor_config import Setting
from cinnbisect.agent.common.rounding import Experiments, Nudge, Results
from cinnbisect.model.tensor import Array, Tensor
from cinnbisect.numerics.compare import compare
from cinnbisect.probe.model_files import with_parameters
from cinnbisect.probe.predictor import Case, Prediction, PredictorWorker, as_copy
from cinnbisect.report import wording
from cinnbisect.search.journal import TrialOutcome, crash_cause

# Nothing can look inside a Predictor for a second opinion. So an output that is within the tolerance is wrong
# only if it is off by this many times what rounding explains.
PLAIN_EXCESS = 10
_HALF_PRECISIONS = {"Half": "float16", "Bfloat16": "bfloat16"}  # by their names in `Config.Precision`


class Answer(Struct):
    """``unknown`` means that there was nothing to compare with, as when the unoptimised Predictor fails."""

    outcome: Literal["agrees", "differs", "crashes", "unknown"]
    shows_finding: bool | None = None  # None where there is no finding, or the outputs cannot tell
    calls: int = 0  # how many were compared
    call: int | None = None  # the first that differs or crashes
    output: str = ""
    comparison: Comparison | None = None
    detail: str = ""
    text: str = ""  # all of this in words
    rounded: bool = False  # an output is past the tolerance, but moving the inputs by rounding does as much

    def __post_init__(self) -> None:
        self.text = self.text or self._describe()

    def replace(self, **changes: Any) -> Answer:
        fields: dict[str, Any] = {**msgspec.structs.asdict(self), "text": "", **changes}
        return Answer(**fields)

    @property
    def is_wrong(self) -> bool:
        return self.outcome in ("differs", "crashes")

    def _describe(self) -> str:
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
        return TrialOutcome("bad" if same else "cannot tell", text=self.text)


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
        self._epsilon = machine_epsilon(half) if half else 0.0
        self._experiments: dict[int, Experiments] = {}  # by call

    def of(self, case: Case) -> PredictorJudge:
        return PredictorJudge(self.worker, case, self.tolerance)

    def with_settings(self, settings: Sequence[Setting]) -> PredictorJudge:
        """The new judge shares what is known of the unoptimised Predictor."""
        other = copy.copy(self)
        other.case, other.reference = self.case.replace(settings=settings), self.reference
        return other

    def adding(self, settings: Sequence[Setting]) -> PredictorJudge:
        return self.with_settings([*self.case.settings, *settings])

    @functools.cached_property
    def reference(self) -> Prediction:
        return self.worker.predict(self.case, self.case.reference)

    def predict(self, more: Sequence[Setting] = ()) -> Prediction:
        return self.worker.predict(self.case, [*self.case.settings, *more])

    def trial(self, settings: Sequence[Setting]) -> Answer:
        """Judge a new Predictor that has these settings, in place of the case's."""
        return self.answer(
            Prediction([]) if self.reference.failure else self.worker.predict(self.case, settings)
        )

    def answer(self, found: Prediction) -> Answer:
        if self.reference.failure:
            return Answer(
                "unknown",
                detail=f"the unoptimised one fails, with {self.reference.failure}. Check the inputs",
            )
        compared, rounded, all_nan = len(found.outputs), False, False
        for call, outputs in enumerate(found.outputs):
            pairs = zip(self.case.model.program.outputs, self.reference.outputs[call], outputs)
            seen = {name: compare(expected, actual, self.tolerance) for name, expected, actual in pairs}
            if not all(comparison.identical for comparison in seen.values()):
                for name, comparison in self._wrong_outputs(call, outputs, seen):
                    return Answer("differs", calls=compared, call=call, output=name, comparison=comparison)
            rounded |= not all(comparison.agrees for comparison in seen.values())
            all_nan |= all(0 < each.base_nan == math.prod(each.shape) for each in seen.values())
        if found.failure and not found.interrupted:
            return Answer("crashes", calls=compared, call=compared, detail=found.failure)
        if found.failure or all_nan:
            why = "the outputs of a call are all NaN, unoptimised too. Give it other inputs"
            why = f"it was ended from outside, by {found.failure}. Try again" if found.failure else why
            return Answer("unknown", calls=compared, detail=why)
        return Answer("agrees", calls=compared, rounded=rounded)

    def _wrong_outputs(
        self, call: int, outputs: Sequence[Tensor], seen: dict[str, Comparison]
    ) -> Iterator[tuple[str, Comparison]]:
        for name, difference in self._rule(call).unexplained(self._by_name(outputs)).items():
            if not seen[name].agrees:
                yield name, seen[name]
            elif PLAIN_EXCESS < difference.excess < math.inf:  # describe it by a tolerance that it breaks
                number, tighter = list(seen).index(name), Tolerance(seen[name].error / PLAIN_EXCESS)
                yield name, compare(self.reference.outputs[call][number], outputs[number], tighter)

    def _by_name(self, outputs: Sequence[Tensor]) -> Results:
        return {name: as_copy(t.array()) for name, t in zip(self.case.model.program.outputs, outputs)}

    def _rule(self, call: int) -> Experiments:
        if call not in self._experiments:
            dtypes = {value.type.dtype for value in self.case.model.program.values.values() if value.type}
            half = bool(self._epsilon or dtypes & set(_HALF_PRECISIONS.values()))
            expected, run = self._by_name(self.reference.outputs[call]), functools.partial(self._rerun, call)
            self._experiments[call] = Experiments(expected, run, self.tolerance, half=half, thrifty=True)
        return self._experiments[call]

    def _rerun(self, call: int, nudge: Nudge) -> Results:
        """The weights move too, as under the watch. A language model's inputs are all integers."""

        def moved(array: Array) -> Array:
            return nudge(as_copy(array), self._epsilon)[0].view(array.dtype)

        feeds = {name: moved(array) for name, array in self.case.calls[call].items()}
        model = with_parameters(self.case.model, moved, self.worker.scratch / "moved.pdiparams")
        found = self.worker.predict(self.case.replace(model=model, calls=[feeds]), self.case.reference)
        return self._by_name(found.outputs[0]) if found.outputs else {}
