"""The ops that CINN fuses, in NumPy. With them a kernel's body runs where there is no CINN and no Paddle.

They are the ops of CINN's registry that a Paddle program can bring into a kernel, and they compute what
Paddle 3.3.1's ops do. A kernel that holds any other op is judged like a black box.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from cinnbisect.model.tensor import Array

Params = Mapping[str, Any]
Rule = Callable[..., Any]  # takes the op's attributes, and then its operands

_SAME_NAME = """abs ceil cos cosh exp expm1 floor isfinite isinf isnan log log10 log1p log2
    reciprocal sign sin sinh sqrt square tan tanh trunc add subtract multiply maximum minimum remainder equal
    not_equal greater_equal less_equal logical_and logical_not logical_or logical_xor bitwise_and bitwise_not
    bitwise_or bitwise_xor where floor_divide"""
_WITHOUT_ATTRIBUTES: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
    },
    "greater_than": np.greater,
    "less_than": np.less,
    "elementwise_pow": np.power,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "one_hot": lambda x, classes: x[..., None] == np.arange(classes.item()),
    "unsqueeze": lambda x, axes: functools.reduce(np.expand_dims, axes.ravel().tolist(), x),
    "squeeze": lambda x, axes: x.squeeze(
        tuple(a for a in axes.flat if x.shape[a] == 1) if axes.size else None
    ),
    "divide": lambda x, y: x / y if x.dtype.kind in "fc" else np.sign(x) * np.sign(y) * (abs(x) // abs(y)),
    "gather_nd": lambda x, index: x[tuple(np.moveaxis(index, -1, 0))],
    # Each result is converted to its declared dtype afterwards, which is all that a cast does.
    **dict.fromkeys(("cast", "assign", "share_data_"), lambda x: x),
    "assign_out_": lambda x, _: x,
}


def _integers(params: Params, name: str, operand: Array | None = None) -> list[int]:
    """CINN's own form of an op has as an attribute what Paddle's takes as a tensor."""
    return [int(number) for number in np.ravel(params[name] if operand is None else operand)]


def _reduce(function: Rule, params: Params, x: Array, axes: Array | None = None) -> Any:
    chosen = _integers(params, "axis" if "axis" in params else "dim", axes)  # `dim` in older releases
    everything = not chosen or params.get("reduce_all") or not x.ndim
    # Paddle adds narrow floats up in a wider type, and NumPy adds along a slow axis one by one.
    wide = x.astype(np.float64) if x.dtype.kind == "f" and function in (np.sum, np.var) else x
    keep = bool(params.get("keepdim", params.get("keep_dim")))
    return function(wide, axis=None if everything else tuple(chosen), keepdims=keep)


def _position(function: Rule, params: Params, x: Array) -> Any:
    """Without exactly one axis, the position is that in the flattened tensor."""
    axes = _integers(params, "axis")
    return function(x, axes[0] if len(axes) == 1 and x.ndim else None, keepdims=params["keepdim"])


def _arange(params: Params, *bounds: Array) -> Any:
    return np.arange(
        *[bound.item() for bound in bounds] or [params[name] for name in ("start", "end", "step")]
    )


def _scale(params: Params, x: Array, factor: Array | None = None) -> Any:
    scale, bias = params["scale"] if factor is None else factor.item(), params["bias"]
    if x.dtype.kind in "iu":  # a float would round a large integer
        if scale != int(scale) or bias != int(bias):
            raise ValueError("it scales integers by a fraction")
        scale, bias = x.dtype.type(scale), x.dtype.type(bias)
    return x * scale + bias if params["bias_after_scale"] else (x + bias) * scale


def _reshape(params: Params, x: Array, shape: Array | None = None) -> Any:
    sizes = _integers(params, "shape", shape)
    return x.reshape([x.shape[axis] if size == 0 and x.size else size for axis, size in enumerate(sizes)])


def _expand(params: Params, x: Array, shape: Array | None = None) -> Any:
    sizes = _integers(params, "out_shape", shape)
    own = (1,) * (len(sizes) - x.ndim) + x.shape
    return np.broadcast_to(x, [old if size < 0 else size for size, old in zip(sizes, own)])


def _slice(params: Params, x: Array, starts: Array | None = None, ends: Array | None = None) -> Any:
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(
        params["axes"], _integers(params, "starts", starts), _integers(params, "ends", ends)
    ):
        index[axis] = slice(*bounds)
    return x[tuple(index)].squeeze(tuple(params.get("decrease_axis") or ()))


def _gather(params: Params, x: Array, index: Array, axis: Array | None = None) -> Any:
    (along,) = _integers(params, "axis", axis)
    flat = index.ndim <= 1 or (index.ndim == 2 and index.shape[1] == 1)
    return (
        np.take(x, index.ravel() if index.ndim else index, along)
        if flat
        else np.take_along_axis(x, index, along)
    )


_SIZE_RULES: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Div": lambda left, right: left // right,
    "Reciprocal": lambda size: Fraction(1) / size,  # older releases have this in place of Div
    "Negative": lambda size: -size,
    "Max": max,
    "Min": min,
    "Broadcast": max,
}


def _generate_shape(params: Params, *operands: Array) -> Any:
    """Each symbol is bound to one of an operand's sizes, or to one of its elements."""
    symbols = {
        name: int(operands[slot].shape[at] if kind.startswith("Shape") else operands[slot].flat[at])
        for kind, name, slot, at in params["symbol_bindings"]
    }

    def size_of(expression: Any) -> Any:
        if isinstance(expression, list):
            return _SIZE_RULES[expression[0]](*map(size_of, expression[1:]))
        return symbols[expression] if isinstance(expression, str) else expression

    return np.array([int(size_of(expression)) for expression in params["output_dim_exprs"]])


