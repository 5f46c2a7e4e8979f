"""Compare two sets of NaN/Inf logs, for ``cinnbisect diff`` and for Python."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.analysis.verdict import Assessment, conclude
from cinnbisect.formats.foreign import nan_log
from cinnbisect.formats.foreign.nan_log_ranks import RankLog, open_ranks
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Phase, Source
from cinnbisect.model.reasons import Code
from cinnbisect.model.result import Check, Finding, Group, Result
from cinnbisect.model.run import Run, RunInfo
from cinnbisect.nan_logs.compare_worker import WorkerComparison, WrongRow
from cinnbisect.nan_logs.row_rules import RowRules
from cinnbisect.nan_logs.table import open_table
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.report.naming import side_names

TABLE = "tensors.csv"
_SCOPE = "a log holds only each tensor's maximum, minimum and mean. `cinnbisect run` compares the elements"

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
        raise InputError(f"{table} would go into or replace a log that is compared. Choose another --table.")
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
    base, other, table = map(Path, (dump_path, another_dump_path, output_filename))
    return compare_logs(base, other, table, Tolerance(), loss_scale)


def compare_logs(base: Path, other: Path, table_path: Path, tolerance: Tolerance, scale: float) -> Result:
    if not 0 < scale < math.inf:
        raise InputError(f"the loss scale is {scale}. Give the number above zero that multiplied the loss.")
    files = nan_log.workers(base), nan_log.workers(other)
    if table_path.resolve() in {path.resolve() for side in files for path in side}:
        raise InputError(f"the table would replace the log {table_path}. Choose another file.")
    with open_ranks(files[0]) as left, open_ranks(files[1]) as right:
        workers = [WorkerComparison(*pair) for pair in _pair_ranks(base, other, left, right)]
        # Two files may have one number, as worker_cpu and worker_gpu.0 have.
        if len({worker.rank for worker in workers}) < len(workers):
            for rank, worker in enumerate(workers):
                worker.rank = rank
        with open_table(table_path) as table:
            for worker in workers:
                worker.compare(RowRules(tolerance, float(scale)), table)
    names = zip(side_names(base, other), (base, other))
    base_info, other_info = (RunInfo(name, str(path.absolute()), compiler="") for name, path in names)
    seen = Assessment(base_info, other_info, tolerance, remark="NaN/Inf logs")
    _assess(seen, workers)
    facts = [
        {"base": str(w.base.path if w.base else base), "other": str(w.other.path if w.other else other)}
        | {"rank": w.rank, "rtol": w.rtol, "rows": dict(w.counts)}
        for w in workers
    ]
    seen.details["nan_logs"] = {"table": str(table_path), "loss_scale": float(scale), "workers": facts}
    return conclude(seen)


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


def _assess(seen: Assessment, workers: list[WorkerComparison]) -> None:
    # Each worker's first wrong row comes before any worker's second.
    cases = [(turn, worker, case) for worker in workers for turn, case in enumerate(worker.wrong.values())]
    for _, worker, case in sorted(cases, key=lambda entry: (entry[0], entry[2].order)):
        _add_finding(seen, worker, case)
    if obstacle := next(filter(None, (worker.obstacle() for worker in workers)), ""):
        seen.rule_out_match(obstacle, Code.PARTLY_COMPARED)
    if row := next(filter(None, (worker.base_nonfinite for worker in workers)), None):
        seen.notices.append(f"the base itself has {row.nonfinite}, in {row.header.op} at line {row.line}")
    if len(workers) == 1 and workers[0].rank:
        seen.notices.append(f"the rows are those of rank {workers[0].rank}")
    if not (cases or obstacle):
        seen.notices.append(_SCOPE)
    checked, seen.ranks = sum(worker.checked for worker in workers), [worker.rank for worker in workers]
    seen.rows = checked + sum(worker.unchecked.total() for worker in workers), checked


def _add_finding(seen: Assessment, worker: WorkerComparison, case: WrongRow) -> None:
    header, log = case.row.header, worker.base if case.other is None else worker.other
    assert log is not None
    backward = header.gradient or case.factor != 1 or "grad" in header.name.lower()
    phase: Phase = "backward" if backward else "forward"
    number, names, sources = len(seen.groups), [header.op], [Source(str(log.path.absolute()), case.row.line)]
    group = Group(number, log.path.name, phase, names, names, sources, status="wrong", cause=number)
    group.checks = [Check(0, None, worker.rank, case.step, "wrong", None)]
    finding = Finding(number, False, worker.rank, case.step, phase, names, names, sources)
    finding.note, finding.evidence = case.describe(), "the logs alone, which hold nothing to run again"
    if worker.origin:
        finding.note += f"\nthe log gives no ranks; rank {worker.rank} stands for {worker.origin}"
    finding.groups, finding.steps, finding.ranks = [number], [case.step], [worker.rank]
    finding.table = case.table()
    seen.groups.append(group)
    seen.findings.append(finding)
