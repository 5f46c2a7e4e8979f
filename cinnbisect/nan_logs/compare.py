"""Compare two sets of NaN/Inf logs, for ``cinnbisect diff`` and for Python."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path

from cinnbisect.analysis.verdict import (
    Assessment,
    conclude,
)
from cinnbisect.formats.foreign import nan_log
from cinnbisect.formats.foreign.nan_log_ranks import RankLog, open_ranks
from cinnbisect.model.comparison import Tolerance
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Phase, Source
from cinnbisect.model.reasons import Code, Reason
from cinnbisect.model.result import Check, Finding, Group, Result
from cinnbisect.model.run import Run, RunInfo
from cinnbisect.nan_logs import row_rules
from cinnbisect.nan_logs.compare_worker import FirstOfStatus, WorkerComparison
from cinnbisect.nan_logs.table import open_table
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.report.naming import side_names

TABLE = "tensors.csv"
_MAX_NOTICES = 6  # each worker has up to four, and the answer must fit one screen

recognises = nan_log.is_log


def diff(
    base: Path,
    other: Path,
    tolerance: Tolerance,
    out: OutDir,
    loss_scale: float | None,
    table: Path | None,
    force: bool,
) -> tuple[Result, tuple[Run, Run]]:
    if table is not None and table.exists() and not force:
        raise InputError(f"{table} exists. Add --force to replace it, or choose another --table.")
    if table is not None and any(table.resolve().is_relative_to(path.resolve()) for path in (base, other)):
        raise InputError(
            f"{table} would go into, or replace, a log that is compared. Choose another --table."
        )
    if table is None or table.resolve().parent == out.path.resolve():
        table = out.own(table.name if table else TABLE)
    result = compare_logs(base, other, table, tolerance, 1 if loss_scale is None else loss_scale)
    result.notices.append(f"every row is in {table}")
    return result, (Run(result.base), Run(result.other))


def compare_accuracy(
    dump_path: str | os.PathLike[str],
    another_dump_path: str | os.PathLike[str],
    output_filename: str | os.PathLike[str],
    loss_scale: float = 1,
    dump_all_tensors: bool = False,
) -> Result:
    """Compare two ``FLAGS_check_nan_inf`` logs, as ``paddle.amp.debugging.compare_accuracy`` does.

    ``dump_path`` is the reference: a directory of ``worker_*`` files, or one log. The gradients of
    ``another_dump_path`` are ``loss_scale`` times as large. ``output_filename`` ends in ``.csv`` or
    ``.xlsx``, and is replaced if it exists. It gets every row, whatever ``dump_all_tensors`` says.

    The result's ``verdict`` and ``findings`` are those of ``cinnbisect diff``. Raise ``InputError``
    if a side is missing or empty.
    """
    return compare_logs(
        Path(dump_path), Path(another_dump_path), Path(output_filename), Tolerance(), loss_scale
    )


def compare_logs(
    base: Path, other: Path, table_path: Path, tolerance: Tolerance, loss_scale: float
) -> Result:
    if not 0 < loss_scale < math.inf:
        raise InputError(
            f"the loss scale is {loss_scale}. Give the number above zero that the loss was multiplied by."
        )
    files = nan_log.workers(base), nan_log.workers(other)
    if table_path.resolve() in {path.resolve() for side in files for path in side}:
        raise InputError(f"the table would replace the log {table_path}. Choose another file.")
    with open_ranks(files[0]) as left, open_ranks(files[1]) as right:
        comparisons = [WorkerComparison(*pair) for pair in _pair_ranks(base, other, left, right)]
        # Two files may have one number, as worker_cpu and worker_gpu.0 have.
        if len({worker.rank for worker in comparisons}) < len(comparisons):
            for rank, worker in enumerate(comparisons):
                worker.rank = rank
        with open_table(table_path) as table:
            for worker in comparisons:
                worker.compare(tolerance, float(loss_scale), table)
    result = _result(base, other, comparisons, tolerance)
    workers = [
        {
            "base": str(t.base.path if t.base else base),
            "other": str(t.other.path if t.other else other),
            "rank": t.rank,
            "rtol": t.rtol,
            "rows": dict(t.counts),
        }
        for t in comparisons
    ]
    result.details["nan_logs"] = {
        "table": str(table_path),
        "loss_scale": float(loss_scale),
        "workers": workers,
    }
    return result


def _pair_ranks(
    base: Path, other: Path, left: list[RankLog], right: list[RankLog]
) -> Sequence[tuple[RankLog | None, RankLog | None]]:
    """Pair by number, so that a CPU run can be the base of a GPU run, or else by the files' names."""
    if len(left) == len(right) == 1:
        return [(left[0], right[0])]
    by_rank = [{log.rank: log for log in side} for side in (left, right)]
    distinct = len(by_rank[0]) == len(left) and len(by_rank[1]) == len(right)
    if distinct and by_rank[0].keys() == by_rank[1].keys():
        return list(zip(left, right))
    if distinct and any(log.merged for log in (*left, *right)):
        if len(left) == len(right) and any(log.origin for log in (*left, *right)):
            return list(zip(left, right))  # the two runs had other GPUs
        # Below level 3, a healthy rank prints nothing.
        return [(by_rank[0].get(rank), by_rank[1].get(rank)) for rank in sorted(by_rank[0] | by_rank[1])]
    for logs, side, opposite in ((left, other, right), (right, base, left)):
        if missing := [log for log in logs if log.name not in {found.name for found in opposite}]:
            raise InputError(
                f"{side} has no log to go with {missing[0].log.path}. Add it, or compare two single files."
            )
    return list(zip(left, right))


