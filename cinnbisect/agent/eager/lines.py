"""Follow a function statement by statement as it runs eagerly, and note the tensors that each makes.

A statement's outputs are the tensors that are new, or newly written, once it is done. They are taken to
depend on all the tensors that it names, so the graph may have more edges than the real data flow.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from ..common.frames import is_the_users, package_directory, source_at
from ..recording.writer import Json
from .graph import FunctionGraph
from .reachable import attributes, copy_of, is_layer, is_tensor, tensors_in

Name = tuple[str, ...]  # such as ("self", "cache")


@dataclass(frozen=True)
class Statement:
    first: int
    last: int
    names: tuple[Name, ...] | None = None  # None where the source cannot be read
    stores: frozenset[Name] = frozenset()  # the names that it only assigns to


def _dotted(node: ast.AST) -> Name | None:
    if isinstance(node, ast.Attribute):
        owner = _dotted(node.value)
        return owner and (*owner, node.attr)
    return (node.id,) if isinstance(node, ast.Name) else None


def _expressions(node: ast.AST) -> Iterator[ast.expr]:
    """Walk a statement without its body, and take a dotted name whole."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.expr):
            yield child
        if not isinstance(child, ast.stmt) and _dotted(child) is None:
            yield from _expressions(child)


def _statement(node: ast.stmt) -> Statement:
    parts = list(_expressions(node))
    named = [(name, part) for part in parts if (name := _dotted(part))]
    loads = {name for name, part in named if isinstance(getattr(part, "ctx", None), ast.Load)}
    names = dict.fromkeys(name for name, _ in named)
    stores = frozenset() if isinstance(node, ast.AugAssign) else frozenset(names.keys() - loads)
    last = max((part.end_lineno or 0 for part in parts), default=0)
    return Statement(node.lineno, max(node.lineno, last), tuple(names), stores)


def _statements_in(file: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse("".join(linecache.getlines(file)))
        return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
    except (SyntaxError, ValueError, RecursionError):
        return []


def blocks_around(source: Json, word: str) -> list[Json]:
    """Return the ``with`` lines that have a word in them, of the blocks that hold a source line."""
    blocks = (node for node in _statements_in(source["file"]) if isinstance(node, ast.With))
    firsts = (node.lineno for node in blocks if node.lineno < source["line"] <= (node.end_lineno or 0))
    return [found for line in firsts if word in (found := source_at(source["file"], line))["text"]]


@functools.cache
def statements(file: str) -> dict[int, Statement]:
    """Return a file's statements by line. Several on one line count as one."""
    by_line: dict[int, Statement] = {}
    for new in map(_statement, _statements_in(file)):
        for line in range(new.first, new.last + 1):
            old = by_line.get(line)
            by_line[line] = (
                Statement(old.first, new.last, (*(old.names or ()), *(new.names or ()))) if old else new
            )
    return by_line


@contextlib.contextmanager
def tracing(on_call: Callable[[FrameType, str, Any], Any]) -> Iterator[None]:
    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)


