"""Tell the files that cinnbisect wrote from the user's, inside the directories that it made.

Most are known by their names. Those that users are invited to edit, such as a reproducer, are known
by checksums, which are noted as they are written.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Container, Iterator, Mapping
from pathlib import Path

from cinnbisect.runner.put_back import WRITTEN, WRITTEN_LIST

_PROCESS = r"processes/rank-\d+\.\d+/"
# By the path inside a run, a replay or a model's directory. A new kind of file needs a line here, or
# `--force` will refuse to replace its result.
_NAMES = re.compile(
    "|".join(
        (
            r"run\.json|(launch|log|kernels)(-[\w.-]+)?\.(json|txt|cu)",
            _PROCESS + r"(process|(eager-)?watch|cure|(call|function)-\d+|program-\d+(\.pir)?)\.json",
            _PROCESS + r"program-\d+\.(forward|backward)\.cinn\.txt",
            r"predictors/[\d.]+/(predictor\.json|model\.(json|pdmodel|pdiparams)|(in|out)puts-\d+\.bin)",
            r"tensors/[0-9a-f]{32}",
            r"(replay|calls)\.json",
            r"(plan|program|numbers)\.json|feeds\.bin|inputs\.npz",
            r"(.*/)?\.[^/]*\.partial",  # left by a process that was killed as it wrote
        )
    )
)
_BYTECODE = re.compile(r"(.*/)?__pycache__/[^/]*\.pyc")  # Python makes it again


def files_in(entry: Path, skip: Container[Path] = ()) -> Iterator[Path]:
    """Yield the files and links at any depth, or the entry itself if it is one. Links are not followed."""
    if entry.is_dir() and not entry.is_symlink():
        for child in () if entry in skip else sorted(entry.iterdir()):
            yield from files_in(child, skip)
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
    entry: Path, checksums: Mapping[str, str], part: str = "", skip: Container[Path] = ()
) -> Iterator[Path]:
    """Yield what the user added or edited in an entry that cinnbisect made, or in a ``part`` of it.

    ``checksums`` is empty if none were noted. The directories in ``skip`` are not entered.
    """
    # `record` and `ops trace` write straight into --out, so the entry may be a part of a run itself.
    is_part = entry.name in ("processes", "tensors", "predictors", WRITTEN) and not _is_run(entry)
    top = entry.parent if is_part else entry
    written = _written_by_the_script(top / WRITTEN)
    for file in files_in(entry / part, skip):
        if file.is_symlink() or not file.is_file():
            is_ours = False
        elif checksums:
            is_ours = checksums.get(str(file.relative_to(entry.parent))) == _checksum(file)
        else:
            is_ours = file == entry or file in written or bool(_NAMES.fullmatch(str(file.relative_to(top))))
        if not is_ours and not _BYTECODE.fullmatch(str(file)):
            yield file


def _is_run(entry: Path) -> bool:
    return (entry / "run.json").exists()


def _written_by_the_script(directory: Path) -> set[Path]:
    files = {directory / WRITTEN_LIST}
    with contextlib.suppress(OSError, ValueError):  # what the list does not name then counts as the user's
        for line in (directory / WRITTEN_LIST).read_bytes().splitlines():
            files.add(directory / str(json.loads(line)).lstrip("/"))
    return files
