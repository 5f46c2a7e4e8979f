"""Record the compiled run again, for the suspects whose tensors did not fit the disk budget.

The base run is not needed again: replay on the suspect's own inputs takes its place.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path

from cinnbisect.agent.common.settings import WATCH_FILE
from cinnbisect.analysis.verdict import (
    Assessment,
)
from cinnbisect.formats.run_dir import StoredRun, open_run
from cinnbisect.model.tensor import DTYPES
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.runner.env import Env
from cinnbisect.runner.launch import record
from cinnbisect.runner.options import WatchLimit

SPARE = 0.05  # of the budget, for the reports


def disk_used(directory: Path, skip: str = "") -> int:
    """Count each file once, however many links it has."""
    found = (path.lstat() for path in directory.rglob("*") if path.parent.name != skip)
    return sum({status.st_ino: status.st_blocks * 512 for status in found}.values())


def _suspects(result: Assessment) -> Iterator[tuple[int, list[int]]]:
    """Yield a call and the values needed to judge a group in it, the most urgent first."""

    def values(numbers: list[int]) -> list[int]:
        groups = [result.groups[number] for number in numbers]
        return [pair.value for group in groups for pair in (*group.inputs, *group.outputs)]

    for finding in result.findings:
        if not finding.confirmed:
            yield finding.call, [*values(finding.groups), *(pair.value for pair in finding.feeds)]
    open_checks = [(c, g.id) for g in result.groups for c in g.checks if c.status == "unchecked"]
    for check, number in sorted(open_checks, key=lambda item: (item[0].step, item[0].call)):
        yield check.call, values([number])


def wanted_tensors(result: Assessment, run: StoredRun, room: float) -> list[str]:
    wanted: list[str] = []
    counted: set[object] = set()
    for call, values in _suspects(result):
        tensors = run.calls[call].tensors
        missing = {
            value: tensors[value] for value in values if value in tensors and not tensors[value].stored
        }
        sizes = {t.digest or t: t.size * DTYPES[t.dtype].itemsize + 4096 for t in missing.values()}
        cost = sum(size for digest, size in sizes.items() if digest not in counted)
        if cost <= room:
            room -= cost
            counted.update(sizes)
            wanted += [f"{run.call_names[call]}/{value}" for value in missing]
    return wanted


def _repeats(result: Assessment, first: StoredRun, second: Path) -> bool:
    """A fault that comes and goes must not be erased by a recording that happened to miss it."""
    again = open_run(second)
    return again.call_names == first.call_names and all(
        getattr(again.calls[finding.call].tensors.get(finding.value.value), "digest", None)
        == first.calls[finding.call].tensors[finding.value.value].digest
        for finding in result.findings
        if finding.value is not None and first.calls[finding.call].tensors[finding.value.value].digest
    )


def refetch(env: Env, out: OutDir, result: Assessment, run: StoredRun) -> bool:
    """Return whether the compiled run was replaced by one that holds the suspects."""
    if all(tensor.stored for call in run.calls for tensor in call.tensors.values()):
        return False
    room = env.total_budget() * (1 - SPARE) - disk_used(out.path) - disk_used(env.other_path, skip="tensors")
    wanted = wanted_tensors(result, run, room)
    if not wanted:
        return False
    env.progress("recording again, to fetch the suspects' tensors\n")
    launch = env.other_launch()
    launch.directory = out.own(f"{env.other_path.name}.suspects")
    launch.sibling, launch.keep, launch.budget = env.other_path, wanted, room
    late = 0 if result.symptom is None else result.symptom.step - launch.steps[-1][1]
    launch.watch_limit, launch.timeout = WatchLimit(steps=max(late, 0)), env.time_limit_to_repeat()
    if record(launch).info.ending not in ("finished", "stopped") or not _repeats(
        result, run, launch.directory
    ):
        result.notices.append(
            "a second recording, made to fetch the suspects' tensors, did not repeat the first"
        )
        out.remove(launch.directory)
        return False
    for file in env.other_path.glob(f"processes/*/{WATCH_FILE}"):  # the first recording watched for longer
        shutil.copy(file, launch.directory / file.relative_to(env.other_path))
    out.remove(env.other_path)
    launch.directory.rename(env.other_path)
    return True
