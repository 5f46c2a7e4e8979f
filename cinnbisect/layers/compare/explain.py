"""Add to a finding which tensor differs, the source line in each model, and the likely cause.

API calls narrow a finding down to the two functions that differ. They never make a finding, since one
formula can be written in many ways: ``x * 2`` and ``x + x``.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from cinnbisect.analysis.verdict import Assessment
from cinnbisect.layers.capture.api_hooks import plain_name
from cinnbisect.layers.compare.step_graph import NodeOrigin, StepGraph
from cinnbisect.layers.match_layers import LayerCallPair
from cinnbisect.layers.options import LayerRules
from cinnbisect.layers.trace import Layer, LayerCall, ModelTrace, Slot, descend
from cinnbisect.model.graph import Source
from cinnbisect.model.result import Finding
from cinnbisect.model.tensor import Tensor
from cinnbisect.report import wording

Calls = tuple[LayerCall | None, LayerCall | None]  # the base's and the other's; None if that side has none
_OPENINGS = {
    "inputs": "the models were given different data: {}",
    "loss": "the loss functions differ in their {}",
    "weights": "the models hold different weights: {}",
    "statistics": "the running statistics differ after the step: {}",
    "optimizer": "the optimizers make a different {} from the same gradients",
    "layer": "its {} differs",
}


def layers_of(step: StepGraph, origin: NodeOrigin) -> tuple[Layer, Layer]:
    counterpart = origin.call.base.path if origin.call else step.pairing.weighted.get(origin.path, "")
    return step.base.layers[counterpart], step.other.layers[origin.path]


def describe(finding: Finding, step: StepGraph, origin: NodeOrigin) -> dict[str, object]:
    """Fill in a finding, and return the facts that go into the result's details."""
    layers, backward = layers_of(step, origin), finding.phase == "backward"
    tensor = step.assembly.labels[finding.value.value] if finding.value else ""
    sources, notes = _sources(step, origin), [opening(origin, tensor, backward)]
    finding.layer = origin.path or step.other.name
    finding.ops = [name.replace(layers[1].kind, layers[0].kind) for name in finding.kernels]
    calls = _differing_calls(step.rules, origin.call, backward) if origin.call else (None, None)
    if any(calls):
        left, right = (_function_name(trace, call) for trace, call in zip((step.base, step.other), calls))
        notes.append(_functions_note(left, right, backward))
        sources = calls[0].source if calls[0] else sources[0], calls[1].source if calls[1] else sources[1]
        finding.ops, finding.kernels = [left] if left else finding.ops, [right] if right else finding.kernels
    settings = setting_differences(*layers) + _layout_differences(step, origin)
    built = [layer.built for layer in layers if settings and not origin.neighbour]  # where they are set
    lines = list(filter(None, (*sources, *built)))
    finding.sources, finding.source = list(dict.fromkeys(lines)), lines[-1] if lines else None
    notes += settings + _hints(step, origin)
    for side, layer, source in zip(("base ", "other"), layers, sources):
        if origin.role not in ("inputs", "loss"):
            place = f" at {wording.places([source])}   {source.text}" if source else ""
            notes.append(f"{side} {layer.title}{place}")
    finding.note, finding.evidence = "\n".join(notes), _evidence(finding, step, origin)
    facts = {"role": origin.role, "tensor": tensor, "base": layers[0].path, "other": layers[1].path}
    own_code = origin.role in ("code", "layer") and any(layer.source for layer in layers)
    return {**facts, "own_code": own_code, "base_source": sources[0], "other_source": sources[1]}


def is_in_own_code(seen: Assessment) -> bool:
    """Say whether a finding is in code that the user wrote, where an API call may be to blame."""
    return any(facts["own_code"] for facts in seen.details["layers"]["findings"])


