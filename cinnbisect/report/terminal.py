"""The answer on one screen."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from cinnbisect.model.result import Result
from cinnbisect.report import answer, wording

MORE_FINDINGS = 5
LABEL_WIDTH = 8
MIN_ROOM = 20  # columns beside a label; with fewer, the text goes below it
MAX_COLUMN = 40  # a longer cell pushes its own row along, and not the whole table
_COLOURS = {"match": "green", "mismatch": "red", "crash": "red", "inconclusive": "yellow"}
_PLAIN_SIGNS = str.maketrans({"→": "->", "·": "|", "…": "...", "∞": "inf", "×": "x"})


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit with status 1, which a caller takes for a mismatch."""
        raise BrokenPipeError


class Screen:
    """Prints text as text. It wraps only on a terminal, so that a pipe gets whole lines."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream or sys.stdout
        self._console = _Console(file=self._stream, highlight=False, force_jupyter=False)

    def _plain(self, text: str) -> str:
        text = wording.printable(text)
        encoding = self._console.encoding
        if not encoding.startswith("utf"):
            text = text.translate(_PLAIN_SIGNS).encode(encoding, "backslashreplace").decode(encoding)
        return text

    def _text(self, text: str, style: str = "") -> Text:
        return Text(self._plain(text), style)

    def line(self, text: str = "", style: str = "") -> None:
        self._console.print(self._text(text, style), soft_wrap=True)

    def labelled(self, label: str, text: str, style: str = "") -> None:
        """Print text behind a label, with any further lines indented to match."""
        if self._console.is_terminal and self._console.width - len(label) < MIN_ROOM and label.strip():
            self.line(label.rstrip(), style)
            label = " " * (len(label) - len(label.lstrip()) + 2)
        body, room = self._text(text), max(self._console.width - len(label), 1)
        lines = body.wrap(self._console, room) if self._console.is_terminal else body.split()
        for number, line in enumerate(lines):
            line.rstrip()
            lead = self._text(label, style) if number == 0 else Text(" " * len(label))
            self._console.print(Text.assemble(lead, line), soft_wrap=True)

    def rows(self, rows: Iterable[tuple[str, wording.Text]]) -> None:
        rows = list(rows)
        width = max([LABEL_WIDTH, *(len(label) for label, _ in rows if len(label) < MIN_ROOM)])
        labelled = any(label for label, _ in rows)
        for label, text in rows:
            self.labelled(f"  {label:<{width}} " if labelled else "  ", wording.plain(text), "dim")

    def table(self, header: Sequence[str], rows: Iterable[tuple[Sequence[str], str]]) -> None:
        """Print cells in columns, each row in its style. A terminal cuts a row at its edge."""
        lines = [([self._cell(cell) for cell in cells], style) for cells, style in [(header, "dim"), *rows]]
        columns = zip(*(cells for cells, _ in lines))
        widths = [min(max(map(cell_len, column)), MAX_COLUMN) for column in columns]
        for cells, style in lines:
            padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths) if width)
            self.clipped("  ".join(padded).rstrip(), style)

    def clipped(self, text: str, style: str = "") -> None:
        """Print one line of a listing, which would be unreadable if it wrapped."""
        text = self._cell(text)
        if not self._console.is_terminal:
            self._stream.write(f"{text}\n")
            return
        if cell_len(text) > self._console.width:
            dots = self._plain("…")
            text = set_cell_size(text, max(self._console.width - len(dots), 0)) + dots
        self.line(text, style)

    def _cell(self, text: str) -> str:
        return self._plain(text).replace("\n", "\\n").replace("\t", " ")


def print_verdict(screen: Screen, result: Result) -> None:
    screen.labelled(
        f"{result.verdict.upper()}  ", answer.headline(result), f"bold {_COLOURS[result.verdict]}"
    )


def print_result(result: Result, stream: TextIO | None = None, rows: Iterable[tuple[str, str]] = ()) -> None:
    """``rows`` are a job's own labelled lines, which follow the findings."""
    screen = Screen(stream)
    print_verdict(screen, result)
    if result.other.compiler:
        screen.labelled("Compiler: ", result.other.compiler, "dim")
    for part in answer.parts(result, list(rows), MORE_FINDINGS):
        screen.line()
        if part.label or part.text:
            screen.labelled(part.label, wording.plain(part.text), "bold")
        screen.rows(part.rows)
        if part.table:
            header, *body = ([f"  {cells[0]}", *cells[1:]] for cells in part.table)
            screen.table(header, ((cells, "") for cells in body))
    _print_log(screen, result)
    if notices := answer.notices(result):
        screen.line()
        for notice in notices:
            screen.labelled("Note: ", notice, "yellow")
    if result.next_commands:
        screen.line()
        for number, command in enumerate(result.next_commands):
            screen.line(f"{'Next:' if number == 0 else '     '} {command}")


def _print_log(screen: Screen, result: Result) -> None:
    info = answer.failed_run(result)
    # The log adds nothing to a crash whose error or kernel is shown above. The page has it anyway.
    if info and info.log_tail and not (result.verdict == "crash" and (info.error or info.failed_kernel)):
        screen.line()
        screen.labelled("", f"The end of its log, in {info.path}:")
        for line in info.log_tail.splitlines():
            screen.line(f"  {line}")
