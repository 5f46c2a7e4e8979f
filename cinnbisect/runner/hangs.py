"""Notice a script that will never go on, and tell it from one that only waits.

Using no processor proves nothing: a healthy script sleeps, and waits for data, for a child or for other
ranks. So a process counts as blocked only in three cases.

1. It has had a fatal signal and is still alive. Paddle's handler allocates memory to print its report, so
   when the signal came from inside ``malloc``, as after a heap overrun, the handler waits for ever.
2. It is in the compiler or in compiled code, where the base run never waited nearly as long.
3. One compiled call has taken far longer than any of the base run. A process that waits for a hung CUDA
   kernel is never idle, since CUDA spins while it waits.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from signal import Signals

import psutil

from cinnbisect.runner import stacks
from cinnbisect.runner.entry_points import BOOT
from cinnbisect.runner.processes import is_alive
from cinnbisect.runner.status import ProcessStatus

SAMPLE_SECONDS = 2  # finding a script's processes takes a pass over all of the machine's
# Threads that only wake up to poll stay far below this share of one core, and any real work far above.
IDLE_SHARE = 0.02
HANDLER_SECONDS = 6  # Paddle's handler takes about one to name the frames of its report
IDLE_SECONDS = 45  # leaves time to answer within a minute
WAIT_MARGIN = 2  # times the base run's longest wait, which varies between runs
SPIN_SECONDS = 600  # in one call; the first may search for convolution algorithms for minutes
SPIN_MARGIN = 10  # times the base run's longest call

_AGENTS_CALLS = str(BOOT.parent / "programs")  # compiled code is always entered from here


@dataclass
class Hang:
    """Why a script had to be ended. With neither a signal nor a state, its time ran out."""

    status: ProcessStatus | None
    stacks: str = ""
    signal: Signals | None = None
    state: str = ""  # how it was stuck, in words


def processor_seconds(processes: list[psutil.Process]) -> float:
    """Return NaN while a process reads a disk or is stopped, which is no deadlock."""
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.status() in (
                psutil.STATUS_DISK_SLEEP,
                psutil.STATUS_STOPPED,
                psutil.STATUS_TRACING_STOP,
            ):
                return math.nan
            total += sum(process.cpu_times()[:4])  # with the children that have ended
    return total


def _running(seen: list[ProcessStatus]) -> list[ProcessStatus]:
    return [status for status in seen if status.paddle and not status.waiting and is_alive(status.pid)]


class HangFinder:
    def __init__(
        self,
        scratch: Path,
        used: Callable[[], float],
        base_wait: float | None,
        tell: Callable[[str], None],
        spin_seconds: float = SPIN_SECONDS,
    ) -> None:
        """``used`` gives the script's processor time. ``base_wait`` is None where there is no base run."""
        self._scratch, self._used, self._base_wait, self._tell = scratch, used, base_wait, tell
        self._spin_seconds = math.inf if base_wait is None else max(spin_seconds, SPIN_MARGIN * base_wait)
        self._sample: tuple[float, float] | None = None  # a time, and the processor time until then
        self._state: object = None
        self._changed_at, self._busy_at, self._told = 0.0, 0.0, False
        self._signalled: dict[int, float] = {}
        self.longest_wait = 0.0  # idle, or in one call

    def check(self, now: float, seen: list[ProcessStatus]) -> Hang | None:
        state = [(status.pid, status.step, status.activity, self._written_at(status)) for status in seen]
        if state != self._state:
            self._state, self._changed_at, self._busy_at, self._told = state, now, now, False
        self._sample = self._sample or (now, 0.0)
        if now - self._sample[0] < SAMPLE_SECONDS:
            return None
        (then, before), used = self._sample, self._used()
        self._sample = now, used
        if not abs(used - before) < IDLE_SHARE * (now - then):
            self._busy_at, self._told = now, False
        running = _running(seen)
        calling = [status for status in running if status.activity and not status.is_compiling]
        self.longest_wait = max(self.longest_wait, now - (self._changed_at if calling else self._busy_at))
        return (
            self._in_signal_handler(now, running)
            or self._idle(now - self._busy_at, running)
            or self._spinning(now, calling)
        )

    def _written_at(self, status: ProcessStatus) -> int:
        """Calls of one program look alike, but each writes its activity anew."""
        with contextlib.suppress(OSError):
            return (self._scratch / f"{status.pid}.activity").stat().st_mtime_ns
        return 0

    def _spinning(self, now: float, calling: list[ProcessStatus]) -> Hang | None:
        seconds = now - self._changed_at
        if seconds < self._spin_seconds:
            return None
        self._changed_at = now
        for status in calling:
            text = stacks.stacks_now(self._scratch, status.pid)
            if _in_compiled_code(status, stacks.main_thread(text)):
                return Hang(
                    status, text, state=f"stuck in one call for {seconds:.0f} s (--timeout allows more)"
                )
        return None

    def out_of_time(self, seen: list[ProcessStatus]) -> Hang:
        busy = max(_running(seen), key=lambda status: bool(status.activity), default=None)
        return Hang(busy, stacks.stacks_now(self._scratch, busy.pid) if busy else "")

    def _in_signal_handler(self, now: float, running: list[ProcessStatus]) -> Hang | None:
        for status in running:
            fatal = stacks.fatal_signal(self._scratch, status.pid)
            if fatal and now - self._signalled.setdefault(status.pid, now) >= HANDLER_SECONDS:
                return Hang(status, stacks.stacks_at_death(self._scratch, status.pid), fatal)
        return None

    def _idle(self, seconds: float, running: list[ProcessStatus]) -> Hang | None:
        if self._told or seconds < max(IDLE_SECONDS, WAIT_MARGIN * (self._base_wait or 0)):
            return None
        self._told = True
        for status in sorted(running, key=lambda status: not status.activity):
            text = stacks.stacks_now(self._scratch, status.pid)
            if self._is_deadlock(status, stacks.main_thread(text)):
                return Hang(status, text, state=f"blocked, using no processor for {seconds:.0f} s")
            if source := stacks.users_line(stacks.main_thread(text), status):
                self._tell(f"idle for {seconds:.0f} s at {source.file}:{source.line}; still waiting\n")
        return None

    def _is_deadlock(self, status: ProcessStatus, frames: list[stacks.StackFrame]) -> bool:
        if status.is_compiling:
            return _in_compiled_code(status, frames)
        # A rank may be waiting for another, on a machine that cannot be seen from here.
        return _in_compiled_code(status, frames) and status.rank is None and self._base_wait is not None


def _in_compiled_code(status: ProcessStatus, frames: list[stacks.StackFrame]) -> bool:
    # An activity outlasts an exception that the script caught, so the stack has to bear it out.
    inside = bool(status.activity) and any(frame.file.startswith(_AGENTS_CALLS) for frame in frames)
    own = [frame for frame in frames if not frame.file.startswith(str(BOOT.parent))]
    return inside or any(f.function == "backward" and not stacks.users_line([f], status) for f in own[:1])
