"""One step of one model on disk. ``docs/layers.md`` describes the format."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from cinnbisect.agent.common.store import TensorStore
from cinnbisect.formats import run_files
from cinnbisect.formats.run_files import Count, TensorEntry, damaged
from cinnbisect.formats.tensor_files import TensorFiles, verify
from cinnbisect.layers.trace import Layer, LayerCall, ModelTrace, Slot, Weights, descend
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Source
from cinnbisect.model.tensor import Tensor

DUMP_FORMAT = 1
FILES = {part: f"layers.{part}.json" for part in ("calls", "weights", "grads")}
TENSORS = "layers.tensors"
MAX_DEPTH = 100  # of calls within calls: beyond real models, and within Python's recursion limit


class _StoredSlot(Struct, omit_defaults=True):
    """Here and below, a number stands for an entry of the file's ``tensors``."""

    label: str
    value: Count
    tracked: bool = False
    grad: Count | None = None
    passed: Count | None = None
    grad_passed: Count | None = None


class _StoredCall(Struct, omit_defaults=True):
    path: str
    source: Source | None = None
    inputs: list[_StoredSlot] = []
    outputs: list[_StoredSlot] = []
    children: list[_StoredCall] = []
    apis: list[_StoredCall] = []
    random: bool = False
    finished: bool = True


class _DumpVersion(Struct):
    cinnbisect_layers: int


class _DumpFile(_DumpVersion, omit_defaults=True):
    name: str
    framework: str
    version: str
    step: Count
    rank: Count
    followed: bool
    layers: list[Layer]
    tensors: list[TensorEntry] = []
    calls: list[_StoredCall] = []
    loss: Count | None = None
    before: dict[str, dict[str, Count]] | None = None
    after: dict[str, dict[str, Count]] | None = None
    grads: dict[str, dict[str, Count]] | None = None


def is_dump(directory: Path) -> bool:
    return any((directory / name).is_file() for name in FILES.values())


class _DumpWriter:
    def __init__(self, store: TensorStore) -> None:
        self._store, self._numbers, self.entries = store, dict[Tensor, int](), list[TensorEntry]()

    def put(self, tensor: Tensor) -> int:
        if tensor not in self._numbers:
            self._numbers[tensor] = len(self.entries)
            self.entries.append(msgspec.convert(self._store.put(tensor.array(), tensor.dtype), TensorEntry))
        return self._numbers[tensor]

    def optional(self, tensor: Tensor | None) -> int | None:
        return None if tensor is None else self.put(tensor)

    def weights(self, weights: Weights | None) -> dict[str, dict[str, int]] | None:
        if weights is None:
            return None
        return {
            path: {name: self.put(tensor) for name, tensor in own.items()} for path, own in weights.items()
        }

    def slots(self, slots: list[Slot]) -> list[_StoredSlot]:
        return [
            _StoredSlot(
                s.label, self.put(s.value), s.tracked, *map(self.optional, (s.grad, s.passed, s.grad_passed))
            )
            for s in slots
        ]

    def call(self, call: LayerCall) -> _StoredCall:
        slots = self.slots(call.inputs), self.slots(call.outputs)
        inner = [self.call(c) for c in call.children], [self.call(c) for c in call.apis]
        return _StoredCall(call.path, call.source, *slots, *inner, call.random, call.finished)


def write_dump(trace: ModelTrace, directory: Path, parts: Collection[str]) -> None:
    """Replace some parts of the dump in a directory. Whatever else it holds stays."""
    try:
        store, replaced = TensorStore(directory / TENSORS), _digests(directory, parts)
        for name in parts:
            writer, facts = (
                _DumpWriter(store),
                (trace.name, trace.framework, trace.version, trace.step, trace.rank),
            )
            part = _DumpFile(DUMP_FORMAT, *facts, trace.followed, list(trace.layers.values()), writer.entries)
            if name == "calls":
                part.calls, part.loss = (
                    [writer.call(call) for call in trace.calls],
                    writer.optional(trace.loss),
                )
                part.before = writer.weights(trace.before)
            elif name == "weights":
                part.after = writer.weights(trace.after)
            else:
                part.grads = writer.weights(trace.grads)
            run_files.write(directory / FILES[name], part)
        for digest in replaced - _digests(directory, FILES) if replaced else ():
            (directory / TENSORS / digest).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot write {error.filename or directory}: {error.strerror}. "
            "Free some space, or choose another path."
        ) from error


