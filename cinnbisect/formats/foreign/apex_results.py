"""PaddleAPEX's results: pickled outputs, logs of time and memory, and tables of each output's errors."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cinnbisect.formats import run_files
from cinnbisect.formats.api_trace import Outcome, Replay, ReplayedCall, ReplayFile
from cinnbisect.formats.foreign import safe_pickle
from cinnbisect.formats.foreign.apex_trace import dtype_named
from cinnbisect.formats.run_files import damaged
from cinnbisect.formats.text_file import decode
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Phase
from cinnbisect.model.tensor import DTYPES, Array, ArrayTensor, Tensor

_FOLDERS: dict[Phase, str] = {"forward": "output", "backward": "output_backward"}
_TIMES, _MEMORY = "profile_analyze.log", "memory_analyze.log"
_CALL = re.compile(r"(\w+(?:\.\w+)+?)[*_]([0-9]{1,12})")  # a copy made on Windows has `_`
_COLUMNS = {
    "小值域错误占比": "small_error_rate",
    "均方根误差": "rmse",
    "相对误差最大值": "max_rel_error",
    "相对误差平均值": "mean_rel_error",
    "误差均衡性": "balance",
    "二进制一致错误率": "unequal",
}
_OUTPUT = re.compile(r"(.+\*[0-9]+)\.(forward|backward)\.output\.([0-9]{1,9})")
_ADVICE = "Give an accuracy_checking_details file as PaddleAPEX wrote it."


def _outputs_in(path: Path, phase: Phase) -> dict[str, Path]:
    found = ((_CALL.fullmatch(file.name), file) for file in (path / _FOLDERS[phase]).glob("*"))
    return {f"{name[1]}*{name[2]}": file for name, file in found if name and file.is_file()}


def is_results(path: Path) -> bool:
    return bool(_outputs_in(path, "forward")) or any((path / name).is_file() for name in (_TIMES, _MEMORY))


def _figures(path: Path, root: Path) -> Iterator[tuple[str, Phase, float]]:
    """Each line starts with a call's name and ends with a number, which is -1 where that failed."""
    text = decode(run_files.read_bytes(path, root), path) if path.is_file() else ""
    for number, line in enumerate(text.splitlines(), 1):
        words = line.split()
        call = re.fullmatch(r"([\w.]+\*[0-9]+)(?:\.(forward|backward))?:?", words[0]) if words else None
        if call is None:
            continue
        try:
            figure = float(words[-1])
        except ValueError as error:
            raise damaged(path, f"line {number} does not end in a number") from error
        if 0 <= figure < math.inf:
            yield call[1], "backward" if call[2] == "backward" else "forward", figure


def _arrays(value: Any) -> Iterator[Array]:
    """A tensor is saved as its name and its array."""
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _arrays(item)


def _load(file: Path) -> list[Tensor] | None:
    content = safe_pickle.load(file)
    if not (isinstance(content, list) and len(content) == 2 and isinstance(content[0], bool)):
        content = [False, content]  # early releases saved the result alone
    was_bfloat16, result = content
    tensors: list[Tensor] = []
    for array in _arrays(result):
        if array.dtype.name == "uint16":
            array = array.view(DTYPES["bfloat16"])
        elif was_bfloat16 and array.dtype.name == "float32":
            # One flag covers all outputs. An output that bfloat16 cannot hold exactly was float32 all along.
            narrow = array.astype(DTYPES["bfloat16"])
            array = narrow if np.array_equal(narrow.astype(np.float32), array, equal_nan=True) else array
        tensors.append(ArrayTensor(array))
    return None if result is None else tensors


def read_results(path: Path) -> Replay:
    files = {phase: _outputs_in(path, phase) for phase in _FOLDERS}
    calls: dict[str, ReplayedCall] = {}

    def outcome(name: str, phase: Phase) -> Outcome:
        api = name.partition("*")[0]
        call = calls.setdefault(name, ReplayedCall(api, name, random="dropout" in api))
        if name in files[phase]:
            return call.outcomes.setdefault(phase, Outcome("ran"))
        return call.outcomes.setdefault(phase, Outcome("skipped", "PaddleAPEX saved no output"))

    for name, phase, microseconds in _figures(path / _TIMES, path):
        outcome(name, phase).microseconds = microseconds
    for name, phase, size in _figures(path / _MEMORY, path):
        outcome(name, phase).peak_bytes = int(size)
    for phase, found in files.items():
        for name in sorted(found, key=lambda name: (name.partition("*")[0], int(name.partition("*")[2]))):
            outcome(name, phase)

    def outputs(call: ReplayedCall, phase: Phase) -> list[Tensor] | None:
        return _load(run_files.inside(files[phase][call.name], path))

    dtype = dtype_named(path.resolve().name)
    content = ReplayFile(dtype if dtype in DTYPES else "recorded", "", "", list(calls.values()))
    return Replay(path, content, outputs)


@dataclass
class Detail:
    dtype: str
    figures: dict[str, float]  # without those that were left blank


Details = dict[tuple[str, Phase, int], Detail]


def is_details(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with open(path, "rb") as file:
            return b"bench dtype" in file.read(4096).replace(b"\0", b"").lower()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check its permissions.") from error


def _rows(path: Path) -> list[list[str]]:
    """Return the header, in lower case, and the rows below it."""
    text = decode(run_files.read_bytes(path, path.resolve().parent), path)
    for delimiter in ",;\t|":
        try:
            lines = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
            rows = [[cell.strip() for cell in row] for row in lines]
        except csv.Error as error:
            raise InputError(f"{path} is not a CSV file: {error}. {_ADVICE}") from error
        for number, row in enumerate(rows[:20]):
            if {"api name", "device dtype", *_COLUMNS} <= set(header := [cell.lower() for cell in row]):
                return [header, *rows[number + 1 :]]
    columns = ", ".join(["API Name", "DEVICE Dtype", *_COLUMNS])
    raise InputError(f"{path} lacks one of the columns {columns}. {_ADVICE}")


def read_details(path: Path) -> Details:
    header, *rows = _rows(path)
    details: Details = {}
    for row in filter(any, rows):
        cells = dict(zip(header, row))
        name = _OUTPUT.fullmatch(cells.get("api name", ""))
        try:
            if name is None:
                raise ValueError("it names no output")
            figures = {ours: float(cells[theirs]) for theirs, ours in _COLUMNS.items() if cells[theirs]}
            detail = Detail(dtype_named(cells["device dtype"]), figures)
        except (ValueError, KeyError) as error:
            cause = "it is cut short" if isinstance(error, KeyError) else error
            raise InputError(f"{path} has the unreadable row {row[0][:80]!r}: {cause}. {_ADVICE}") from error
        details[name[1], "backward" if name[2] == "backward" else "forward", int(name[3])] = detail
    if not details:
        raise InputError(f"{path} has no rows. {_ADVICE}")
    return details
