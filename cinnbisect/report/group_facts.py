"""A group in words, for the page and for ``show``: what it is, and why it has its status."""

from __future__ import annotations

from collections import defaultdict

from cinnbisect.model.result import Group, Result
from cinnbisect.report import answer, wording
from cinnbisect.report.listing import GroupView
from cinnbisect.report.wording import Rows, Text, links

_DIFFERS_HARMLESSLY = (
    "it differs from the base run, but makes no error: rounding, or a difference in its inputs, explains "
    "that. This is usual where the true value is near zero, so that both runs hold only rounding noise"
)
_NOT_IN_BASE = "the base run has no such output, so it was checked by rerunning its ops, or with its readers"


def is_indirect(group: Group) -> bool:
    """Say whether a group was judged although its outputs were never compared with the base run's."""
    judged = group.status in ("agrees", "inherits") and not group.reason
    return judged and bool(group.checks) and wording.largest_error(group) is None


class GroupFacts:
    def __init__(self, result: Result, rtol: float | None, compared: bool = True) -> None:
        """``compared`` is false for a single run, whose groups have no status."""
        self._result, self._rtol, self._compared = result, rtol, compared
        self._findings = wording.findings_by_group(result)
        self._readers: dict[int, list[int]] = defaultdict(list)
        for group in result.groups:
            for parent in group.parents:
                self._readers[parent].append(group.id)
        self._damage: dict[int, Text] = {}
        for finding in result.findings:
            for groups, side in zip(answer.victims(finding, result), ("result", "input")):
                for group in (group for group in groups if finding.overwritten and group.id != finding.group):
                    value = finding.overwritten and finding.overwritten.value
                    self._damage[group.id] = [
                        *links([finding.group], "group"),
                        f" overwrites its {side} %{value}",
                    ]

    def rows(self, group: Group, view: GroupView) -> Rows:
        finding = self._findings.get(group.id)
        others = [number for number in finding.groups if number != group.id] if finding else []
        members = " → ".join(name.partition(".")[2] or name for name in group.members)
        ops = " → ".join(name.removeprefix("pd_op.") for name in group.ops)
        rows: Rows = [
            ("why", self._why(group, view) if self._compared else ""),
            ("reason", group.reason * self._compared),
            ("harmed", self._damage.get(group.id, "")),
            ("with", [*links(others, "group"), ": the fault lies there or here"] if others else ""),
            (wording.kernel_label(self._result, len(group.kernels)), ", ".join(group.kernels)),
            ("function", group.function),
            ("role", self.role(group)),
            ("ops" if group.ops[1:] else "op", ops * (group.ops != group.kernels)),
            ("members", members and f"{members}  (as the compiler lists them, after its rewrites)"),
            ("layer", group.layer),
            ("program", group.program),
            ("reads", links(group.parents, "group")),
            ("read by", links(self._readers[group.id], "group")),
        ]
        return [*wording.filled(rows), *(answer.evidence_rows(finding, self._result) if finding else [])]

    def role(self, group: Group) -> str:
        """Label a kernel that stands for none of the program's ops."""
        compiled = self._result.coverage.changed is not None
        return "" if group.ops else group.role or ("stands for no op" if compiled else "")

    def _why(self, group: Group, view: GroupView) -> Text:
        cause = [] if group.cause in (None, group.id) else links([group.cause or 0], "group")
        if group.note:
            return [group.note, *(["; see ", *cause] if cause else [])]
        if group.status == "wrong":
            return ["it has the fault of ", *cause] if cause and group.id not in self._findings else ""
        if group.status == "inherits":
            first = next((check.step for check in group.checks if check.status == "inherits"), 0)
            later = any(check.status == "agrees" and check.step < first for check in group.checks)
            since = f", through its inputs or weights from step {first} on" * later
            return ["it inherits the error of ", *cause, since] if cause else ""
        if group.status == "agrees" and self._differs(group, view):
            return _DIFFERS_HARMLESSLY
        return _NOT_IN_BASE * is_indirect(group)

    def _differs(self, group: Group, view: GroupView) -> bool:
        """``view`` holds one call, so the others are judged by their error and the usual ``rtol``."""
        outputs = (tensor for tensor in view.tensors if tensor.name.startswith("output") and not tensor.note)
        shows_it = any(tensor.comparison and not tensor.comparison.agrees for tensor in outputs)
        return shows_it or (self._rtol is not None and (wording.largest_error(group) or 0) > self._rtol)
