"""Find the tensors and the Python state that a function can reach.

Nothing here runs the script's code: attributes are read from dictionaries, never through properties.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.jit.dy2static.program_translator import StaticFunction

from ..common.frames import is_the_users
from ..common.labels import INPUT, PARAM
from ..pir import ir
from ..pir.ir import Copy

# How deep containers and plain objects are searched. Arguments nest less deeply than this, while a config or
# a trainer object leads to the whole program. A tree of layers is searched to any depth.
MAX_DEPTH = 6
MAX_ITEMS = 1024  # a longer list is a data set, not a function's operands
LAYER_TABLES = ("_parameters", "_buffers", "_sub_layers")
_LAYER_BOOKKEEPING = {"_original_funcs", "_loaddict_holder", "_customized_attrs", "_state_dict_hooks"}
# Besides layers, these are the parts of Paddle whose objects hold tensors that a function may change.
_STATEFUL = ("paddle.optimizer", "paddle.amp", "paddle.metric", "paddle.distribution.", "paddle.nn.utils")
PLAIN = (int, float, str, bool, type(None))
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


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


def made_dense(gradient: Any, shape: list[int]) -> Copy | None:
    """Copy a sparse embedding's gradient, which lists its rows in an order that varies. None for all else."""
    if not (is_tensor(gradient) and gradient._is_initialized() and gradient.is_selected_rows()):
        return None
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


@functools.cache
def _is_the_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)  # None for a file that was loaded by its path
    return (
        module is None or module.__name__ == "__main__" or is_the_users(vars(module).get("__file__") or "<")
    )


def _is_searched(kind: type) -> bool:
    return kind is types.SimpleNamespace or _is_the_users_class(kind) or kind.__module__.startswith(_STATEFUL)


def _parts(thing: Any) -> list[tuple[Any, Any]] | None:
    """Return what a container or a plain object holds, or None if it is neither."""
    kind = type(thing)
    if issubclass(kind, dict):
        return sorted(dict.items(thing), key=lambda item: str(item[0])) if len(thing) <= MAX_ITEMS else []
    if issubclass(kind, (list, tuple, deque)):
        return list(enumerate(thing)) if len(thing) <= MAX_ITEMS else []
    if kind in PLAIN or is_tensor(thing) or is_layer(thing):
        return None
    return list(attributes(thing).items()) if _is_searched(kind) else None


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


def joined(path: str, name: Any) -> str:
    return f"{path}.{name}" if path and name != "" else f"{path}{name}"


class Holder(NamedTuple):
    """Something that Python code can change: a container, a closure's cell, a class or a generator."""

    path: str
    thing: Any
    names: tuple[str, ...] | None = None  # for a module's globals: those that the code mentions


class Reachable:
    """What a call can use. Tensors are labelled, as ``input:0`` or ``param:encoder.0.weight``.

    A parameter or buffer is named by its attribute path, because Paddle's own names vary by run.
    """

    def __init__(self, function: Any, arguments: tuple[Any, dict[str, Any]]) -> None:
        given = tensors_in(arguments)
        firsts = {id(tensor): number for number, tensor in reversed(list(enumerate(given)))}
        self.tensors = {f"{INPUT}{number}": given[number] for number in sorted(firsts.values())}
        self.layers: dict[int, str] = {}  # paths by id
        self.holders: list[Holder] = []
        self._seen: dict[int, Any] = {id(tensor): tensor for tensor in given}  # this keeps the ids unique
        self._globals: dict[int, set[str]] = {}
        self.add("", function)
        for name, argument in (*enumerate(arguments[0]), *arguments[1].items()):
            self.add(f"argument{name}", argument)

    def leave_out(self, thing: Any) -> None:
        self._seen[id(thing)] = thing

    def add_generators(self) -> None:
        """Add the global generators of Python and NumPy, to which these two methods are bound."""
        self.add("random", random.random)
        self.add("random", np.random.random)

    def add_globals(self, code: types.CodeType, table: dict[str, Any], depth: int = MAX_DEPTH) -> None:
        """Add the globals that some code names, and those that it names in the user's other modules."""
        known = self._globals.setdefault(id(table), set())
        names = tuple(name for name in dict.fromkeys(global_names(code)) if name not in known)
        known.update(names)
        if names:
            self.holders.append(Holder("", table, names))
        for name in names:
            self.add(name, table.get(name), depth)
        for module in (table.get(name) for name in code.co_names):
            if type(module) is types.ModuleType and names:
                if module.__name__.endswith("random") or "random" in code.co_names:
                    self.add_generators()
                if is_the_users(vars(module).get("__file__") or "<"):
                    self.add_globals(code, vars(module), depth)

    def add(self, path: str, thing: Any, depth: int = MAX_DEPTH) -> None:
        kind = type(thing)
        if kind in PLAIN or id(thing) in self._seen or not depth:
            return
        self._seen[id(thing)] = thing
        if is_tensor(thing):
            while PARAM + path in self.tensors:  # as when two closures have variables of one name
                path += "'"
            self.tensors[PARAM + path] = thing
        elif issubclass(kind, StaticFunction):
            self.add(path, thing.dygraph_function, depth)
        elif kind is functools.partial:
            self.add(path, (thing.func, thing.args, thing.keywords), depth)
        elif kind is types.MethodType:
            self.add(path, thing.__self__, depth)
            self.add(path, thing.__func__, depth)
        elif kind is types.FunctionType:
            self._add_closure(thing, depth - 1)
            if is_the_users(thing.__code__.co_filename):
                self.add_globals(thing.__code__, thing.__globals__, depth - 1)
        elif issubclass(kind, type):
            self._add_class(thing, depth - 1)
        elif kind is types.BuiltinMethodType:
            self.add(path, thing.__self__, depth)
        elif kind is not types.ModuleType:
            self._add_object(path, thing, depth)

    def _add_closure(self, function: Any, depth: int) -> None:
        self.add("defaults", function.__defaults__, depth)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                self.holders.append(Holder(name, cell))
                with contextlib.suppress(ValueError):  # not bound yet
                    self.add(name, cell.cell_contents, depth)

    def _add_class(self, kind: type, depth: int) -> None:
        """A large class has many methods that the call never runs, so their globals are left out."""
        if _is_the_users_class(kind) and depth:
            self.holders.append(Holder(kind.__name__, kind))
            for name, member in vars(kind).items():
                if type(member) is types.FunctionType:
                    self._add_closure(member, depth)
                elif not name.startswith("__") and not issubclass(type(member), StaticFunction):
                    self.add(joined(kind.__name__, name), member, depth)
            for base in kind.__bases__:
                self.add("", base, depth + 1)

    def _add_object(self, path: str, thing: Any, depth: int) -> None:
        parts = _parts(thing)
        if issubclass(type(thing), (dict, list, set, deque, np.ndarray, *GENERATORS)):
            self.holders.append(Holder(path, thing))
        elif is_layer(thing) or (parts is not None and attributes(thing)):
            self.holders.append(Holder(path, object.__getattribute__(thing, "__dict__")))
        if is_layer(thing):
            self.layers[id(thing)], depth = path, MAX_DEPTH
            self.holders += [
                Holder(path, vars(thing)[table]) for table in LAYER_TABLES if table in vars(thing)
            ]
            parts = [
                (name, part) for name, part in attributes(thing).items() if name not in _LAYER_BOOKKEEPING
            ]
        for name, part in parts or ():
            self.add(joined(path, name), part, depth - 1)
        self.add("", type(thing), depth)
