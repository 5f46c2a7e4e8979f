"""Put the keeper around every way in which Python's own library changes a file.

Python's audit events come only before a call, and leave out some arguments. The journal also needs to know
what a call left, to tell the script's changes from those of other processes. So the functions are replaced.
"""

from __future__ import annotations

import atexit
import builtins
import contextlib
import functools
import io
import os
import posix
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..common.file_journal import state_of, with_parents
from .keeper import Change, Keeper

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_STREAMS = ("/dev/std", "/dev/fd/")  # these lead to what the launcher has redirected
# For each audit event: the change, and the positions of the path and of its `dir_fd`.
_AUDITED = {
    "open": (Change.EDIT, 0, None),
    "os.truncate": (Change.EDIT, 0, None),
    "os.remove": (Change.UNLINK, 0, 1),
    "os.rmdir": (Change.UNLINK, 0, 1),
    "os.rename": (Change.UNLINK, 1, 3),
    "os.mkdir": (Change.CREATE, 0, 2),
    "os.symlink": (Change.CREATE, 1, 2),
    "os.link": (Change.CREATE, 1, 3),
    "os.chmod": (Change.ATTRIBUTES, 0, 2),
    "os.chown": (Change.ATTRIBUTES, 0, 3),
    "os.utime": (Change.ATTRIBUTES, 0, 3),
}
_TEMPORARY = {"tempfile.mkdtemp", "tempfile.mkstemp"}
_NEW_PROCESS = {"os.fork", "os.forkpty", "os.system", "os.posix_spawn", "subprocess.Popen"}


