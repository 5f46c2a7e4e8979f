"""``sweep`` from start to end: find the cases, examine them, group their faults, and write up each cause."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from cinnbisect.agent.common.sealed import write_atomically
from cinnbisect.jobs.request import Request
from cinnbisect.model import secrets
from cinnbisect.model.errors import InputError
from cinnbisect.pipeline.out_dir import OutDir, claim
from cinnbisect.runner import cases as kinds
from cinnbisect.runner.launch import Progress
from cinnbisect.runner.options import parse_size, parse_steps, parse_watch
from cinnbisect.runner.script import find_python
from cinnbisect.search.journal import digest
from cinnbisect.sweep import causes, pool, tasks
from cinnbisect.sweep.causes import FAILING, SWEEP, SWEEP_FORMAT, SweepFile, SweptCase
from cinnbisect.sweep.find import find_cases
from cinnbisect.sweep.reports import VERDICTS, write_reports

LAUNCH_SECONDS = 600  # in a batch, nobody is there to end a script that hangs
LAUNCHES_PER_CASE = 6  # the default time limit of a case, with its searches, in limits of a launch
CASES_TO_REDUCE = 3  # of a cause's smallest, until one gives a reproducer


@dataclass(frozen=True)
class SweepRequest:
    paths: Sequence[Path]
    each: Request  # the options of each case. Its `out` and `force` are the sweep's
    baseline: Path | None = None
    jobs: int = 1
    scheduler: str | None = None
    case_timeout: float | None = None
    memory: str | None = None
    no_reduce: bool = False


def sweep(request: SweepRequest, progress: Progress) -> tuple[SweepFile, Path]:
    each = request.each.replace(timeout=request.each.timeout or LAUNCH_SECONDS)
    question, memory = _question(each), parse_size(request.memory) if request.memory else None
    baseline = causes.read_sweep(request.baseline) if request.baseline else None
    paths, passed_over = find_cases(request.paths)
    earlier = None if each.force else _unfinished(each.out, question)
    inputs = [*each.input_files(paths), *filter(None, [request.baseline])]
    with claim(each.out, each.force, inputs, keep=earlier is not None) as out:
        state = SweepFile(format=SWEEP_FORMAT, cases=[], causes=[], question=question)
        state.passed_over = list(map(_name, passed_over))
        flag = out.own("cases", "causes", ".running").absolute()
        seconds = request.case_timeout or LAUNCHES_PER_CASE * (each.timeout or 0)
        limits = pool.Limits(seconds, memory, flag)
        try:
            with _pool(request, limits, progress) as run:
                flag.touch()
                sweeper = _Sweeper(each, out, state, run, progress)
                sweeper.examine(paths, earlier)
                if not request.no_reduce:
                    sweeper.write_up(earlier)
        except KeyboardInterrupt:
            progress(f"To resume, repeat the command with --out {shlex.quote(str(out.path))}\n")
            raise
        if baseline is not None:
            causes.compare_with_baseline(state, baseline)
        write_reports(state, out)
        state.finished = True
        sweeper.save()
        return state, out.path


def _pool(
    request: SweepRequest, limits: pool.Limits, progress: Progress
) -> contextlib.AbstractContextManager[pool.Pool]:
    if request.scheduler:
        return pool.dask_pool(request.scheduler, limits, progress)
    if 0 < len(pool.cards()) < request.jobs:
        progress(f"only {len(pool.cards())} cases run side by side, since each needs a card of its own\n")
    return pool.local_pool(request.jobs, limits)


def _question(each: Request) -> str:
    """Refuse a bad option here and not in each case. Return a digest of those that change an answer."""
    find_python(each.python), each.budget_bytes
    limits = each.steps and parse_steps(each.steps), each.watch and parse_watch(each.watch)
    text = repr([each.profiles(), limits, each.python, each.train, each.tolerance, list(each.script_args)])
    return digest(text, each.input_files([Path(os.devnull)]))


def _unfinished(out: Path | None, question: str) -> SweepFile | None:
    if out is None or not (out / SWEEP).is_file():
        return None
    earlier = causes.read_sweep(out)
    if not earlier.finished and earlier.question != question and earlier.cases:
        raise InputError(
            f"{out} holds an unfinished sweep with other options. Add --force to start over, "
            "or choose another --out."
        )
    return None if earlier.finished else earlier


def _name(path: Path) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def _digest_of(path: Path) -> str:
    if kinds.is_sample(path):
        return digest("", [path / name for name in kinds.SAMPLE_FILES])[:16]
    found = digest("", [path, path.with_suffix(".pdiparams")])
    return (found if path.is_file() else hashlib.sha256(os.fsencode(path)).hexdigest())[:16]


class _Sweeper:
    def __init__(
        self, each: Request, out: OutDir, state: SweepFile, run: pool.Pool, progress: Progress
    ) -> None:
        self._each, self._out, self._state, self._run, self._progress = each, out, state, run, progress

    def save(self) -> None:
        text = msgspec.json.format(msgspec.json.encode(self._state), indent=1)
        write_atomically(self._out.own(SWEEP), text)

    def _answers(self, todo: Sequence[object]) -> Iterator[tuple[int, tasks.TaskAnswer, pool.TaskEnd]]:
        for number, end in self._run(todo):
            answer = msgspec.json.decode(end.answer or b"{}", type=tasks.TaskAnswer)
            if answer.refusal:
                raise InputError(answer.refusal)
            yield number, answer, end

    def examine(self, paths: Sequence[Path], earlier: SweepFile | None) -> None:
        """A case that an interrupted sweep has finished is kept, unless its files have changed since."""
        state, todo = self._state, []
        done = {(case.path, case.digest): case for case in (earlier.cases if earlier else ())}
        taken = {case.result for case in done.values()}
        free = (name for n in range(1, len(paths) + len(taken) + 1) if (name := f"cases/{n}") not in taken)
        for path in paths:
            case = SweptCase(_name(path), "inconclusive", digest=_digest_of(path))
            if (case.path, case.digest) in done:
                state.cases.append(done[case.path, case.digest])
                continue
            case.result, script = next(free), kinds.script_of(path)
            train = self._each.train and kinds.kind_of(script) in kinds.WITHOUT_A_LOOP
            todo.append(tasks.Examine(self._each.replace(script=script, train=train), self._out.path, case))
        if state.cases:
            self._progress(f"resuming, after {len(state.cases)} of {len(paths)} cases\n")
        state.causes = earlier.causes if earlier else []
        self.save()
        for task in self._examine(todo, len(paths)):
            self._examine([task], len(paths), alone=True)
        order = {_name(path): number for number, path in enumerate(paths)}
        state.cases.sort(key=lambda case: order[case.path])
        state.causes = causes.group(state.cases)

    def _examine(self, todo: Sequence[tasks.Examine], total: int, alone: bool = False) -> list[tasks.Examine]:
        """Return the cases that have to run by themselves."""
        state, again = self._state, []
        self._show_count(total)
        for number, answer, end in self._answers(todo):
            if answer.alone and not alone:
                again.append(todo[number])
                continue
            case = answer.case or todo[number].case
            case.seconds = end.seconds
            if case.verdict in FAILING:
                case.unexplored = secrets.hide(end.cut_short) or case.unexplored
            elif answer.case is None:
                case.reason = secrets.hide(end.cut_short)
            state.cases.append(case)
            self.save()
            if case.verdict != "match":
                self._progress(f"{case.verdict}: {case.path}\n")
            self._show_count(total)
        return again

    def _show_count(self, total: int) -> None:
        counts: Counter[str] = Counter(case.verdict for case in self._state.cases)
        parts = [f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict]]
        self._progress(", ".join([f"{len(self._state.cases)} of {total} cases done", *parts]))

    def write_up(self, earlier: SweepFile | None) -> None:
        state, todo = self._state, []
        by_path = {case.path: case for case in state.cases}
        done = {cause.id: cause for cause in (earlier.causes if earlier else ()) if cause.report}
        for number, cause in enumerate(state.causes):
            if cause.id in done and done[cause.id].cases == cause.cases:
                state.causes[number] = done[cause.id]
                continue
            faults = [next(f for f in by_path[path].faults if f.cause == cause.id) for path in cause.cases]
            todo.append(tasks.WriteUp(self._each, self._out.path, cause, faults[:CASES_TO_REDUCE]))
        self._progress(f"writing the reproducers of {len(todo)} causes" if todo else "")
        for count, (number, answer, end) in enumerate(self._answers(todo), 1):
            cause = answer.cause or todo[number].cause
            if end.cut_short:
                cause.note = "; ".join(
                    filter(None, [cause.note, f"its report is unfinished: {end.cut_short}"])
                )
            state.causes[state.causes.index(todo[number].cause)] = cause
            self.save()
            self._progress(f"{count} of {len(todo)} reproducers done")
