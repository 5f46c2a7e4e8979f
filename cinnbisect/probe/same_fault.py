"""Tell whether a fault that the Executor showed, under a profile, is the one that the Predictor has."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from cinnbisect.model.comparison import Tolerance
from cinnbisect.model.result import Result
from cinnbisect.model.tensor import Tensor
from cinnbisect.numerics.compare import compare
from cinnbisect.probe.judge import Answer
from cinnbisect.probe.predictor import Prediction
from cinnbisect.probe.recorded import Recorded


def relate(answer: Answer, found: Prediction, result: Result, recorded: Recorded | None) -> Answer:
    """Return the Predictor's answer, with what it says about the Executor's ``result``."""
    shows, relation = None, ""
    if result.verdict == "crash" and answer.outcome != "unknown":
        shows = answer.outcome == "crashes"
        relation = "it fails there too" if shows else "the crash does not show there"
    elif result.findings and recorded is not None and answer.outcome in ("agrees", "differs"):
        shows, relation = _shows(answer, found, recorded, result.tolerance)
    text = f"{relation}: {answer.text}" if relation else answer.text
    return msgspec.structs.replace(answer, shows_finding=shows, text=text)


def _shows(
    answer: Answer, found: Prediction, recorded: Recorded, tolerance: Tolerance
) -> tuple[bool | None, str]:
    """That both are wrong could be two faults. That both give the same wrong outputs could not."""
    base, wrong = recorded.base_outputs(), recorded.outputs()
    if _same(base, wrong, tolerance):
        return None, "the finding does not reach the outputs on these inputs, so the Predictor cannot show it"
    if answer.outcome == "agrees":
        return False, "the finding does not show there"
    if recorded.step < len(found.outputs) and _same(wrong, found.outputs[recorded.step], tolerance):
        return True, "the finding shows there, with the same wrong outputs"
    return None, "it is wrong there too, but in another way, so the cause may be another"


def _same(left: Sequence[Tensor | None], right: Sequence[Tensor | None], tolerance: Tolerance) -> bool:
    pairs = zip(left, right)
    return len(left) == len(right) and all(a and b and compare(a, b, tolerance).agrees for a, b in pairs)
