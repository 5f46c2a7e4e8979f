"""Give one model another's weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cinnbisect.layers.capture.inventory import Inventory
from cinnbisect.layers.match_layers import (
    LayerPairing,
    map_entries,
    pair_layers,
    pair_weights,
    unpaired_weights,
)
from cinnbisect.layers.options import LayerRules, choice
from cinnbisect.layers.trace import ModelTrace, Weights
from cinnbisect.model.errors import InputError
from cinnbisect.model.tensor import Tensor

Init = Callable[[Any, Any], object]

# By the base's framework and class, then the other's.
SPECIAL_INITS: dict[tuple[str, str, str, str], Init] = {}


def add_special_init(
    base_framework: str,
    base_model_name: str | type,
    raw_framework: str,
    raw_model_name: str | type,
    func: Init,
) -> None:
    """Have ``func(base_layer, raw_layer)`` copy weights between classes that store them differently."""
    for framework in (base_framework, raw_framework):
        choice("the framework", framework, ("paddle", "torch"))
    if not callable(func):
        raise InputError(f"add_special_init needs a function of two layers, and got {func!r}.")
    base, raw = (n.__name__ if isinstance(n, type) else n for n in (base_model_name, raw_model_name))
    SPECIAL_INITS[base_framework, base, raw_framework, raw] = func


def _renamed(
    base: ModelTrace, source: Weights, other: Inventory, pairing: LayerPairing, path: str
) -> dict[str, Tensor]:
    counterpart = pairing.weighted[path]
    names, own = pair_weights(base.layers[counterpart], other.layers[path]), source.get(counterpart, {})
    return {name: own[theirs] for name, theirs in names.items() if theirs in own}


def write_paired(base: ModelTrace, source: Weights, other: Inventory, pairing: LayerPairing) -> None:
    for path, counterpart in pairing.weighted.items():
        if base.layers[counterpart].assigned and other.layers[path].assigned:
            other.write(path, _renamed(base, source, other, pairing, path))


def share_gradients(base: ModelTrace, other: ModelTrace, target: Inventory, pairing: LayerPairing) -> None:
    """Give the other model the base's gradients, after its own have been recorded.

    Adam divides a gradient by its own size. Where the gradient is only rounding error, two healthy
    models would therefore take quite different steps.
    """
    for path, counterpart in pairing.weighted.items():
        if base.layers[counterpart].hidden or other.layers[path].hidden:
            continue
        if other.layers[path].mapped is not None:  # its weights may be laid out in an unknown way
            start, own = _renamed(base, base.before or {}, target, pairing, path), (other.before or {})[path]
            if not all(LayerRules().agree(weight, own[name]) for name, weight in start.items()):
                continue
        target.write(path, _renamed(base, base.grads or {}, target, pairing, path), gradients=True)


def copy_weights(base: ModelTrace, layers: dict[str, Any], other: ModelTrace, target: Inventory) -> str:
    """Copy ``base.before``, or return why not. Nothing is copied unless everything can be.

    ``layers`` are the base's layer objects, for the functions of ``add_special_init``. A dump has none.
    """
    pairing = pair_layers(base, other)
    if pairing.map_problem:
        return pairing.map_problem
    special, theirs = {}, map_entries(base)
    for entry, path in map_entries(other).items():
        key = base.framework, base.layers[theirs[entry]].kind, other.framework, other.layers[path].kind
        if key in SPECIAL_INITS and layers:
            special[entry] = SPECIAL_INITS[key], layers[theirs[entry]], target.objects[path]

    left, right = (
        [layer for layer in side if layer.assigned and not layer.hidden and layer.mapped not in special]
        for side in (pairing.unpaired_base, pairing.unpaired_other)
    )
    if problem := unpaired_weights(left, right):
        return problem
    pairing.weighted = {p: q for p, q in pairing.weighted.items() if other.layers[p].mapped not in special}
    write_paired(base, base.before or {}, target, pairing)
    for function, source, destination in special.values():
        function(source, destination)
    return ""
