"""In words: why a group has its status, where its figures alone would mislead. For the page and ``show``."""

from __future__ import annotations

from collections.abc import Sequence

from cinnbisect.model.result import Finding, Group, Result
from cinnbisect.report import wording
from cinnbisect.report.views import GroupView

_NO_COUNTERPART = "the base run holds no counterpart of its output"
_DIFFERS_HARMLESSLY = (
    "it differs from the base run, but makes no error: rounding, or a difference in its inputs, explains "
    "that. This is usual where the true value is near zero, so that both runs hold only rounding noise"
)


def is_indirect(group: Group) -> bool:
    """Say whether a group was judged although its outputs were never compared with the base run's."""
    judged = group.status != "unchecked" and not group.reason
    return judged and bool(group.checks) and wording.largest_error(group) is None


def differs_harmlessly(group: Group, view: GroupView, rtol: float | None) -> bool:
    """``view`` holds one call, so the others are judged by their error and the usual ``rtol``."""
    if group.status != "agrees":
        return False
    outputs = (tensor for tensor in view.tensors if tensor.name.startswith("output") and not tensor.note)
    shows_it = any(tensor.comparison and not tensor.comparison.agrees for tensor in outputs)
    return shows_it or (rtol is not None and (wording.largest_error(group) or 0) > rtol)


def why(group: Group, finding: Finding | None, harmless: bool) -> str:
    if harmless:
        return _DIFFERS_HARMLESSLY
    if group.status == "wrong" and finding is None and group.cause not in (None, group.id):
        return f"it has the fault of group {group.cause}, in another compilation of the same code"
    if {check.base_call for check in group.checks if check.status == "wrong"} == {None}:
        return "the base run did not record the call in which it goes wrong, so it was judged by replay"
    if group.status == "inherits":
        return _why_it_inherits(group)
    if group.status == "agrees" and is_indirect(group):
        return f"it was checked by replay or through its readers, since {_NO_COUNTERPART}"
    return ""


def _why_it_inherits(group: Group) -> str:
    first = next((check.step for check in group.checks if check.status == "inherits"), 0)
    if before := sorted({c.step for c in group.checks if c.status == "agrees" and c.step < first}):
        steps = wording.counted("step", before)
        return f"it agrees at {steps}. From step {first} on, the error is in its inputs or weights"
    return f"its inputs carry the error; {_NO_COUNTERPART}" if is_indirect(group) else ""


def role(group: Group, result: Result) -> str:
    """Label a kernel that stands for none of the program's ops."""
    compiled = result.coverage.changed is not None
    return "" if group.ops else group.role or ("stands for no op" if compiled else "")


def cause_sentence(result: Result) -> str:
    """Say what ``bisect`` found. Its passes are in pipeline order, and the fault appears with the last."""
    if result.passes:
        *needed, culprit = result.passes
        after = f", and only after {_in_a_sentence(needed)}" if needed else ""
        return f"The fault comes with the pass {culprit}{after}."
    return {
        "static": "The fault comes with to_static itself, before any compiler.",
        "prim": "The fault comes with the decomposition into primitive ops, before any compiler.",
        "compiler": "The fault comes with the compiler.",
    }.get(result.stage or "", "")


def _in_a_sentence(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [wording.listed(names[:-1]), names[-1]]))
