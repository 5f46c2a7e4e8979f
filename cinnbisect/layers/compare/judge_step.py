"""Walk two models' steps, and allow a match only if everything was seen to agree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from cinnbisect.analysis.diff import walk_runs
from cinnbisect.analysis.verdict import Assessment, conclude, not_compared
from cinnbisect.layers import layouts
from cinnbisect.layers.compare import explain
from cinnbisect.layers.compare.step_graph import NodeOrigin, StepGraph
from cinnbisect.layers.match_layers import unpaired_weights
from cinnbisect.layers.options import BACKWARD, FORWARD, GRADS, WEIGHTS, LayerRules
from cinnbisect.layers.trace import Layer, ModelTrace, descend
from cinnbisect.model.reasons import Code, Reason
from cinnbisect.model.result import Finding
from cinnbisect.model.run import Run, RunInfo
from cinnbisect.numerics.compare import limits, off_elements
from cinnbisect.numerics.identical import identical
from cinnbisect.report import wording

# Rounding moves about one activation in a million across a threshold such as ReLU's, which changes the
# few gradient elements that depend on it. A wrong formula changes far more than this share.
THRESHOLD_CROSSED_SHARE = 0.005
THRESHOLD_CROSSED = "a few gradient elements differ, as when rounding moves an input over a ReLU's threshold"
# Two gradients that differ by this much of their own size are taken for rounding error around zero,
# since they have agreed at the scale of their terms.
NOISY_GRADIENT_RTOL = 1e-3
MAGNIFIED = "the optimizer magnifies gradients that are only rounding noise"
_FOLLOW = "To judge each layer on the same inputs, record the second with create_model(..., follow=DUMP)"


def _info(trace: ModelTrace) -> RunInfo:
    paddle = trace.version if trace.framework == "paddle" else ""
    return RunInfo(f"{trace.name} ({trace.framework})", compiler="", paddle=paddle)


def unpairable(base: ModelTrace, other: ModelTrace, reason: str) -> Assessment:
    return not_compared(_info(base), _info(other), reason)


def judge_step(
    ranks: Sequence[tuple[ModelTrace, ModelTrace]], rules: LayerRules, drifted: bool = False
) -> Assessment:
    """Compare one step, given the base's trace and the other's on each rank."""
    base, other = ranks[0]
    rules = rules.for_same_inputs(base) if other.followed or base.followed else rules
    steps = [StepGraph(left, right, rules, drifted) for left, right in ranks]
    calls = [step.assembly.calls(other.name, other.step, step.other.rank) for step in steps]
    runs = Run(_info(base), [left for left, _ in calls]), Run(_info(other), [right for _, right in calls])
    result = walk_runs(*runs, rules.tolerance)
    _review(result, steps)
    if result.unchecked:
        result.rule_out_match(_why_unchecked(result, other), first=True)
    if not result.groups:
        result.rule_out_match(
            "the dumps hold nothing to compare. Run the models before dumping them", first=True
        )
    result.obstacles[:0] = [Reason(Code.PARTLY_COMPARED, text) for s in steps for text in _problems(s)]
    result.notices += [text for step in steps for text in _notices(step, result)]
    return result


def _review(result: Assessment, steps: list[StepGraph]) -> None:
    """Confirm the findings that had the very same inputs, and drop those that rounding can explain."""
    kept: dict[object, Finding] = {}
    details = []
    for finding in result.findings:
        step, group = steps[finding.call], result.groups[finding.group]
        index = group.kernel_nodes[0]
        origin, (base, other) = step.origins[index], step.assembly.tensors
        same = all(identical(base[v], other[v]) for v in step.assembly.nodes[index].inputs)
        finding.confirmed = same and not (step.base.from_padiff or step.other.from_padiff)
        if doubt := "" if same else _rounding(finding, step, origin):
            group.status, group.reason = "unchecked", doubt
            for check in group.checks:
                check.status, check.reason = "unchecked", doubt
            result.unchecked = {group.id: Reason(Code.ROUNDING, doubt), **result.unchecked}
            continue
        # Report a layer once: its fault shows in each call, and mostly in its gradients and new weights too.
        fault = origin.path if origin.role not in ("inputs", "loss") else (origin.role,)
        if fault not in kept:
            kept[fault] = finding
            details.append(explain.describe(finding, step, origin))
            group.sources = finding.sources
        else:
            label = step.assembly.labels[finding.value.value] if finding.value else ""
            group.cause = kept[fault].group
            group.note = explain.opening(origin, label, finding.phase == "backward")
        kept[fault].ranks = sorted({*kept[fault].ranks, finding.rank})
    for group in result.groups:
        labels = steps[group.checks[0].call].assembly.labels
        group.value_names = {pair.value: labels[pair.value] for pair in (*group.inputs, *group.outputs)}
    result.findings = list(kept.values())
    result.details["layers"] = {"findings": msgspec.to_builtins(details)}


def _rounding(finding: Finding, step: StepGraph, origin: NodeOrigin) -> str:
    """Say how rounding can explain a backward finding whose inputs were not identical, if it can."""
    output = finding.output
    if output is None or output.base_type or finding.value is None or finding.phase == "forward":
        return ""
    base, other = (side[finding.value.value] for side in step.assembly.tensors)
    if origin.role in ("layer", "code"):
        finite = (output.base_nan, output.base_inf) == (output.other_nan, output.other_inf)
        return THRESHOLD_CROSSED if finite and output.off <= THRESHOLD_CROSSED_SHARE * other.size else ""
    label = step.assembly.labels[finding.value.value]
    for name, left, right in step.weights_of(origin.path, lambda trace: trace.grads):
        if origin.role == "optimizer" and name == label and left and right and left.shape == base.shape:
            off = off_elements(base.array(), other.array(), *limits(base, step.rules.tolerance))
            if off_elements(left.array(), right.array(), NOISY_GRADIENT_RTOL, 0.0)[off].all():
                return MAGNIFIED
    return ""


def _why_unchecked(result: Assessment, other: ModelTrace) -> str:
    number, reason = next(iter(result.unchecked.items()))
    group = result.groups[number]
    what = f"{group.layer or other.name} ({group.kernels[0]}, {group.phase})"
    if reason.involves(Code.RANDOM):
        return f"{what} draws random numbers, which differ. Call eval() on both models, or toggle_dropout()"
    why = reason.text if reason.involves(Code.NO_REPLAY) else str(reason)
    advice = "Try single_step=True" if other.followed else _FOLLOW
    return f"{what} differs and cannot be blamed: {why}. {advice}"


def _is_left_out(layer: Layer) -> bool:
    return layer.hidden or not layer.assigned or layer.mapped is not None


def _problems(step: StepGraph) -> list[str]:
    """Return the reasons why a step is no match even if everything that was compared agrees."""
    base, other, parts, found = step.base, step.other, set(step.rules.parts), [step.pairing.map_problem]
    if parts & {GRADS, WEIGHTS}:
        sides = step.pairing.unpaired_base, step.pairing.unpaired_other
        found.append(unpaired_weights(*([x for x in side if not _is_left_out(x)] for side in sides)))
        found += _trained_extra_weights(step)
    if parts & {FORWARD, BACKWARD}:
        found += _call_problems(step)
    lacks_gradients = (base.from_padiff or other.from_padiff) and (base.grads is None or other.grads is None)
    if parts & {BACKWARD, GRADS} and base.has_backward != other.has_backward and not lacks_gradients:
        found.append(f"only the {'base' if base.has_backward else 'other'} has a backward pass. Run both")
    return [problem for problem in found if problem]


def _call_problems(step: StepGraph) -> Iterator[str]:
    if len(step.base.calls) != len(step.other.calls):
        calls = f"{len(step.base.calls)} times, and the other {len(step.other.calls)}"
        yield f"the base was called {calls}. Call both alike"
    for root in step.roots:
        counts = len(root.base.outputs), len(root.other.outputs)
        if not root.other.finished or not root.base.finished:
            yield "a model's call ended in an error. Mend that first"
        elif counts[0] != counts[1] or not counts[0]:
            yield f"the base returns {wording.plural(counts[0], 'tensor')}, and the other {counts[1]}"
        elif all(slot.value.size and np.isnan(slot.value.array()).all() for slot in root.base.outputs):
            yield "the base returns only NaN, which shows nothing. Try other inputs or weights"
    paired = {pair.other for pair in step.pairs}
    for call in (call for call in descend(step.other.calls) if call not in paired):
        if any(slot.passed or slot.grad_passed for slot in (*call.inputs, *call.outputs)):
            yield f"{call.path} was given the tensors of a layer that is not its counterpart"


def _trained_extra_weights(step: StepGraph) -> Iterator[str]:
    """Once an optimizer has moved a norm's extra ones and zeros, the models no longer compute the same."""
    for name, trace, set_aside in zip(("base", "other"), (step.base, step.other), step.pairing.set_aside):
        for path, names in set_aside.items():
            after = {n: w.array() for n, w in (trace.after or {}).get(path, {}).items() if n in names}
            if len(layouts.identity_names(after)) < len(after):
                yield (
                    f"only the {name}'s {trace.layers[path].title} has {' and '.join(names)}, which its "
                    "optimizer trains. Build both norms with weights, or both without"
                )


