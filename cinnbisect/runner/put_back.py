"""Undo what a journal lists, once the script's processes have ended.

Every step can be repeated, so whoever finds a half-finished job can simply do it again.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import math
import os
import shutil
import stat
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from cinnbisect.agent.common.file_journal import (
    FileJournal,
    PathEntry,
    State,
    copy,
    move,
    parent_is_real,
    same_content,
    state_of,
)

WRITTEN = "written"  # in a run: the files that the launch wrote, under their absolute paths
WRITTEN_LIST = ".list"  # in there: each of them as a line of JSON, also those that the budget left out
ORIGINALS = "originals"  # in OUT: the user's files whose place another process has taken


class PutBack:
    def __init__(self, journal: FileJournal, alive_until: float = math.inf) -> None:
        """A file that was open at ``alive_until``, and has changed since, is no longer the script's."""
        self.journal, self._alive_until = journal, alive_until
        self.notices: list[str] = []
        self.failures: list[str] = []  # the journal must stay if there are any
        self._others_lines: dict[str, bytes] = {}
        self._strangers: list[str] = []

    def run(self) -> None:
        found = {path: _state_at(path) for path in sorted(self.journal.entries)}
        entries = dict(self.journal.entries)
        ours = {path: now for path, now in found.items() if self._is_ours(path, now)}
        for path, now in ours.items():
            with contextlib.suppress(OSError):  # on a full disk, go on without
                if self._differs(path, now):  # if this job is cut short, what it left is not another's
                    self.journal.write("entry", path, entries[path]._replace(writers=1, inode=0))
                if now and now.is_directory and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                    os.chmod(path, now.mode | stat.S_IRWXU)
        self._save_written({p: now for p, now in ours.items() if now and self._was_written(entries[p], now)})
        # Removing comes first, which frees the space that a copy from another file system needs.
        for step, order in ((self._remove, -1), (self._restore, 1), (self._restore_attributes, -1)):
            for path in list(ours)[::order]:
                try:
                    self._with_room(functools.partial(step, path, entries[path], ours[path]))
                except OSError as error:
                    self.failures.append(f"{path} ({error.strerror})")
        self._report_others([path for path in found if path not in ours])

    def _with_room(self, step: Callable[[], None]) -> None:
        """On a full disk, what the script wrote gives way to the user's files."""
        try:
            step()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            shutil.rmtree(Path(self.journal.header["home"], WRITTEN), ignore_errors=True)
            step()

    def _is_ours(self, path: str, now: State | None) -> bool:
        entry = self.journal.entries[path]
        if self.journal.is_temporary(path):
            return True
        if entry.only_appended and now and now.is_file and (lines := self._appended_by_others(path, now)):
            self._others_lines[path] = lines
            return True
        if entry.writers and now and now.ctime / 1e9 > self._alive_until and not now.is_directory:
            return False
        if entry.only_appended and now and now.is_file and not self._holds_appended(path, now):
            return False
        return not entry.changed_by_another(now)

    def _differs(self, path: str, now: State | None) -> bool:
        entry = self.journal.entries[path]
        return bool(entry.kept) or not same_content(entry.was, now)

    @staticmethod
    def _was_written(entry: PathEntry, now: State) -> bool:
        only_attributes = entry.was is not None and entry.was.is_file and not entry.kept
        return now.is_file and not only_attributes and not same_content(entry.was, now)

    def _holds_appended(self, path: str, now: State) -> bool:
        """Say whether a file is still its original, followed among other things by the script's writes."""
        entry, pieces = self.journal.entries[path], self.journal.appended.get(path, [])
        if (entry.inode and now.inode != entry.inode) or now.size < (entry.was.size if entry.was else 0):
            return False
        with open(path, "rb") as file:
            if entry.kept and os.path.exists(self.journal.path(entry.kept)):
                with open(self.journal.path(entry.kept), "rb") as original:
                    while block := original.read(1 << 20):
                        if block != file.read(len(block)):
                            return False
            # The last write may have been noted and then cut short, and putting back may have begun.
            whole = (piece for piece in pieces if piece[0] + piece[1] <= now.size)
            return all(zlib.crc32(os.pread(file.fileno(), size, at)) == crc for at, size, crc in whole)

    def _appended_by_others(self, path: str, now: State) -> bytes:
        """Jobs share logs. The other job's lines stay when the script's are taken out."""
        was, pieces = self.journal.entries[path].was, self.journal.appended.get(path, [])
        start, gaps = was.size if was else 0, []
        for at, size, _ in [*pieces, [now.size, 0, 0]]:
            gaps += [(start, at - start)] if at > start else []
            start = max(start, at + size)
        if not gaps or not self._holds_appended(path, now):
            return b""
        with open(path, "rb") as file:
            return b"".join(os.pread(file.fileno(), size, at) for at, size in gaps)

    def _save_written(self, files: dict[str, State]) -> None:
        """Keep the small files first, as logs say the most for their size."""
        files = {path: now for path, now in files.items() if not self.journal.is_temporary(path)}
        home, header = Path(self.journal.header["home"]), self.journal.header
        if not files:
            return
        with contextlib.suppress(OSError):  # the user's files matter more than these
            room = header["budget"] - sum(path.lstat().st_size for path in home.rglob("*"))
            (home / WRITTEN).mkdir(parents=True, exist_ok=True)
            with open(home / WRITTEN / WRITTEN_LIST, "a", encoding="ascii") as listing:
                listing.writelines(json.dumps(path) + "\n" for path in files)
            for path, now in sorted(files.items(), key=lambda item: item[1].size):
                room -= now.size
                if room >= 0:
                    self._save(path, now, home / WRITTEN / path.lstrip("/"))

    def _save(self, path: str, now: State, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        if now.links == 1 and not self._is_in_place(path, now) and path not in self._others_lines:
            with contextlib.suppress(OSError):
                os.link(path, target)
                return
        try:
            copy(path, str(target))
        except OSError:
            target.unlink(missing_ok=True)
            raise

    def _is_in_place(self, path: str, now: State | None) -> bool:
        was = self.journal.entries[path].was
        return bool(was and now and was.is_file and now.is_file and was.inode == now.inode)

    def _remove(self, path: str, entry: PathEntry, now: State | None) -> None:
        if now is None or path in self._others_lines or self._is_in_place(path, now):
            return
        if entry.was and (
            entry.was.is_file == now.is_file if entry.was.is_file else not self._differs(path, now)
        ):
            return  # a file is replaced in one step, so that it is never missing
        if not now.is_directory:
            Path(path).unlink(missing_ok=True)
        elif self.journal.is_temporary(path):
            shutil.rmtree(path, ignore_errors=True)
        else:
            shutil.rmtree(f"{path}/__pycache__", ignore_errors=True)
            if names := os.listdir(path):
                inside = (f"{path}/{name}" for name in names)
                self._strangers += [
                    p for p in inside if p not in self.journal.entries and self._is_strange(p)
                ]
            else:
                os.rmdir(path)

    def _is_strange(self, path: str) -> bool:
        return not any(f"{kept}/".startswith(f"{path}/") for kept in self.journal.header["exempt"])

    def _restore(self, path: str, entry: PathEntry, now: State | None) -> None:
        was, kept = entry.was, self.journal.path(entry.kept)
        if path in self._others_lines or (entry.only_appended and self._is_in_place(path, now)):
            os.truncate(path, was.size if was else 0)
            with open(path, "ab") as file:
                file.write(self._others_lines.get(path, b""))
        elif was is None:
            return
        elif not parent_is_real(path) or (
            (there := state_of(path)) and there.is_directory > was.is_directory
        ):
            self.journal.displaced |= {entry.kept: path} if entry.kept else {}
        elif entry.kept and (original := state_of(kept)):
            if self._is_in_place(path, now) and original.inode != was.inode:
                with contextlib.suppress(OSError):  # on a full disk a rename may still work
                    copy(kept, path)  # whoever has the file open, or linked, sees it restored
                    return
            move(kept, path)
        elif there is None and was.is_directory:
            os.mkdir(path)
        elif there is None and was.target:
            os.symlink(was.target, path)

    def _restore_attributes(self, path: str, entry: PathEntry, found: State | None) -> None:
        was, now = entry.was, _state_at(path)
        if not was or not now or stat.S_IFMT(was.mode) != stat.S_IFMT(now.mode) or path in self._others_lines:
            return
        # Another process's `chmod` stays. So does the time that it gave a directory after the launch died.
        mode = found.mode if found and self._others_mode(entry, found) else was.mode
        is_later = found and found.is_directory and found.mtime / 1e9 > self._alive_until
        with contextlib.suppress(PermissionError):  # then the script could not have set them either
            if now.mtime != was.mtime and not is_later and (not now.is_file or now.size == was.size):
                os.utime(path, ns=(was.atime, was.mtime), follow_symlinks=False)
            if now.mode != mode and not now.target:
                os.chmod(path, stat.S_IMODE(mode))
            if (now.owner, now.group) != (was.owner, was.group):
                os.lchown(path, was.owner, was.group)

    @staticmethod
    def _others_mode(entry: PathEntry, found: State) -> bool:
        return not entry.writers and entry.left is not None and entry.left.mode != found.mode

    def _report_others(self, paths: list[str]) -> None:
        entries = self.journal.entries
        displaced = self.journal.displaced | {entries[p].kept: p for p in paths if entries[p].kept}
        for name, path in displaced.items():
            if os.path.lexists(self.journal.path(name)):
                target = next(_free_names(Path(self.journal.directory).parent / ORIGINALS / path.lstrip("/")))
                try:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    os.rename(self.journal.path(name), target)
                except OSError as error:
                    self.failures.append(f"{path} ({error.strerror})")
                else:
                    self.notices.append(
                        f"both the script and another process changed {path}. The other's change stays, "
                        f"and the original is now {target}"
                    )
        left = [p for p in paths if entries[p].is_changed and not entries[p].kept and os.path.lexists(p)]
        if left := sorted(left + self._strangers):
            more = f" and {len(left) - 1} more" if left[1:] else ""
            self.notices.append(
                f"{left[0]}{more} stayed, as the script's Python was not the last to write there"
            )


def _state_at(path: str) -> State | None:
    return state_of(path) if parent_is_real(path) else None


def _free_names(path: Path) -> Iterator[Path]:
    names = (path.with_name(f"{path.name}.{number}") if number else path for number in range(1 << 30))
    return (name for name in names if not os.path.lexists(name))