def _ignoring_attributes(function: Callable[..., Any], _: Params, *operands: Array) -> Any:
    return function(*operands)


_REDUCTIONS = {name: getattr(np, name) for name in ("sum", "max", "min", "prod")}
_REDUCTIONS |= {f"reduce_{name}": found for name, found in _REDUCTIONS.items()} | {
    "all": np.all,
    "any": np.any,
}

# By the op's name without its dialect.
RULES: dict[str, Rule] = {
    **{name: functools.partial(_ignoring_attributes, found) for name, found in _WITHOUT_ATTRIBUTES.items()},
    **{name: functools.partial(_reduce, found) for name, found in _REDUCTIONS.items()},
    "variance": functools.partial(_reduce, np.var),
    "argmax": functools.partial(_position, np.argmax),
    "argmin": functools.partial(_position, np.argmin),
    "arange": _arange,
    "round": lambda params, x: np.round(x, params.get("decimals", 0)),
    "scale": _scale,
    "reshape": _reshape,
    "broadcast": _expand,
    "expand": _expand,
    "slice": _slice,
    "gather": _gather,
    "generate_shape": _generate_shape,
    "full": lambda params: np.broadcast_to(params["value"], params["shape"]),
    "full_int_array": lambda params: np.array(params["value"], np.int64),
    "assign_value": lambda params: np.reshape(params["values"], params["shape"]),
    "pow": lambda params, x: x ** params["y"],
    "transpose": lambda params, x: x.transpose(params["perm"]),
    "concat": lambda params, *parts: np.concatenate(parts, params["axis"]),
    "reverse": lambda params, x: np.flip(x, tuple(params["axis"])),
    "tril": lambda params, x: np.tril(x, params["diagonal"]),
    "isclose": lambda params, x, y: np.isclose(x, y, params["rtol"], params["atol"], params["equal_nan"]),
}

_COMPARING = ("max", "min", "maximum", "minimum", "argmax", "argmin", "relu", "relu6")


def is_undefined(name: str, operand: Array, dtype: str) -> bool:
    """Say whether right kernels may differ on this operand of an op whose result has ``dtype``.

    CUDA's maximum drops a NaN, and Paddle's keeps it. Each device has its own integer for NaN and infinity.
    """
    if name.removeprefix("reduce_") in _COMPARING:
        return bool(np.isnan(operand).any())
    return name == "cast" and "int" in dtype and not np.isfinite(operand).all()


def depends_on_release(name: str, operand: Array, _: str) -> bool:
    """Paddle once rounded halves away from zero, and now rounds them to even."""
    return name == "round" and bool((np.modf(abs(operand))[0] == 0.5).any())
