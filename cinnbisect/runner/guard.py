"""Clean up even when the command is interrupted twice, or killed."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

_OWNER = ".owner"  # in a command's temporary directory, and locked for as long as that command lives
# It tries again, as a process that is being killed may still write there.
_REMOVE = 'for try in 1 2 3; do rm -rf -- "$1"; sleep 1; done'
_WAIT = """trap "" INT TERM HUP
while read -r line; do
    [ -n "$line" ] || exit
    told=$line
done
"""


class Guard:
    """A shell that runs a script if this process is killed, and so has no chance to clean up.

    It waits on a pipe. An empty line there dismisses it, and the pipe closes without one at a kill.
    """

    def __init__(self, script: str, args: Sequence[str], inherits: Sequence[int] = ()) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _WAIT + script, "guard", *args],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=inherits,
            start_new_session=True,
        )

    def tell(self, line: str) -> None:
        """Set ``$told`` for the script."""
        assert self._shell.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._shell.stdin.write(f"{line}\n".encode())

    def dismiss(self) -> None:
        if self._shell.poll() is None:
            self._shell.communicate(b"\n")

    def __enter__(self) -> Guard:
        return self

    def __exit__(self, *_: object) -> None:
        self.dismiss()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C until the block has ended, so that a second one does not cut a clean-up short."""
    if threading.current_thread() is not threading.main_thread():  # only that one is interrupted
        yield
        return
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    # A signal mask would not do: another thread would take the signal, and Python would still raise here.
    handlers = {n: signal.signal(n, lambda number, _: caught.append(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])


@contextlib.contextmanager
def hold_lock(path: Path, wait: bool = False) -> Iterator[int]:
    """The lock lasts until all who inherited the descriptor have closed it, or died."""
    with open(path, "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield file.fileno()


@contextlib.contextmanager
def temporary_files() -> Iterator[None]:
    """Give ``tempfile`` one directory for this command, which even a kill does not leave behind."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a command that needs the room will say so itself
            parent = Path(tempfile.gettempdir())
            _remove_abandoned(parent)
            directory = parent / f"cinnbisect-{os.urandom(4).hex()}"
            stack.enter_context(Guard(_REMOVE, [str(directory)]))
            directory.mkdir(0o700)
            stack.callback(shutil.rmtree, directory, ignore_errors=True)
            stack.enter_context(hold_lock(directory / "new"))
            (directory / "new").rename(directory / _OWNER)  # so that it is never found unlocked
            stack.callback(setattr, tempfile, "tempdir", tempfile.tempdir)
            tempfile.tempdir = str(directory)
        yield


def _remove_abandoned(parent: Path) -> None:
    """Their commands were killed together with their guards."""
    for directory in parent.glob("cinnbisect-*"):
        with contextlib.suppress(OSError):
            if directory.lstat().st_uid == os.getuid() and (directory / _OWNER).is_file():
                with hold_lock(directory / _OWNER):
                    shutil.rmtree(directory)
