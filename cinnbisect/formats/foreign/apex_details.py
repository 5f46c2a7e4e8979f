"""PaddleAPEX's ``accuracy_checking_details_*.csv``: each output's distance from a reference."""

from __future__ import annotations

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

from cinnbisect.formats import run_files
from cinnbisect.formats.foreign.apex_trace import dtype_named
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Phase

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


@dataclass
class Detail:
    dtype: str
    figures: dict[str, float]  # without those that were left blank


Details = dict[tuple[str, Phase, int], Detail]


def _text(content: bytes) -> str:
    if content[:2] in (b"\xff\xfe", b"\xfe\xff"):
        return content.decode("utf-16", "replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("gb18030", "replace")  # as Chinese Excel saves it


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
    text = _text(run_files.read_bytes(path, path.resolve().parent))
    for delimiter in ",;\t|":
        try:
            rows = [
                [cell.strip() for cell in row]
                for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
            ]
        except csv.Error as error:
            raise InputError(f"{path} is not a CSV file: {error}. {_ADVICE}") from error
        for number, row in enumerate(rows[:20]):
            if {"api name", "device dtype", *_COLUMNS} <= set(header := [cell.lower() for cell in row]):
                return [header, *rows[number + 1 :]]
    raise InputError(
        f"{path} lacks one of the columns API Name, DEVICE Dtype, {', '.join(_COLUMNS)}. {_ADVICE}"
    )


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
            raise InputError(
                f"{path} has a row that cannot be read, {row[0][:80]!r}: {cause}. {_ADVICE}"
            ) from error
        details[name[1], "backward" if name[2] == "backward" else "forward", int(name[3])] = detail
    if not details:
        raise InputError(f"{path} has no rows. {_ADVICE}")
    return details
