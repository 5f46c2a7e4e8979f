"""The results of replaying a trace at one dtype on one device. ``docs/ops.md`` describes the files."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from cinnbisect.agent.common.sealed import write_atomically
from cinnbisect.formats import run_files
from cinnbisect.formats.api_trace import check_format
from cinnbisect.formats.run_files import TensorEntry
from cinnbisect.formats.tensor_files import TensorFiles
from cinnbisect.model.graph import Phase, Source
from cinnbisect.model.tensor import Tensor

REPLAY_FORMAT = 1
MARKER, CALLS = "replay.json", "calls.json"

State = Literal["ran", "no kernel", "failed", "crashed", "not cast", "skipped"]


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
    return (path / MARKER).is_file()


def write_replay(path: Path, content: ReplayFile) -> None:
    run_files.write(path / CALLS, content)
    write_atomically(path / MARKER, msgspec.json.encode({"cinnbisect_replay": REPLAY_FORMAT}))


def read_replay(path: Path) -> Replay:
    check_format(path / MARKER, "replay", REPLAY_FORMAT)
    files = TensorFiles(run_files.inside(path / "tensors", path))

    def outputs(call: ReplayedCall, phase: Phase) -> list[Tensor]:
        return [files.open(entry, path / CALLS) for entry in call.outcomes[phase].outputs]

    return Replay(path, run_files.read(path / CALLS, path, ReplayFile), outputs)
