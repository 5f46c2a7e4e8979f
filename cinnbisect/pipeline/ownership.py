"""Tell the files that cinnbisect wrote from the user's, inside the directories that it made.

Most are known by their names. Those that users are invited to edit, such as a reproducer, are known
by checksums, which are noted as they are written.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

_PROCESS = r"processes/rank-\d+\.\d+/"
# By the path inside a run, a replay or a model's directory. A new kind of file needs a line here, or
# `--force` will refuse to replace its result.
_NAMES = re.compile(
    "|".join(
        (
            r"run\.json|(launch|log|kernels)(-[\w.-]+)?\.(json|txt|cu)",
            _PROCESS + r"(process|watch|cure|(call|function)-\d+|program-\d+(\.pir)?)\.json",
            _PROCESS + r"program-\d+\.(forward|backward)\.cinn\.txt",
            r"predictors/[\d.]+/(predictor\.json|model\.(json|pdiparams)|(in|out)puts-\d+\.bin)",
            r"tensors/[0-9a-f]{32}",
            r"(replay|calls)\.json",
            r"(plan|program|numbers)\.json|feeds\.bin|inputs\.npz",
            r"(.*/)?\.[^/]*\.partial",  # left by a process that was killed as it wrote
        )
    )
)
_REPRODUCER = re.compile(r"repro\.py|report\.md|inputs-\d+\.npz|(inputs|program)\.json|compiler/.*\.py")
_BYTECODE = re.compile(r"(.*/)?__pycache__/[^/]*\.pyc")  # Python makes it again


def files_in(entry: Path) -> Iterator[Path]:
    """Yield the files and links at any depth, or the entry itself if it is one. Links are not followed."""
    if entry.is_dir() and not entry.is_symlink():
        for child in sorted(entry.iterdir()):
            yield from files_in(child)
    elif os.path.lexists(entry):
        yield entry


def checksums_of(entry: Path) -> dict[str, str]:
    return {str(file.relative_to(entry.parent)): _checksum(file) for file in files_in(entry)}


def _checksum(file: Path) -> str:
    total = hashlib.sha256()
    with open(file, "rb") as stream:
        while block := stream.read(1 << 20):
            total.update(block)
    return total.hexdigest()


def users_files(
    entry: Path, checksums: Mapping[str, str], listed_at: float, part: str = ""
) -> Iterator[Path]:
    """Yield what the user added or edited in an entry that cinnbisect made, or in a ``part`` of it.

    ``checksums`` is empty if none were noted. ``listed_at`` is when the result's last entry was declared.
    """
    files = [file for file in files_in(entry / part) if not _BYTECODE.fullmatch(str(file))]
    yield from (file for file in files if file.is_symlink() or not file.is_file())
    files = [file for file in files if file.is_file() and not file.is_symlink()]
    if checksums:
        yield from (f for f in files if checksums.get(str(f.relative_to(entry.parent))) != _checksum(f))
    elif entry.name == "repro" and not _is_run(entry):
        yield from _edits_without_checksums(entry, files, listed_at)
    else:
        # `record` and `ops trace` write straight into --out, so the entry may be a part of a run itself.
        top = (
            entry.parent
            if entry.name in ("processes", "tensors", "predictors") and not _is_run(entry)
            else entry
        )
        yield from (f for f in files if f != entry and not _NAMES.fullmatch(str(f.relative_to(top))))


def _is_run(entry: Path) -> bool:
    return (entry / "run.json").exists()


def _edits_without_checksums(entry: Path, files: list[Path], listed_at: float) -> Iterator[Path]:
    """Release 0.1.0 noted none. It declared a reproducer once that was whole, so a later file is an edit."""
    # A copy of the result has new times in any order, but they lie close together.
    written = max(listed_at, min((file.stat().st_mtime + 1 for file in files), default=0))
    for file in files:
        if file.stat().st_mtime > written or not _REPRODUCER.fullmatch(str(file.relative_to(entry))):
            yield file
