"""Read the Python stacks that a process has written. Its side is ``agent/common/stacks.py``."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from cinnbisect.agent.common.frames import AGENT
from cinnbisect.agent.common.stacks import STACK_SIGNAL, stack_file
from cinnbisect.model.graph import Source
from cinnbisect.runner.status import ProcessStatus

ANSWER_SECONDS = 0.5  # for a process to write its stacks, which takes it microseconds once it is scheduled
SHOWN_FRAMES = 8  # of a stack in the report; the log has them all

_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating": signal.SIGFPE,
}
_FATAL = re.compile(f"^Fatal Python error: ({'|'.join(_SIGNALS)})", re.M)
_THREAD = re.compile(r"^(?:Current thread|Thread|Stack) .*", re.M)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)', re.M)


class StackFrame(NamedTuple):
    file: str
    line: int
    function: str = ""


def _text(scratch: Path, pid: int) -> str:
    with contextlib.suppress(OSError):
        return stack_file(scratch, pid).read_text("ascii", "replace")
    return ""


def fatal_signal(scratch: Path, pid: int) -> signal.Signals | None:
    found = _FATAL.search(_text(scratch, pid))
    return _SIGNALS[found[1]] if found else _signal_being_handled(pid)


def _signal_being_handled(pid: int) -> signal.Signals | None:
    """Python writes no stack once it has shut down, which is when damage to the heap often shows.

    Linux then still tells: a thread that is handling a signal has that one signal masked.
    """
    for path in Path(f"/proc/{pid}/task").glob("*/status"):
        with contextlib.suppress(OSError):
            for mask in re.findall(r"^SigBlk:\s*([0-9a-f]+)", path.read_text(errors="replace"), re.M):
                if fatal := [number for number in _SIGNALS.values() if int(mask, 16) == 1 << number - 1]:
                    return fatal[0]
    return None


def stacks_at_death(scratch: Path, pid: int) -> str:
    text = _text(scratch, pid)
    found = _FATAL.search(text)
    return text[found.start() :] if found else ""


def stacks_now(scratch: Path, pid: int) -> str:
    earlier = len(_text(scratch, pid))
    with contextlib.suppress(OSError):
        os.kill(pid, STACK_SIGNAL)
        time.sleep(ANSWER_SECONDS)
    return _text(scratch, pid)[earlier:]


def main_thread(stacks: str) -> list[StackFrame]:
    """Return its frames, the innermost first. Python writes that thread last, and escapes all but ASCII."""
    found = _FRAME.findall(_THREAD.split(stacks)[-1])
    return [
        StackFrame(file.encode("ascii", "replace").decode("unicode_escape", "replace"), int(line), function)
        for file, line, function in found
    ]


def users_line(frames: Iterable[StackFrame], status: ProcessStatus) -> Source | None:
    """Return the innermost line outside the libraries."""
    for file, line, _ in frames:
        # `to_static` runs a rewritten copy of the user's code, whose lines mean nothing to the user.
        if not file.startswith(tuple(status.libraries)) and "to_static_tmp" not in file:
            return source_at(file, line)
    return None


def source_at(file: str, line: int) -> Source:
    return Source(file, line, linecache.getline(file, line).strip() if os.path.isfile(file) else "")


def shown(frames: list[StackFrame], status: ProcessStatus) -> str:
    """Return the innermost frame that is not cinnbisect's, and the user's own, as a report shows them."""
    frames = [frame for frame in frames if not frame.file.startswith(AGENT)]
    own = [frame for frame in frames[1:] if users_line([frame], status)]
    lines = [f'  File "{f.file}", line {f.line} in {f.function}' for f in [*frames[:1], *own][:SHOWN_FRAMES]]
    return "\n".join([f"The stack of process {status.pid}, innermost first:", *lines]) if lines else ""
