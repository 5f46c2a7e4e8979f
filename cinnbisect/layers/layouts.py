"""Where Paddle and torch store the same thing differently.

Both models are recorded under Paddle's names and in Paddle's layouts, here called the common layout.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from cinnbisect.layers.trace import plain_kind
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