def _result(base: Path, other: Path, comparisons: list[WorkerComparison], tolerance: Tolerance) -> Result:
    # Each worker's first wrong row comes before any worker's second. Among those, the place
    # in the worker's own rows decides, since a launcher may print one rank's lines long after another's.
    cases = [
        (order, case.step, case.row.position, case.row.line, worker, case)
        for worker in comparisons
        for order, case in enumerate(worker.wrong())
    ]
    cases.sort(key=lambda entry: entry[:4])
    found = [_finding(number, worker, case) for number, (*_, worker, case) in enumerate(cases)]
    doubts = [doubt for worker in comparisons if (doubt := worker.obstacle())]
    notices = [
        f"{worker.name}: {text}" if len(comparisons) > 1 else text
        for worker in comparisons
        for text in worker.notices()
    ]
    if len(notices) > _MAX_NOTICES:
        notices[_MAX_NOTICES:] = ["the table has the other workers' unpaired rows"]
    if len(comparisons) == 1 and comparisons[0].rank:
        notices.append(f"the rows are those of rank {comparisons[0].rank}")
    judged = (row_rules.AGREES, *row_rules.WRONG)
    base_name, other_name = side_names(base, other)
    seen = Assessment(
        RunInfo(base_name, str(base.absolute()), compiler=""),
        RunInfo(other_name, str(other.absolute()), compiler=""),
        tolerance,
        groups=[group for group, _ in found],
        findings=[finding for _, finding in found],
        obstacles=[Reason(Code.PARTLY_COMPARED, doubt) for doubt in doubts[:1]],
        ranks=[worker.rank for worker in comparisons],
        notices=notices,
        remark="NaN/Inf logs",
    )
    total = sum(worker.counts.total() for worker in comparisons)
    seen.rows = total, sum(worker.counts[status] for worker in comparisons for status in judged)
    return conclude(seen)


def _finding(number: int, worker: WorkerComparison, case: FirstOfStatus) -> tuple[Group, Finding]:
    header, log = case.row.header, worker.base if case.other is None else worker.other
    assert log is not None
    phase: Phase = (
        "backward" if header.gradient or case.factor != 1 or "grad" in header.name.lower() else "forward"
    )
    names, sources = [header.op], [Source(str(log.path.absolute()), case.row.line)]
    check = Check(0, None, worker.rank, case.step, "wrong", None)
    group = Group(number, log.path.name, phase, names, names, sources, status="wrong", checks=[check])
    finding = Finding(
        number, False, worker.rank, case.step, phase, names, names, sources, note=case.describe()
    )
    if worker.origin:
        finding.note += f"\nthe log gives no ranks; rank {worker.rank} stands for {worker.origin}"
    finding.groups, finding.steps, finding.ranks = [number], [case.step], [worker.rank]
    return group, finding
