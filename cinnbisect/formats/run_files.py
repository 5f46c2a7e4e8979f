"""The JSON files of a run directory. ``docs/run-format.md`` describes the layout."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from cinnbisect.agent.common.compare import Comparison
from cinnbisect.agent.common.sealed import unseal, write_sealed
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Graph
from cinnbisect.model.run import RunInfo

RUN_FORMAT = 1
MARKER = "run.json"
MAX_JSON_BYTES = 512 << 20  # a program of a million ops takes about 300 MB

T = TypeVar("T")
Count = Annotated[int, Meta(ge=0)]


class Marker(Struct):
    """Says that a directory is a run. It is plain JSON in every format, so any release can read it."""

    cinnbisect_run: int


class LaunchFile(Struct):
    """One ``record`` command. A run has one per machine."""

    info: RunInfo
    processes: list[str] = []


class ProcessFile(Struct):
    calls: Count
    paddle: str = ""
    commit: str = ""
    device: str = ""
    python: str = ""
    flags: dict[str, str] = {}
    notices: list[str] = []
    # function_calls; compiled_ops and eager_ops, within those calls; skipped_calls, past the first few of a
    # step; due_calls, see `Run`; ended_early, in the base run of a large model, see `RunInfo`
    counts: dict[str, int] = {}


class ProgramFile(Struct):
    key: str
    name: str
    ops: Graph
    kernels: Graph | None = None
    replay_crc32: int | None = None
    dump_crc32: dict[str, int] = {}  # by half: of CINN's dump, if this launch itself wrote it


class TensorEntry(Struct):
    """A tensor's bytes are in ``hex``, or in a file if ``crc32`` is set, or did not fit the budget."""

    dtype: str
    shape: Annotated[tuple[Count, ...], Meta(max_length=32)]
    digest: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    hex: str | None = None
    crc32: int | None = None
    rms: float | None = None
    summary: TensorEntry | None = None


class ComparedEntry(Struct):
    """How a value compared, in memory, with values of the uncompiled program on the same inputs."""

    dtype: str
    shape: Annotated[tuple[Count, ...], Meta(max_length=32)]
    rms: float
    agrees: dict[int, float]  # by the base value: the `rtol` that it needs, at most
    differs: dict[int, Comparison]


class CallFile(Struct):
    program: Count
    step: Count
    tensors: dict[int, TensorEntry]
    compared: dict[int, ComparedEntry] = {}  # in a large call; most of these values are not in `tensors`
    watched: bool = False
    rerun: bool = False


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Copy the run again, or record it again.")


def read_bytes(path: Path, root: Path) -> bytes:
    try:
        if not inside(path, root).is_file():
            raise damaged(path, "it is missing")
        if path.stat().st_size > MAX_JSON_BYTES:
            raise damaged(path, f"it is larger than {MAX_JSON_BYTES >> 20} MB")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check its permissions.") from error


def inside(path: Path, root: Path) -> Path:
    if not path.resolve().is_relative_to(root.resolve()):
        raise damaged(path, "it is a link that leads out of the run")
    return path


def decode(path: Path, content: bytes, kind: type[T], sealed: bool = True) -> T:
    try:
        return msgspec.json.decode(unseal(content) if sealed else content, type=kind)
    except RecursionError as error:
        raise damaged(path, "it is nested too deeply") from error
    except (ValueError, msgspec.DecodeError) as error:
        raise damaged(path, str(error)) from error


def read(path: Path, root: Path, kind: type[T]) -> T:
    return decode(path, read_bytes(path, root), kind)


def write(path: Path, content: Struct) -> None:
    write_sealed(path, msgspec.to_builtins(content))
