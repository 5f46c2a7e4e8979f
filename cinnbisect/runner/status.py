"""Read what the agents say of their processes, and work out from it how a launch ended."""

from __future__ import annotations

import os
import re
import signal
from pathlib import Path

import msgspec
from msgspec import Struct

from cinnbisect.agent.status import ALARM
from cinnbisect.model.run import Ending
from cinnbisect.runner.processes import is_alive

_FULL_DISK = re.compile("No space left on device|Disk quota exceeded")


class ProcessStatus(Struct):
    pid: int
    python: str = ""
    paddle: str = ""  # set once Paddle is imported
    rank: int | None = None
    directory: str = ""  # set once it records
    step: int = 0
    long_step: tuple[int, int] | None = None  # a step, and its calls of one program so far
    activity: str = ""
    done: bool = False  # the last step is on disk
    waiting: bool = False  # to be stopped
    exited: bool = False
    error: str = ""  # an exception that the script did not catch
    error_type: str = ""
    refusal: str = ""
    no_cinn: str = ""
    fault: str = ""  # of the recorder itself
    environment: dict[str, str] = {}
    counts: dict[str, int] = {}
    notices: list[str] = []


def read_statuses(directory: Path) -> list[ProcessStatus]:
    statuses = [
        msgspec.json.decode(path.read_bytes(), type=ProcessStatus)
        for path in sorted(directory.glob("[0-9]*.json"))
    ]
    for alarm in directory.glob(f"{ALARM}.*"):
        cause = os.strerror(int(alarm.suffix[1:]))
        refusal = f"cannot write to {directory.parent}: {cause}. Free some space there, or set TMPDIR."
        statuses.append(ProcessStatus(pid=0, refusal=refusal))
    return statuses


def all_waiting(statuses: list[ProcessStatus]) -> bool:
    """Say whether to stop: someone waits for it, and every other rank is done or gone."""
    workers = [status for status in statuses if status.directory or status.rank is not None]
    waiting = [status for status in statuses if status.waiting]
    ranks = {status.rank for status in statuses if status.done}
    # A worker that only loads data has its rank's variables too.
    busy = (s for s in workers if not s.done and (s.directory or s.rank not in ranks) and is_alive(s.pid))
    return bool(waiting) and not any(busy)


def progress_of(statuses: list[ProcessStatus]) -> str:
    step = max((status.step for status in statuses), default=0)
    calls = [status.long_step[1] for status in statuses if status.long_step and status.long_step[0] == step]
    if calls:
        return f"step {step} has made {max(calls):,} calls, and ends only when the optimizer steps"
    return f"{step} steps done" if step else "starting"


def _signal_name(code: int | None, log_tail: str) -> str:
    number = 0 if code is None else -code if code < 0 else code - 128
    if number in set(signal.Signals):
        return f"{signal.Signals(number).name} ({signal.strsignal(number)})"
    reported = re.search(r"SignalInfo: \*+ (SIG[A-Z]+)", log_tail)  # by Paddle's handler
    return reported[1] if reported else ""


def _gist(status: ProcessStatus) -> str:
    """Paddle wraps its errors in call stacks. The line that says what happened names the error's class."""
    lines = [line.strip() for line in status.error.splitlines() if line.strip()]
    told = [
        line
        for line in lines
        if re.match(r"(\w+: )?(\(\w+\)|\w+Error:) \S", line) and "In user code" not in line
    ]
    return ((told[-1] if told else lines[0]) if lines else "")[:300]


def ending_of(code: int | None, statuses: list[ProcessStatus], log_tail: str) -> tuple[Ending, str]:
    """``code`` is the script's exit status, or None if it was stopped."""
    recorders = [status for status in statuses if status.directory]
    for status in statuses:
        if status.fault:
            return "incomplete", f"the recorder failed with {status.fault}. Please report this, with the log"
    if recorders and all(status.done for status in recorders):
        return "finished" if code == 0 else "stopped", ""
    # A launcher ends the other ranks when one fails, so the one that was busy comes first.
    working = [status for status in statuses if status.paddle and not status.done]
    broken = [
        s for s in working if (s.error or not s.exited) and (s.directory or s.activity or (code and s.error))
    ]
    if not broken and not code:
        return "finished" if code == 0 else "stopped", ""
    culprit = max(broken, key=lambda status: (bool(status.error), bool(status.activity)), default=None)
    killer = _signal_name(code, log_tail)
    if culprit is not None and culprit.error:
        what = _gist(culprit)
    else:
        what = (
            f"killed by {killer}" if killer else f"exit status {code}" if code else "its Python process died"
        )
    # The second run has less room than the first. After a signal, such a line may be a mere warning.
    full = _FULL_DISK.search(culprit.error if culprit and culprit.error else "" if killer else log_tail)
    if full:
        return "incomplete", f"the script ran out of disk ({full[0]}){whereabouts(culprit)}. Free some space"
    # Someone ended it, or memory ran out: that says nothing about the compiler.
    ended = killer.startswith(("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")) or what.startswith(
        "KeyboardInterrupt"
    )
    return "incomplete" if ended else "failed", what + whereabouts(culprit)


def whereabouts(status: ProcessStatus | None) -> str:
    if status is None:
        return ""
    doing = f" while {status.activity}" if status.activity else ""
    return f",{doing} at step {status.step}" + (f" on rank {status.rank}" if status.rank else "")


def why_nothing_recorded(statuses: list[ProcessStatus], first_step: int) -> str:
    with_paddle = [status for status in statuses if status.paddle]
    if not statuses:
        return (
            "the agent never loaded. The script may start no Python 3.9 or later, overwrite PYTHONPATH, "
            "use python -I, -E or -S, or run in a container"
        )
    if not with_paddle:
        return "no Python that had the agent imported Paddle; does the script reset PYTHONPATH?"
    steps = max(status.step for status in with_paddle)
    if notices := [text for status in with_paddle for text in status.notices if "not recorded" in text]:
        return f"nothing was compiled: {notices[0]}"
    if first_step and steps <= first_step:
        return f"nothing was recorded: the script ended after {steps} steps, before step {first_step}"
    if any(status.counts.get("function_calls") for status in with_paddle):
        return (
            "nothing was compiled: the to_static functions ran eagerly. SOT does that to graphs of fewer "
            "than 10 ops; set MIN_GRAPH_SIZE=0, or use full_graph=True"
        )
    return "nothing was compiled: the script calls no paddle.jit.to_static function and runs no Executor"
