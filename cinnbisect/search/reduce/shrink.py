"""Shrink the first fault of a result to a few ops and passes, and hand it over as a verified script."""

from __future__ import annotations

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cinnbisect.agent.common.minimize import FLAKY_RUNS, Answer, Choice, Oracle, needed_steps, smallest_subset
from cinnbisect.formats.report_file import REPORT, read_report
from cinnbisect.model.errors import InconclusiveError, ReplayError
from cinnbisect.model.result import Result
from cinnbisect.numerics.compare import type_name
from cinnbisect.pipeline.out_dir import claim
from cinnbisect.report import wording
from cinnbisect.runner.launch import Progress
from cinnbisect.runner.profiles import Profile
from cinnbisect.search.handover import DIRECTORY, check_room, run_reproducer, surroundings
from cinnbisect.search.journal import Journal
from cinnbisect.search.replay_trials import Candidate, ReplayTrials, recorded_profile
from cinnbisect.search.reproducer import MAX_LINES, TEMPLATES, Reproducer
from cinnbisect.search.worker import TrialWorker, on_the_runs_card

_PLUGINS = "compiler"


@dataclass
class Reduction:
    directory: Path
    reproducer: Reproducer
    in_python: bool
    output: list[str]  # what the script printed in a fresh process
    trials: int
    flaky: bool


def reduce_result(
    path: Path, python: str, profile: Profile | None, timeout: float | None, force: bool, progress: Progress
) -> Reduction:
    result = read_report(path)
    _check_reducible(result, path)
    profile, python = profile or recorded_profile(result, path), on_the_runs_card(python, result.other)
    with claim(path, keep=True) as out, tempfile.TemporaryDirectory(prefix="cinnbisect-") as scratch:
        check_room(out, force)
        journal = Journal(progress)
        with TrialWorker(python) as worker:
            trials = ReplayTrials(result, worker, journal, Path(scratch), timeout)
            try:
                shrinker = _Shrinker(trials, trials.reproduce(profile))
                shrinker.run()
                progress("verifying the reproducer in a fresh process")
                packer = _Packer(trials, worker, shrinker, Path(scratch, DIRECTORY))
                code, output = packer.pack()
            except ReplayError as error:
                raise InconclusiveError(
                    f"nothing reproduces the fault outside the script: {error}. Check that --python and the "
                    "environment are those of the run; `cinnbisect bisect` can search with the script itself."
                ) from error
        _write_report(packer.directory, packer.reproducer, result, trials.paddle, python, code, output)
        shutil.move(packer.directory, out.renew(DIRECTORY))
        out.note_checksums(DIRECTORY)
    count = len(journal.file.trials)
    return Reduction(path / DIRECTORY, packer.reproducer, code is not None, output, count, shrinker.flaky)


def _check_reducible(result: Result, path: Path) -> None:
    if result.verdict != "crash" and not result.findings:
        raise InconclusiveError(
            f"there is nothing to reduce: the verdict in {path / REPORT} is {result.verdict}."
        )
    if not (result.other.settings and result.base.path and result.other.path):
        raise InconclusiveError(f"{path / REPORT} compares runs that hold no Paddle program to replay.")


class _Shrinker:
    """Owns the smallest candidate so far."""

    def __init__(self, trials: ReplayTrials, start: Candidate) -> None:
        self._trials, self.best = trials, start
        self.flaky = self._answer(start) != "bad"

    def run(self) -> None:
        self._drop_ops()
        if len(self.best.profile.active_passes) > 1:
            self._drop_passes()
            self._drop_ops()
        for calls in range(1, self.best.calls):
            if self._accept(self.best.replace(calls=calls)):
                break
        if not self.best.lean and self._accept(self.best.replace(lean=True)):
            self._drop_ops()

    def _answer(self, candidate: Candidate) -> Answer:
        return self._trials.run(candidate, wording.plural(len(candidate.ops), "op")).answer

    def _accept(self, candidate: Candidate) -> bool:
        bad = self._answer(candidate) == "bad"
        self.best = candidate if bad else self.best
        return bad

    def _drop_ops(self) -> None:
        oracle = Oracle(lambda ops: self._answer(self.best.replace(ops=ops)))
        oracle.flaky = self.flaky
        self.best = self.best.replace(ops=smallest_subset(self.best.ops, oracle))

    def _drop_passes(self) -> None:
        profile = self.best.profile

        def keeping(choice: Choice) -> Candidate:
            return self.best.replace(profile=profile.replace(passes=tuple(profile.passes[n] for n in choice)))

        oracle = Oracle(lambda choice: self._answer(keeping(choice)))
        oracle.flaky = self.flaky
        oracle.note(tuple(range(len(profile.passes))), "bad")
        self.best = keeping(needed_steps(len(profile.passes), oracle).steps)
        self.flaky = oracle.flaky


