"""Every launch starts from the user's files as they were, and leaves them so.

The script changes the real files, while the agent keeps their originals in a journal. Three parties can
put them back: the command, when the launch ends; a guard process, if the command is killed; and the next
command, if the guard was killed too.
"""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from cinnbisect.agent.common.file_journal import (
    IN_USE,
    LOG,
    STOP,
    STOP_BYTES,
    VARIABLE,
    FileJournal,
    Registry,
)
from cinnbisect.model.errors import InputError
from cinnbisect.runner.guard import Guard, hold_lock, uninterrupted
from cinnbisect.runner.processes import is_alive, kill_marked
from cinnbisect.runner.put_back import PutBack

JOURNAL_PREFIX = ".script-files-"
_SEAL = "seal"  # a file that never changes, and is locked for as long as the command or its guard lives
_PULSE = "pulse"  # touched while the command lives, to tell later when it died
_PULSE_SECONDS, _LATE_PULSE_SECONDS = 0.2, 1.0
# What these hold can be fetched or built again, and the next launch is spared that.
_CACHES = ("paddle", "paddle_extensions", "paddlenlp", "huggingface", "torch", "pip", "matplotlib", "ccache")
_HOME_CACHES = (".nv", ".triton", ".ccache", *(f".cache/{name}" for name in _CACHES))
_PADDLE_HOMES = ("nlp", "clas", "ocr", "seg", "speech", "hub", "x", "mix", "formers")
_CACHE_VARIABLES = ("PPNLP_HOME", "HF_HOME", "PADDLE_EXTENSION_DIR")

_registries: dict[Path, Registry] = {}  # the threads of a process must share one lock


class FilesInUse(InputError):
    """Two launches each wanted a file that the other had changed. Alone, either would work."""


