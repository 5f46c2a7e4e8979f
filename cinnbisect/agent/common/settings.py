"""What the runner asks of the agent."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field

VARIABLE = "CINNBISECT_AGENT"  # holds the path of the settings file
API_TRACE = "CINNBISECT_API_TRACE"  # in `env`: the path of the options for tracing API calls instead
WATCH_FILE, CURE_FILE = "watch.json", "cure.json"  # in the directory of a process
SOURCE_FLAG = "FLAGS_cinn_source_code_save_path"  # the file for the code that CINN generates
SOURCE_MARK = "cinnbisect_source"  # the attribute that `mark_sources` sets
_RANK_VARIABLES = ("PADDLE_TRAINER_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


@dataclass
class Settings:
    run: str  # the run directory
    status: str  # a scratch directory, in which each process tells the runner how it is doing
    steps: list[list[int]]  # inclusive ranges
    seed: int = 0
    prim: bool = False
    eager: bool = False
    base: str | None = None  # the profile that this run will be compared with, where that is known
    to_static: str = ""  # a layer class that the script does not compile itself
    cinn_backend: bool = False
    compiler: str = "none"
    skip_dump: bool = False
    mark_sources: bool = False  # give each op its source line before CINN sees it
    passes: list[str] = field(default_factory=list)
    optional_passes: list[str] = field(default_factory=list)
    skip_in_training: list[str] = field(default_factory=list)
    delete_passes: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    budget: float = float("inf")
    # A program whose tensors take more than this, in all recorded steps, is judged in memory and not kept.
    whole_bytes: float = float("inf")
    sibling: str | None = None  # a run whose tensors this one may share
    # What the results of each call are checked against: the program "uncompiled", or "undecomposed" too.
    watch: str = ""
    watch_steps: float = 0  # how long to go on after the last recorded step; whichever limit comes first
    watch_seconds: float = float("inf")
    bounded: bool = True  # the user gave --steps or --watch; otherwise the whole script is wanted
    every_stage: bool = False  # the user gave no profile, so `to_static` itself is under test too
    eager_watch: bool = False  # check each call of a `to_static` function against eager mode
    eager_from: int = 0  # an eager launch runs `to_static` until this step
    rtol: float | None = None
    atol: float | None = None
    focus: list[list[int]] = field(default_factory=list)  # more calls to record, as step and turn
    repeats: int = 0  # how often each of those is run again, to see whether a flaky fault is gone
    holds: bool = False  # after a symptom, wait for the command's questions before ending

    @classmethod
    def load(cls) -> Settings:
        with open(os.environ[VARIABLE], encoding="utf-8") as file:
            return cls(**json.load(file))

    def records(self, step: int) -> bool:
        return any(first <= step <= last for first, last in self.steps)

    @property
    def last_step(self) -> int:
        return max(last for _, last in self.steps)


def current_rank() -> int | None:
    found = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(value) for value in found if value.isdigit()), None)


def ranks_on_this_machine() -> int:
    """``distributed.spawn`` gives only the number of all ranks, which it starts on one machine."""
    found = (os.environ.get(name, "") for name in ("PADDLE_LOCAL_SIZE", "PADDLE_TRAINERS_NUM"))
    return next((int(value) for value in found if value.isdigit() and int(value)), 1)
