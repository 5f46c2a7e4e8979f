"""Keep a script's output, however much of it there is."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import IO

from cinnbisect.agent.common.frames import AGENT

KEPT_BYTES = 4 << 20  # of the start, and as much of the end
TAIL_LINES = 15  # of a failed run's log are printed, which leaves the answer on one screen
_LINE_CHARACTERS = 300  # of each of those; a C++ frame can take thousands
_TAIL_BYTES = 16 << 10  # holds that many lines, and is kept in memory in case the disk is full
_DRAIN_SECONDS = 5  # a process that escaped the tree may hold the pipe open for ever
# The frames of cinnbisect and of Paddle, each with its quoted line, and a warning that Paddle always gives.
_NOISE = re.compile(
    rf'^( *)File "(?:{re.escape(AGENT)}|[^"\n]*-packages/paddle/).*\n(?:(?:\1 |\t).*\n)*'
    r"|^.*UserWarning: No ccache found.*\n.*\n",
    re.M,
)


def tail_of(text: str) -> str:
    """Return the last lines that tell the user something. A long one is cut between two words."""
    lines = [line for line in _NOISE.sub("", f"{text}\n").splitlines() if line.strip()][-TAIL_LINES:]
    return "\n".join(
        line if len(line) <= _LINE_CHARACTERS else line[:_LINE_CHARACTERS].rpartition(" ")[0] + " …"
        for line in lines
    )


class Log:
    """Copies a pipe to a file on a thread of its own, and leaves out the middle of a flood."""

    def __init__(self, pipe: IO[bytes], path: Path, reader: Callable[[bytes], None] | None = None) -> None:
        """``reader`` gets every piece, those that are left out too."""
        self._pipe, self._path, self._reader = pipe, path, reader
        self._last = b""
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._thread.start()

    def _copy(self) -> None:
        total, held = 0, 0
        ending: deque[bytes] = deque()
        while piece := os.read(self._pipe.fileno(), 1 << 16):
            if self._reader:
                self._reader(piece)
            self._last = (self._last + piece)[-_TAIL_BYTES:]
            if total < KEPT_BYTES:
                self._append(piece)
                start = total + len(piece)
            else:
                ending.append(piece)
                held += len(piece)
                while held > KEPT_BYTES:
                    held -= len(ending.popleft())
            total += len(piece)
        if ending:
            left_out = total - start - held
            self._append(
                (b"\n[cinnbisect left out %d bytes here]\n" % left_out if left_out else b"")
                + b"".join(ending)
            )

    def _append(self, data: bytes) -> None:
        # On a full disk the pipe must still be emptied, or the script would hang.
        with contextlib.suppress(OSError), open(self._path, "ab") as file:
            file.write(data)

    def close(self) -> str:
        """Wait for the end of the output, and return its last lines."""
        self._thread.join(timeout=_DRAIN_SECONDS)
        if not self._thread.is_alive():
            self._pipe.close()
        return tail_of(self._last.decode(errors="replace"))

    def text(self) -> str:
        """Return what was kept, and the end again, which a full disk or the script may have lost."""
        kept = b""
        with contextlib.suppress(OSError):
            kept = self._path.read_bytes()
        return (kept + b"\n" + self._last).decode(errors="replace")
