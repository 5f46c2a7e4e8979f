"""The journal of one launch: for each path that the script changed, what it was and what it is now.

The script's processes write an entry *before* each change, so the command can undo all of them wherever
the script was killed. The journal is a directory in ``OUT``. It holds a log of JSON lines, and the
originals of the files, under random names.

The agent replaces functions of ``os`` and ``io``, so this module takes the real ones from ``posix``.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import posix
import stat
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

VARIABLE = "CINNBISECT_FILES"  # names the journal's directory
LOG = "log"
STOP = "stop"  # says why a process had to end. It is made in advance, as the disk may be full by then
STOP_BYTES = 4000
IN_USE = "another cinnbisect command is changing"  # starts the one reason that a second try can cure


class State(NamedTuple):
    """What ``lstat`` and ``readlink`` say of a path."""

    mode: int
    size: int
    mtime: int
    atime: int
    ctime: int
    inode: int
    links: int
    owner: int
    group: int
    target: str

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)


def state_of(path: str) -> State | None:
    try:
        s = posix.lstat(path)
        target = posix.readlink(path) if stat.S_ISLNK(s.st_mode) else ""
    except OSError:
        return None
    times = s.st_mtime_ns, s.st_atime_ns, s.st_ctime_ns
    return State(s.st_mode, s.st_size, *times, s.st_ino, s.st_nlink, s.st_uid, s.st_gid, target)


def parent_is_real(path: str) -> bool:
    """Where a link has taken a directory's place, the path leads to some other file."""
    parent = os.path.dirname(path)
    return os.path.isdir(parent) and os.path.realpath(parent) == parent


def same_content(a: State | None, b: State | None) -> bool:
    """Judge as ``make`` and ``rsync`` do. What a directory holds has entries of its own."""
    if a is None or b is None:
        return a is b
    alike = (stat.S_IFMT(a.mode), a.target) == (stat.S_IFMT(b.mode), b.target)
    return alike and (not a.is_file or (a.size, a.mtime) == (b.size, b.mtime))


class PathEntry(NamedTuple):
    was: State | None  # before the script first touched it
    left: State | None  # after the script's last finished change
    kept: str = ""  # the name of the original in the journal; none if only its mode or times changed
    writers: int = 0  # changes under way and files open for writing. With any, `left` is out of date
    inode: int = 0  # of the file that they write, where known
    only_appended: bool = False  # then `FileJournal.appended` has all that the script wrote

    @property
    def is_changed(self) -> bool:
        return bool(self.writers or self.kept) or not same_content(self.was, self.left)

    def changed_by_another(self, now: State | None) -> bool:
        if self.writers:
            return bool(self.inode) and now is not None and now.inode != self.inode
        return not same_content(self.left, now)


class FileJournal:
    """One process's view of the log, which ``read`` brings up to date."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.header: dict[str, Any] = {}
        self.entries: dict[str, PathEntry] = {}
        self.appended: dict[str, list[list[int]]] = {}  # the offset, size and CRC of each write
        self.displaced: dict[str, str] = {}  # originals, by name, whose paths another process has taken
        self.temporary: set[str] = set()  # paths from `tempfile`, where all that appears is the script's
        self.waits: dict[int, str] = {}  # for each process that is waiting, the other launch's journal
        self.changed: dict[str, set[str]] = {}  # the changed paths, by their directory
        self._offset = 0

    def path(self, name: str) -> str:
        return os.path.join(self.directory, name)

    def read(self) -> None:
        size = posix.stat(self.path(LOG)).st_size
        if size > self._offset:
            start = self._offset
            with opened(self.path(LOG), os.O_RDONLY) as file:
                lines = os.pread(file, size - start, start).rpartition(b"\n")[0]
            for line in filter(None, lines.split(b"\n")):
                with contextlib.suppress(ValueError):  # a full disk cut it short, so its change was not made
                    self._apply(*json.loads(line))
            self._offset = max(self._offset, start + len(lines))

    def write(self, kind: str, key: Any, value: Any = None) -> None:
        line = f"\n{json.dumps([kind, key, value])}\n".encode()
        with opened(self.path(LOG), os.O_WRONLY | os.O_APPEND) as file:
            while line:
                line = line[os.write(file, line) :]
        self.read()

    def _apply(self, kind: str, key: Any, value: Any) -> None:
        if kind == "entry":
            was, left = (state and State(*state) for state in value[:2])
            entry = self.entries[key] = PathEntry(was, left, *value[2:])
            siblings = self.changed.setdefault(os.path.dirname(key), set())
            siblings.add(key) if entry.is_changed else siblings.discard(key)
            if not entry.only_appended:
                self.appended.pop(key, None)
        elif kind == "appended":
            self.appended.setdefault(key, []).append(value)
        elif kind == "temporary":
            self.temporary.add(key)
        else:
            table: Any = {"header": self.header, "displaced": self.displaced, "waits": self.waits}[kind]
            table[key] = value

    def is_temporary(self, path: str) -> bool:
        return not self.temporary.isdisjoint(with_parents(path))


def with_parents(path: str) -> Iterator[str]:
    while path.strip("/"):
        yield path
        path = path.rpartition("/")[0]


@contextlib.contextmanager
def opened(path: str, flags: int) -> Iterator[int]:
    file = posix.open(path, flags, 0o600)
    try:
        yield file
    finally:
        posix.close(file)


def copy(source: str, target: str, empty: bool = False) -> None:
    """Copy a file with its mode and times. A target that exists is overwritten where it lies."""
    with opened(source, os.O_RDONLY) as old, opened(target, os.O_WRONLY | os.O_CREAT) as new:
        size, status = 0, os.fstat(old)
        while not empty and (sent := os.sendfile(new, old, size, 1 << 30)):
            size += sent
        posix.ftruncate(new, size)
        with contextlib.suppress(OSError):  # only its owner may, and some file systems have none of these
            posix.fchmod(new, stat.S_IMODE(status.st_mode))
            posix.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
            for name in posix.listxattr(old):
                posix.setxattr(new, name, posix.getxattr(old, name))


def move(source: str, target: str) -> None:
    try:
        posix.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with contextlib.suppress(FileNotFoundError):
            posix.unlink(target)
        copy(source, target)
    with contextlib.suppress(FileNotFoundError):  # renaming does nothing to two links of one file
        posix.unlink(source)


class Registry:
    """The user's launches on this machine: a link to each journal, and one lock for all their changes."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.reset()

    def reset(self) -> None:
        """A forked process holds none of its parent's locks."""
        self._threads, self._depth = threading.RLock(), 0

    def names(self) -> list[str]:
        return [name for name in posix.listdir(self.directory) if "." not in name]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """A signal handler may save a checkpoint while its own thread holds the lock, so this can nest."""
        with self._threads, contextlib.ExitStack() as stack:
            if not self._depth:
                file = stack.enter_context(opened(f"{self.directory}/all.lock", os.O_RDWR | os.O_CREAT))
                fcntl.lockf(file, fcntl.LOCK_EX)
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
