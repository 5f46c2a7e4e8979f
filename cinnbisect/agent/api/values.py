"""A call's arguments as JSON, and back. Tensors stand apart, and the JSON refers to them by number."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import paddle

from ..common.agreement import NARROW_EPSILON, Copy
from ..common.status import Refusal
from ..pir.ir import dtype_name

MAX_NESTING = 16


def encode(value: Any, tensors: list[Any], depth: int = 0) -> Any:
    """Append each tensor and NumPy array in ``value`` to ``tensors``."""
    if depth > MAX_NESTING:
        raise Refusal(f"an argument nests deeper than {MAX_NESTING} levels")
    if isinstance(value, (paddle.Tensor, np.ndarray)):
        tensors.append(value)
        return {"kind": "array" if isinstance(value, np.ndarray) else "tensor", "index": len(tensors) - 1}
    if isinstance(value, (list, tuple, range, slice)):
        kind = "slice" if isinstance(value, slice) else "tuple" if isinstance(value, tuple) else "list"
        items = (value.start, value.stop, value.step) if isinstance(value, slice) else value
        return {"kind": kind, "items": [encode(item, tensors, depth + 1) for item in items]}
    return _encode_scalar(value.item() if isinstance(value, np.generic) else value)


def _encode_scalar(value: Any) -> Any:
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return {"kind": "complex" if isinstance(value, complex) else "float", "text": repr(value)}
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if value is None or isinstance(value, (bool, int, float)):
        return value
    if value is Ellipsis:
        return {"kind": "ellipsis"}
    if isinstance(value, (paddle.dtype, paddle.base.core.VarDesc.VarType)):
        return {"kind": "dtype", "text": dtype_name(value)}
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return {"kind": "dtype", "text": np.dtype(value).name}
    if isinstance(value, paddle.base.core.Place) or type(value).__name__.endswith("Place"):
        return {"kind": "place"}
    raise Refusal(f"an argument is a {type(value).__name__}, which a trace cannot hold")


def decode(value: Any, tensors: list[Any]) -> Any:
    if not isinstance(value, dict):
        return value
    kind, text = value["kind"], value.get("text", "")
    if kind in ("tensor", "array"):
        tensor = tensors[value["index"]]
        return tensor if kind == "tensor" else tensor.numpy()
    if kind in ("list", "tuple", "slice"):
        items = [decode(item, tensors) for item in value.get("items", ())]
        return slice(*items) if kind == "slice" else tuple(items) if kind == "tuple" else items
    if kind == "dtype":
        return paddle_dtype(text)
    if kind == "place":
        return paddle.base.framework._current_expected_place_()
    return Ellipsis if kind == "ellipsis" else complex(text) if kind == "complex" else float(text)


def paddle_dtype(name: str) -> Any:
    found = getattr(paddle, name, None) if name.isidentifier() else None
    if not isinstance(found, (paddle.dtype, paddle.base.core.VarDesc.VarType)):
        raise Refusal(f"this Paddle has no dtype {name}")
    return found


def snapshot(tensor: Any) -> Copy:
    """Copy a tensor to the host, without running a kernel, and return it with its true dtype."""
    if isinstance(tensor, np.ndarray):
        if tensor.dtype.kind not in "biufc":
            raise Refusal(f"an argument is an array of {tensor.dtype}, which a trace cannot hold")
        return tensor.astype(tensor.dtype.newbyteorder("=")), tensor.dtype.name
    dtype = dtype_name(tensor.dtype)
    if not tensor.is_dense() or tensor.is_dist():
        raise Refusal("a tensor is sparse or distributed")
    if 0 in tensor.shape:
        return np.empty(tensor.shape, "uint16" if dtype in NARROW_EPSILON else dtype), dtype
    if not tensor._is_initialized():
        raise Refusal("a tensor holds no data")
    return tensor.numpy(), dtype


def outputs_of(api: str, result: Any, args: Any) -> list[Any]:
    """Return the tensors that a call gave, in order."""
    if api.endswith(".__setitem__"):
        return [args[0]]
    if isinstance(result, (list, tuple)):
        return [tensor for item in result for tensor in outputs_of("", item, ())]
    given = isinstance(result, paddle.Tensor) and (result._is_initialized() or 0 in result.shape)
    return [result] if given else []