def call_site() -> Json | None:
    """Return the innermost of the user's lines that is running, with the fields of ``Source``."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not is_the_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and source_at(frame.f_code.co_filename, frame.f_lineno)


def place_at(file: str, first: int, last: int) -> Json:
    source = source_at(file, first)
    return {"source": source, "attrs": f"last_line={last}"} if last > first else {"source": source}


def _resolve(name: Name, frame: FrameType) -> Any:
    """Follow a dotted name as far as it leads through attributes: ``x.T.sum`` gives ``x``."""
    thing = frame.f_locals.get(name[0], frame.f_globals.get(name[0]))
    for part in name[1:]:
        inner = attributes(thing)
        if part not in inner:
            break
        thing = inner[part]
    return thing


@dataclass
class _TracedFrame:
    """A Python frame that is being traced, with its current statement and the values that this has read."""

    place: Json
    statement: Statement | None = None
    reads: set[int] = field(default_factory=set)


class LineTracer:
    def __init__(
        self, graph: FunctionGraph, layers: dict[int, str], place: Json, own_work: Callable[[], Any]
    ) -> None:
        """``place`` is the line of the call, to which tensors made outside the user's files are put down."""
        self._graph, self._layers, self._own_work = graph, layers, own_work
        self._stack = [_TracedFrame(place)]
        self._grad_nodes: set[Any] = set()  # those of the autograd graph that belong to a value already
        # By id(tensor): the tensor, kept alive so that Python does not reuse its id; its version and
        # stop_gradient, which show whether it has changed since; and its value in the graph, if any.
        self._known: dict[int, tuple[Any, tuple[int, bool], int | None]] = {}

    def remember(self, tensor: Any, value: int | None) -> None:
        self._known[id(tensor)] = tensor, (tensor.inplace_version, tensor.stop_gradient), value
        self._grad_nodes.add(tensor.grad_fn)

    def add_read(self, value: int) -> None:
        self._stack[-1].reads.add(value)

    def _new_ops(self, node: Any) -> list[str]:
        """Name the ops that a statement ran, in order, as far as autograd has kept them."""
        names, stack = [], [node]
        while stack:
            if (node := stack.pop()) is not None and node not in self._grad_nodes:
                self._grad_nodes.add(node)
                stack += node.next_functions
                if found := re.fullmatch(r"(\w+)GradNode", node.name()):
                    names.append("pd_op." + re.sub(r"(?<=.)([A-Z])", r"_\1", found[1]).lower())
        return names[::-1]

    def values_of(self, thing: Any, name: str) -> list[int]:
        """Return the values of the tensors in ``thing``. A new or changed one gets a node at this line."""
        values = (self._observe(tensor, name, self._stack[-1]) for tensor in tensors_in(thing))
        return [value for value in values if value is not None]

    def _observe(self, tensor: Any, name: str, traced: _TracedFrame) -> int | None:
        _, version, value = self._known.get(id(tensor), (None, None, None))
        if version == (tensor.inplace_version, tensor.stop_gradient):
            return value
        copy, inputs = copy_of(tensor), traced.reads if value is None else {value, *traced.reads}
        place = traced.place | {"members": self._new_ops(tensor.grad_fn)}
        value = None if copy is None else self._graph.add_node(name, copy, inputs, place)
        self.remember(tensor, value)
        if value is not None:
            self._graph.hook_gradient(value, tensor)
        return value

    def on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        """Follow the user's code, and Paddle's own layers, so that a ready-made model has parts too."""
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        is_paddle_layer = function == "forward" and file.startswith(package_directory("paddle"))
        if not (is_paddle_layer or is_the_users(file)) or function in ("<module>", "__init__"):
            return None
        with self._own_work():
            caller = self._stack[-1]
            for name, thing in list(frame.f_locals.items()):
                if name in frame.f_code.co_freevars:
                    self._read(thing)
                else:
                    caller.reads.update(self.values_of(thing, f"argument {name}"))
            owner = frame.f_locals.get("self")
            layer = self._layers.get(id(owner)) if is_layer(owner) else None
            self._stack.append(_TracedFrame(caller.place | ({"layer": layer} if layer else {})))
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event in ("line", "return"):
            with self._own_work():
                self._finish_line(frame)
                if event == "line":
                    self._start_line(frame)
                else:
                    returned = self._named(argument, f"result of {frame.f_code.co_name}", frame)
                    self._stack.pop()
                    self._stack[-1].reads.update(returned)
        return self._on_event

    def _named(self, thing: Any, name: str, frame: FrameType) -> list[int]:
        values = self.values_of(thing, name)
        if values and is_tensor(thing) and is_the_users(frame.f_code.co_filename):
            self._graph.rename(values[0], name)
        return values

    def _finish_line(self, frame: FrameType) -> None:
        statement = self._stack[-1].statement
        for name, thing in list(frame.f_locals.items()):
            self._named(thing, f"value of {name}", frame)
        for dotted in (statement and statement.names) or ():
            if len(dotted) > 1 or dotted[0] not in frame.f_locals:
                self.values_of(_resolve(dotted, frame), f"value of {'.'.join(dotted)}")

    def _start_line(self, frame: FrameType) -> None:
        traced, file, line = self._stack[-1], frame.f_code.co_filename, frame.f_lineno or 0
        statement = statements(file).get(line) or Statement(line, line)
        if statement is not traced.statement:
            traced.statement, traced.reads = statement, set()
            if is_the_users(file):
                layer = {key: value for key, value in traced.place.items() if key == "layer"}
                traced.place = place_at(file, statement.first, statement.last) | layer
        for name in [(local,) for local in frame.f_locals] if statement.names is None else statement.names:
            values = self._read(_resolve(name, frame))
            traced.reads.update(() if name in statement.stores else values)

    def _read(self, thing: Any) -> list[int]:
        """Return the values of the tensors in an operand.

        One that has not been seen before was made outside the call, so it gets no node at this statement.
        """
        for tensor in tensors_in(thing):
            if id(tensor) not in self._known:
                self.remember(tensor, None)
        return self.values_of(thing, "value written elsewhere")
