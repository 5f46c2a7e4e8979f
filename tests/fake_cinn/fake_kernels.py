"""Compute a fusion's body in NumPy, or build it of ordinary ops."""

import math

import numpy as np
import paddle
from paddle import _C_ops

_ALIKE = "add subtract multiply divide maximum minimum where exp log sqrt tanh sin cos abs greater_equal"
ELEMENTWISE = {
    **{name: getattr(np, name) for name in _ALIKE.split()},
    "greater_than": np.greater,
    "less_than": np.less,
    "elementwise_pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf, otypes=[float]),
}
_SLICING = ("axes", "starts", "ends", "infer_flags", "decrease_axis")


def evaluate(kernel, arrays):
    known = dict(zip(kernel.inputs, arrays))
    for op in kernel.body[:-1]:
        (out,), result = op.outputs, _compute(op, [known[value] for value in op.inputs])
        known[out] = np.asarray(result).astype(out.dtype).reshape(out.shape)
    return [np.array(known[value], order="C") for value in kernel.body[-1].inputs]


def _compute(op, operands):
    """The result is right up to a cast and a reshape."""
    name, attrs, shape = op.short_name, op.attrs, op.outputs[0].shape
    if name in ELEMENTWISE:
        return ELEMENTWISE[name](*operands)
    if name == "full":
        return np.full(shape, attrs["value"])
    if name == "concat":
        return np.concatenate(operands, attrs["axis"])
    (x,) = operands
    if name == "broadcast":
        return np.broadcast_to(x, shape)
    if name == "transpose":
        return x.transpose(attrs["perm"])
    if name == "scale":
        scale, bias = attrs["scale"], attrs["bias"]
        return x * scale + bias if attrs["bias_after_scale"] else (x + bias) * scale
    if name.startswith("reduce_"):
        return getattr(x, name.removeprefix("reduce_"))(
            tuple(attrs["axis"]) if attrs["axis"] and x.ndim else None
        )
    if name == "slice":
        bounds = dict(zip(attrs["axes"], zip(attrs["starts"], attrs["ends"])))
        return x[tuple(slice(*bounds.get(axis, [None])) for axis in range(x.ndim))]
    assert name in ("reshape", "cast", "yield_store"), name
    return x


def unfold(kernel, operands):
    """Add the body to the program, as CINN's accuracy check does. Return its results."""
    known = dict(zip(kernel.inputs, operands))
    for op in kernel.body[:-1]:
        known[op.outputs[0]] = _as_op(op, [known[value] for value in op.inputs])
    return [known[value] for value in kernel.body[-1].inputs]


def _as_op(op, operands):
    name, attrs, (out,) = op.short_name, op.attrs, op.outputs
    builders = {
        "full": lambda: paddle.full(out.shape, attrs["value"], out.dtype),
        "concat": lambda *parts: _C_ops.concat(parts, attrs["axis"]),
        "broadcast": lambda x: _C_ops.expand(x, out.shape),
        "transpose": lambda x: _C_ops.transpose(x, attrs["perm"]),
        "scale": lambda x: _C_ops.scale(x, attrs["scale"], attrs["bias"], attrs["bias_after_scale"]),
        "reduce_sum": lambda x: _C_ops.sum(x, attrs["axis"], x.dtype, attrs["keepdim"]),
        "reduce_max": lambda x: _C_ops.max(x, attrs["axis"], attrs["keepdim"]),
        "slice": lambda x: _C_ops.slice(x, *(attrs[key] for key in _SLICING)),
        "reshape": lambda x: _C_ops.reshape(x, out.shape),
        "cast": lambda x: _C_ops.cast(x, getattr(paddle, out.dtype)),
        "yield_store": lambda x: x,
    }
    return (builders.get(name) or getattr(_C_ops, name))(*operands)
