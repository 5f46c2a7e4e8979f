"""Turn what Predictors showed into a result, and say when that result stands in place of the Executor's.

Each fault is a group, with the ops that it was cut down to. A model without any is one group.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.analysis.verdict import Assessment, conclude
from cinnbisect.model.graph import Graph
from cinnbisect.model.reasons import Code
from cinnbisect.model.result import Check, Finding, Group, Pair, Result, Status, Verdict
from cinnbisect.model.run import Call, Program, Run, RunInfo
from cinnbisect.model.tensor import ArrayTensor
from cinnbisect.numerics.compare import compare
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.probe import graphs, reproducer
from cinnbisect.probe.examination import Examination, ExaminedFault, Summary
from cinnbisect.probe.judge import Answer, PredictorJudge, half_precision
from cinnbisect.probe.locate import ModelShrinker
from cinnbisect.probe.predictor import Prediction, deleting
from cinnbisect.report import wording

Rows = list[tuple[str, str]]

# Whose result stands, by the Predictor's outcome and the Executor's verdict. "either" leaves it to the
# Executor if that run counts for itself, and does not merely imitate the Predictor.
_WHOSE_RESULT = {
    "agrees": {"match": "executor", "inconclusive": "either", "mismatch": "either", "crash": "either"},
    "differs": {"match": "predictor", "inconclusive": "predictor", "mismatch": "either", "crash": "either"},
    "crashes": {"match": "predictor", "inconclusive": "predictor", "mismatch": "either", "crash": "either"},
    "unknown": {"match": "predictor", "inconclusive": "either", "mismatch": "executor", "crash": "executor"},
}
_STATUSES: dict[str, Status] = {"agrees": "agrees", "unknown": "unchecked"}
_MAX_ID = 10**6  # a graph has a place for every number up to its last, and Paddle counts them from 1


@dataclass
class Checked:
    """A result that Predictors gave, with what the command shows beside it."""

    result: Result
    rows: Rows
    examinations: list[Examination]
    runs: tuple[Run, Run] | None


def predictor_decides(answer: Answer, in_executor: Verdict, executor_counts: bool) -> bool:
    whose = _WHOSE_RESULT[answer.outcome][in_executor]
    return whose == "predictor" or (whose == "either" and not executor_counts)


def worst(examinations: Sequence[Examination]) -> Examination:
    """The one that sets the verdict."""
    order = ["crashes", "differs", "unknown", "agrees"]
    return min(examinations, key=lambda examination: order.index(examination.answer.outcome))


def assess(examinations: Sequence[Examination], profile: str, tolerance: Tolerance) -> Assessment:
    workers = [examination.judge.worker for examination in examinations if examination.judge]
    facts = {"paddle": workers[0].paddle, "python": str(workers[0].python)} if workers else {}
    base = msgspec.structs.replace(RunInfo("base", compiler="Paddle Inference, unoptimised"), **facts)
    other = msgspec.structs.replace(RunInfo(profile, compiler="Paddle Inference's Predictor"), **facts)
    seen = Assessment(base, other, tolerance, runs=(Run(base), Run(other)))
    first = worst(examinations)
    for examination in examinations:
        summary, judge = examination.summary, examination.judge
        for fault, cut in zip(summary.faults, examination.cuts):
            _add_fault(seen, summary, fault, cut, _is_the_crash(fault, first))
        if not summary.faults:
            _add_model(seen, examination)
        seen.notices += examination.notices
        if judge and tolerance.rtol is None and (half := half_precision(judge.case.settings)):
            seen.notices.append(f"{summary.model} computes in {half}, so that dtype's tolerance was used")
    if first.answer.outcome == "crashes":
        when = "running" if first.found.created else "creating"
        other.ending, other.error = "failed", first.answer.detail
        other.detail = f"{first.answer.detail}, while {when} the Predictor of {first.summary.model}"
    return seen


def _new_group(seen: Assessment, summary: Summary) -> Group:
    status = _STATUSES.get(summary.answer.outcome, "wrong")
    seen.groups.append(
        Group(len(seen.groups), summary.model, "forward", ["Predictor"], [], [], status=status)
    )
    return seen.groups[-1]


def _add_model(seen: Assessment, examination: Examination) -> None:
    """Add a model that is right, or unchecked, or wrong only in the script."""
    summary, answer = examination.summary, examination.answer
    group, step = _new_group(seen, summary), answer.call or 0
    if examination.judge is not None:
        _add_call(seen, group, examination.judge, examination.found, examination.position, step, None)
    if answer.outcome == "unknown":
        group.reason = answer.detail
        seen.rule_out_match(f"{summary.model}: {answer.text}", Code.PARTLY_COMPARED)
    elif answer.outcome == "differs":
        group.sources = [summary.source] if summary.source else []
        group.kernels = [] if summary.layer else group.kernels
        finding = _add_finding(seen, group, answer, examination.judge, step)
        finding.evidence, finding.workaround = answer.detail, summary.avoid()
        finding.stage = "static" if summary.layer else "compiler"


def _add_fault(
    seen: Assessment, summary: Summary, fault: ExaminedFault, cut: ModelShrinker, is_the_crash: bool
) -> None:
    group, place, step = _new_group(seen, summary), fault.place, summary.answer.call or 0
    if place is not None:
        group.kernels, group.ops, group.layer = place.kernels or group.kernels, place.ops, place.layer
    _add_call(seen, group, cut.judge, cut.found, cut.answer.call or 0, step, cut.kernels)
    if is_the_crash:
        seen.other.failed_group = group.ops
        return
    finding = _add_finding(seen, group, cut.answer, cut.judge, step)
    finding.stage, finding.passes, finding.workaround = "compiler", fault.cause.passes, _avoid(fault, summary)
    how = "come out differently in the two Predictors"
    how = f"make only the optimised Predictor fail, with {cut.answer.detail}" if cut.answer.detail else how
    finding.evidence = (
        f"saved as a model of their own, these ops {how}" if place else f"the model's ops {how}"
    )
    if place is not None and place.overwrite:
        finding.note, finding.kind = place.overwrite, "overwrite"


def _add_finding(
    seen: Assessment, group: Group, answer: Answer, judge: PredictorJudge | None, step: int
) -> Finding:
    finding = Finding(group.id, True, 0, step, "forward", group.kernels, group.ops, group.sources)
    finding.layer, finding.output, finding.op_nodes = group.layer, answer.comparison, group.op_nodes
    finding.groups, finding.steps, finding.ranks, finding.feeds = [group.id], [step], [0], group.inputs
    finding.call = finding.base_call = group.checks[0].call if group.checks else 0
    if judge is not None and (wrong := judge.case.model.program.outputs.get(answer.output)):
        finding.value = Pair(wrong, wrong)
    group.cause = group.id
    seen.findings.append(finding)
    return finding


def _avoid(fault: ExaminedFault, summary: Summary) -> str:
    """Return the part of the advice that this fault explains."""
    own = [line for s in deleting(fault.cause.passes) if (line := s.as_python()) in summary.advice]
    if len(summary.faults) == 1 or not own:
        return summary.avoid()
    return "\n".join([*own, "With that and the other faults' advice, the Predictor was right."])


def _add_call(
    seen: Assessment,
    group: Group,
    judge: PredictorJudge,
    found: Prediction,
    position: int,
    step: int,
    kernels: Graph | None,
) -> None:
    """Give the page a group's ops, kernels and tensors, from one call of the judge's model."""
    model = judge.case.model.program
    if seen.runs is None or position >= len(judge.reference.outputs) or max(model.values) > _MAX_ID:
        return
    ops = graphs.as_one_op(model) if kernels is None else graphs.ops_of(model)
    kernels = kernels if kernels and kernels.nodes else ops
    feeds = judge.case.calls[position]
    fed = {n: ArrayTensor(feeds[value.name]) for n, value in model.values.items() if value.name in feeds}
    expected = dict(zip(model.outputs.values(), judge.reference.outputs[position]))
    actual = dict(zip(model.outputs.values(), found.outputs[position] if found.outputs[position:] else ()))
    key, call = f"{group.program}#{group.id}", len(seen.runs[0].calls)
    seen.runs[0].calls.append(Call(Program(key, group.program, ops, ops), fed | expected, step))
    seen.runs[1].calls.append(Call(Program(key, group.program, ops, kernels), fed | actual, step))
    group.op_nodes, group.kernel_nodes = list(range(len(ops.nodes))), list(range(len(kernels.nodes)))
    group.inputs, group.outputs = [Pair(n, n) for n in fed], [Pair(n, n) for n in expected]
    errors = [compare(expected[n], tensor, judge.tolerance).needed_rtol for n, tensor in actual.items()]
    error = None if None in errors or not errors else max(filter(None, errors), default=0.0)
    group.checks = [Check(call, call, 0, step, group.status, error)]


def result_of(seen: Assessment, examinations: Sequence[Examination], judged: bool, out: OutDir) -> Result:
    """``judged`` says that the verdict is about the Predictor's own fault, which `reduce` is then to take."""
    seen.details["deployed"] = msgspec.to_builtins([examination.summary for examination in examinations])
    result, first = conclude(seen), worst(examinations)
    if judged and first.answer.is_wrong:
        result.stage = "static" if first.summary.layer else "compiler"
        result.workaround = first.summary.avoid() if result.verdict == "crash" else ""
        result.passes = next((fault.cause.passes for fault in first.summary.faults), None) or None
        _keep_for_reduce(examinations, first, out)
    return result