class Sot:
    """SOT translates every Python frame below a compiled function, and fails on some that the hooks call."""

    set_eval_frame: Callable[[Any], Any] = staticmethod(lambda callback: None)  # until Paddle is imported

    @classmethod
    def attach(cls, core: Any) -> None:
        if hasattr(
            core, "eval_frame_skip_file_prefix"
        ):  # a Paddle without it is refused later, with a reason
            core.eval_frame_skip_file_prefix((os.path.dirname(__file__) + os.sep,))
            cls.set_eval_frame = core.set_eval_frame

    @classmethod
    def paused(cls, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        callback = cls.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            cls.set_eval_frame(callback)


class StandIn:
    """A function's stand-in. It passes for the built-in, so that ``to_static`` does not translate it."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self.__wrapped__, self._around = getattr(owner, name), around
        self._place = f"{owner.__name__}:{name}"
        self.__doc__, self.__module__ = self.__wrapped__.__doc__, self.__wrapped__.__module__
        setattr(owner, name, self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(self.__wrapped__, *args, **kwargs)
        # Paddle notes the call stack of each op that it builds, and Python then looks up every source file.
        if sys._getframe(1).f_globals.get("__name__") == "linecache":
            return call()
        return Sot.paused(self._around, call, *args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:  # for `os.open in os.supports_dir_fd`
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        import pkgutil

        return pkgutil.resolve_name, (self._place,)


def tree(path: str) -> Iterator[str]:
    """Yield what to add to a path for itself and for all that lies below it."""
    yield ""
    if (state := state_of(path)) and state.is_directory:
        with contextlib.suppress(OSError):
            for name in posix.listdir(path):
                yield from (f"/{name}{rest}" for rest in tree(f"{path}/{name}"))


def _change_by(flags: int) -> Change:
    if flags & os.O_EXCL:
        return Change.CREATE
    if flags & os.O_TRUNC:
        return Change.OVERWRITE
    return Change.EDIT if flags & (os.O_WRONLY | os.O_RDWR) else Change.CREATE


class Hooks:
    """Each ``_around`` method takes the real call, ready to be made, and then its arguments."""

    def __init__(self, keeper: Keeper) -> None:
        self.keeper = keeper
        self._descriptors: dict[int, int] = {}  # those open for writing, with `children` at the time
        self.children = 0  # a child process may go on writing to a file that this one has closed
        self._streams: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lent: dict[str, tuple[int, list[str]]] = {}  # see `end_when_closed`

    def install(self) -> None:
        builtins.open = StandIn(io, "open", self._around_open)
        arounds: dict[str, Callable[..., Any]] = {
            "open": self._around_os_open,
            "close": self._around_close,
            "rename replace": self._around_rename,
            "link": self._around_link,
            "symlink": self._around_symlink,
            "remove unlink rmdir": functools.partial(self._around_one, Change.UNLINK, False),
            "mkdir mkfifo mknod": functools.partial(self._around_one, Change.CREATE, False),
            "truncate ftruncate": functools.partial(self._around_one, Change.EDIT, True),
            "chmod fchmod chown fchown utime": functools.partial(self._around_one, Change.ATTRIBUTES, True),
            "lchown": functools.partial(self._around_one, Change.ATTRIBUTES, False),
            "stat lstat access readlink": functools.partial(self._around_read, False),
            "listdir scandir": functools.partial(self._around_read, True),
        }
        for names, around in arounds.items():
            for name in names.split():
                StandIn(os, name, around)
        self._replace_early_copies()
        # Python calls this for every `id()` too, so it must be quick for the events that do not matter.
        heard = {*_AUDITED, *_NEW_PROCESS, *_TEMPORARY}
        sys.addaudithook(lambda event, args: self._audit(event, args) if event in heard else None)
        atexit.register(self._at_exit)

    def _replace_early_copies(self) -> None:
        """Before Python 3.11, ``pathlib`` takes its functions from ``os`` as it is imported."""
        replaced = {f.__wrapped__: f for f in (*vars(os).values(), io.open) if type(f) is StandIn}
        accessor = getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)
        for name, value in list(vars(accessor).items()) if accessor else ():
            if callable(value) and value in replaced:
                setattr(accessor, name, replaced[value])

    def resolve(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> str:
        """Return the one absolute name of a path or a descriptor, or nothing if it names no file."""
        with self.keeper.inside(), contextlib.suppress(OSError, TypeError, ValueError):
            if isinstance(path, int):
                name = posix.readlink(f"/proc/self/fd/{path}")
                return name if name.startswith("/") and state_of(name) else ""
            name = os.fsdecode(path)
            if not name or "\0" in name or name.startswith(_STREAMS):
                return ""
            name = name if dir_fd is None else os.path.join(f"/proc/self/fd/{dir_fd}", name)
            parent, last = os.path.split(name.rstrip("/"))
            if follow or last in ("", ".", ".."):
                return os.path.realpath(name)
            return os.path.join(os.path.realpath(parent), last)
        return ""

    @contextlib.contextmanager
    def changing(self, changes: Mapping[str, Change]) -> Iterator[list[str]]:
        """Make a quick change under the lock. Yield the paths that it will be noted for."""
        changes = {path: change for path, change in changes.items() if path and self.keeper.covers(path)}
        with self.keeper.turn(*changes) if changes else self.keeper.inside():
            if changes:
                self._settle()
            begun = self.keeper.begin(changes)
            try:
                yield begun
            finally:
                for path in begun:
                    self.keeper.end(path)

    def hand_over(self, changes: Mapping[str, Change]) -> list[str]:
        """Let code that cannot be followed change these paths, and make their directories, from now on."""
        paths = [path for path in changes if path and self.keeper.covers(path)]
        if not paths:
            return []
        missing = {p: Change.CREATE for path in paths for p in with_parents(path) if not state_of(p)}
        with self.keeper.turn(*paths):
            return self.keeper.begin(missing | {path: changes[path] for path in paths})

    def end(self, paths: list[str]) -> None:
        if paths:
            with self.keeper.turn():
                for path in paths:
                    self.keeper.end(path)

    def end_when_closed(self, file: str, paths: list[str]) -> None:
        """Count one writer fewer for these paths, once this process is seen to have closed a file.

        Python does not say when a library closes it, or when the last ``mmap`` of it has gone.
        """
        children, earlier = self._lent.get(file, (self.children, []))
        self._lent[file] = children, earlier + paths

    def _settle(self) -> None:
        lent = list(self._lent)
        for file in set(lent) - _open_files() if lent else ():
            children, paths = self._lent.pop(file, (-1, []))
            self.end(paths if children == self.children else [])

    def _around_read(
        self, lists: bool, call: Callable[[], Any], path: Any = ".", *_: Any, **more: Any
    ) -> Any:
        """Read again if another launch had changed the path. It notes a change first, so none is missed."""
        while not self.keeper.thread.is_inside:
            try:
                result = call()
            except OSError:
                if not self._waited(path, more.get("dir_fd"), lists):
                    raise
            else:
                if not self._waited(path, more.get("dir_fd"), lists):
                    return result
                if hasattr(result, "close"):
                    result.close()
        return call()

    def _waited(self, path: Any, dir_fd: int | None, lists: bool) -> bool:
        if not self.keeper.has_company():
            return False
        with self.keeper.inside():
            names = {self.resolve("." if path is None else path, dir_fd, follow) for follow in (False, True)}
            return any(self.keeper.wait_for(name, lists) for name in names if name)

    def _around_one(
        self, change: Change, follow: bool, call: Callable[[], Any], path: Any = None, *_: Any, **more: Any
    ) -> Any:
        follow = more.get("follow_symlinks", follow)
        name = self.resolve(more.get("fd", path), more.get("dir_fd"), follow)
        with self.changing({name: change}) as begun:
            result = call()
            if begun and change is Change.UNLINK:  # who still has it open no longer writes to this path
                self.keeper.update(name, writers=0)
            return result

    def _around_symlink(self, call: Callable[[], Any], src: Any, dst: Any, *_: Any, **more: Any) -> Any:
        return self._around_one(Change.CREATE, False, call, dst, **more)

    def _around_link(self, call: Callable[[], Any], src: Any, dst: Any, **more: Any) -> Any:
        return self._around_one(Change.CREATE, False, call, dst, dir_fd=more.get("dst_dir_fd"))

    def _around_rename(self, call: Callable[[], Any], src: Any, dst: Any, **more: Any) -> Any:
        old = self.resolve(src, more.get("src_dir_fd"), follow=False)
        new = self.resolve(dst, more.get("dst_dir_fd"), follow=False)
        if not old or not new or old == new:
            return call()
        below, entries = list(tree(old)), self.keeper.journal.entries
        with self.changing({top + rest: Change.UNLINK for rest in below for top in (old, new)}) as begun:
            result = call()
            noted = set(begun)
            for rest in below:  # a file that is open stays open under its new name
                writers = entries[old + rest].writers if old + rest in noted else 0
                for path, count in ((new + rest, writers), (old + rest, 0)):
                    if path in noted and entries[path].writers != max(count, 1):
                        self.keeper.update(path, writers=count)
            return result

    def _around_os_open(self, call: Callable[[], int], path: Any, flags: int, *_: Any, **more: Any) -> Any:
        if not flags & _WRITE_FLAGS:
            self._wait_to_open(path, more.get("dir_fd"))
            return call()
        name = self.resolve(path, more.get("dir_fd"), not flags & (os.O_EXCL | os.O_NOFOLLOW))
        return self._open(call, name, _change_by(flags))[0]

    def _wait_to_open(self, path: Any, dir_fd: int | None = None) -> None:
        if not self.keeper.thread.is_inside and not isinstance(path, int):
            self._waited(path, dir_fd, lists=False)

    def _around_open(
        self, call: Callable[[], Any], file: Any = None, mode: Any = "r", *_: Any, **more: Any
    ) -> Any:
        if not isinstance(mode, str) or set(mode).isdisjoint("wax+"):
            self._wait_to_open(file)
            return call()
        name = ""
        if isinstance(file, int) or more.get("opener"):  # `os.open` sees to the path
            with self.keeper.inside():
                stream = call()
        else:
            changes = {"w": Change.OVERWRITE, "x": Change.CREATE, "a": Change.APPEND}
            change = next((changes[letter] for letter in mode if letter in changes), Change.EDIT)
            stream, name = self._open(call, self.resolve(file, follow="x" not in mode), change)
        if _raw(stream).closefd and stream.fileno() in self._descriptors:
            self._streams.add(stream)
            self._follow(_raw(stream), name if "a" in mode else "")
        return stream

    def _open(self, call: Callable[[], Any], name: str, change: Change) -> tuple[Any, str]:
        """Return what was opened, and its path if the journal now counts it as a writer."""
        if (state := state_of(name)) and not state.is_file:  # opening a pipe may block, so take no lock
            with self.keeper.inside():
                return call(), ""
        with self.changing({name: change}) as begun:
            opened = call()
            if begun:
                descriptor = opened if isinstance(opened, int) else opened.fileno()
                self._descriptors[descriptor] = self.children
                writers = self.keeper.journal.entries[name].writers + 1
                self.keeper.update(name, writers=writers, inode=os.fstat(descriptor).st_ino)
            return opened, name if begun else ""

    def _follow(self, raw: io.FileIO, appends_to: str) -> None:
        """Python's buffers call these methods by name, so they can be replaced on the one object."""
        descriptor, is_closed = raw.fileno(), False
        weak = weakref.ref(raw)  # a cycle would keep a forgotten file from being closed at once

        def replace(name: str, around: Callable[..., Any]) -> None:
            def method(*args: Any) -> Any:
                nonlocal is_closed
                file = weak()
                if is_closed:
                    return file and getattr(io.FileIO, name)(file, *args)
                is_closed = name == "close"
                # The collector clears weak references before it flushes and closes the file.
                file = file or io.FileIO(descriptor, "w", closefd=is_closed)
                return Sot.paused(around, functools.partial(getattr(io.FileIO, name), file, *args), *args)

            setattr(raw, name, method)

        def write(call: Callable[[], Any], data: Any) -> Any:
            with self.keeper.turn():
                if self.keeper.journal.entries[appends_to].only_appended:
                    piece = [os.fstat(descriptor).st_size, memoryview(data).nbytes, zlib.crc32(data)]
                    self.keeper.note("appended", appends_to, piece)
                return call()

        def lose_track(call: Callable[[], Any], *_: Any) -> Any:
            with self.keeper.turn():
                if self.keeper.journal.entries[appends_to].only_appended:
                    self.keeper.update(appends_to, only_appended=False)
            return call()

        replace("close", lambda call: self._around_close(call, descriptor))
        if appends_to:
            replace("write", write)
            replace("truncate", lose_track)
            replace("fileno", lose_track)

    def _at_exit(self) -> None:
        """Python closes forgotten files so late that this module may be gone by then."""
        for stream in list(self._streams):
            with contextlib.suppress(OSError, ValueError):  # it is closed, or the disk is full
                stream.flush()
                for name in ("close", "write", "truncate", "fileno"):
                    vars(_raw(stream)).pop(name, None)
        self._settle()

    def _around_close(self, call: Callable[[], Any], fd: int) -> Any:
        if self._descriptors.pop(fd, None) != self.children:
            return call()
        name = self.resolve(fd)
        result = call()
        if name in self.keeper.journal.entries:
            self.end_when_closed(name, [name])
            self._settle()
        return result

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _AUDITED:
            if not self.keeper.thread.is_inside and (event != "open" or args[2] & _WRITE_FLAGS):
                Sot.paused(self._before_unreplaced, event, args)
        elif event in _NEW_PROCESS:
            self.children += 1
        elif event in _TEMPORARY:
            Sot.paused(self._note_temporary, args[0])

    def _before_unreplaced(self, event: str, args: tuple[Any, ...]) -> None:
        """Cover what went past the replacements: ``io.FileIO``, ``posix``, and names imported before them."""

        def path_at(position: int, directory: int | None, follow: bool = False) -> str:
            dir_fd = None if directory is None or args[directory] < 0 else args[directory]
            return self.resolve(args[position], dir_fd, follow)

        change, position, directory = _AUDITED[event]
        if event == "os.rename":
            old, new = path_at(0, 2), path_at(1, 3)
            self.hand_over({top + rest: change for rest in tree(old) for top in (old, new) if top})
        elif event != "open" or not isinstance(args[0], int):
            follow = change in (Change.EDIT, Change.ATTRIBUTES)
            change = _change_by(args[2]) if event == "open" else change
            self.hand_over({path_at(position, directory, follow): change})

    def _note_temporary(self, path: Any) -> None:
        name = self.resolve(path)
        if name and self.keeper.covers(name) and not state_of(name):
            self.keeper.note("temporary", name)


def _raw(stream: Any) -> Any:
    buffer = getattr(stream, "buffer", stream)
    return getattr(buffer, "raw", buffer)


def _open_files() -> set[str]:
    paths = set()
    for number in posix.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            paths.add(posix.readlink(f"/proc/self/fd/{number}"))
    return paths
