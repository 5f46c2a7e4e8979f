"""``cinnbisect show`` on a NaN/Inf log: where the first NaN appears, with nothing to compare it with."""

from __future__ import annotations

from pathlib import Path

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.formats.foreign import nan_log
from cinnbisect.formats.foreign.nan_log_ranks import open_ranks
from cinnbisect.formats.report_file import REPORT
from cinnbisect.formats.run_dir import is_run
from cinnbisect.nan_logs.compare_worker import WorkerComparison, WrongRow
from cinnbisect.nan_logs.row_rules import NAN, OVERFLOW, RowRules
from cinnbisect.report import wording
from cinnbisect.report.terminal import Screen

FirstRows = list[tuple[WorkerComparison, WrongRow]]  # of each rank that has one, the earliest first


def recognises(path: Path) -> bool:
    if path.is_dir():
        return nan_log.is_log(path) and not (is_run(path) or (path / REPORT).exists())
    return path.is_file() and path.name not in (REPORT, "report.html") and nan_log.has_mark(path)


def show_log(path: Path) -> None:
    """Against no base at all, only the rows with a NaN or an infinity are wrong."""
    with open_ranks(nan_log.workers(path)) as ranks:
        workers = [WorkerComparison(None, rank) for rank in ranks]
        for worker in workers:
            worker.compare(RowRules(Tolerance(), 1))
    screen, rows = Screen(), wording.plural(sum(worker.counts.total() for worker in workers), "row")
    counted = [wording.counted("rank", [rank.rank for rank in ranks])] if len(ranks) > 1 else []
    screen.labelled("NAN LOG  ", " · ".join([str(path), *counted, rows]), "bold")
    screen.line()
    nans, infinities = _first_rows(workers, NAN), _first_rows(workers, OVERFLOW)
    ranked = len(ranks) > 1 or ranks[0].merged
    if nans:
        _print_first(screen, "NaN", nans, ranked, context=True)
    else:
        screen.line("No row has a NaN." if infinities else "No row has a NaN or an Inf.")
    if infinities and (not nans or infinities[0][1].order < nans[0][1].order):
        screen.line()
        _print_first(screen, "Inf", infinities, ranked, context=not nans)
    for log in [rank.log for rank in ranks if rank.log.damaged][:1]:
        screen.line()
        screen.labelled("Note: ", log.describe_damage(), "yellow")


def _first_rows(workers: list[WorkerComparison], status: str) -> FirstRows:
    found = [(worker, worker.wrong[status]) for worker in workers if status in worker.wrong]
    return sorted(found, key=lambda pair: pair[1].order)


def _print_first(screen: Screen, what: str, found: FirstRows, ranked: bool, context: bool) -> None:
    (worker, first), *later = found
    row, header, before = first.row, first.row.header, [other for _, other, _ in first.before if other]
    # Below level 3 Paddle leaves out the finite rows, and with them the optimizer's.
    step = f"step {first.step}, " if any(not earlier.nonfinite for earlier in before) else ""
    when = f"{f'rank {worker.rank}, ' * ranked}{step}{'backward' if header.gradient else 'forward'}"
    screen.labelled(f"First {what}: ", f"{header.op} ({when})", "bold")
    rows = [
        ("source", f"{worker.other.path.name}:{row.line}" if worker.other else ""),
        ("from", worker.origin),
        ("tensor", header.name),
        ("output", f"{row.nonfinite} among {wording.plural(header.numel, f'{header.dtype} element')}"),
        ("before", "\n".join(f"line {r.line}: {r.header.op}, {r.numbers}" for r in before if context)),
        ("also on", wording.counted("rank", [other.rank for other, _ in later]) if later else ""),
    ]
    screen.rows((label, text) for label, text in rows if text)
