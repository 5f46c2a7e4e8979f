"""The table of a log comparison, as CSV or XLSX.

A log has millions of rows, and a writer that takes them cell by cell would cost several times what
reading and judging do. So each row is one formatted string here. XlsxWriter makes the workbook, and
the rows are then streamed into its sheets.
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
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO
from xml.sax.saxutils import escape

from cinnbisect.formats.foreign.nan_log import LogRow
from cinnbisect.model.errors import InputError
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
    return '"' + safe.replace('"', '""') + '"' if re.search('[",\r\n]', safe) else safe


def _is_finite(row: LogRow) -> bool:
    return math.isfinite(row.max + row.min + row.mean)


def _ratios(base: LogRow | None, other: LogRow | None, between: str) -> str:
    """Return the three ratios, of which those that are not finite stay empty."""
    if base is None or other is None:
        return between * 2
    if base.max and base.min and base.mean:
        high, low, mean = other.max / base.max, other.min / base.min, other.mean / base.mean
        if math.isfinite(high + low + mean):
            return f"{high:.6g}{between}{low:.6g}{between}{mean:.6g}"
    pairs = (base.max, other.max), (base.min, other.min), (base.mean, other.mean)
    return between.join(f"{b / a:.6g}" if a and math.isfinite(b / a) else "" for a, b in pairs)


class CsvTable:
    def __init__(self, file: TextIO) -> None:
        self._file, self._worker = file, ""
        file.write(",".join(HEADER) + "\r\n")

    def start(self, worker: str) -> None:
        self._worker = _csv_text(worker)

    @staticmethod
    def _side(row: LogRow | None) -> str:
        if row is None:
            return "," * (len(_SIDE) - 1)
        high, low, mean, header = row.max_text, row.min_text, row.mean_text, row.header
        if not _is_finite(row):
            high, low, mean = map(cell, (row.max, row.min, row.mean))
        counts = f"{row.nan},{row.inf}" if row.nan or row.inf else "0,0"
        tensor, dtype = _csv_text(header.tensor), _csv_text(header.dtype)
        return f"{row.line},{tensor},{dtype},{high},{low},{mean},{row.zero_text},{counts}"

    def add(self, base: LogRow | None, other: LogRow | None, status: str, either: LogRow) -> None:
        self._file.write(
            f"{self._worker},{status},{_csv_text(either.header.op)},{either.header.numel},"
            f"{self._side(base)},{self._side(other)},{_ratios(base, other, ',')}\r\n"
        )


@_cached
def _text(text: str) -> str:
    """Return a text cell. It is an inline string, which Excel never takes for a formula."""
    plain = re.sub("[\ufffe\uffff]", "\ufffd", printable(text))
    plain = re.sub("_(?=x[0-9a-fA-F]{4}_)", "_x005F_", plain)  # Excel's own escape
    return f'<c t="inlineStr"><is><t>{escape(plain)}</t></is></c>' if text else "<c/>"


def _number(text: str) -> str:
    return f"<c><v>{text}</v></c>" if text else "<c/>"


class XlsxTable:
    """One sheet a worker, and further ones when that is full."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._worker = scratch, ""
        self._sheets: list[tuple[str, int]] = []
        self._file: TextIO | None = None
        self._rows = 0

    def start(self, worker: str) -> None:
        self.close()
        self._worker, self._rows = worker, 0
        self._file = open(self._scratch / f"sheet{len(self._sheets) + 1}.xml", "w", encoding="utf-8")  # noqa: SIM115

    def close(self) -> None:
        if self._file is not None:
            self._sheets.append((self._worker, self._rows))
            self._file.close()
            self._file = None

    @staticmethod
    def _side(row: LogRow | None) -> str:
        if row is None:
            return "<c/>" * len(_SIDE)
        if _is_finite(row):
            numbers = f"<c><v>{row.max_text}</v></c><c><v>{row.min_text}</v></c><c><v>{row.mean_text}</v></c>"
        else:
            numbers = "".join(
                (_number if math.isfinite(n) else _text)(str(n)) for n in (row.max, row.min, row.mean)
            )
        return (
            f"<c><v>{row.line}</v></c>{_text(row.header.tensor)}{_text(row.header.dtype)}{numbers}"
            f"{_number(row.zero_text)}<c><v>{row.nan}</v></c><c><v>{row.inf}</v></c>"
        )

    def add(self, base: LogRow | None, other: LogRow | None, status: str, either: LogRow) -> None:
        if self._rows == SHEET_ROWS:
            self.start(self._worker)
        self._rows += 1
        ratios = f"<c><v>{_ratios(base, other, '</v></c><c><v>')}</v></c>".replace("<c><v></v></c>", "<c/>")
        assert self._file is not None
        self._file.write(
            f'<row r="{self._rows + 1}">{_text(self._worker)}{_text(status)}{_text(either.header.op)}'
            f"<c><v>{either.header.numel}</v></c>{self._side(base)}{self._side(other)}{ratios}</row>"
        )

    def _write_frame(self, path: Path) -> None:
        """Write the workbook with its formats and headers, but no rows."""
        import xlsxwriter

        with xlsxwriter.Workbook(str(path), {"in_memory": True}) as book:
            bold, red = book.add_format({"bold": True}), book.add_format({"bg_color": "#FFC7CE"})
            used: set[str] = set()
            for number, (worker, rows) in enumerate(self._sheets, 1):
                name = re.sub(r"[^\w.-]", "_", worker)[:24]  # Excel allows 31, and a number may follow
                name = f"{name} ({number})" if name.lower() in used else name
                used.add(name.lower())
                sheet, corner = book.add_worksheet(name), (rows, len(HEADER) - 1)
                sheet.write_row(0, 0, HEADER, bold)
                sheet.set_column(0, corner[1], 15)
                sheet.freeze_panes(1, 3)
                sheet.autofilter(0, 0, *corner)
                sheet.write_blank(*corner, None, bold) if rows else None  # states the sheet's extent
                wrong = ",".join(f'$B1="{status}"' for status in WRONG)
                sheet.conditional_format(
                    0, 0, *corner, {"type": "formula", "criteria": f"=OR({wrong})", "format": red}
                )

    def write(self, path: Path) -> None:
        self.close()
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
                with contextlib.closing(XlsxTable(Path(scratch))) as table:
                    yield table
                    table.write(partial)
            os.replace(partial, path)
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror}. Free some space, or choose another file."
        ) from error
