"""The table of a log comparison, as CSV or XLSX.

A log has millions of rows. XlsxWriter takes them cell by cell, and even with ``constant_memory`` writes
only 6,000 a second, a tenth of what is read and judged. So it makes an empty workbook, and the rows are
streamed into its sheets, each as one formatted string.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO
from xml.sax.saxutils import escape

from cinnbisect.formats.foreign.nan_log import LogRow
from cinnbisect.model.errors import InputError
from cinnbisect.nan_logs.match_rows import Judged
from cinnbisect.nan_logs.row_rules import WRONG
from cinnbisect.report.tables import cell
from cinnbisect.report.wording import printable

_SIDE = ("line", "tensor", "dtype", "max", "min", "mean", "num_zero", "num_nan", "num_inf")
HEADER = (
    *("worker", "status", "op_type", "numel"),
    *(f"{side}_{name}" for side in ("base", "other") for name in _SIDE),
    *("max_ratio", "min_ratio", "mean_ratio"),
)
SHEET_ROWS = (1 << 20) - 1  # Excel's limit, less the header
_cached = functools.lru_cache(maxsize=1 << 17)


@_cached
def _csv_text(text: str) -> str:
    safe = cell(text)
    return '"' + safe.replace('"', '""') + '",' if re.search('[",\r\n]', safe) else f"{safe},"


@_cached
def _xlsx_text(text: str) -> str:
    """Return an inline string, which Excel never takes for a formula."""
    plain = re.sub("_(?=x[0-9a-fA-F]{4}_)", "_x005F_", printable(text))  # Excel's own escape
    return f'<c t="inlineStr"><is><t>{escape(plain)}</t></is></c>' if text else "<c/>"


def _cells(worker: str, judged: Judged, row: LogRow, text: Callable[[str], str], start: str, end: str) -> str:
    """Return a row's cells. ``text`` makes a cell of text, and a number stands between the other two."""
    (base, other, status), gap = judged, end + start
    found = f"{text(worker)}{text(status)}{text(row.header.op)}{start}{row.header.numel}{end}"
    for side in (base, other):
        if side is None:
            found += text("") * len(_SIDE)
            continue
        numbers = f"{start}{side.max_text}{gap}{side.min_text}{gap}{side.mean_text}{end}"
        if not math.isfinite(side.max + side.min + side.mean):
            values = side.max, side.min, side.mean
            numbers = "".join(f"{start}{n}{end}" if math.isfinite(n) else text(str(n)) for n in values)
        found += (
            f"{start}{side.line}{end}{text(side.header.tensor)}{text(side.header.dtype)}{numbers}"
            f"{start}{side.zero_text}{gap}{side.nan}{gap}{side.inf}{end}"
        )
    return f"{found}{start}{_ratios(base, other, gap)}{end}"


def _ratios(base: LogRow | None, other: LogRow | None, gap: str) -> str:
    """Return the three ratios, of which those that are not finite stay empty."""
    if base is None or other is None:
        return gap * 2
    if base.max and base.min and base.mean:
        high, low, mean = other.max / base.max, other.min / base.min, other.mean / base.mean
        if math.isfinite(high + low + mean):
            return f"{high:.6g}{gap}{low:.6g}{gap}{mean:.6g}"
    pairs = (base.max, other.max), (base.min, other.min), (base.mean, other.mean)
    return gap.join(f"{b / a:.6g}" if a and math.isfinite(b / a) else "" for a, b in pairs)


class CsvTable:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        file.write(",".join(HEADER) + "\r\n")

    def add(self, worker: str, judged: Judged, row: LogRow) -> None:
        self._file.write(_cells(worker, judged, row, _csv_text, "", ",")[:-1] + "\r\n")


class XlsxTable:
    """One sheet a worker, and further ones when that is full."""

    _file: TextIO

    def __init__(self, scratch: Path, files: contextlib.ExitStack) -> None:
        self._scratch, self._files = scratch, files
        self._workers, self._rows = list[str](), list[int]()  # of each sheet

    def add(self, worker: str, judged: Judged, row: LogRow) -> None:
        if not self._rows or self._rows[-1] == SHEET_ROWS or self._workers[-1] != worker:
            self._files.close()
            self._workers, self._rows = [*self._workers, worker], [*self._rows, 0]
            path = self._scratch / f"sheet{len(self._rows)}.xml"
            self._file = self._files.enter_context(path.open("w", encoding="utf-8"))
        self._rows[-1] += 1
        cells = _cells(worker, judged, row, _xlsx_text, "<c><v>", "</v></c>").replace("<v></v>", "")
        self._file.write(f'<row r="{self._rows[-1] + 1}">{cells}</row>')

    def _write_frame(self, path: Path) -> None:
        """Write the workbook with its formats and headers, but no rows."""
        import xlsxwriter

        with xlsxwriter.Workbook(str(path), {"in_memory": True}) as book:
            bold, red = book.add_format({"bold": True}), book.add_format({"bg_color": "#FFC7CE"})
            used, wrong = set(), "=OR(" + ",".join(f'$B1="{status}"' for status in WRONG) + ")"
            for number, (worker, rows) in enumerate(zip(self._workers, self._rows), 1):
                name = re.sub(r"[^\w.-]", "_", worker)[:24]  # Excel allows 31, and a number may follow
                name = f"{name} ({number})" if name.lower() in used else name
                used.add(name.lower())
                sheet, corner = book.add_worksheet(name), (rows, len(HEADER) - 1)
                sheet.write_row(0, 0, HEADER, bold)
                sheet.set_column(0, corner[1], 15)
                sheet.freeze_panes(1, 3)
                sheet.autofilter(0, 0, *corner)
                sheet.write_blank(*corner, None, bold)  # states the sheet's extent
                sheet.conditional_format(0, 0, *corner, {"type": "formula", "criteria": wrong, "format": red})

    def write(self, path: Path) -> None:
        self._files.close()
        self._write_frame(self._scratch / "frame")
        with (
            zipfile.ZipFile(self._scratch / "frame") as frame,
            zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book,
        ):
            for name in frame.namelist():
                content, rows = frame.read(name), self._scratch / name.removeprefix("xl/worksheets/")
                if not name.startswith("xl/worksheets/sheet"):
                    book.writestr(name, content)
                    continue
                with (
                    book.open(name, "w", force_zip64=rows.stat().st_size > 1 << 30) as sheet,
                    open(rows, "rb") as file,
                ):
                    sheet.write(content[: content.index(b"</row>") + len(b"</row>")])
                    shutil.copyfileobj(file, sheet, 1 << 20)
                    sheet.write(content[content.index(b"</sheetData>") :])


Table = CsvTable | XlsxTable


@contextlib.contextmanager
def open_table(path: Path) -> Iterator[Table]:
    """Write beside ``path`` and rename at the end, so that a failure leaves no partial table."""
    kind = path.suffix.lower()
    if kind not in (".csv", ".xlsx"):
        raise InputError(f"cannot tell which format {path} should have. End its name with .csv or .xlsx.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".cinnbisect-", dir=path.parent) as scratch:
            partial = Path(scratch, "table")
            if kind == ".csv":
                with open(partial, "w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
                    yield CsvTable(file)
            else:
                with contextlib.ExitStack() as files:
                    yield (table := XlsxTable(Path(scratch), files))
                    table.write(partial)
            os.replace(partial, path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another file.") from error