class ScriptFiles:
    def __init__(self, out: Path, home: Path, budget: float, exempt: Sequence[Path]) -> None:
        self.notices: list[str] = []
        self._name, self._registry = uuid.uuid4().hex[:12], _registry()
        self._directory = out / (JOURNAL_PREFIX + self._name)
        self.variables = {VARIABLE: str(self._directory)}
        self._header = {"name": self._name, "registry": self._registry.directory, "home": str(home)}
        self._budget, self._exempt = budget, exempt
        self._journal, self._ended = FileJournal(str(self._directory)), threading.Event()
        self._held, self._waited = contextlib.ExitStack(), 0.0

    def start(self) -> None:
        link = Path(self._registry.directory, self._name)
        with self._registry.locked():  # or another command might take it for an abandoned one
            locks = [self._held.enter_context(hold_lock(link.with_suffix(".alive")))]
            link.symlink_to(self._directory)
            self._directory.mkdir(0o700)
            with contextlib.suppress(OSError):  # some file systems have no locks
                locks.append(self._held.enter_context(hold_lock(self._directory / _SEAL)))
            code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import after_kill; after_kill()"
            command = [sys.executable, "-c", code, str(self._directory)]
            self._held.enter_context(Guard('exec "$@"', command, locks))
            (self._directory / STOP).write_bytes(b" " * STOP_BYTES)
            for name in (_PULSE, LOG):
                (self._directory / name).touch()
            header = {"budget": self._budget, "exempt": [os.path.realpath(path) for path in self._exempt]}
            for key, value in (self._header | header | {"seal": _seal(self._directory)}).items():
                self._journal.write("header", key, value)
        self._held.callback(self._ended.set)
        threading.Thread(target=self._pulse, daemon=True).start()

    def _pulse(self) -> None:
        while not self._ended.wait(_PULSE_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(self._directory / _PULSE)

    def clock(self, tell: Callable[[str], None]) -> float:
        """Return a time for the script's limits, which stands still while it waits for another command.

        Raise if a process had to be ended, since the other ranks might wait for it for ever.
        """
        _raise_if(self.stop_reason())
        if self._is_waiting():
            tell("waiting for another cinnbisect command, which has changed files that this script uses\n")
            since = time.monotonic()
            while self._is_waiting() and not self.stop_reason():
                recover()  # the other command may have been killed
                time.sleep(_PULSE_SECONDS)
            self._waited += time.monotonic() - since
        return time.monotonic() - self._waited

    def _is_waiting(self) -> bool:
        with contextlib.suppress(OSError):
            self._journal.read()
        return any(other and is_alive(pid) for pid, other in self._journal.waits.items())

    def stop_reason(self) -> str:
        with contextlib.suppress(OSError):
            return os.fsdecode((self._directory / STOP).read_bytes()).strip()
        return ""

    def put_back(self) -> None:
        with uninterrupted(), self._held:
            if self._journal.header and not (self._directory / LOG).exists():
                raise InputError(
                    f"{self._directory} was deleted while the script ran, so its changes to files "
                    "cannot be undone. Choose an --out that the launcher leaves alone."
                )
            self.notices = _finish(self._directory)
            _tell(self.notices)  # most launches' notices reach no report


@contextlib.contextmanager
def protect(out: Path, directory: Path, budget: float, scratch: Path) -> Iterator[ScriptFiles]:
    """Undo the changes of a script that is started with ``variables``, and ended, inside this block.

    The agent may write to ``directory``, to ``scratch``, and to what ``out`` already holds.
    """
    out, directory = out.resolve(), directory.resolve()
    recover()
    is_inside = directory.is_relative_to(out)
    ours = [directory, scratch, *(out.iterdir() if is_inside else [out])]
    files = ScriptFiles(out, directory if is_inside else out, budget, [*ours, *_caches()])
    try:
        files.start()
        yield files
    finally:
        reason = files.stop_reason()
        files.put_back()
    _raise_if(reason)


def _raise_if(reason: str) -> None:
    if reason:
        raise (FilesInUse if reason.startswith(IN_USE) else InputError)(reason)


def _caches() -> list[Path]:
    home = Path(os.path.expanduser("~"))
    paths = [home / name for name in (*_HOME_CACHES, *(f".paddle{name}" for name in _PADDLE_HOMES))]
    paths += [Path(os.environ.get("XDG_CACHE_HOME", home / ".cache"), name) for name in _CACHES]
    paths += [Path(os.environ[name]) for name in _CACHE_VARIABLES if os.environ.get(name)]
    # A "cache" that the user works in holds more than downloads.
    caches = [path for path in paths if not Path.cwd().is_relative_to(path.resolve())]
    return [*caches, Path("/proc"), Path("/sys")]


def _registry() -> Registry:
    """``/var/tmp`` outlasts a restart, and is local to a machine where the home directory may not be."""
    path = Path(os.environ.get("XDG_STATE_HOME") or "/var/tmp", f".cinnbisect-{os.getuid()}").absolute()
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        problem = "" if path.lstat().st_uid == os.getuid() else "it belongs to another user"
    except OSError as error:
        problem = error.strerror or str(error)
    if problem:
        raise InputError(f"cannot use {path}: {problem}. Set XDG_STATE_HOME to a directory of your own.")
    return _registries.setdefault(path, Registry(str(path)))


def _seal(directory: Path) -> int:
    """No copy or archive keeps this time, so a journal that came from elsewhere is never followed."""
    return (directory / _SEAL).stat().st_ctime_ns


def _finish(directory: Path, alive_until: float = math.inf) -> list[str]:
    """Put the files back and delete the journal. Return what the user should know."""
    journal, registry = FileJournal(str(directory)), _registry()
    job = PutBack(journal, alive_until)
    with registry.locked():
        if (directory / LOG).exists():
            journal.read()
            if journal.entries and journal.header.get("seal") != _seal(directory):
                raise InputError(
                    f"{directory} holds the originals of files that a killed launch changed, but it was "
                    f"copied or altered since. Its file {LOG!r} says where each belongs. Put them back by "
                    "hand, and delete it."
                )
            job.run()
        if job.failures:
            raise InputError(
                f"cannot put back {len(job.failures)} of the script's files, such as {job.failures[0]}. "
                f"The originals are safe in {directory}. Remove the cause, and run the command again."
            )
        (directory / LOG).unlink(missing_ok=True)
        link = Path(registry.directory, directory.name.removeprefix(JOURNAL_PREFIX))
        link.unlink(missing_ok=True)
        link.with_suffix(".alive").unlink(missing_ok=True)
    shutil.rmtree(directory, ignore_errors=True)
    return job.notices


def after_kill() -> None:
    """The guard runs this, with the journal's directory as its argument."""
    kill_marked(VARIABLE, sys.argv[1])
    _finish(Path(sys.argv[1]))


def recover(places: Sequence[Path] = (), wait: bool = False) -> None:
    """Put back the files of launches that were killed together with their guards.

    The registry knows this machine's. Those of a container that is gone are looked for in ``places``.
    With ``wait``, the caller knows that their commands are dead, and waits for a guard that is at work.
    """
    registry = _registry()
    with registry.locked():
        links = [Path(registry.directory, name) for name in registry.names()]
        locks = {link.readlink(): link.with_suffix(".alive") for link in links}
    found = [path.resolve() for place in places for path in place.glob(JOURNAL_PREFIX + "*")]
    for directory in dict.fromkeys([*locks, *found]):
        with contextlib.ExitStack() as stack:
            try:
                lock = locks.get(directory, directory / _SEAL)
                stack.enter_context(hold_lock(lock, wait and directory in found))
                if directory not in locks and (directory.stat().st_uid != os.getuid() or _beats(directory)):
                    continue
            except OSError:  # it is running
                continue
            _recover(directory)


def _beats(directory: Path) -> bool:
    """A lock on a network disk may not reach the machine where the launch still runs."""
    before = _last_sign_of_life(directory)
    time.sleep(max(0.0, min(before + 2 * _LATE_PULSE_SECONDS - time.time(), 2 * _LATE_PULSE_SECONDS)))
    return _last_sign_of_life(directory) != before


def _last_sign_of_life(directory: Path) -> float:
    files = [directory / name for name in (_PULSE, LOG)]
    return max((file.stat().st_mtime for file in files if file.exists()), default=0.0)


def _recover(directory: Path) -> None:
    had_changes = (directory / LOG).exists()
    still_ran = kill_marked(VARIABLE, str(directory))
    notices = _finish(
        directory, math.inf if still_ran else _last_sign_of_life(directory) + _LATE_PULSE_SECONDS
    )
    if had_changes:
        notices.insert(0, f"put back the files of a script whose launch into {directory.parent} was killed")
    _tell(notices)


def _tell(notices: Sequence[str]) -> None:
    for notice in notices:
        with contextlib.suppress(OSError):  # a file's name may hold control characters
            print("cinnbisect:", "".join(c if c.isprintable() else "?" for c in notice), file=sys.stderr)