def add_api_calls(seen: Assessment, closer: Assessment) -> None:
    """Narrow the findings down, given the same step with its API calls recorded."""
    ours, theirs = (list(zip(x.findings, x.details["layers"]["findings"])) for x in (seen, closer))
    for (finding, facts), (narrow, found) in itertools.product(ours, theirs):
        if finding.phase == narrow.phase and all(facts[k] == found[k] for k in ("role", "tensor", "other")):
            finding.note, group = narrow.note, seen.groups[finding.group]
            if facts["role"] == "code" or not facts["other"]:  # a whole layer keeps the line that calls it
                finding.ops, finding.kernels, finding.source = narrow.ops, narrow.kernels, narrow.source
                finding.sources = group.sources = narrow.sources
                facts.update(found)


def _function_name(trace: ModelTrace, call: LayerCall | None) -> str:
    if call is None:
        return ""
    is_layer = any(call is found for found in descend(trace.calls))
    return trace.layers[call.path].kind if is_layer else call.path


def _functions_note(base: str, other: str, backward: bool) -> str:
    if not (base and other):
        return f"only the {'base' if base else 'other'} calls {base or other}"
    if backward:
        return f"the base's {base} and the other's {other} give the same result, but different gradients"
    if base == other:
        return f"both call {base} on the same tensor, so its arguments differ, or what it does with them"
    return f"the base calls {base} where the other calls {other}"


def _evidence(finding: Finding, step: StepGraph, origin: NodeOrigin) -> str:
    if origin.role in ("inputs", "weights"):
        return "the two were compared directly"
    if finding.confirmed:
        return "on the very same inputs, the base gives another result"
    if step.base.from_padiff or step.other.from_padiff:
        return "no earlier layer's error explains it. PaDiff saves no inputs, so check the code before it too"
    return "its inputs agree with the base's, and its result does not"


def opening(origin: NodeOrigin, tensor: str, backward: bool) -> str:
    if origin.role != "code":
        return _OPENINGS[origin.role].format(tensor)
    if origin.neighbour is None:
        return f"its own code, outside its paired sublayers, makes a different {tensor}"
    name = origin.neighbour.other.path
    return f"its own code {'after' if backward else 'before'} {name} gives that layer a different {tensor}"


def _sources(step: StepGraph, origin: NodeOrigin) -> tuple[Source | None, Source | None]:
    base, other = layers_of(step, origin)
    own_calls = (pair for pair in step.pairs if pair.other.path == origin.path)
    call = origin.neighbour or origin.call or next(own_calls, None)
    if call is None:
        return base.source, other.source
    if origin.role == "code" and origin.neighbour is None:
        return base.source or call.base.source, other.source or call.other.source
    return call.base.source, call.other.source


def setting_differences(base: Layer, other: Layer) -> list[str]:
    return [
        f"{name} is {base.settings[name]} in the base, and {value} in the other"
        for name, value in other.settings.items()
        if base.settings.get(name, value) != value
    ]


def _layout_differences(step: StepGraph, origin: NodeOrigin) -> list[str]:
    """Name a layout that differs, in the blamed layer or in the one that the blamed code feeds."""
    if (pair := origin.neighbour or origin.call) is None:
        return []
    base, other = step.base.layers[pair.base.path], step.other.layers[pair.other.path]
    if not step.misreads(pair):
        found = setting_differences(base, other) if origin.neighbour else []
        return [f"in {other.title}, {text}" for text in found if text.startswith("data_format")]

    def layout(trace: ModelTrace, major: bool) -> str:
        setting = f"batch_first={not major}" if trace.framework == "torch" else f"time_major={major}"
        return f"[{'time, batch' if major else 'batch, time'}, feature] ({setting})"

    left, right = layout(step.base, base.time_major), layout(step.other, other.time_major)
    return [f"both get the same tensor, but the base reads it as {left}, and the other as {right}"]