class _Packer:
    """Writes the reproducer in its most readable form that still fails."""

    def __init__(
        self, trials: ReplayTrials, worker: TrialWorker, shrinker: _Shrinker, directory: Path
    ) -> None:
        self._trials, self._python, self._flaky = trials, worker.python, shrinker.flaky
        self._worker, self.directory = worker, directory
        self.reproducer = trials.reproducer(shrinker.best)
        self.reproducer.failure = trials.failure or self.reproducer.failure

    def pack(self) -> tuple[list[str] | None, list[str]]:
        """Return the model's Python, if it has such a form, and what the script prints."""
        reproducer, directory = self.reproducer, self.directory
        directory.mkdir()
        reproducer.write_data(directory)
        self._copy_plugin()
        try:
            code = self._trials.build(reproducer, "spell", directory)["code"]
            if code and reproducer.write_script(directory, code, _PLUGINS) <= MAX_LINES:
                return code, self._verify()
        except ReplayError:  # the saved program is exactly what the trials ran
            pass
        self._trials.build(reproducer, "save", directory)
        reproducer.write_script(directory, None, _PLUGINS)
        return None, self._verify()

    def _copy_plugin(self) -> None:
        profile = self.reproducer.profile
        if file := profile.compiler.rpartition(":")[0]:
            for name in self._trials.plugin_files(profile, profile.env):
                (self.directory / _PLUGINS / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(Path(file).parent / name, self.directory / _PLUGINS / name)

    def _verify(self) -> list[str]:
        self._worker.close()  # it may hold the device's memory
        for _ in range(FLAKY_RUNS if self._flaky else 1):
            status, output = self._launch()
            if status == 1 and (output or self.reproducer.failure.kind == "hang"):
                break
        else:
            raise ReplayError(f"in a fresh process the reproducer exits {status} without showing it")
        if self._launch("--no-compile")[0] != 0:
            raise ReplayError("the reproducer fails without the compiler too")
        output += [f"Before that it logs: {logged}"] if (logged := self.reproducer.failure.logged) else []
        return output or [f"It is still running after {self.reproducer.timeout:.0f} s."]

    def _launch(self, *args: str) -> tuple[int | None, list[str]]:
        return run_reproducer(self._python, self.directory, self.reproducer.timeout, *args)


def _write_report(
    directory: Path,
    reproducer: Reproducer,
    result: Result,
    paddle: str,
    python: str,
    code: list[str] | None,
    output: list[str],
) -> None:
    profile, finding = reproducer.profile, next(iter(result.findings), None)
    values = reproducer.site.graph.values
    text = TEMPLATES.get_template("report.md.jinja").render(
        surroundings(result, python),
        title=reproducer.title,
        paddle=paddle,
        device=reproducer.device,
        compiler=profile.describe(),
        code=code,
        inputs=[
            (name, wording.printable(type_name(values[value].dtype, values[value].shape)))
            for value, name in reproducer.input_names.items()
        ],
        ops=wording.listed(reproducer.op_names),
        passes=", ".join(f"`{name}`" for name in profile.active_passes),
        env=", ".join(f"`{name}={value}`" for name, value in profile.env.items()),
        calls=reproducer.calls,
        output=output,
        proof=wording.proof_text(finding.proof) if finding and finding.proof else "",
        workaround=wording.printable(" ".join(finding.workaround.split())) if finding else "",
    )
    (directory / "report.md").write_text(text, "utf-8")
