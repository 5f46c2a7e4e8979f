"""Tables as CSV files that a spreadsheet opens correctly."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

# Spreadsheets skip leading blanks before they look for a formula's first sign.
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def cell(value: object) -> str:
    """Return a value as the text of its cell, before CSV's own quoting."""
    text = "" if value is None else str(value).replace("\0", "\\0")
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write the rows one at a time, as UTF-8 with the BOM that Excel needs to recognise it.

    Text that would be taken for a formula gets a leading apostrophe, as does ``-inf``. Numbers stay
    numbers, and ``None`` is an empty cell.
    """
    with open(path, "w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(cell, header))
        writer.writerows(map(cell, row) for row in rows)
