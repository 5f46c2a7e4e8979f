"""``cinnbisect show`` on a NaN/Inf log: where the first NaN appears, with nothing to compare it with."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from pathlib import Path

from cinnbisect.formats.foreign import nan_log
from cinnbisect.formats.foreign.nan_log import LogRow, StepCounter
from cinnbisect.formats.foreign.nan_log_ranks import RankLog, open_ranks
from cinnbisect.formats.report_file import REPORT
from cinnbisect.formats.run_dir import is_run
from cinnbisect.nan_logs.compare_worker import ROWS_BEFORE
from cinnbisect.report import wording
from cinnbisect.report.terminal import Screen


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


def recognises(path: Path) -> bool:
    if path.is_dir():
        return nan_log.is_log(path) and not (is_run(path) or (path / REPORT).exists())
    return path.is_file() and path.name not in (REPORT, "report.html") and nan_log.has_mark(path)


def _search(owner: RankLog, nans: list[_FirstRow], infinities: list[_FirstRow]) -> int:
    """Add a rank's first row of each kind to its list, and return the number of rows."""
    steps, recent, count = StepCounter(), deque[LogRow](maxlen=ROWS_BEFORE), 0
    for count, row in enumerate(owner.log, 1):
        steps.advance(row)
        for elements, found in ((row.nan, nans), (row.inf, infinities)):
            if elements and not (found and found[-1].owner is owner):
                found.append(_FirstRow(owner, row, steps.step_of(row), count, list(recent)))
        recent.append(row)
    return count


def show_log(path: Path) -> None:
    screen, nans, infinities = Screen(), list[_FirstRow](), list[_FirstRow]()
    with open_ranks(nan_log.workers(path)) as ranks:
        rows = sum(_search(owner, nans, infinities) for owner in ranks)
    several = len(ranks) > 1
    counted = [wording.counted("rank", [owner.rank for owner in ranks])] * several
    screen.labelled("NAN LOG  ", " · ".join([str(path), *counted, wording.plural(rows, "row")]), "bold")
    screen.line()
    nans, infinities = (sorted(found, key=_FirstRow.order) for found in (nans, infinities))
    if nans:
        _print_first(screen, "NaN", nans, several, context=True)
    else:
        screen.line("No row has a NaN." if infinities else "No row has a NaN or an Inf.")
    if infinities and (not nans or infinities[0].order() < nans[0].order()):
        screen.line()
        _print_first(screen, "Inf", infinities, several, context=not nans)
    for log in [owner.log for owner in ranks if owner.log.damaged][:1]:
        screen.line()
        screen.labelled("Note: ", log.describe_damage(), "yellow")


def _print_first(screen: Screen, what: str, found: list[_FirstRow], several: bool, context: bool) -> None:
    first, *later = found
    owner, row, header = first.owner, first.row, first.row.header
    rank = f"rank {owner.rank}, " if several or owner.merged else ""
    # Below level 3 Paddle leaves out the finite rows, and with them the optimizer's.
    has_steps = any(not (earlier.nan or earlier.inf) for earlier in first.before)
    when = f"{rank}{f'step {first.step}, ' * has_steps}{'backward' if header.gradient else 'forward'}"
    screen.labelled(f"First {what}: ", f"{header.op} ({when})", "bold")
    before = (f"line {found.line}: {found.header.op}, {found.numbers}" for found in first.before)
    rows = [
        ("source", f"{owner.log.path.name}:{row.line}"),
        ("from", owner.origin),
        ("tensor", header.name),
        ("output", f"{row.nonfinite} among {wording.plural(header.numel, f'{header.dtype} element')}"),
        ("before", "\n".join(before) if context else ""),
        ("also on", wording.counted("rank", sorted(other.owner.rank for other in later)) if later else ""),
    ]
    screen.rows((label, text) for label, text in rows if text)