def _digests(directory: Path, parts: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for name in parts:
        with contextlib.suppress(InputError):
            found.update(entry.digest for entry in _read_part(directory, name).tensors)
    return found


def _read_part(directory: Path, name: str) -> _DumpFile:
    path = directory / FILES[name]
    content = run_files.read_bytes(path, directory)
    if (version := run_files.decode(path, content, _DumpVersion).cinnbisect_layers) != DUMP_FORMAT:
        raise InputError(
            f"{path} has format {version}, and this release reads {DUMP_FORMAT}. Upgrade cinnbisect."
        )
    return run_files.decode(path, content, _DumpFile)


class _DumpReader:
    def __init__(self, path: Path, tensors: list[Tensor]) -> None:
        self._path, self._tensors = path, tensors

    def get(self, number: int) -> Tensor:
        if number >= len(self._tensors):
            raise damaged(self._path, "it refers to a tensor that it does not list")
        return self._tensors[number]

    def optional(self, number: int | None) -> Tensor | None:
        return None if number is None else self.get(number)

    def weights(self, listed: dict[str, dict[str, int]] | None) -> Weights | None:
        if listed is None:
            return None
        return {
            path: {name: self.get(number) for name, number in own.items()} for path, own in listed.items()
        }

    def slots(self, slots: list[_StoredSlot]) -> list[Slot]:
        return [
            Slot(
                s.label,
                self.get(s.value),
                self.optional(s.grad),
                s.tracked,
                *map(self.optional, (s.passed, s.grad_passed)),
            )
            for s in slots
        ]

    def call(self, call: _StoredCall, depth: int = 0) -> LayerCall:
        if depth > MAX_DEPTH:
            raise damaged(self._path, f"its calls are nested more than {MAX_DEPTH} deep")
        slots = self.slots(call.inputs), self.slots(call.outputs)
        children, apis = ([self.call(c, depth + 1) for c in calls] for calls in (call.children, call.apis))
        return LayerCall(call.path, call.source, *slots, children, apis, call.random, call.finished)


def read_dump(directory: Path) -> ModelTrace:
    """Read the parts that a directory holds, and check every tensor against its checksum."""
    files = TensorFiles(run_files.inside(directory / TENSORS, directory))
    known: dict[object, Tensor] = {}  # one layer's output and the next one's input must be one object again
    trace = None
    for name in (name for name, file in FILES.items() if (directory / file).is_file()):
        part, path = _read_part(directory, name), directory / FILES[name]
        tensors = [known.setdefault((e.digest, e.dtype, e.shape), files.open(e, path)) for e in part.tensors]
        reader, layers = _DumpReader(path, tensors), {layer.path: layer for layer in part.layers}
        trace = trace or ModelTrace(part.name, part.framework, layers, part.version, part.step, part.rank)
        trace.followed |= part.followed
        if name == "calls":
            trace.calls, trace.loss = [reader.call(call) for call in part.calls], reader.optional(part.loss)
            trace.before = reader.weights(part.before)
        elif name == "weights":
            trace.after = reader.weights(part.after)
        else:
            trace.grads = reader.weights(part.grads)
        if "" not in layers or any(call.path not in trace.layers for call in descend(trace.calls)):
            raise damaged(path, "it refers to a layer that it does not list")
    assert trace is not None
    verify(files.files.values())
    return trace
