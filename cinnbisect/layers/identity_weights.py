"""Norm layers whose weights change nothing: a scale of ones and a shift of zeros.

Paddle's instance norm has such weights by default, and torch's has none. The two compute the same,
so weights of this kind that only one model has are set aside before the layers are paired.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from cinnbisect.layers.trace import STATISTICS, Layer, plain_kind
from cinnbisect.model.tensor import Array

SetAside = dict[str, tuple[str, ...]]  # the names of such weights, by their layer's path

_SHIFT_NAME = re.compile("bias|beta|shift|offset")


def norm_kind(layer: Layer) -> str:
    """Return a spelling that ``BatchNorm``, ``BatchNorm2D`` and ``SyncBatchNorm`` share; "" for no norm."""
    kind = plain_kind(layer.family or layer.kind)
    return re.sub(r"^sync|\dd$", "", kind) if "norm" in kind else ""


def identity_names(weights: Mapping[str, Array]) -> tuple[str, ...]:
    """Return the names of those of a norm's weights that leave its output as it is."""
    return tuple(
        name
        for name, array in weights.items()
        if name not in STATISTICS and (array == (0 if _SHIFT_NAME.search(name) else 1)).all()
    )


def one_sided(base: Sequence[Layer], other: Sequence[Layer]) -> tuple[SetAside, SetAside]:
    """Return the identity weights that only the base has, and those that only the other model has."""
    if _weight_shapes(base) == _weight_shapes(other):
        return {}, {}
    by_kind: dict[str, tuple[list[Layer], list[Layer]]] = defaultdict(lambda: ([], []))
    for side, layers in enumerate((base, other)):
        for layer in filter(norm_kind, layers):
            by_kind[norm_kind(layer)][side].append(layer)
    found: tuple[SetAside, SetAside] = {}, {}
    for left, right in by_kind.values():
        if _weight_shapes(left) != _weight_shapes(right):
            found[0].update(_extra_weights(left, right, other))
            found[1].update(_extra_weights(right, left, base))
    return found


def _weight_shapes(layers: Sequence[Layer]) -> list[list[tuple[int, ...]]]:
    return sorted(sorted(layer.shapes.values()) for layer in layers if layer.shapes)


def _extra_weights(norms: list[Layer], opposite_norms: list[Layer], opposite: Sequence[Layer]) -> SetAside:
    """``norms`` and ``opposite_norms`` are of one kind. ``opposite`` is all of the opposite model."""
    by_path = {layer.path: layer for layer in opposite}
    counterparts: list[Layer | None] = [by_path.get(layer.path) for layer in norms]
    if len(norms) == len(opposite_norms):
        if {layer.path for layer in norms} != {layer.path for layer in opposite_norms}:
            counterparts = list(opposite_norms)
    elif any(layer.shapes for layer in opposite_norms) and not any(counterparts):
        return {}  # neither names nor order tell which norms are the extra ones
    found = {}
    for layer, counterpart in zip(norms, counterparts):
        # Without a counterpart, the opposite model may call the norm as a function.
        shared = counterpart.shapes if counterpart else {}
        extra = tuple(name for name in layer.shapes if name not in shared)
        if extra and set(extra) <= set(layer.identity) and len(layer.shapes) - len(extra) == len(shared):
            found[layer.path] = extra
    return found
