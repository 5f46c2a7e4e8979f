"""The two tasks of a sweep, each in a process of its own: examine a case, and write up a cause.

They only call the jobs of ``run``, ``bisect`` and ``reduce``.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct

from cinnbisect.formats.report_file import read_report
from cinnbisect.jobs.any_case import run_any
from cinnbisect.jobs.bisect import bisect
from cinnbisect.jobs.reduce import ReduceRequest, reduce, smallest_case
from cinnbisect.jobs.request import Request
from cinnbisect.model import secrets
from cinnbisect.model.errors import CinnbisectError, InputError
from cinnbisect.model.result import Result
from cinnbisect.pipeline.out_dir import OutDir, claim
from cinnbisect.probe.model_files import is_model
from cinnbisect.probe.recorded_program import in_predictor
from cinnbisect.report import wording
from cinnbisect.runner.compilers import compiler_of
from cinnbisect.runner.guard import temporary_files
from cinnbisect.runner.launch import CinnUnavailable
from cinnbisect.runner.profiles import Profile, load_profile, stage_of
from cinnbisect.runner.script import find_python
from cinnbisect.runner.script_files import FilesInUse
from cinnbisect.search.bisect.summary import reference_to
from cinnbisect.search.worker import TrialWorker
from cinnbisect.sweep.causes import FAILING, CaseFault, Cause, SweptCase
from cinnbisect.sweep.faults import faults_of, is_the_predictors, op_names

MAX_ROUNDS = 5  # runs of one case, each with the faults of the earlier ones out of the way


class TaskAnswer(Struct):
    case: SweptCase | None = None
    cause: Cause | None = None
    refusal: str = ""  # no other case would fare better, so the sweep ends
    alone: bool = False  # it needs files that another case holds, and is to run again by itself


def _quiet(_: str) -> None:
    """Cases run side by side, so only the sweep shows progress."""


@dataclass
class Examine:
    request: Request
    out: Path  # the sweep's
    case: SweptCase

    def answers(self) -> Iterator[TaskAnswer]:
        """Each answer is whole, since the task may be stopped at any time."""
        case = self.case
        try:
            result = run_any(self.request.replace(out=self.out / case.result, force=True))
            self._note_verdict(result)
            if result.verdict in FAILING:
                yield from self._find_faults(result)
            else:
                _drop_tensors(self.out / case.result)
        except CinnUnavailable as error:
            yield TaskAnswer(refusal=str(error))
            return
        except CinnbisectError as error:
            if case.verdict in FAILING:
                case.unexplored = str(error)
            else:
                unreadable = isinstance(error, InputError) and is_model(self.request.script)
                case.verdict, case.reason = "broken" if unreadable else "inconclusive", str(error)
            yield TaskAnswer(case, alone=isinstance(error, FilesInUse))
            return
        yield TaskAnswer(case)

    def _note_verdict(self, result: Result) -> None:
        case = self.case
        case.verdict, case.profile, case.paddle = result.verdict, result.profile, result.base.paddle
        case.reason = result.reason or "".join(wording.finding_line(f, result) for f in result.findings[:1])
        case.size = len(result.groups) or _ops_in(self.out / case.result)
        # Where the default base fails, `run` goes down to eager mode before it gives up.
        if result.verdict == "inconclusive" and result.base.ending == "failed" and not self.request.base:
            case.verdict, case.reason = "broken", result.base.error or result.base.detail
        elif result.verdict == "inconclusive" and result.eager_watch and result.eager_watch.eager_error:
            case.verdict, case.reason = "broken", f"in eager mode, {result.eager_watch.eager_error}"

    def _find_faults(self, result: Result) -> Iterator[TaskAnswer]:
        case, request, directory = self.case, self.request, self.case.result
        for number in range(2, MAX_ROUNDS + 2):
            profile = load_profile(request.profile or result.profile)
            faults = faults_of(result, directory, stage_of(profile), case.digest)
            case.faults += faults
            case.unexplored = "the search for its causes did not end"
            yield TaskAnswer(case)
            if is_the_predictors(result):
                case.unexplored = ""
                return
            self._shrink(request, result, faults)
            yield TaskAnswer(case)
            is_whole = _is_seen_whole(result)
            avoiding = self._avoiding(profile, faults, is_whole)
            if is_whole or avoiding is None or number > MAX_ROUNDS:
                case.unexplored = "" if is_whole else "no setting was found that gets past these"
                return
            case.left_out += [name for fault in faults for name in fault.passes[-1:] or fault.ops]
            own, name = OutDir(self.out / case.result), f"round-{number}"
            directory = f"{case.result}/{own.own(name).name}"
            request = request.replace(profile=reference_to(avoiding, own, name))
            request = request.replace(base=request.base or profile.base)
            result = run_any(request.replace(out=self.out / directory, force=True))
            if result.verdict not in FAILING:
                case.unexplored = result.reason
                _drop_tensors(self.out / directory)
                return

    def _shrink(self, request: Request, result: Result, faults: list[CaseFault]) -> None:
        """A group's ops depend on what lies around a fault. The fewest ops and passes that show it do not.

        Below the compiler nothing is fused, and a finding is one op or line already.
        """
        with TrialWorker(result.base.python or find_python(request.python)) as worker:
            for fault in faults:
                if not fault.is_reducible or (fault.ops and fault.stage != "compiler"):
                    continue
                with contextlib.suppress(CinnbisectError):
                    smallest = smallest_case(_reduction(request, self.out, fault), _quiet, worker)
                    fault.ops, fault.passes = op_names(smallest.ops) or fault.ops, list(smallest.passes)
                    fault.reduced, fault.only_in = True, "" if fault.ops else fault.only_in

    def _avoiding(self, profile: Profile, faults: list[CaseFault], is_whole: bool) -> Profile | None:
        """Return a profile that may get past the faults. Where replay has not told, `bisect` is asked."""
        first = faults[0]
        has_switches = first.stage == "compiler" and not profile.plugin
        lacks_cause, lacks_way_on = has_switches and not first.reduced, not (is_whole or first.passes)
        # A crash without an op came back neither in `run` nor in replay. A search would take many launches.
        if first.is_reducible and first.ops and (lacks_cause or lacks_way_on):
            beside = self.out / f"{self.case.result}-search-{len(self.case.faults)}"
            found = bisect(Request(self.out / first.result, out=beside, force=True), _quiet)
            search = found.details["bisect"]
            if lacks_cause:
                # A model often has one faulty pattern in several places.
                for fault in faults:
                    if not fault.reduced and (fault.effect, fault.ops) == (first.effect, first.ops):
                        fault.stage, fault.passes = found.stage or fault.stage, found.passes or []
                        fault.denied = search["op_types"]
            if not first.passes:
                narrower = search["avoid_profile"] and load_profile(search["avoid_profile"])
                return narrower if narrower and stage_of(narrower) == stage_of(profile) else None
        culprits = {fault.passes[-1] for fault in faults if fault.passes}
        kept = [name for name in profile.passes if name not in culprits]
        return profile.with_passes(kept) if 0 < len(kept) < len(profile.passes) else None


def _is_seen_whole(result: Result) -> bool:
    """Each group is judged on its own inputs, so one wrong value hides no other. Ending too soon does."""
    ended = result.other.ending == "finished" and all(test.outcome != "red" for test in result.other.tests)
    raised = any(finding.kind == "raises" for finding in result.findings)
    return ended and not raised and result.coverage.checked == result.coverage.groups


def _ops_in(directory: Path) -> int:
    """Estimate the size of a case that crashed, and so has no groups, from its programs' files."""
    return sum(file.stat().st_size for file in directory.glob("base/processes/*/program-*.pir.json")) // 500


