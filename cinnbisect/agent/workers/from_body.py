"""Build the body of a CINN kernel again, out of the Paddle ops that CINN converts to its members."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle import _C_ops

from ..common.op_kinds import is_replayable
from ..common.status import Refusal
from ..pir import ir
from .serve import Json


def _reduction(name: str) -> Callable[..., Any]:
    def build(params: Json, dtype: Any, x: Any) -> Any:
        axes, keep = params.get("axis", params.get("dim")), params.get("keepdim", params.get("keep_dim"))
        return getattr(paddle, name)(
            x, axis=axes, keepdim=keep, **({"dtype": dtype} if name == "sum" else {})
        )

    return build


def _position(name: str) -> Callable[..., Any]:
    def build(params: Json, dtype: Any, x: Any) -> Any:
        axis = params["axis"][0] if len(params["axis"]) == 1 else None
        return getattr(paddle, name)(x, axis, params["keepdim"], dtype)

    return build


def _arange(params: Json, dtype: Any, *bounds: Any) -> Any:
    return paddle.arange(*bounds or [params[name] for name in ("start", "end", "step")], dtype=dtype)


def _slice(params: Json, _: Any, x: Any) -> Any:
    bounds = params["axes"], params["starts"], params["ends"]
    return _C_ops.slice(x, *bounds, params.get("infer_flags") or [], params.get("decrease_axis") or [])


# By the member's name without its dialect. Each takes the attributes, the result's dtype and the operands.
_BUILDERS: dict[str, Callable[..., Any]] = {
    **{f"reduce_{name}": _reduction(name) for name in ("sum", "max", "min", "prod")},
    **{name: _reduction(name) for name in ("all", "any")},
    **{name: _position(name) for name in ("argmax", "argmin")},
    "arange": _arange,
    "round": lambda p, _, x: paddle.round(x, p.get("decimals", 0)),
    "slice": _slice,
    "scale": lambda p, _, x: _C_ops.scale(x, p["scale"], p["bias"], p["bias_after_scale"]),
    "reshape": lambda p, _, x: _C_ops.reshape(x, p["shape"]),
    "broadcast": lambda p, _, x: _C_ops.expand(x, p["out_shape"]),
    "concat": lambda p, _, *parts: _C_ops.concat(list(parts), p["axis"]),
    "gather": lambda p, _, x, index: _C_ops.gather(x, index, p["axis"]),
    "reverse": lambda p, _, x: _C_ops.flip(x, p["axis"]),
    "transpose": lambda p, _, x: _C_ops.transpose(x, p["perm"]),
    "tril": lambda p, _, x: _C_ops.tril(x, p["diagonal"]),
    "pow": lambda p, _, x: _C_ops.pow(x, p["y"]),
    "variance": lambda p, _, x: _C_ops.variance(x, p["axis"], p["keepdim"]),
    "isclose": lambda p, _, x, y: _C_ops.isclose(x, y, p["rtol"], p["atol"], p["equal_nan"]),
    "cast": lambda p, dtype, x: _C_ops.cast(x, dtype),
    "full": lambda p, dtype: _C_ops.full(p["shape"], p["value"], dtype, ir.core.Place()),
}


def _build(node: Json, dtype: Any, operands: list[Any]) -> Any:
    name = node["name"].partition(".")[2]
    if name in _BUILDERS:
        return _BUILDERS[name](node.get("params") or {}, dtype, *operands)
    if not is_replayable(node["name"]):  # a run from elsewhere is data
        raise Refusal(f"{node['name']} cannot be built outside CINN")
    return getattr(_C_ops, name)(*operands)


def build_body(body: Json) -> tuple[Any, dict[int, list[int]]]:
    """Return the program, and the position of the op and of the result for each value of the body."""
    program, types = paddle.static.Program(), [(getattr(paddle, d), shape) for d, shape in body["values"]]
    with ir.editing(program):
        values = {
            number: paddle._pir_ops.data(str(number), types[number][1], types[number][0], ir.core.Place())
            for number in body["inputs"].values()
        }
        for node in body["nodes"]:
            (number,), operands = node["outputs"], [values[operand] for operand in node.get("inputs", ())]
            values[number] = _build(node, types[number][0], operands)
            if (values[number].dtype, list(values[number].shape)) != types[number]:
                raise Refusal(f"Paddle's form of {node['name']} gives another type than CINN's")
    positions = {op.id(): position for position, op in enumerate(program.global_block().ops)}
    return program, {number: [positions[value.get_defining_op().id()], 0] for number, value in values.items()}
