"""``cinnbisect show`` on a NaN/Inf log: where the first NaN appears, with nothing to compare it with."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from cinnbisect.formats.foreign import nan_log
from cinnbisect.formats.foreign.nan_log import LogRow
from cinnbisect.formats.foreign.nan_log_ranks import RankLog, open_ranks
from cinnbisect.formats.report_file import REPORT
from cinnbisect.formats.run_dir import is_run
from cinnbisect.nan_logs.compare_worker import nonfinite_counts
from cinnbisect.nan_logs.steps import StepCounter
from cinnbisect.report import wording
from cinnbisect.report.terminal import Screen

ROWS_BEFORE = 4  # an op's inputs are mostly among the last few results, and these still fit one screen


@dataclass
class _FirstRow:
    """A rank's first row with a NaN, or its first with an infinity."""

    owner: RankLog
    row: LogRow
    step: int
    index: int  # among the rank's rows
    before: list[LogRow]

    def order(self) -> tuple[int, int, int]:
        """Ranks run the same ops in step, while a launcher may print their lines in any order."""
        return self.step, self.index, self.row.line


@dataclass
class _LogSummary:
    rows: int = 0
    nans: list[_FirstRow] = field(default_factory=list)  # one for each rank that has any
    infinities: list[_FirstRow] = field(default_factory=list)

    def read(self, owner: RankLog) -> None:
        steps, recent = StepCounter(), deque[LogRow](maxlen=ROWS_BEFORE)
        for index, row in enumerate(owner.log):
            steps.advance(row)
            for count, found in ((row.nan, self.nans), (row.inf, self.infinities)):
                if count and not (found and found[-1].owner is owner):
                    found.append(_FirstRow(owner, row, steps.step_of(row), index, list(recent)))
            recent.append(row)
            self.rows += 1


def recognises(path: Path) -> bool:
    if path.is_dir():
        return nan_log.is_log(path) and not (is_run(path) or (path / REPORT).exists())
    return path.is_file() and path.name not in (REPORT, "report.html") and nan_log.has_mark(path)


def show_log(path: Path) -> None:
    summary, screen = _LogSummary(), Screen()
    with open_ranks(nan_log.workers(path)) as ranks:
        for owner in ranks:
            summary.read(owner)
    several = len(ranks) > 1
    counted = [wording.counted("rank", [owner.rank for owner in ranks])] * several
    screen.labelled(
        "NAN LOG  ", " · ".join([str(path), *counted, wording.plural(summary.rows, "row")]), "bold"
    )
    screen.line()
    nans, infinities = (sorted(found, key=_FirstRow.order) for found in (summary.nans, summary.infinities))
    if nans:
        _print_first(screen, "NaN", nans, several)
    else:
        screen.line("No row has a NaN." if infinities else "No row has a NaN or an Inf.")
    if infinities and (not nans or infinities[0].order() < nans[0].order()):
        screen.line()
        _print_first(screen, "Inf", infinities, several, context=not nans)
    for log in [owner.log for owner in ranks if owner.log.damaged][:1]:
        screen.line()
        screen.labelled("Note: ", log.describe_damage(), "yellow")


def _print_first(
    screen: Screen, what: str, found: list[_FirstRow], several: bool, context: bool = True
) -> None:
    first, *later = found
    owner, row, header = first.owner, first.row, first.row.header
    rank = f"rank {owner.rank}, " if several or owner.merged else ""
    # Below level 3 Paddle leaves out the finite rows, and with them the optimizer's.
    has_steps = any(not (earlier.nan or earlier.inf) for earlier in first.before)
    when = f"{rank}{f'step {first.step}, ' * has_steps}{'backward' if header.gradient else 'forward'}"
    screen.labelled(f"First {what}: ", f"{header.op} ({when})", "bold")
    rows = [
        ("source", f"{owner.log.path.name}:{row.line}"),
        ("from", owner.origin),
        ("tensor", header.name),
        (
            "output",
            f"{nonfinite_counts(row)} among {wording.plural(header.numel, f'{header.dtype} element')}",
        ),
        ("before", "\n".join(map(_numbers, first.before)) if context else ""),
        ("also on", wording.counted("rank", sorted(other.owner.rank for other in later)) if later else ""),
    ]
    screen.rows((label, text) for label, text in rows if text)


def _numbers(row: LogRow) -> str:
    counts = f", {nonfinite_counts(row)}" if row.nan or row.inf else ""
    return f"line {row.line}: {row.header.op}, min {row.min:.4g}, max {row.max:.4g}{counts}"
