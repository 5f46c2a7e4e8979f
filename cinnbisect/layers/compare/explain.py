"""Say of a finding what only layers can: which tensor, the line on each side, and the likely cause."""

from __future__ import annotations

from collections.abc import Sequence

from cinnbisect.layers.capture.api_hooks import plain_name
from cinnbisect.layers.compare.step_graph import Site, StepGraph
from cinnbisect.layers.options import Rules
from cinnbisect.layers.trace import Layer, LayerCall, Slot
from cinnbisect.model.graph import Source
from cinnbisect.model.result import Finding
from cinnbisect.model.tensor import Tensor
from cinnbisect.report import wording

_OPENINGS = {
    "inputs": "the models were given different data: {}",
    "loss": "the loss functions differ in their {}",
    "weights": "the models hold different weights: {}",
    "statistics": "the running statistics differ after the step: {}",
    "optimizer": "the optimizers make a different {} from the same gradients",
    "layer": "its {} differs",
}


def layers_of(step: StepGraph, site: Site) -> tuple[Layer, Layer]:
    twin = site.call.base.path if site.call else step.twins.weighted.get(site.path, "")
    return step.base.layers[twin], step.other.layers[site.path]


def describe(finding: Finding, step: StepGraph, site: Site) -> dict[str, object]:
    """Fill in a finding, and return the facts that go into the result's details."""
    layers, backward = layers_of(step, site), finding.phase == "backward"
    tensor = step.assembly.labels[finding.value.value] if finding.value else ""
    sources, notes = _sources(step, site), [_opening(site, tensor, backward)]
    finding.layer = site.path or step.other.name
    finding.ops = [name.replace(layers[1].kind, layers[0].kind) for name in finding.kernels]
    if site.call and (apis := _parting_apis(step.rules, site, backward)):
        notes.append(f"the calls part at {apis[0].path} against {apis[1].path}")
        sources = apis[0].source, apis[1].source
        finding.ops, finding.kernels = [apis[0].path], [apis[1].path]
    finding.sources = list(dict.fromkeys(source for source in sources if source))
    notes += setting_differences(*layers)
    notes += _hints(step, site)
    for side, layer, source in zip(("base ", "other"), layers, sources):
        if site.role not in ("inputs", "loss"):
            place = f" at {wording.places([source])}   {source.text}" if source else ""
            notes.append(f"{side} {layer.title}{place}")
    finding.note, finding.evidence = "\n".join(notes), _evidence(finding, site)
    facts = {"role": site.role, "tensor": tensor, "base": layers[0].path, "other": layers[1].path}
    return {**facts, "base_source": sources[0], "other_source": sources[1]}


def _evidence(finding: Finding, site: Site) -> str:
    if site.role in ("inputs", "weights"):
        return "the two were compared directly"
    if finding.confirmed:
        return "on the very same inputs, the base gives another result"
    return "what comes before it agrees with the base, and its result does not"


def _opening(site: Site, tensor: str, backward: bool) -> str:
    if site.role != "code":
        return _OPENINGS[site.role].format(tensor)
    if site.neighbour is None:
        return f"its own code, outside its paired sublayers, makes a different {tensor}"
    name = site.neighbour.other.path
    return f"its own code {'after' if backward else 'before'} {name} makes a different {tensor} for it"


def _sources(step: StepGraph, site: Site) -> tuple[Source | None, Source | None]:
    base, other = layers_of(step, site)
    call = site.neighbour or site.call or next((p for p in step.pairs if p.other.path == site.path), None)
    if call is None:
        return base.source, other.source
    if site.role == "code" and site.neighbour is None:
        return base.source or call.base.source, other.source or call.other.source
    return call.base.source, call.other.source


def setting_differences(base: Layer, other: Layer) -> list[str]:
    return [
        f"{name} is {base.settings[name]} in the base, and {value} in the other"
        for name, value in other.settings.items()
        if base.settings.get(name, value) != value
    ]


def _hints(step: StepGraph, site: Site) -> list[str]:
    if site.call is None:
        return []
    hints, base, other = [], *layers_of(step, site)
    for side, (name, trace) in enumerate((("base", step.base), ("other", step.other))):
        if lone := dict.fromkeys(trace.layers[call.path].title for call in site.call.own_calls(side)[1:]):
            hints.append(f"no twin was found for the {name}'s {wording.listed(list(lone))}")
    weights = step.weights_of(site.path, lambda trace: trace.before or trace.after)
    if apart := [name for name, a, b in weights if a and b and not step.rules.agree(a, b)]:
        hints.append(f"its weights differ too: {wording.listed(apart)}")
    if base.compiled or other.compiled:
        hints.append(
            "it is compiled, so it is one layer here; `cinnbisect run --profile static` looks inside"
        )
    if step.base.from_padiff or step.other.from_padiff:
        hints.append("PaDiff saves no inputs, so the error may lie in the code just before this layer")
    return hints


def _parting_apis(rules: Rules, site: Site, backward: bool) -> tuple[LayerCall, LayerCall] | None:
    """API calls decide nothing, since one formula can be spelled in many ways. They narrow a finding down."""
    assert site.call is not None
    base, other = ([api for call in site.call.own_calls(n) for api in call.apis] for n in (0, 1))

    def alike(left: Sequence[Slot], right: Sequence[Slot], grads: bool = False) -> bool:
        pairs = [(a.grad, b.grad) if grads else (a.value, b.value) for a, b in zip(left, right)]
        return all(a is b or (a and b and rules.agree(a, b)) for a, b in pairs)

    if backward:
        found = [
            (a, b)
            for b in reversed(other)
            for a in reversed(base)
            if len(a.inputs) == len(b.inputs) and all(slot.tracked for slot in (*a.inputs[:1], *b.inputs[:1]))
            if alike(a.outputs, b.outputs) and alike(a.inputs, b.inputs) and alike(a.outputs, b.outputs, True)
            if not alike(a.inputs, b.inputs, True)
        ]
        return found[0] if found else None
    lone_base = [a for a in base if not any(alike(a.outputs, b.outputs) for b in other)]
    lone_other = [b for b in other if not any(alike(a.outputs, b.outputs) for a in base)]
    # A result that only one side has is harmless if the sides meet again after it.
    lone_base, lone_other = _never_rejoining(base, lone_base), _never_rejoining(other, lone_other)
    found = [
        (a, b) for b in lone_other for a in lone_base if a.inputs and b.inputs and alike(a.inputs, b.inputs)
    ]
    named = [(a, b) for a, b in found if plain_name(a.path) == plain_name(b.path)]
    return next(iter(named + found), None)


def _never_rejoining(calls: list[LayerCall], lone: list[LayerCall]) -> list[LayerCall]:
    harmless, kept = set[Tensor](), []
    for call in reversed(calls):
        if call not in lone or any(slot.value in harmless for slot in call.outputs):
            harmless.update(slot.value for slot in call.inputs)
        else:
            kept.append(call)
    return kept[::-1]
