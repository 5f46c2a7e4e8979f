"""Narrow a finding in a layer's own code down to the two functions that differ.

API calls never make a finding, since one formula can be written in many ways: ``x * 2`` and ``x + x``.
"""

from __future__ import annotations

from collections.abc import Sequence

from cinnbisect.layers.capture.api_hooks import plain_name
from cinnbisect.layers.match_layers import LayerCallPair
from cinnbisect.layers.options import LayerRules
from cinnbisect.layers.trace import LayerCall, Slot
from cinnbisect.model.tensor import Tensor

Calls = tuple[LayerCall | None, LayerCall | None]  # the base's and the other's; None if that side has none


def differing_calls(rules: LayerRules, pair: LayerCallPair, backward: bool) -> Calls:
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
        for b in right
        for a in left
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