def _hints(step: StepGraph, origin: NodeOrigin) -> list[str]:
    if origin.call is None:
        return []
    hints, base, other = [], *layers_of(step, origin)
    for side, (name, trace) in enumerate((("base", step.base), ("other", step.other))):
        if unpaired := {trace.layers[call.path].title: None for call in origin.call.own_calls(side)[1:]}:
            hints.append(f"no counterpart was found for the {name}'s {wording.listed(list(unpaired))}")
        gradients = step.weights_of(origin.path, lambda trace: trace.grads)
        if lacking := [weight for weight, *both in gradients if both[1 - side] and not both[side]]:
            hints.append(f"the {name} gives its {wording.listed(lacking, ' and ')} no gradient")
    weights = step.weights_of(origin.path, lambda trace: trace.before or trace.after)
    if apart := [name for name, a, b in weights if a and b and not step.rules.agree(a, b)]:
        hints.append(f"its weights differ too: {wording.listed(apart)}")
    if base.compiled or other.compiled:
        hints.append("it is compiled, and so counts as one layer; `cinnbisect run` looks inside")
    return hints


def _differing_calls(rules: LayerRules, pair: LayerCallPair, backward: bool) -> Calls:
    base, other = _own_functions(pair, 0), _own_functions(pair, 1)
    if not any(call.apis for side in (0, 1) for call in pair.own_calls(side)):
        return None, None
    return (_in_backward if backward else _in_forward)(rules, base, other)


def _own_functions(pair: LayerCallPair, side: int) -> list[LayerCall]:
    """Return one side's API calls. An unpaired layer such as ``nn.GELU`` stands for its function."""
    calls = pair.own_calls(side)
    layers = [call for call in calls[1:] if not (call.children or call.apis)]
    return [*layers, *(api for call in calls for api in call.apis)]


def _agree(rules: LayerRules, left: Sequence[Slot], right: Sequence[Slot], grads: bool = False) -> bool:
    pairs = [(a.grad, b.grad) if grads else (a.value, b.value) for a, b in zip(left, right)]
    return all(a is b or (a and b and rules.agree(a, b)) for a, b in pairs)


def _in_backward(rules: LayerRules, base: list[LayerCall], other: list[LayerCall]) -> Calls:
    """Find the last two calls that agree in everything but the gradients of their inputs."""
    found = (
        (a, b)
        for b in reversed(other)
        for a in reversed(base)
        if len(a.inputs) == len(b.inputs) and all(slot.tracked for slot in (*a.inputs[:1], *b.inputs[:1]))
        if _agree(rules, a.outputs, b.outputs) and _agree(rules, a.inputs, b.inputs)
        if _agree(rules, a.outputs, b.outputs, True) and not _agree(rules, a.inputs, b.inputs, True)
    )
    return next(found, (None, None))


def _in_forward(rules: LayerRules, base: list[LayerCall], other: list[LayerCall]) -> Calls:
    """Find two calls that read the same tensor, and whose results the opposite model never computes."""
    same = [(a, b) for a in base for b in other if _agree(rules, a.outputs, b.outputs)]
    left = _with_lasting_effect(base, {a for a, _ in same})
    right = _with_lasting_effect(other, {b for _, b in same})
    if not (left and right):
        return next(iter(left), None), next(iter(right), None)

    def fit(calls: tuple[LayerCall, LayerCall]) -> tuple[bool, bool]:
        a, b = calls
        return _agree(rules, a.inputs, b.inputs), plain_name(a.path) == plain_name(b.path)

    # Any input will do, since operands may come in another order and weights in another layout.
    found = [
        (a, b)
        for b, a in itertools.product(right, left)
        if any(rules.agree(x.value, y.value) for x in a.inputs for y in b.inputs)
    ]
    return max(found, key=fit) if found else (None, None)


def _with_lasting_effect(calls: list[LayerCall], agreeing: set[LayerCall]) -> list[LayerCall]:
    """Leave out the calls that agree, and those whose result only leads to a call that agrees."""
    writers: dict[Tensor, list[LayerCall]] = {}
    for call in calls:
        for slot in call.outputs:
            writers.setdefault(slot.value, []).append(call)
    harmless, queue = set(agreeing), list(agreeing)
    while queue:
        call = queue.pop()
        # `zeros_like(x)` and its like agree whatever `x` holds, so they say nothing about it.
        for slot in () if call.path.endswith("_like") or call.path.startswith("new_") else call.inputs:
            earlier = [writer for writer in writers.get(slot.value, ()) if writer not in harmless]
            harmless.update(earlier)
            queue += earlier
    return [call for call in calls if call not in harmless]
