"""An eager run's snapshots: each is one call of a function, as Python that needs none of the user's files."""

from __future__ import annotations

import os
from pathlib import Path

from msgspec import Struct

from cinnbisect.agent.common.eager_format import SNAPSHOT_FILE, stamp_of
from cinnbisect.formats import run_files
from cinnbisect.formats.run_dir import StoredRun


class CopiedFunction(Struct):
    owner: str  # the class of a method
    text: str
    file: str
    lines: list[tuple[int, int]]  # where each statement is in `file`, in the order of `ast.walk`


class FunctionSnapshot(Struct):
    """All text but the names is Python."""

    error: str = ""  # why there is no snapshot of this call
    stamp: str = ""
    imports: list[str] = []
    classes: dict[str, str] = {}  # by name, without their methods
    functions: list[CopiedFunction] = []
    statements: list[str] = []  # they rebuild the objects
    globals: list[str] = []  # the names that `functions` take from outside
    function: str = ""
    arguments: str = ""
    contexts: list[str] = []  # those that the call was made in, such as `paddle.no_grad()`
    input_spec: str = ""
    full_graph: bool = True
    env: dict[str, str] = {}  # Paddle's flags and SOT's switches
    data: dict[str, int] = {}  # the value of the call that holds each tensor, by the name that loads it
    left_out: list[str] = []  # what could not be written, and became None


def _path(run: StoredRun, call: int) -> Path:
    process, _, number = run.call_names[call].partition("/")
    return Path(run.info.path, "processes", process, SNAPSHOT_FILE.format(number))


def read_snapshot(run: StoredRun, call: int) -> FunctionSnapshot:
    if not _path(run, call).exists():
        return FunctionSnapshot(
            error="the run holds no copy of it, as those of release 0.1.0 do not. Record it again"
        )
    return run_files.read(_path(run, call), Path(run.info.path), FunctionSnapshot)


def was_recorded_here(run: StoredRun, call: int, snapshot: FunctionSnapshot) -> bool:
    """Say whether this user recorded a snapshot into this very directory, so that its code is theirs."""
    return snapshot.stamp == stamp_of(_path(run, call).parent) and snapshot.stamp.startswith(
        f"{os.getuid()}:"
    )
