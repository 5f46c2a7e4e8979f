"""What one launch recorded. Every source of runs, native or foreign, produces these types."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from msgspec import Struct

from cinnbisect.agent.common.eager_format import FUNCTION_KEY
from cinnbisect.agent.common.watch import CureTrials, Overwrite, Symptom, Watch
from cinnbisect.model.graph import Graph, Source
from cinnbisect.model.tensor import Tensor
from cinnbisect.model.unit_test import UnitTest

Ending = Literal[
    "finished",  # the script ended by itself; see `late_step`
    "stopped",  # the requested steps were recorded
    "failed",
    "timeout",
    "incomplete",  # the recording was interrupted or killed
]


class RunInfo(Struct):
    """How a run was made and how it ended."""

    profile: str
    path: str = ""
    compiler: str = "none"  # what really ran, in words
    paddle: str = ""
    device: str = ""
    python: str = ""  # for display: a path read from a run is never executed
    command: list[str] = []
    settings: dict[str, object] = {}  # the profile, with `extends` resolved
    steps: list[tuple[int, int]] = []  # the inclusive ranges that were asked for
    flags: dict[str, str] = {}
    ending: Ending = "finished"
    detail: str = ""  # the signal, error or likely cause behind the ending
    log_tail: str = ""
    seconds: float = 0.0
    notices: list[str] = []
    error: str = ""  # the line that says what happened, if it failed with an exception
    error_source: Source | None = None  # the user's line at which it failed
    advice: str = ""  # what its error says after that line
    failed_in_cinn: bool = False  # it failed while CINN was compiling
    damaged_heap: bool = False  # malloc aborted, over memory that something had overwritten before
    activity: str = ""  # what it was doing then, such as "decomposing pd_op.stack"
    failed_kernel: str = ""  # the kernel that was running then
    failed_functions: list[str] = []  # what CINN calls it; several if the log fits several programs
    failed_group: list[str] = []  # the ops of that kernel, or those that were being compiled or decomposed
    failed_group_sources: list[Source] = []
    longest_wait: float = 0.0  # the most seconds in a row for which it was idle, or in one compiled call
    excuse: str = ""  # why a failure or a timeout says nothing about the compiler
    ended_early: bool = False  # a base run was stopped at its first call of a program too large to keep
    late_step: int | None = None  # the step of a failure that came after the recorded steps
    exit_status: int | None = None  # the script's; None if it did not end by itself
    bounded: bool = True  # the user gave --steps or --watch; otherwise a match needs the whole script
    last_step: int = 0  # the furthest that any process got
    commit: str = ""  # of its Paddle
    tests: list[UnitTest] = []  # if it ran unittest or pytest

    @property
    def has_failed(self) -> bool:
        return self.ending not in ("finished", "stopped") or self.late_step is not None

    def is_same_build(self, other: RunInfo) -> bool:
        commits = {self.commit, other.commit} - {""}
        return len({self.paddle, other.paddle} - {""}) < 2 and len(commits) < 2


@dataclass(eq=False)
class Program:
    """A program before and after compilation. Without a compiler, both graphs are the same object."""

    key: str  # equal for the programs of two runs that do the same job
    name: str
    ops: Graph
    kernels: Graph
    replay: Path | None = None  # the ops in Paddle's own format
    # What each kernel computes by the compiler's own account, by its position in `kernels`. The values
    # `input:0` and `output:0` of a body are the kernel's first input and output.
    bodies: Mapping[int, Graph] = field(default_factory=dict)
    # Otherwise the dump came from another launch, and two outputs of one op name and type may be swapped.
    bodies_are_ordered: bool = True


@dataclass(eq=False)
class Call:
    """One execution of a program, forward and backward."""

    program: Program
    tensors: Mapping[int, Tensor]  # by value of ``program.kernels``; what did not run is absent
    step: int = 0
    rank: int = 0
    process: int = 0  # counts the processes of one rank, where a script starts several in turn
    watched: bool = False  # its results were checked against the uncompiled program's
    rerun: bool = False  # the script did not make it: a call with a symptom was run again, to record it
    symptom: Symptom | None = None
    cure: CureTrials | None = None
    overwrites: list[Overwrite] = field(default_factory=list)  # seen in any call of its program

    @property
    def is_function(self) -> bool:
        """A run for comparison with eager mode also records each ``to_static`` function as a whole."""
        return self.program.key.startswith(FUNCTION_KEY)


@dataclass(eq=False)
class Run:
    info: RunInfo
    calls: list[Call] = field(default_factory=list)  # each process's in execution order
    watches: list[Watch] = field(default_factory=list)  # one for each process that watched
    symptoms: list[Symptom] = field(default_factory=list)  # the first of each process
    due_calls: int | None = (
        None  # the compiled calls in the range that was asked for, where they were counted
    )
    lacks_a_watch: bool = False  # a process watched its calls, and its file on them is missing
    eager_watches: list[Watch] = field(default_factory=list)  # likewise, of `to_static` against eager mode
    eager_symptoms: list[Symptom] = field(default_factory=list)
