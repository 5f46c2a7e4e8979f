"""Write the journal: keep a path's original before it changes, and note what the change left."""

from __future__ import annotations

import contextlib
import os
import posix
import stat
import threading
import time
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import NoReturn

from ..common import file_journal
from ..common.file_journal import (
    FileJournal,
    PathEntry,
    Registry,
    State,
    copy,
    move,
    parent_is_real,
    state_of,
    with_parents,
)
from ..common.frames import called_by_the_plugin

_POLL_SECONDS = 0.05


class Change(Enum):
    """What is about to happen to a path. That decides the cheapest way to keep its original."""

    CREATE = "create"  # fails if the path exists
    ATTRIBUTES = "attributes"  # the journal's entry holds all that can change
    UNLINK = "unlink"  # the file loses this name, so a hard link keeps it
    OVERWRITE = "overwrite"  # a hard link keeps it, and the script gets an empty file in its place
    EDIT = "edit"  # needs a copy
    APPEND = "append"  # needs a copy too, as the open file can be truncated


WRITES = (Change.OVERWRITE, Change.EDIT, Change.APPEND)


class _Thread(threading.local):
    is_inside = False  # of the keeper, whose own use of files must not call it again


class Keeper:
    def __init__(self, directory: str) -> None:
        self.journal = FileJournal(directory)
        self.journal.read()
        self.registry = Registry(self.journal.header["registry"])
        self.thread = _Thread()
        self._exempt = set(self.journal.header["exempt"])
        self._others: dict[str, FileJournal] = {}
        os.register_at_fork(after_in_child=self.registry.reset)

    def covers(self, path: str) -> bool:
        if path == self.journal.directory or os.path.dirname(path) == self.journal.directory:
            self._stop(f"the script was about to change {path}. Choose an --out that it leaves alone.")
        is_the_scripts = self._exempt.isdisjoint(with_parents(path)) and "/__pycache__/" not in path + "/"
        return is_the_scripts and not called_by_the_plugin()  # a compiler's dumps are there to be read

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        before, self.thread.is_inside = self.thread.is_inside, True
        try:
            yield
        finally:
            self.thread.is_inside = before

    @contextlib.contextmanager
    def turn(self, *paths: str) -> Iterator[None]:
        """Hold the lock, at a moment when no other launch has changed these paths."""
        with self.inside():
            while True:
                with self.registry.locked():
                    if not any(map(self._holder, paths)):
                        with self._or_stop(paths[0] if paths else "its files"):
                            self.journal.read()
                        yield
                        return
                for path in paths:
                    self.wait_for(path)

    def begin(self, changes: Mapping[str, Change]) -> list[str]:
        """Call this in a turn. Return the paths that now count one more writer."""
        begun = []
        for path, change in changes.items():
            with self._or_stop(path):
                if self.covers(path) and self._begin(path, change):
                    begun.append(path)
        return begun

    def end(self, path: str) -> None:
        """Note what a change left."""
        entry = self.journal.entries[path]
        self.update(path, left=state_of(path), writers=max(entry.writers - 1, 0))

    def update(self, path: str, **fields: object) -> None:
        self.note("entry", path, self.journal.entries[path]._replace(**fields))  # type: ignore[arg-type]

    def note(self, kind: str, key: object, value: object = None) -> None:
        with self.inside(), self._or_stop(str(key)):
            self.journal.write(kind, key, value)

    def _begin(self, path: str, change: Change) -> bool:
        now = state_of(path)
        if now and (change is Change.CREATE or not parent_is_real(path)):
            return False
        if now and change in WRITES and not (now.is_file and os.access(path, os.W_OK)):
            return False  # a device or a pipe, or else the script's call will fail
        entry = self._entry(path, now, change)
        # A directory or a link needs nothing kept, and the file that took its place is no original.
        is_original = now and entry.was and stat.S_IFMT(now.mode) == stat.S_IFMT(entry.was.mode)
        if now and is_original and not entry.kept and change is not Change.ATTRIBUTES:
            entry = entry._replace(kept=self._keep(path, now, change))
        parent = os.path.dirname(path)
        if parent not in self.journal.entries and (state := state_of(parent)):
            # Some trainers resume from the directory with the latest time.
            self.journal.write("entry", parent, self._entry(parent, state, Change.ATTRIBUTES))
        appends = change is Change.APPEND and (entry.only_appended or not self._has_written(path, entry))
        inode = entry.inode if entry.writers and change in (*WRITES, Change.ATTRIBUTES) else 0
        entry = entry._replace(writers=entry.writers + 1, inode=inode, only_appended=appends)
        self.journal.write("entry", path, entry)
        in_place = change in WRITES or (change is Change.ATTRIBUTES and entry.was is None)
        if in_place and not inode and (now := state_of(path)) and now.is_file and now.links > 1:
            # A change to this file would change the original, or a file of another name.
            fresh = self.journal.path(os.urandom(8).hex())
            copy(path, fresh, empty=change is Change.OVERWRITE)
            move(fresh, path)
        return True

    def _has_written(self, path: str, entry: PathEntry) -> bool:
        known = self.journal.entries.get(path)
        return known is not None and known.is_changed and known.was == entry.was

    def _entry(self, path: str, now: State | None, change: Change) -> PathEntry:
        if self.journal.is_temporary(path):
            return self.journal.entries.get(path) or PathEntry(None, now)
        entry = self.journal.entries.get(path)
        if entry is None and now and now.is_directory:
            # Another launch may be at work in it, and then knows the time that it had before.
            known = (other.entries[path].was for other in self._others.values() if path in other.entries)
            return PathEntry(now._replace(mtime=min(was.mtime for was in (now, *known) if was)), now)
        if entry is None:
            return PathEntry(now, now)
        if entry.only_appended and now and now.inode == entry.inode and change is Change.APPEND:
            return entry  # the writes of others are told apart at the end
        if not entry.changed_by_another(now):
            return entry
        # What the other process left is from now on the version to put back.
        if entry.kept:
            self.journal.write("displaced", entry.kept, path)
        self.journal.write("entry", path, PathEntry(now, now))
        return PathEntry(now, now)

    def _keep(self, path: str, now: State, change: Change) -> str:
        if now.is_directory or stat.S_ISLNK(now.mode):
            return ""  # its state is all there is to it
        name = os.urandom(8).hex()
        stays = change in (Change.EDIT, Change.APPEND) and now.links == 1
        if not stays and os.access(os.path.dirname(path), os.W_OK):
            with contextlib.suppress(OSError):  # OUT is on another file system, or this one has no links
                posix.link(path, self.journal.path(name))
                return name
        if not now.is_file:
            return ""
        copy(path, self.journal.path(name))
        return name

    def has_company(self) -> bool:
        """Say whether another launch is running. Every read of a file asks, so this is one system call."""
        try:
            names = [name for name in self.registry.names() if name != self.journal.header["name"]]
        except OSError:
            names = []
        known = self._others
        self._others = {n: known.get(n) or FileJournal(f"{self.registry.directory}/{n}") for n in names}
        return bool(names)

    def _holder(self, path: str, lists: bool = False) -> str:
        """Return the name of another launch that has changed a path, or with ``lists`` anything in it."""
        for name, other in self._others.items() if self.has_company() else ():
            with contextlib.suppress(OSError):  # it has just ended
                other.read()
                if (lists and other.changed.get(path)) or any(
                    each in other.changed.get(os.path.dirname(each), ()) for each in with_parents(path)
                ):
                    return name
        return ""

    def wait_for(self, path: str, lists: bool = False) -> bool:
        """Wait until no other launch has changed a path. Return whether one had."""
        holder = self._holder(path, lists)
        if not holder:
            return False
        while holder:
            with self.registry.locked():
                if self._waits_for_us(holder, set()):
                    self._stop(f"{file_journal.IN_USE} {path}, and waits for this one. Run them in turn.")
                self.note("waits", os.getpid(), holder)
            awaited = holder
            while (holder := self._holder(path, lists)) == awaited:
                time.sleep(_POLL_SECONDS)
        self.note("waits", os.getpid(), "")
        return True

    def _waits_for_us(self, name: str, seen: set[str]) -> bool:
        if name in seen or name not in self._others:
            return bool(name == self.journal.header["name"])
        with contextlib.suppress(OSError):
            self._others[name].read()
        return any(self._waits_for_us(next_, seen | {name}) for next_ in self._others[name].waits.values())

    @contextlib.contextmanager
    def _or_stop(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._stop(
                f"the script was stopped before it changed {path}, because the original cannot be kept in "
                f"{os.path.dirname(self.journal.directory)}: {error.strerror}. Free some space, or choose "
                "an --out on the same file system as that file."
            )

    def _stop(self, reason: str) -> NoReturn:
        """End the process at once, because the script might catch an exception and write anyway."""
        stop = self.journal.path(file_journal.STOP)
        with self.inside(), contextlib.suppress(OSError), file_journal.opened(stop, os.O_WRONLY) as file:
            os.write(file, os.fsencode(reason).ljust(file_journal.STOP_BYTES))
        os._exit(2)
