"""The formats that ``diff`` reads: which one a pair of paths is in, and who compares it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.formats.run_dir import StoredRun, is_run, open_run
from cinnbisect.model.errors import InputError
from cinnbisect.model.result import Result
from cinnbisect.model.run import Run
from cinnbisect.pipeline.diff import compare_runs
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.runner.environment import Interpreter
from cinnbisect.runner.script import find_python

Compared = tuple[Result, tuple[Run, Run] | None]  # with the runs from which the page takes its tensors


@dataclass(frozen=True)
class DiffRequest:
    base: Path
    other: Path
    tolerance: Tolerance
    force: bool = False
    # Each of these belongs to some formats only.
    python: str | None = None
    reference: Path | None = None
    standard: str | None = None
    loss_scale: float | None = None
    table: Path | None = None

    @cached_property
    def runs(self) -> tuple[StoredRun, StoredRun]:
        return open_run(self.base), open_run(self.other)

    def input_files(self) -> list[Path]:
        return [path for path in (self.base, self.other, self.reference) if path]


@dataclass(frozen=True)
class RunSource:
    name: str
    recognises: Callable[[Path], bool]
    compare: Callable[[DiffRequest, OutDir], Compared]
    options: tuple[str, ...]  # the fields of a request that it takes


def _compare_runs(request: DiffRequest, _: OutDir) -> Compared:
    # An interpreter that was seen to run the script carries its variables, which `find_python` would drop.
    python = request.python if isinstance(request.python, Interpreter) else find_python(request.python)
    return compare_runs(*request.runs, request.tolerance, python), request.runs


RUNS = RunSource("runs that need Paddle to confirm a finding", is_run, _compare_runs, ("python",))


def _other_sources() -> Iterator[RunSource]:
    """Each is imported only when its turn comes, which keeps a diff quick to start."""
    from cinnbisect.saved_tensors import compare as saved

    yield RunSource(
        "saved tensors and models' dumps",
        saved.recognises,
        lambda r, _: saved.diff(r.base, r.other, r.tolerance),
        ("python",),  # it needs none, but may be given one
    )
    from cinnbisect.ops import diff as replays

    yield RunSource(
        "replays of API calls",
        replays.recognises,
        lambda r, out: replays.diff(r.base, r.other, r.tolerance, out, r.reference, r.standard),
        ("reference", "standard"),
    )
    from cinnbisect.nan_logs import compare as logs

    yield RunSource(
        "NaN/Inf logs",
        logs.recognises,
        lambda r, out: logs.diff(r.base, r.other, r.tolerance, out, r.loss_scale, r.table, r.force),
        ("loss_scale", "table"),
    )


def source_of(request: DiffRequest) -> RunSource:
    """Return the first format that either path is in. Its reader will say what is wrong with the other."""
    paths, source = (request.base, request.other), RUNS
    if not any(map(is_run, paths)):
        source = next((found for found in _other_sources() if any(map(found.recognises, paths))), RUNS)
    if source is RUNS:
        _ = request.runs  # an unreadable run must be refused before `--force` removes an earlier result
    for option in ("reference", "standard", "loss_scale", "table", "python"):
        if getattr(request, option) is not None and option not in source.options:
            owner = next(found for found in (RUNS, *_other_sources()) if option in found.options)
            raise InputError(
                f"--{option.replace('_', '-')} is for {owner.name}, which {request.base} and "
                f"{request.other} are not. Leave it out."
            )
    return source
