"""Add to a finding which tensor differs, the source line in each model, and the likely cause."""

from __future__ import annotations

from cinnbisect.layers.compare.api_calls import differing_calls
from cinnbisect.layers.compare.step_graph import NodeOrigin, StepGraph
from cinnbisect.layers.trace import Layer, LayerCall, ModelTrace, descend
from cinnbisect.model.graph import Source
from cinnbisect.model.result import Finding
from cinnbisect.report import wording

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
    sources, notes = _sources(step, origin), [_opening(origin, tensor, backward)]
    finding.layer = origin.path or step.other.name
    finding.ops = [name.replace(layers[1].kind, layers[0].kind) for name in finding.kernels]
    calls = differing_calls(step.rules, origin.call, backward) if origin.call else (None, None)
    if any(calls):
        left, right = (_function_name(trace, call) for trace, call in zip((step.base, step.other), calls))
        notes.append(_functions_note(left, right, backward))
        sources = calls[0].source if calls[0] else sources[0], calls[1].source if calls[1] else sources[1]
        finding.ops, finding.kernels = [left] if left else finding.ops, [right] if right else finding.kernels
    finding.sources = list(dict.fromkeys(source for source in sources if source))
    notes += setting_differences(*layers)
    notes += _hints(step, origin)
    for side, layer, source in zip(("base ", "other"), layers, sources):
        if origin.role not in ("inputs", "loss"):
            place = f" at {wording.places([source])}   {source.text}" if source else ""
            notes.append(f"{side} {layer.title}{place}")
    finding.note, finding.evidence = "\n".join(notes), _evidence(finding, origin)
    facts = {"role": origin.role, "tensor": tensor, "base": layers[0].path, "other": layers[1].path}
    return {**facts, "base_source": sources[0], "other_source": sources[1]}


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
        return f"both call {base} on the same tensor, and get different results; compare its arguments"
    return f"the base calls {base} where the other calls {other}"


def _evidence(finding: Finding, origin: NodeOrigin) -> str:
    if origin.role in ("inputs", "weights"):
        return "the two were compared directly"
    if finding.confirmed:
        return "on the very same inputs, the base gives another result"
    return "its inputs agree with the base's, and its result does not"


def _opening(origin: NodeOrigin, tensor: str, backward: bool) -> str:
    if origin.role != "code":
        return _OPENINGS[origin.role].format(tensor)
    if origin.neighbour is None:
        return f"its own code, outside its paired sublayers, makes a different {tensor}"
    name = origin.neighbour.other.path
    return f"its own code {'after' if backward else 'before'} {name} gives that layer a different {tensor}"


def _sources(step: StepGraph, origin: NodeOrigin) -> tuple[Source | None, Source | None]:
    base, other = layers_of(step, origin)
    call = (
        origin.neighbour or origin.call or next((p for p in step.pairs if p.other.path == origin.path), None)
    )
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


def _hints(step: StepGraph, origin: NodeOrigin) -> list[str]:
    if origin.call is None:
        return []
    hints, base, other = [], *layers_of(step, origin)
    for side, (name, trace) in enumerate((("base", step.base), ("other", step.other))):
        if unpaired := dict.fromkeys(
            trace.layers[call.path].title for call in origin.call.own_calls(side)[1:]
        ):
            hints.append(f"no counterpart was found for the {name}'s {wording.listed(list(unpaired))}")
    weights = step.weights_of(origin.path, lambda trace: trace.before or trace.after)
    if apart := [name for name, a, b in weights if a and b and not step.rules.agree(a, b)]:
        hints.append(f"its weights differ too: {wording.listed(apart)}")
    if base.compiled or other.compiled:
        hints.append(
            "it is compiled, so it is one layer here; `cinnbisect run --profile static` looks inside"
        )
    if step.base.from_padiff or step.other.from_padiff:
        hints.append("PaDiff saves no inputs, so the error may lie in the code just before this layer")
    return hints
