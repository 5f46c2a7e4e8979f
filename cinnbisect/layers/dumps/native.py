"""One step of one model on disk. ``docs/layers.md`` describes the format."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from cinnbisect.agent.common.sealed import write_sealed
from cinnbisect.agent.common.store import TensorStore
from cinnbisect.formats import run_files
from cinnbisect.formats.foreign.padiff import MAX_DEPTH
from cinnbisect.formats.run_files import Count, TensorEntry, damaged
from cinnbisect.formats.tensor_files import TensorFiles, verify
from cinnbisect.layers.trace import Layer, LayerCall, ModelTrace, Weights, descend
from cinnbisect.model.errors import InputError
from cinnbisect.model.tensor import Tensor

DUMP_FORMAT = 1
_FIELDS = {"calls": ("calls", "loss", "before"), "weights": ("after",), "grads": ("grads",)}  # of each file
FILES = {part: f"layers.{part}.json" for part in _FIELDS}
TENSORS = "layers.tensors"


class _DumpIndex(Struct):
    """What must be read first. Everywhere else in the file, a tensor is a position in ``tensors``."""

    cinnbisect_layers: int
    tensors: list[TensorEntry] = []


class _DumpContent(Struct, omit_defaults=True):
    name: str
    framework: str
    version: str
    step: Count
    rank: Count
    followed: bool
    layers: list[Layer]
    calls: list[LayerCall] = []
    loss: Tensor | None = None
    before: Weights | None = None
    after: Weights | None = None
    grads: Weights | None = None


def is_dump(directory: Path) -> bool:
    return any((directory / name).is_file() for name in FILES.values())


def write_dump(trace: ModelTrace, directory: Path, parts: Collection[str]) -> None:
    """Replace some parts of the dump in a directory. Whatever else it holds stays."""
    try:
        store, replaced = TensorStore(directory / TENSORS), _digests(directory, parts)
        for part in parts:
            _write_part(trace, part, store, directory / FILES[part])
        for digest in replaced - _digests(directory, FILES) if replaced else ():
            (directory / TENSORS / digest).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {directory}: {error.strerror}. Choose another path.") from error


def _write_part(trace: ModelTrace, part: str, store: TensorStore, path: Path) -> None:
    facts = trace.name, trace.framework, trace.version, trace.step, trace.rank, trace.followed
    fields = {name: getattr(trace, name) for name in _FIELDS[part]}
    content, numbers = _DumpContent(*facts, list(trace.layers.values()), **fields), dict[Tensor, int]()
    data = msgspec.to_builtins(content, enc_hook=lambda tensor: numbers.setdefault(tensor, len(numbers)))
    entries = [store.put(tensor.array(), tensor.dtype) for tensor in numbers]
    write_sealed(path, {"cinnbisect_layers": DUMP_FORMAT, **data, "tensors": entries})


def _digests(directory: Path, parts: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for part in parts:
        with contextlib.suppress(InputError):
            index = run_files.read(directory / FILES[part], directory, _DumpIndex)
            found.update(entry.digest for entry in index.tensors)
    return found


def _read_part(path: Path, open_tensor: Callable[[TensorEntry, Path], Tensor]) -> _DumpContent:
    data = run_files.read(path, path.parent, dict[str, Any])
    if (version := data.get("cinnbisect_layers")) != DUMP_FORMAT:
        raise InputError(f"{path} has format {version}, and we read {DUMP_FORMAT}. Upgrade cinnbisect.")
    try:
        tensors = dict(enumerate(open_tensor(e, path) for e in msgspec.convert(data, _DumpIndex).tensors))
        content = msgspec.convert(data, _DumpContent, dec_hook=lambda _, number: tensors[number])
    except KeyError as error:
        raise damaged(path, "it refers to a tensor that it does not list") from error
    except (msgspec.ValidationError, RecursionError) as error:
        raise damaged(path, str(error)) from error
    level = content.calls
    for _ in range(MAX_DEPTH):
        level = [inner for call in level for inner in (*call.children, *call.apis)]
    if level:
        raise damaged(path, f"its calls are nested more than {MAX_DEPTH} deep")
    return content


def read_dump(directory: Path) -> ModelTrace:
    """Read the parts that a directory holds, and check every tensor against its checksum."""
    files, trace = TensorFiles(run_files.inside(directory / TENSORS, directory)), None
    known: dict[object, Tensor] = {}  # one layer's output and the next one's input must be one object again

    def open_tensor(entry: TensorEntry, path: Path) -> Tensor:
        return known.setdefault((entry.digest, entry.dtype, entry.shape), files.open(entry, path))

    for part in (part for part, name in FILES.items() if (directory / name).is_file()):
        read = _read_part(directory / FILES[part], open_tensor)
        layers = {layer.path: layer for layer in read.layers}
        trace = trace or ModelTrace(read.name, read.framework, layers, read.version, read.step, read.rank)
        trace.followed |= read.followed
        vars(trace).update({name: getattr(read, name) for name in _FIELDS[part]})
        if "" not in layers or any(call.path not in trace.layers for call in descend(trace.calls)):
            raise damaged(directory / FILES[part], "it refers to a layer that it does not list")
    assert trace is not None
    verify(files.files.values())
    return trace
