"""The directory that a command writes into. Nothing in it is deleted that cinnbisect did not create."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from cinnbisect.formats.run_dir import is_run
from cinnbisect.model.errors import InputError
from cinnbisect.pipeline.ownership import checksums_of, users_files
from cinnbisect.runner.put_back import WRITTEN
from cinnbisect.runner.script_files import recover

DEFAULT_PARENT = Path("cinnbisect-runs")
OWNED = ".cinnbisect"  # lists, one a line, the entries of this directory that cinnbisect made
_CHECKSUMS = ".cinnbisect.sums"  # of the files that the user may edit, as `sha256sum` writes them
_LOCK = ".cinnbisect.lock"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # as on NFS or Lustre, when mounted without them


class OutDir:
    def __init__(self, path: Path) -> None:
        self.path = path

    def own(self, *names: str) -> Path:
        """Declare entries as ours before making them, so ``--force`` may replace them. Return the last."""
        with open(self.path / OWNED, "a", encoding="utf-8", errors="surrogateescape") as file:
            file.writelines(f"{name}\n" for name in names)
        return self.path / names[-1]

    def owned(self) -> set[str]:
        listing = self.path / OWNED
        if not listing.is_file():
            return set()
        return {WRITTEN, *listing.read_text("utf-8", "surrogateescape").splitlines()}

    def entries(self) -> list[Path]:
        return sorted(path for path in self.path.iterdir() if path.name not in (OWNED, _CHECKSUMS, _LOCK))

    def remove(self, path: Path) -> None:
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)

    def note_checksums(self, name: str) -> None:
        """Call this on an entry that the user may edit, once it is written. An edit is then never deleted."""
        kept = {file: found for file, found in self._checksums().items() if Path(file).parts[0] != name}
        lines = (f"{found}  {file}\n" for file, found in (kept | checksums_of(self.path / name)).items())
        (self.path / _CHECKSUMS).write_text("".join(lines), "utf-8", "surrogateescape")

    def _checksums(self) -> dict[str, str]:
        listing = self.path / _CHECKSUMS
        lines = listing.read_text("utf-8", "surrogateescape").splitlines() if listing.is_file() else []
        return {file: found for found, _, file in (line.partition("  ") for line in lines) if file}

    def check_replaceable(self, name: str, part: str = "") -> None:
        """Refuse if the entry, or its ``part``, holds at any depth a file that the user added or edited."""
        found = next(self._users_files(name, part), None)
        if found is not None:
            raise InputError(
                f"{self.path} holds files that cinnbisect did not write, or that were edited since, such as "
                f"{found.relative_to(self.path)}. Move them away, or write to a new directory."
            )

    def _users_files(self, name: str, part: str = "") -> Iterator[Path]:
        entry = self.path / name
        if not os.path.lexists(entry):
            return
        if name not in self.owned():
            yield entry
            return
        # A sweep's result holds other results, and each of those says itself what is ours.
        inner = [] if part or entry.is_symlink() else list(_results_in(entry))
        for result in inner:
            for path in result.entries():
                yield from result._users_files(path.name)
        sums = {file: s for file, s in self._checksums().items() if Path(file).parts[0] == name}
        yield from users_files(entry, sums, part, {result.path for result in inner})

    def renew(self, name: str) -> Path:
        """Remove what an earlier command wrote under a name, and declare it again."""
        self.check_replaceable(name)
        self.remove(self.path / name)
        return self.own(name)

    def clear(self, force: bool) -> None:
        entries = self.entries()
        for path in entries:
            self.check_replaceable(path.name)
        finished = is_run(self.path) or any(path.is_file() or any(path.glob("processes")) for path in entries)
        if entries and finished and not force:
            raise InputError(
                f"{self.path} holds an earlier result. Add --force to replace it, or choose another --out."
            )
        for path in entries:
            self.remove(path)
        for name in (OWNED, _CHECKSUMS):
            (self.path / name).unlink(missing_ok=True)


def _results_in(top: Path) -> Iterator[OutDir]:
    for directory, below, files in os.walk(top):
        if OWNED in files or _LOCK in files:
            below.clear()
            yield OutDir(Path(directory))


def new_numbered(parent: Path = DEFAULT_PARENT) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    start = max((int(path.name) for path in parent.iterdir() if path.name.isdecimal()), default=0) + 1
    for number in itertools.count(start):
        with contextlib.suppress(FileExistsError):
            (parent / str(number)).mkdir()
            return parent / str(number)
    raise AssertionError


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # the answer's reader has gone, as `head` does
        raise
    except OSError as error:
        where = error.filename or path
        raise InputError(
            f"cannot write {where}: {error.strerror}. Free some space, or choose another --out."
        ) from error


@contextlib.contextmanager
def locked(path: Path, name: str = _LOCK) -> Iterator[None]:
    lock = filelock.FileLock(path / name)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(
            f"another cinnbisect is writing to {path}. Wait for it, or choose another --out."
        ) from error
    except (NotImplementedError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
            raise
        print(f"{path} is on a file system without locks, so let nothing else write to it", file=sys.stderr)
    try:
        yield
    finally:
        (path / name).unlink(missing_ok=True)
        lock.release()


@contextlib.contextmanager
def claim(
    out: Path | None, force: bool = False, inputs: Sequence[Path] = (), keep: bool = False
) -> Iterator[OutDir]:
    """Take a directory for one command, which must not lie in its ``inputs`` or hold them.

    With ``keep``, an earlier result stays, for a command that adds to it or resumes it.
    """
    target = (out or DEFAULT_PARENT).resolve()
    for path in inputs:
        if target.is_relative_to(path.resolve()) or (
            out is not None and path.resolve().is_relative_to(target)
        ):
            raise InputError(f"the output would go into, or replace, the input {path}. Choose another --out.")
    with writing(target):
        if out is not None and out.exists() and not out.is_dir():
            raise InputError(f"--out {out} is a file. Choose a new or empty directory.")
        created = out is None or not out.exists()
        directory = OutDir(out or new_numbered())
        directory.path.mkdir(parents=True, exist_ok=True)
        try:
            with locked(directory.path):
                recover([directory.path], wait=True)
                recover(list(DEFAULT_PARENT.glob("*")))
                if not keep:
                    directory.clear(force)
                yield directory
        finally:
            if created and not any(path.is_file() or any(path.iterdir()) for path in directory.entries()):
                shutil.rmtree(directory.path, ignore_errors=True)
