"""Open whatever ``show`` takes: a result, a single run, or a CINN dump."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from cinnbisect.analysis.diff import walk_runs
from cinnbisect.analysis.source_names import name_sources
from cinnbisect.analysis.verdict import inconclusive
from cinnbisect.formats.report_file import REPORT, read_report
from cinnbisect.formats.run_dir import is_run, open_run
from cinnbisect.formats.run_files import damaged
from cinnbisect.model.errors import InputError
from cinnbisect.model.result import Check, Group, Result
from cinnbisect.model.run import Program, Run
from cinnbisect.model.tensor import Tensor
from cinnbisect.report import wording
from cinnbisect.report.cinn_dump import read_dump
from cinnbisect.report.group_details import Evidence, open_runs

_WHAT_TO_GIVE = "Give the --out directory of another command, one of its runs, or a CINN dump."


@dataclass
class Saved:
    path: Path
    kind: Literal["result", "run", "dump"]
    result: Result  # of a run or a dump, only the groups and `other` mean anything
    run: Run | None = None

    @cached_property
    def evidence(self) -> Evidence:
        """Raises ``InputError`` if a result's runs are gone."""
        if self.run is not None:
            return Evidence(self.result, (self.run, self.run), compared=False)
        try:
            return Evidence(self.result, open_runs(self.result))
        except InputError as error:
            raise InputError(f"the tensors and programs of {self.path} cannot be read: {error}") from error

    def group(self, number: int) -> Group:
        groups = self.result.groups
        if not 0 <= number < len(groups):
            known = f"Its groups are {wording.ranges(range(len(groups)))}" if groups else "It has no groups"
            raise InputError(f"{self.path} has no group {number}. {known}.")
        return groups[number]

    def check(self, group: Group, step: int | None, rank: int | None, call: int | None) -> Check | None:
        """Choose a call that ran a group. ``call`` is a position among those of that step and rank."""
        checks = [c for c in group.checks if step in (None, c.step) and rank in (None, c.rank)]
        if group.checks and not checks:
            steps, ranks = sorted({c.step for c in group.checks}), sorted({c.rank for c in group.checks})
            raise InputError(
                f"group {group.id} of {self.path} was recorded only at {wording.counted('step', steps)} "
                f"on {wording.counted('rank', ranks)}."
            )
        if call is None:
            return Evidence(self.result, None).check_to_show(group, checks)
        if not 0 <= call < len(checks):
            raise InputError(
                f"group {group.id} has {wording.plural(len(checks), 'call')} there, counted from 0."
            )
        return checks[call]

    def tensors(self, group: Group, check: Check | None) -> dict[str, Tensor]:
        if self.kind == "dump":
            raise InputError(f"{self.path} is a CINN dump, which holds no tensors. Use `cinnbisect record`.")
        return self.evidence.tensors(group, check)


def open_saved(path: Path) -> Saved:
    try:
        if path.is_dir():
            return _open_directory(path)
        if path.name in (REPORT, "report.html") and path.is_file():
            return _open_directory(path.parent)
        if not path.is_file():
            raise InputError(
                f"{path} {'is not a plain file' if path.exists() else 'does not exist'}. {_WHAT_TO_GIVE}"
            )
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. {_WHAT_TO_GIVE}") from error
    run, groups = read_dump(path)
    return Saved(path, "dump", _unjudged(run, groups, "a dump holds no values"), run)


def _open_directory(path: Path) -> Saved:
    if (path / REPORT).exists():
        result = read_report(path)
        _check_numbers(result, path / REPORT)
        return Saved(path, "result", result)
    if is_run(path):
        run = open_run(path)
        groups = walk_runs(run, run).groups
        for group in groups:
            _keep_known_ops(group, run.calls[group.checks[0].call].program)
        return Saved(path, "run", _unjudged(run, groups, "a single run is compared with nothing"), run)
    inner = [entry for entry in sorted(path.iterdir()) if is_run(entry) or (entry / REPORT).is_file()]
    inner += sorted(path.glob("*_programs.*"))
    hint = f"Give one of these: {wording.listed([str(entry) for entry in inner])}" if inner else _WHAT_TO_GIVE
    raise InputError(f"{path} is neither a result nor a run. {hint}")


def _keep_known_ops(group: Group, program: Program) -> None:
    """List only the ops that survived. Without a base run, we cannot tell which ones a kernel fused."""
    if program.kernels is not program.ops:
        kernels = [program.kernels.nodes[index] for index in group.kernel_nodes]
        group.op_nodes = [node.op for node in kernels if node.op is not None]
        ops = [program.ops.nodes[index] for index in group.op_nodes]
        group.ops = [node.name for node in ops]
        group.sources = list(dict.fromkeys(node.source for node in ops if node.source))
        group.layer = next((node.layer for node in ops if node.layer), "")


def _check_numbers(result: Result, path: Path) -> None:
    for place, group in enumerate(result.groups):
        if group.id != place or not all(0 <= parent < len(result.groups) for parent in group.parents):
            raise damaged(path, f"group {place} is missing, or reads from one that is")


def _unjudged(run: Run, groups: list[Group], reason: str) -> Result:
    result = inconclusive(run.info, run.info, reason)
    result.groups = groups
    name_sources(groups, run.info.command)
    result.steps, result.ranks = sorted({c.step for c in run.calls}), sorted({c.rank for c in run.calls})
    for group in groups:
        group.status, group.reason = "unchecked", reason
        group.checks = [Check(c.call, None, c.rank, c.step, "unchecked") for c in group.checks]
    return result
