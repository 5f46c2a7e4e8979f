"""A process of the script that holds a failing call, and waits for questions about it."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from cinnbisect.agent.common.sealed import write_atomically
from cinnbisect.agent.common.status import REQUEST
from cinnbisect.runner.processes import is_alive
from cinnbisect.runner.status import ProcessStatus

# Between two signs of life. Each trial of a cure is one, and builds an executor, which can take minutes.
SILENT_SECONDS = 600


class Held:
    def __init__(self, scratch: Path, status: ProcessStatus, progress: Callable[[str], None]) -> None:
        self.name, self._pid, self._progress = status.directory, status.pid, progress
        self._request = scratch / f"{status.pid}.{REQUEST}"

    @property
    def is_alive(self) -> bool:
        return is_alive(self._pid)

    def ask(self, request: object) -> bool:
        """Return whether it has answered, into the run directory. A wrong kernel may kill it, or hang it."""
        write_atomically(self._request, msgspec.json.encode(request))
        activity = self._request.with_suffix(".activity")
        while self._request.exists() and self.is_alive:
            time.sleep(0.02)
            if doing := activity.read_text("utf-8", "replace").partition(" ")[2].strip():
                self._progress(doing)
            if time.time() - max(activity.stat().st_mtime, self._asked_at()) > SILENT_SECONDS:
                os.kill(self._pid, signal.SIGKILL)
        return self.is_alive

    def _asked_at(self) -> float:
        with contextlib.suppress(FileNotFoundError):
            return self._request.stat().st_mtime
        return time.time()

    def release(self) -> None:
        self.ask({})