def _drop_tensors(directory: Path) -> None:
    for tensors in directory.glob("*/tensors"):
        shutil.rmtree(tensors)


def _reduction(request: Request, out: Path, fault: CaseFault, to: Path | None = None) -> ReduceRequest:
    """Naming the profile lets a plugin be loaded. Any other profile is in the result."""
    plugin = request.profile if request.profile and load_profile(request.profile).plugin else None
    return ReduceRequest(out / fault.result, fault.finding, to, request.python, plugin, request.timeout)


@dataclass
class WriteUp:
    request: Request
    out: Path
    cause: Cause
    faults: list[CaseFault]  # of its smallest cases; the first that can be reduced is

    def answers(self) -> Iterator[TaskAnswer]:
        cause, directory = self.cause, self.out / "causes" / self.cause.id
        with claim(directory, force=True) as out:
            fault, text = self._reproduce(out)
            try:
                yield TaskAnswer(cause=cause)
                self._ask_predictor(fault)
            finally:
                count = wording.plural(len(cause.cases), "case")
                lines = [f"Cause `{cause.id}` of a sweep, seen in {count}.", cause.predictor]
                text += "".join(f"\n{secrets.hide(line)}\n" for line in lines if line)
                out.own("report.md").write_text(text, "utf-8")
                out.note_checksums("report.md")
        cause.report = f"causes/{cause.id}/report.md"
        yield TaskAnswer(cause=cause)

    def _reproduce(self, out: OutDir) -> tuple[CaseFault, str]:
        """Return the fault that was reduced, and the text of its report."""
        cause = self.cause
        cause.note = "there is no reproducer, since no group is wrong. The case itself shows it"
        for fault in (fault for fault in self.faults if fault.is_reducible):
            try:
                done = reduce(_reduction(self.request, self.out, fault, out.own("repro")), _quiet)
            except CinnbisectError as error:
                cause.note = f"there is no reproducer: {error}"
                continue
            cause.note, cause.reproducer = done.warning, f"causes/{cause.id}/repro.py"
            for file in list(done.directory.iterdir()):
                file.rename(out.own(file.name))
                out.note_checksums(file.name)
            done.directory.rmdir()
            return fault, (out.path / "report.md").read_text("utf-8")
        fault = self.faults[0]
        facts = [cause.title, fault.where, fault.note or fault.error, cause.note]
        return fault, "# A fault without a reproducer\n\n" + "".join(
            f"    {line}\n" for fact in facts for line in wording.printable(secrets.hide(fact)).splitlines()
        )

    def _ask_predictor(self, fault: CaseFault) -> None:
        """The profile only imitates Paddle Inference, so its own Predictor may not have the fault."""
        result, cause = read_report(self.out / fault.result), self.cause
        if is_the_predictors(result):
            cause.in_predictor, cause.predictor = True, "It was found in Paddle Inference's own Predictor."
        elif fault.is_reducible and fault.stage == "compiler" and compiler_of(result.other).has_passes:
            try:
                finding = None if result.verdict == "crash" else result.findings[fault.finding]
                answer = in_predictor(result, finding, fault.passes, find_python(self.request.python))
                cause.in_predictor, cause.predictor = (
                    answer.shows_finding,
                    answer.text[:1].upper() + answer.text[1:],
                )
            except CinnbisectError as error:
                cause.predictor = f"The real Predictor could not be tried: {error}"


def main() -> None:
    task: Examine | WriteUp = pickle.load(sys.stdin.buffer)  # from the process that started this one
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    def stop_when_input_closes() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_when_input_closes, daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt), temporary_files():
        for answer in task.answers():
            os.write(1, msgspec.json.encode(secrets.hidden_in(answer)) + b"\n")
