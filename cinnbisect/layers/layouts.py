"""Where Paddle and torch store the same thing differently.

Both models are recorded under Paddle's names and in Paddle's layouts, here called the common layout.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cinnbisect.layers.trace import STATISTICS, Layer, plain_kind
from cinnbisect.model.tensor import Array

ATTENTION = "multiheadattention"
RECURRENT = ("lstm", "gru", "rnn", "simplernn")
_NAMES = {"running_mean": "_mean", "running_var": "_variance"}
_PADDLE_NAMES = {"prelu": {"_weight": "weight"}} | {f"instancenorm{n}d": {"scale": "weight"} for n in "123"}

# Each setting, then the attributes that hold it in either framework.
_SETTINGS = {
    "epsilon": ("_epsilon", "eps"),
    "padding": ("_padding", "padding"),
    "stride": ("_stride", "stride"),
    "dilation": ("_dilation", "dilation"),
    "groups": ("_groups", "groups", "_num_groups", "num_groups"),
    "padding_mode": ("_padding_mode", "padding_mode"),
    "ceil_mode": ("ceil_mode",),
    "negative_slope": ("_negative_slope", "negative_slope"),
    "num_heads": ("num_heads",),
    "momentum": ("_momentum", "momentum"),
}
SetAside = dict[str, tuple[str, ...]]  # the names of a norm's ones and zeros, by their layer's path
_SHIFT_NAME = re.compile("bias|beta|shift|offset")


def counts_as_one_layer(framework: str, family: str) -> bool:
    """Attention and recurrent layers have sublayers in Paddle and none in torch, so we do not look inside."""
    kind = plain_kind(family)
    return kind == ATTENTION or (kind in RECURRENT and (framework, kind) != ("paddle", "rnn"))


def common_layout(framework: str, family: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return views of a layer's weights or gradients, so that writing to one writes to the original."""
    kind, found = plain_kind(family), {}
    for name, array in arrays.items():
        if framework == "torch" and kind == ATTENTION:
            found.update(_attention(name, array))
            continue
        if framework == "torch" and kind.endswith("linear") and kind != "bilinear":
            array = array.T
        elif kind in ("layernorm", "rmsnorm") or (kind, name) == ("bilinear", "bias"):
            array = array.reshape(-1)
        found[(_NAMES | _PADDLE_NAMES.get(kind, {})).get(name, name)] = array
    return found


def _attention(name: str, array: Array) -> dict[str, Array]:
    if name.startswith("in_proj_") and array.ndim:
        part = name.removeprefix("in_proj_")
        return {f"{role}_proj.{part}": third.T for role, third in zip("qkv", np.array_split(array, 3))}
    return {name.replace("_proj_weight", "_proj.weight"): array.T if name.endswith("weight") else array}


def time_major(framework: str, family: str, layer: Any) -> bool:
    """Say whether a layer's sequences are [time, batch, feature]."""
    if not counts_as_one_layer(framework, family):
        return False
    return not layer.batch_first if framework == "torch" else bool(getattr(layer, "time_major", False))


def draws(family: str, layer: Any) -> bool:
    """Say whether a layer draws random numbers in its present mode."""
    kind = plain_kind(family)
    rate = getattr(layer, "p" if "dropout" in kind else "dropout", 0)
    return bool(layer.training and (kind == "rrelu" or (family and isinstance(rate, float) and rate > 0)))


def settings_of(framework: str, family: str, layer: Any) -> dict[str, str]:
    """Return the settings that ports get wrong most often. They explain a finding, and never make one."""
    found, own = {}, vars(layer)
    for name, attributes in _SETTINGS.items() if family else ():
        value = next((own[attribute] for attribute in attributes if attribute in own), None)
        if isinstance(value, (list, tuple)):
            value = value[0] if value and all(item == value[0] for item in value) else list(value)
        if name == "momentum" and isinstance(value, (int, float)):
            # In torch it is the new batch's weight in the running statistics, and in Paddle 1 minus that.
            value = round(1 - value, 9) if framework == "torch" else value
        if isinstance(value, (int, float, str, list)) and (name != "momentum" or "BatchNorm" in family):
            found[name] = str(value)
    if re.search(r"Conv|Pool|(Batch|Group|Instance)Norm", family):
        layout = own.get("_data_format", own.get("data_format"))  # torch has no such setting
        found["data_format"] = "channels last" if layout in ("NLC", "NHWC", "NDHWC") else "channels first"
    if "BatchNorm" in family or "Dropout" in family:
        found["mode"] = "train" if layer.training else "eval"
    return found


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
    """Return the identity weights that only the base has, and those that only the other model has.

    Paddle's instance norm has a scale of ones and a shift of zeros by default, and torch's has none.
    The two compute the same, so such weights are set aside before the layers are paired.
    """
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
