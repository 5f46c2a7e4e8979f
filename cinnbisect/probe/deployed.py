"""Turn what the Predictor showed into an assessment, and into lines for the terminal.

Each model is one group. A wrong model's group holds the ops that its fault was narrowed to.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from cinnbisect.analysis.synthetic import Assembly
from cinnbisect.analysis.verdict import Assessment, conclude
from cinnbisect.model.comparison import Tolerance
from cinnbisect.model.reasons import Code
from cinnbisect.model.result import Check, Finding, Group, Pair, Result, Status
from cinnbisect.model.run import Run, RunInfo
from cinnbisect.numerics.compare import compare
from cinnbisect.probe.examination import Examination, Summary
from cinnbisect.report import wording

Rows = list[tuple[str, str]]


@dataclass
class Checked:
    """A result that Predictors gave, with what the command shows beside it."""

    result: Result
    rows: Rows
    examinations: list[Examination]
    runs: tuple[Run, Run] | None


_STATUSES: dict[str, Status] = {
    "agrees": "agrees",
    "differs": "wrong",
    "crashes": "wrong",
    "unknown": "unchecked",
}


def first_wrong(examinations: Sequence[Examination]) -> Examination | None:
    """A crash comes before a wrong output, as it does in the verdict."""
    wrong = [examination for examination in examinations if examination.answer.is_wrong]
    return min(wrong, key=lambda examination: examination.answer.outcome != "crashes", default=None)


def assess(examinations: Sequence[Examination], profile: str, tolerance: Tolerance) -> Assessment:
    workers = [examination.judge.worker for examination in examinations if examination.judge]
    facts = {"paddle": workers[0].paddle, "python": str(workers[0].python)} if workers else {}
    base = msgspec.structs.replace(RunInfo("base", compiler="Paddle Inference, unoptimised"), **facts)
    other = msgspec.structs.replace(RunInfo(profile, compiler="Paddle Inference's Predictor"), **facts)
    seen = Assessment(base, other, tolerance, runs=(Run(base), Run(other)))
    for examination in examinations:
        _add_model(seen, examination)
        seen.notices += examination.notices
        if examination.answer.outcome == "unknown":
            seen.rule_out_match(
                f"{examination.summary.model}: {examination.answer.text}", Code.PARTLY_COMPARED
            )
    wrong = first_wrong(examinations)
    if wrong is not None and wrong.found is not None and wrong.answer.outcome == "crashes":
        when = "running" if wrong.found.created else "creating"
        other.ending = "failed"
        other.detail = f"{wrong.answer.detail}, while {when} the Predictor of {wrong.summary.model}"
    return seen


def _add_model(seen: Assessment, examination: Examination) -> None:
    summary, place = examination.summary, examination.summary.place
    status = _STATUSES[summary.answer.outcome]
    group = Group(len(seen.groups), summary.model, "forward", ["Predictor"], [], [], status=status)
    group.reason = summary.answer.detail if status == "unchecked" else ""
    seen.groups.append(group)
    if place is not None:
        group.kernels, group.ops, group.layer = place.kernels or group.kernels, place.ops, place.layer
    _add_outputs(seen, group, examination)
    if place is not None and summary.answer.outcome == "differs":
        step = summary.answer.call or 0
        finding = Finding(group.id, True, 0, step, "forward", group.kernels, group.ops, [], layer=place.layer)
        finding.output, finding.workaround = place.answer.comparison, summary.avoid()
        finding.groups, finding.steps, finding.ranks = [group.id], [step], [0]
        finding.call = finding.base_call = group.checks[0].call
        finding.evidence = (
            "saved as a model of their own, these ops come out differently in the two Predictors"
        )
        finding.note, finding.kind = place.overwrite, "overwrite" if place.overwrite else "value"
        seen.findings.append(finding)


def _add_outputs(seen: Assessment, group: Group, examination: Examination) -> None:
    """Give the page the model's outputs in one call: the first wrong one, or else the first."""
    judge, found, shown = examination.judge, examination.found, examination.position
    if seen.runs is None or judge is None or found is None or shown >= len(found.outputs):
        return
    pairs, assembly = list(zip(judge.reference.outputs[shown], found.outputs[shown])), Assembly()
    step = examination.answer.call or 0
    values = [assembly.value(*pair, name) for pair, name in zip(pairs, judge.case.model.program.outputs)]
    assembly.node("Predictor", [], values)
    calls = assembly.calls(group.program, step)
    position = len(seen.runs[0].calls)
    for run, call in zip(seen.runs, calls):
        run.calls.append(call)
    errors = [compare(*pair, judge.tolerance).needed_rtol for pair in pairs]
    error = None if None in errors else max(filter(None, errors), default=0.0)
    group.kernel_nodes, group.op_nodes, group.outputs = [0], [0], [Pair(value, value) for value in values]
    group.checks = [Check(position, position, 0, step, group.status, error)]


def result_of(seen: Assessment, examinations: Sequence[Examination], judged: bool) -> Result:
    """``judged`` says that the verdict is about the Predictor's own fault, so its passes are the result's."""
    seen.details["deployed"] = msgspec.to_builtins([examination.summary for examination in examinations])
    result, wrong = conclude(seen), first_wrong(examinations)
    if judged and wrong is not None and wrong.summary.cause is not None:
        result.stage, result.passes = "compiler", wrong.summary.cause.passes or None
    return result


def rows(summary: Summary, result: Result) -> Rows:
    cause, place = summary.cause, summary.place
    is_finding = bool(result.findings) and result.findings[0].workaround == summary.avoid()
    config = wording.listed([line.removeprefix("config.") for line in summary.config], "; ")
    lines = [("deployed", summary.answer.text), ("config", config)]
    if cause is not None:
        none = f"none: the fault stays with all {len(cause.searched)} deleted"
        lines += [
            ("passes", wording.listed(cause.passes) or none),
            (
                "unsure",
                f"without {wording.listed(cause.unsure)} it fails in another way" if cause.unsure else "",
            ),
            ("flaky", "the fault does not show in every Predictor" if cause.flaky else ""),
        ]
    if place is not None and all(finding.ops != place.ops for finding in result.findings):
        lines.append(("cut to", f"{wording.op_chain(place.ops)}, with the ids {wording.ranges(place.ids)}"))
    lines.append(("avoid", "" if is_finding else summary.avoid()))
    return [(label, text) for label, text in lines if text]
