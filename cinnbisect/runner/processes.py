"""Start a process tree, and make sure that none of it outlives the command."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
import uuid
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any

import psutil

from cinnbisect.model.errors import InputError
from cinnbisect.runner.guard import Guard, uninterrupted

_MARK = "CINNBISECT_TREE"  # inherited, so it finds the descendants that left the process group
GRACE_SECONDS = 2  # between SIGTERM and SIGKILL: enough to flush a log, and little for the user to wait
_POLLS_PER_SECOND = 50

# Kills the script's process group (the line that was read) and all that carries the mark ($1), and removes
# the scratch directory ($2).
_KILL_TREE = """
[ -z "$told" ] || kill -s KILL -- "-$told"
for file in $(grep -lsxzF "$1" /proc/[0-9]*/environ); do
    file=${file#/proc/}
    kill -s KILL "${file%/environ}"
done
[ -z "$2" ] || rm -rf -- "$2"
"""


def kill_marked(variable: str, value: str) -> bool:
    """Kill the processes that inherited a variable, and wait for them. Return whether there were any."""
    for attempt in range(GRACE_SECONDS * _POLLS_PER_SECOND):
        killed = False
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get(variable) == value:
                    process.kill()
                    killed = True
        if not killed:
            return attempt > 0
        time.sleep(1 / _POLLS_PER_SECOND)
    return True


class ProcessTree:
    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], scratch: str = "", **options: Any
    ) -> None:
        self._mark = uuid.uuid4().hex
        self._known = {psutil.Process(): False}  # whether each process is a member
        self._guard = Guard(_KILL_TREE, [f"{_MARK}={self._mark}", scratch])
        options.setdefault("stdin", subprocess.DEVNULL)
        try:
            self.root = subprocess.Popen(
                command, env={**env, _MARK: self._mark}, start_new_session=True, **options
            )
        except OSError as error:
            self._guard.dismiss()
            raise InputError(
                f"cannot start {command[0]}: {error.strerror}. Check the script's first line."
            ) from error
        self._guard.tell(str(self.root.pid))

    def __enter__(self) -> ProcessTree:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.stop()

    def members(self) -> list[psutil.Process]:
        """Another program's process never becomes one of these, so each is looked at only once."""
        found: dict[int, psutil.Process] = {}
        for process in psutil.process_iter():  # a parent comes first, unless the ids have wrapped
            with contextlib.suppress(psutil.Error, OSError):
                if process not in self._known:
                    self._known[process] = self._owns(process) or process.ppid() in found
                if self._known[process] and process.status() != psutil.STATUS_ZOMBIE:
                    found[process.pid] = process
        return list(found.values())

    def member_ids(self) -> set[int]:
        return {process.pid for process in self.members()}

    def _owns(self, process: psutil.Process) -> bool:
        return os.getsid(process.pid) == self.root.pid or process.environ().get(_MARK) == self._mark

    def stop(self) -> None:
        """Ask politely, then kill."""
        with uninterrupted():
            # The second SIGKILL is for a child that was forked while the first was being sent.
            for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):
                members = self.members()
                if not members:
                    break
                for process in members:
                    with contextlib.suppress(psutil.Error):
                        process.send_signal(number)
                self._wait(members)
            self.root.wait()
            self._guard.dismiss()

    def _wait(self, members: list[psutil.Process]) -> None:
        for _ in range(GRACE_SECONDS * _POLLS_PER_SECOND):
            self.root.poll()
            if not any(is_alive(process.pid) for process in members):
                return
            time.sleep(1 / _POLLS_PER_SECOND)


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
