"""Read what the agents say of their processes."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from pathlib import Path

import msgspec
import psutil
from msgspec import Struct

from cinnbisect.agent.common.status import ALARM, COMPILING, COMPILING_WITH_CINN
from cinnbisect.model.graph import Source
from cinnbisect.model.unit_test import UnitTest
from cinnbisect.runner.processes import is_alive


class ProcessStatus(Struct):
    pid: int
    python: str = ""
    paddle: str = ""  # set once Paddle is imported
    rank: int | None = None
    directory: str = ""  # set once it records
    has_predictor: bool = False  # it has made a Predictor of Paddle Inference
    reached_compiler: bool = False  # it has called a to_static function, or run a program of its own
    step: int = 0
    long_step: tuple[int, int] | None = None  # a step, and its calls of one program so far
    activity: str = ""
    done: bool = False  # the last step is on disk
    watching: bool = False  # it has recorded all that was asked, and goes on checking calls
    following: bool = False  # it is recording a call that went wrong
    holding: bool = False  # it waits for questions about such a call
    waiting: bool = False  # to be stopped
    watch_used: float = 0.0  # the share of the watch's time
    is_child: bool = False  # whoever started it may end it at any time
    exited: bool = False
    error: str = ""  # an exception that the script did not catch
    error_type: str = ""
    libraries: list[str] = []  # a file whose path starts with one of these is not the user's
    error_source: Source | None = None
    no_paddle: bool = False  # it looked for Paddle, and found none
    layer_classes: list[str] = []  # this and the next two are set only with --to-static
    layer_made: bool = False
    layer_called: bool = False
    refusal: str = ""
    no_cinn: str = ""  # why this build of Paddle cannot run CINN
    no_card: str = ""  # why a build that can did not use CINN for a program of this process
    device: str = "cpu"  # set with `no_cinn`
    fault: str = ""  # of the recorder itself
    environment: dict[str, str] = {}
    counts: dict[str, int] = {}
    unrecorded: str = ""  # why some programs that it ran were left out

    @property
    def is_compiling(self) -> bool:
        return self.activity in (COMPILING, COMPILING_WITH_CINN)


def _read_status(path: Path) -> ProcessStatus:
    status = msgspec.json.decode(path.read_bytes(), type=ProcessStatus)
    with contextlib.suppress(FileNotFoundError):
        step, _, activity = path.with_suffix(".activity").read_text("utf-8", "replace").partition(" ")
        status.step, status.activity = (
            max(status.step, int(step) if step.isdecimal() else 0),
            activity.strip(),
        )
    return status


def read_statuses(directory: Path) -> list[ProcessStatus]:
    statuses = [_read_status(path) for path in sorted(directory.glob("[0-9]*.json"))]
    for alarm in directory.glob(f"{ALARM}.*"):
        cause = os.strerror(int(alarm.suffix[1:]))
        refusal = f"cannot write to {directory.parent}: {cause}. Free some space there, or set TMPDIR."
        statuses.append(ProcessStatus(pid=0, refusal=refusal))
    return statuses


def all_waiting(statuses: list[ProcessStatus]) -> bool:
    """Say whether one process is waiting, to be stopped or questioned, and no other has work left.

    Ranks are stopped together, since one that ended early would break the others' collectives.
    """
    waiting = [s for s in statuses if (s.waiting or s.holding) and is_alive(s.pid)]
    if not waiting:
        return False
    blocked = {s.pid for s in waiting} | {pid for s in waiting for pid in _ancestors(s.pid)}
    ranks, step = {status.rank for status in statuses if status.directory}, max(s.step for s in waiting)

    def is_busy(status: ProcessStatus) -> bool:
        # A data loader's worker inherits its rank's number, and never joins the run.
        if not status.directory:
            return status.rank is not None and status.rank not in ranks
        is_behind = status.step < step if status.rank is not None else not (status.done or status.is_child)
        return status.following or is_behind

    return not any(is_busy(s) for s in statuses if s.pid not in blocked and is_running(s))


def _ancestors(pid: int) -> list[int]:
    with contextlib.suppress(psutil.Error):
        return [parent.pid for parent in psutil.Process(pid).parents()]
    return []


def progress_of(statuses: list[ProcessStatus]) -> str:
    step = max((status.step for status in statuses), default=0)
    calls = [status.long_step[1] for status in statuses if status.long_step and status.long_step[0] == step]
    if calls:
        return f"step {step} has made {max(calls):,} calls, and ends only when the optimizer steps"
    used = [status.watch_used for status in statuses if status.watching]
    watching = ", watching for a wrong result" if used else ""
    watching += f" ({max(used):.0%} of its time)" if any(used) else ""
    return f"{step} steps done{watching}" if step else "starting"


def is_running(status: ProcessStatus) -> bool:
    return not status.exited and is_alive(status.pid)


def read_tests(directory: Path, statuses: list[ProcessStatus]) -> list[UnitTest]:
    """A test's line at its end replaces that at its start. A name that comes again is numbered."""
    tests: list[UnitTest] = []
    for path in sorted(directory.glob("*.tests"), key=lambda path: path.stat().st_mtime_ns):
        process = next((status.directory for status in statuses if str(status.pid) == path.stem), "")
        for line in path.read_bytes().split(b"\n")[:-1]:
            test = msgspec.json.decode(line, type=UnitTest)
            test.process = process
            tests[len(tests) - (test.outcome != "running") :] = [test]
    counts: Counter[str] = Counter()
    for test in tests:
        counts[test.name] += 1
        test.name += f" ({counts[test.name]})" if counts[test.name] > 1 else ""
    return tests