def _notices(step: StepGraph, result: Assessment) -> list[str]:
    base, other, pairing, parts, found = step.base, step.other, step.pairing, set(step.rules.parts), []
    left_out = [x.path for x in (*pairing.unpaired_base, *pairing.unpaired_other) if _is_left_out(x)]
    if (names := wording.listed([*step.skipped, *left_out])) and parts & {GRADS, WEIGHTS}:
        found.append(f"the weights of these mapped or listed layers were not compared: {names}")
    for name, set_aside in zip(("base", "other"), pairing.set_aside):
        if set_aside:
            found.append(
                f"only the {name} has weights of ones and zeros in {wording.listed(list(set_aside))}. "
                "They change no output, but an optimizer would train them"
            )
    if parts & {BACKWARD, GRADS} and not (base.has_backward or other.has_backward) and not result.findings:
        found.append("neither model has a backward pass, so no gradient was compared")
    elif BACKWARD in parts and base.has_input_gradients != other.has_input_gradients:
        found.append("only one side has the gradients of layers' inputs, so the weights' stood in for them")
    blamed = {finding.layer for finding in result.findings}
    for pair in step.pairs:
        layers = base.layers[pair.base.path], other.layers[pair.other.path]
        if pair.other.path not in blamed and (differences := explain.setting_differences(*layers)):
            found.append(f"in {layers[1].title}, {differences[0]}")
        if pair.parent and pair.other.finished and len(pair.base.outputs) != len(pair.other.outputs):
            found.append(f"{layers[1].title} returns more tensors on one side; those were not compared")
    rest = len(found) - wording.MAX_NAMES
    return found[: wording.MAX_NAMES] + [f"and {rest} more such notes"] * (rest > 0)


def is_match(seen: Assessment) -> bool:
    return conclude(seen).verdict == "match"


def merge_steps(steps: list[Assessment]) -> Assessment:
    """Return the step that decides the verdict, with the numbers and notes of all."""
    shown = steps[-1] if steps[-1].findings else next((x for x in steps if not is_match(x)), steps[-1])
    shown.steps = [number for step in steps for number in step.steps]
    shown.notices = [notice for step in steps for notice in step.notices]
    return shown
