"""A trace of API calls, and its replay at one dtype on one device. ``docs/ops.md`` describes the files."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from cinnbisect.agent.common.api_options import MARKER, TRACE_FORMAT
from cinnbisect.agent.common.sealed import write_atomically
from cinnbisect.formats import run_files
from cinnbisect.formats.run_files import Count, TensorEntry, damaged
from cinnbisect.formats.tensor_files import TensorFiles
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Phase, Source
from cinnbisect.model.tensor import DTYPES, Array, Tensor

MAX_NESTING = 16
PART = re.compile(r"rank([0-9]{1,9})_step([0-9]{1,12})(?:_([0-9]{1,9}))?")
REPLAY_FORMAT = 1
REPLAY_MARKER, CALLS = "replay.json", "calls.json"

State = Literal["ran", "no kernel", "failed", "crashed", "not cast", "skipped"]


class Argument(Struct, omit_defaults=True):
    """An argument for which JSON has no value of its own."""

    kind: Literal[
        "tensor", "array", "list", "tuple", "slice", "dtype", "float", "complex", "ellipsis", "place"
    ]
    index: int = -1  # a position in the call's `inputs`
    items: list[Argument | bool | int | float | str | None] = []
    text: str = ""


Value = Argument | bool | int | float | str | None


class TracedTensor(Struct, omit_defaults=True):
    """The statistics are over the finite elements."""

    dtype: str
    shape: Annotated[tuple[Count, ...], Meta(max_length=32)]
    stop_gradient: bool = True
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    nan: int = 0
    inf: int = 0
    data: TensorEntry | None = None
    over_budget: bool = False
    pickle: str = ""  # where PaddleAPEX has put the data


class TracedCall(Struct):
    api: str
    name: str  # the API and how many calls of it came before, as in `paddle.add*3`
    args: list[Value] = []
    kwargs: dict[str, Value] = {}
    inputs: list[TracedTensor] = []
    gradients: dict[int, TracedTensor] = {}  # of the outputs, by position
    source: Source | None = None
    count: int = 1  # with its duplicates
    skipped: str = ""  # why it could not be recorded


class Part(Struct):
    """One step of one process."""

    rank: Count
    step: Count
    calls: list[TracedCall]
    paddle: str = ""
    device: str = ""
    unknown_targets: list[str] = []


@dataclass
class Trace:
    parts: dict[str, Part]  # by names such as `rank0_step0`
    data: Callable[[str, TracedTensor], Array | None]  # a tensor of a part, if it was kept


def arguments(values: list[Value], depth: int = 0) -> Iterator[Value]:
    """Yield the values, and all that is nested in them."""
    if depth > MAX_NESTING + 1:
        raise ValueError(f"an argument nests deeper than {MAX_NESTING} levels")
    for value in values:
        yield value
        if isinstance(value, Argument) and value.items:
            yield from arguments(value.items, depth + 1)


def _check(call: TracedCall) -> None:
    for value in arguments([*call.args, *call.kwargs.values()]):
        index = value.index if isinstance(value, Argument) and value.kind in ("tensor", "array") else None
        if index is not None and not 0 <= index < len(call.inputs):
            raise ValueError(f"{call.name} refers to an input that it does not have")
    for tensor in (*call.inputs, *call.gradients.values()):
        if tensor.data is not None and (tensor.data.dtype, tensor.data.shape) != (tensor.dtype, tensor.shape):
            raise ValueError(f"a tensor of {call.name} has data of another type")
        if tensor.dtype not in DTYPES:
            call.skipped = f"a tensor has the unknown dtype {tensor.dtype}"


def is_trace(path: Path) -> bool:
    return (path / MARKER).is_file()


def part_order(name: str) -> tuple[int, ...]:
    found = PART.fullmatch(name)
    return (int(found[2]), int(found[1]), int(found[3] or 0)) if found else (0,)


def part_files(path: Path) -> list[Path]:
    found = (file for file in path.glob("rank*.json") if PART.fullmatch(file.stem))
    return sorted(found, key=lambda file: part_order(file.stem))


def _check_format(marker: Path, kind: str, readable: int) -> None:
    """A marker is plain JSON, as in ``{"cinnbisect_trace": 1}``, so that any release can read it."""
    content = run_files.decode(marker, run_files.read_bytes(marker, marker.parent), dict[str, Any], False)
    if (found := content.get(f"cinnbisect_{kind}")) != readable:
        raise InputError(f"{marker} gives {kind} format {found}, and we read {readable}. Upgrade cinnbisect.")


def read_trace(path: Path) -> Trace:
    _check_format(path / MARKER, "trace", TRACE_FORMAT)
    parts = {file.stem: run_files.read(file, path, Part) for file in part_files(path)}
    for name, part in parts.items():
        try:
            for call in part.calls:
                _check(call)
        except ValueError as error:
            raise damaged(path / f"{name}.json", str(error)) from error
    files = TensorFiles(run_files.inside(path / "tensors", path))

    def data(part: str, tensor: TracedTensor) -> Array | None:
        return None if tensor.data is None else files.open(tensor.data, path / f"{part}.json").array()

    return Trace(parts, data)


class Outcome(Struct, omit_defaults=True):
    """One direction of one call."""

    state: State
    message: str = ""
    outputs: list[TensorEntry] = []
    # For each output: how far it moves, at most, per relative change of the inputs. 0 if unknown.
    sensitivity: list[float] = []
    inputs: str = ""  # a digest of what went in, before the cast
    microseconds: float | None = None
    peak_bytes: int | None = None


class ReplayedCall(Struct, omit_defaults=True):
    api: str
    name: str
    rank: int = 0
    step: int = 0
    source: Source | None = None
    random: bool = False  # its result depends on the seed
    dtype: str = ""  # the least exact of its floating inputs
    outcomes: dict[Phase, Outcome] = {}


class ReplayFile(Struct):
    dtype: str  # or "recorded"
    device: str
    paddle: str
    calls: list[ReplayedCall]
    complete: bool = True


@dataclass
class Replay:
    path: Path
    content: ReplayFile
    outputs: Callable[[ReplayedCall, Phase], list[Tensor] | None]  # None where the call gave nothing


def is_replay(path: Path) -> bool:
    return (path / REPLAY_MARKER).is_file()


def write_replay(path: Path, content: ReplayFile) -> None:
    run_files.write(path / CALLS, content)
    write_atomically(path / REPLAY_MARKER, msgspec.json.encode({"cinnbisect_replay": REPLAY_FORMAT}))


def read_replay(path: Path) -> Replay:
    _check_format(path / REPLAY_MARKER, "replay", REPLAY_FORMAT)
    files = TensorFiles(run_files.inside(path / "tensors", path))

    def outputs(call: ReplayedCall, phase: Phase) -> list[Tensor]:
        return [files.open(entry, path / CALLS) for entry in call.outcomes[phase].outputs]

    return Replay(path, run_files.read(path / CALLS, path, ReplayFile), outputs)
