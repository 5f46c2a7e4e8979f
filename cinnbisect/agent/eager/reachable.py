"""Find the eager tensors that a function can reach, and copy them.

Nothing here runs the script's code: attributes are read from dictionaries, never through properties.
"""

from __future__ import annotations

import hashlib
import inspect
import pickle
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from ..common.frames import is_the_users
from ..pir import ir
from ..pir.ir import Copy

# How deep containers and plain objects are searched. Arguments nest less deeply than this, while a config or
# a trainer object leads to the whole program. A tree of layers is searched to any depth.
MAX_DEPTH = 6
MAX_ITEMS = 1024  # a longer list is a data set, not a function's operands
LAYER_TABLES = ("_parameters", "_buffers", "_sub_layers")


def is_tensor(thing: Any) -> bool:
    return issubclass(type(thing), ir.core.eager.Tensor)


def is_layer(thing: Any) -> bool:
    return issubclass(type(thing), paddle.nn.Layer)


def copy_of(thing: Any) -> Copy | None:
    """Copy a dense tensor or a Python number. Return None for all else."""
    if type(thing) in (bool, float) or (type(thing) is int and abs(thing) < 1 << 63):
        dtype = {bool: "bool", int: "int64", float: "float32"}[type(thing)]  # as to_static converts them
        with np.errstate(over="ignore"):
            return np.array(thing, dtype), dtype
    if not is_tensor(thing) or not thing.is_dense() or not (thing._is_initialized() or 0 in thing.shape):
        return None
    if not thing._is_initialized():
        return (np.empty(thing.shape), ir.dtype_name(thing.dtype)) if len(thing.shape) > 1 else None
    return thing.numpy(), ir.dtype_name(thing.dtype)


def copy_of_gradient(gradient: Any, shape: list[int]) -> Copy | None:
    """Copy a gradient. A sparse embedding's is made dense, since it lists its rows in an order that
    varies.
    """
    if not (is_tensor(gradient) and gradient._is_initialized() and gradient.is_selected_rows()):
        return copy_of(gradient)
    rows = gradient.numpy()
    dense = np.zeros(shape, rows.dtype)
    np.add.at(dense, gradient.rows(), rows)
    return dense, ir.dtype_name(gradient.dtype)


def generator_state() -> Copy:
    """Return a digest of the random generator. Two runs with equal digests draw the same numbers next."""
    try:
        state = pickle.dumps(paddle.get_rng_state())
    except (TypeError, ValueError, pickle.PicklingError):
        state = b""
    return np.frombuffer(hashlib.sha256(state).digest()[:8], np.int64), "int64"


def attributes(thing: Any) -> dict[str, Any]:
    try:
        found = dict(object.__getattribute__(thing, "__dict__"))
    except (AttributeError, TypeError):
        return {}
    if is_layer(thing):
        for table in LAYER_TABLES:
            found.update(found.pop(table, ()))
    return found


def _is_the_users_object(thing: Any) -> bool:
    module = inspect.getmodule(type(thing))
    return type(thing) is types.SimpleNamespace or is_the_users(getattr(module, "__file__", None) or "<")


def _parts(thing: Any) -> list[tuple[Any, Any]] | None:
    """Return what a container or a plain object holds, or None if it is neither."""
    kind = type(thing)
    if issubclass(kind, dict):
        return sorted(dict.items(thing), key=lambda item: str(item[0])) if len(thing) <= MAX_ITEMS else []
    if issubclass(kind, (list, tuple)):
        return list(enumerate(thing)) if len(thing) <= MAX_ITEMS else []
    if kind in (int, float, str, bool) or is_tensor(thing) or is_layer(thing):
        return None
    return list(attributes(thing).items()) if _is_the_users_object(thing) else None


def leaves(thing: Any, depth: int = MAX_DEPTH, seen: set[int] | None = None) -> Iterator[Any]:
    """Flatten nested containers and plain objects, but not layers."""
    parts = _parts(thing)
    if parts is None:
        yield thing
        return
    seen = set() if seen is None else seen
    if depth and id(thing) not in seen:
        seen.add(id(thing))
        for _, part in parts:
            yield from leaves(part, depth - 1, seen)


def tensors_in(thing: Any) -> list[Any]:
    return [leaf for leaf in leaves(thing) if is_tensor(leaf)]


def global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from global_names(constant)


def _named_by(function: Any) -> Iterator[tuple[str, Any]]:
    """Yield what a function's closure holds, and the globals that its code names."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not bound yet
            continue
    if is_the_users(function.__code__.co_filename):
        for name in global_names(function.__code__):
            if name in function.__globals__:
                yield name, function.__globals__[name]


class Reachable:
    """The tensors and layers that a call can use besides its tensor arguments.

    Each is named by its attribute path, such as ``encoder.0.weight``, because Paddle's own names vary by
    run.
    """

    def __init__(self, function: Any, arguments: Any) -> None:
        self.tensors: dict[str, Any] = {}
        self.layers: dict[int, str] = {}  # paths by id
        self._seen = {id(tensor) for tensor in tensors_in(arguments)}
        self._visit("", function, MAX_DEPTH)
        for number, leaf in enumerate(leaves(arguments)):
            self._visit(f"argument{number}", leaf, MAX_DEPTH)

    def _visit(self, path: str, thing: Any, depth: int) -> None:
        if id(thing) in self._seen or not depth:
            return
        if is_tensor(thing):
            self._seen.add(id(thing))
            self.tensors.setdefault(path, thing)
        elif type(thing) is types.MethodType:
            self._visit(path, thing.__self__, depth)
            self._visit(path, thing.__func__, depth)
        elif issubclass(type(thing), paddle.jit.dy2static.program_translator.StaticFunction):
            self._visit(path, thing.dygraph_function, depth)
        elif type(thing) is types.FunctionType:
            self._seen.add(id(thing))
            for name, named in _named_by(thing):
                self._visit(name, named, depth - 1)
        else:
            self._visit_parts(path, thing, depth)

    def _visit_parts(self, path: str, thing: Any, depth: int) -> None:
        parts = _parts(thing)
        if is_layer(thing):
            self.layers[id(thing)], depth = path, MAX_DEPTH
            # Skip other private attributes: they hold to_static's caches, which only one run has.
            parts = [
                (k, v) for k, v in attributes(thing).items() if k[0] != "_" or is_tensor(v) or is_layer(v)
            ]
        if parts:
            self._seen.add(id(thing))
            for name, part in parts:
                self._visit(f"{path}.{name}" if path else str(name), part, depth - 1)
