"""``reduce``: write a small standalone script for a fault of a result."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from cinnbisect.analysis.verdict import beside_the_crash
from cinnbisect.formats.report_file import REPORT, read_report
from cinnbisect.model.errors import InconclusiveError, InputError, ReplayError
from cinnbisect.pipeline.out_dir import claim
from cinnbisect.probe.reproducer import ModelSubject, fault_name, has_fault
from cinnbisect.runner.launch import Progress
from cinnbisect.runner.profiles import load_profile
from cinnbisect.runner.script import find_python
from cinnbisect.search.journal import Journal
from cinnbisect.search.reduce import Reduction, reduce_subject
from cinnbisect.search.replay_trials import ReplayTrials, recorded_profile
from cinnbisect.search.reproducer import Reproducer
from cinnbisect.search.static.subject import FunctionSubject
from cinnbisect.search.subject import Subject
from cinnbisect.search.worker import TrialWorker, on_the_runs_card

DIRECTORY = "repro"


@dataclass(frozen=True)
class ReduceRequest:
    out: Path  # a result
    finding: int = 0  # a crash counts as the first
    to: Path | None = None  # a new directory, in place of OUT/repro
    python: str | None = None
    profile: str | None = None
    timeout: float | None = None
    force: bool = False
    trust: bool = False


def reduce(request: ReduceRequest, progress: Progress) -> Reduction:
    target = request.to or request.out / DIRECTORY
    # With a directory of its own it only reads the result, so two faults of one can be reduced at once.
    claimed = contextlib.nullcontext() if request.to else claim(request.out, keep=True)
    with _subject(request, progress) as subject, claimed as out:
        if out is not None:
            out.check_replaceable(DIRECTORY)
        if target.exists() and (request.to or not request.force):
            raise InputError(f"{target} holds an earlier reproducer. Add --force to replace it.")
        done = reduce_subject(subject, subject.scratch / DIRECTORY, progress)
        shutil.move(done.directory, target if out is None else out.renew(DIRECTORY))
        if out is not None:
            out.note_checksums(DIRECTORY)
    return replace(done, directory=target, test=done.test and target / done.test.name)


def smallest_case(
    request: ReduceRequest, progress: Progress, worker: TrialWorker | None = None
) -> Reproducer:
    """Only shrink, and write nothing: ``ops`` and ``passes`` tell one cause from another."""
    with _subject(request, progress, worker) as subject:
        return subject.shrink()[0]


@contextlib.contextmanager
def _subject(
    request: ReduceRequest, progress: Progress, worker: TrialWorker | None = None
) -> Iterator[Subject]:
    result, number = read_report(request.out), request.finding
    in_predictor = has_fault(request.out, number)
    position = number
    if result.verdict == "crash" and number:
        result, position = beside_the_crash(result), number - 1
    if not in_predictor and result.verdict != "crash" and position >= len(result.findings):
        why = "names no wrong group" if result.verdict == "mismatch" else f"has the verdict {result.verdict}"
        raise InconclusiveError(f"there is nothing to reduce: {request.out / REPORT} {why}.")
    if not in_predictor and not (result.other.settings and result.base.path and result.other.path):
        raise InconclusiveError(
            f"{request.out / REPORT} compares runs that hold no Paddle program to replay."
        )
    findings = result.findings
    result = msgspec.structs.replace(result, findings=findings[position:] + findings[:position])
    with contextlib.ExitStack() as stack:
        python = on_the_runs_card(find_python(request.python), result.other)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cinnbisect-")))
        common = result, worker or stack.enter_context(TrialWorker(python)), Journal(progress), scratch
        try:
            if in_predictor:
                yield ModelSubject(*common, request.timeout, request.out / fault_name(number))
            elif result.base.settings.get("eager"):
                yield FunctionSubject(*common, request.timeout, request.trust)
            else:
                given = load_profile(request.profile) if request.profile else None
                yield ReplayTrials(*common, request.timeout, given or recorded_profile(result, request.out))
        except ReplayError as error:
            raise InconclusiveError(
                f"nothing reproduces the fault outside the script: {error}. Check that --python and the "
                "environment are those of the run; `cinnbisect bisect` can search with the script itself."
            ) from error
