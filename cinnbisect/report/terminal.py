"""The answer on one screen."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TextIO

from rich.console import Console
from rich.text import Text

from cinnbisect.model.result import Result
from cinnbisect.report import words

MORE_FINDINGS = 5
_COLOURS = {"match": "green", "mismatch": "red", "crash": "red", "inconclusive": "yellow"}
_PLAIN_SIGNS = str.maketrans({"→": "->", "·": "|", "…": "..."})


class Screen:
    """Prints text as text. It wraps only on a terminal, so that a pipe gets whole lines."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream or sys.stdout
        self._console = Console(file=self._stream, highlight=False)

    def _text(self, text: str, style: str = "") -> Text:
        text = words.printable(text)
        encoding = self._console.encoding
        if not encoding.startswith("utf"):
            text = text.translate(_PLAIN_SIGNS).encode(encoding, "backslashreplace").decode(encoding)
        return Text(text, style)

    def line(self, text: str = "", style: str = "") -> None:
        self._console.print(self._text(text, style), soft_wrap=True)

    def labelled(self, label: str, text: str, style: str = "") -> None:
        """Print text behind a label, with any further lines indented to match."""
        body, room = self._text(text), self._console.width - len(label)
        lines = body.wrap(self._console, room) if self._console.is_terminal and room >= 20 else body.split()
        for number, line in enumerate(lines):
            line.rstrip()
            lead = self._text(label, style) if number == 0 else Text(" " * len(label))
            self._console.print(Text.assemble(lead, line), soft_wrap=True)

    def rows(self, rows: Iterable[tuple[str, str]]) -> None:
        for label, text in rows:
            self.labelled(f"  {label:<8} ", text, "dim")


def print_result(result: Result, stream: TextIO | None = None, rows: Iterable[tuple[str, str]] = ()) -> None:
    """``rows`` are a job's own labelled lines, which follow the findings."""
    screen = Screen(stream)
    screen.labelled(f"{result.verdict.upper()}  ", words.headline(result), f"bold {_COLOURS[result.verdict]}")
    if result.other.compiler:
        screen.labelled("Compiler: ", result.other.compiler, "dim")
    if sentence := words.explanation(result):
        screen.line()
        screen.labelled("", sentence)
    _print_log(screen, result)
    _print_findings(screen, result)
    if rows := list(rows):
        screen.line()
        screen.rows(rows)
    if notices := words.notices(result):
        screen.line()
        for notice in notices:
            screen.labelled("Note: ", notice, "yellow")
    if result.next_commands:
        screen.line()
        for number, command in enumerate(result.next_commands):
            screen.line(f"{'Next:' if number == 0 else '     '} {command}")


def _print_log(screen: Screen, result: Result) -> None:
    info = result.base if result.base.log_tail else result.other
    if info.log_tail and result.verdict in ("crash", "inconclusive"):
        screen.line(f"The end of its log, in {info.path}:", "dim")
        for line in info.log_tail.splitlines():
            screen.line(f"  {line}")


def _print_findings(screen: Screen, result: Result) -> None:
    if not result.findings:
        return
    first, *rest = result.findings
    screen.line()
    screen.labelled("First wrong group: ", f"{first.group} ({words.when(first, result)})", "bold")
    screen.rows(words.finding_rows(first))
    if rest:
        screen.line()
        screen.line("Also wrong:", "bold")
        for finding in rest[:MORE_FINDINGS]:
            screen.labelled("  ", words.finding_line(finding, result))
        if len(rest) > MORE_FINDINGS:
            screen.line(f"  and {len(rest) - MORE_FINDINGS} more, in report.json")