def _keep_for_reduce(examinations: Sequence[Examination], first: Examination, out: OutDir) -> None:
    """``reduce`` counts the verdict's crash as 0, and then the findings."""
    numbers = itertools.count(int(first.answer.outcome == "crashes"))
    for examination in examinations:
        summary = examination.summary
        if not summary.faults and summary.answer.outcome == "differs":
            next(numbers)  # a finding that has no cut
        for fault, cut in zip(summary.faults, examination.cuts):
            number = 0 if _is_the_crash(fault, first) else next(numbers)
            if fault.place is not None:
                reproducer.keep_smallest(cut, fault.cause, summary.advice, out, number)


def _is_the_crash(fault: ExaminedFault, first: Examination) -> bool:
    return first.answer.outcome == "crashes" and any(fault is each for each in first.summary.faults[:1])


def rows(summary: Summary, result: Result) -> Rows:
    """Say what the findings leave unsaid."""
    config = wording.listed([line.removeprefix("config.") for line in summary.config], "; ")
    lines = [("deployed", summary.answer.text), ("config", config)]
    for cause, place in ((fault.cause, fault.place) for fault in summary.faults):
        if not cause.passes:
            lines.append(("passes", f"none: the fault stays with all {len(cause.searched)} deleted"))
        elif all(finding.passes != cause.passes for finding in result.findings):
            lines.append(("passes", wording.listed(cause.passes)))
        if place is not None and all(finding.ops != place.ops for finding in result.findings):
            lines.append(
                ("cut to", f"{wording.op_chain(place.ops)}, with the ids {wording.ranges(place.ids)}")
            )
        if cause.unsure:
            lines.append(("unsure", f"without {wording.listed(cause.unsure)} it fails in another way"))
        if cause.flaky:
            lines.append(("flaky", "the fault does not show in every Predictor"))
    shown = [result.workaround, *(finding.workaround for finding in result.findings[:1])]
    lines.append(("avoid", "" if summary.avoid() in shown else summary.avoid()))
    return [(label, text) for label, text in lines if text]
