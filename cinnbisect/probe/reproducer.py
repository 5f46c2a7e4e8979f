"""The subject of ``reduce`` for a fault of the Predictor, and the cut-down model that it starts from."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

from msgspec import Struct

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.agent.common.predictor_config import PARAMETERS, PROGRAM, REPEATED, Setting
from cinnbisect.formats import run_files
from cinnbisect.formats.foreign.paddle_tensor import read_tensors
from cinnbisect.model.errors import ReplayError
from cinnbisect.model.result import Result
from cinnbisect.model.tensor import ArrayTensor
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.probe.inputs import read_inputs, write_inputs
from cinnbisect.probe.judge import Answer, PredictorJudge
from cinnbisect.probe.locate import ModelShrinker
from cinnbisect.probe.model_cuts import ModelCutter
from cinnbisect.probe.model_files import checked_copy, open_model
from cinnbisect.probe.pass_search import GuiltyPasses
from cinnbisect.probe.predictor import Case, PredictorWorker, deleting
from cinnbisect.report.wording import listed
from cinnbisect.runner.env import COMPILE_SECONDS
from cinnbisect.runner.profiles import switches_a_stage
from cinnbisect.search.journal import Journal
from cinnbisect.search.replay_trials import switches
from cinnbisect.search.reproducer import Reproducer, of_ops
from cinnbisect.search.subject import Subject
from cinnbisect.search.worker import TrialWorker

SMALLEST = "predictor-fault"  # in a result
_FAULT, _INPUTS = "fault.json", "inputs-{}.npz"


class PredictorFault(Struct):
    """With the model and the inputs beside it, this is the smallest case that showed the fault."""

    settings: list[Setting]  # they end by deleting the passes that the fault does not need
    reference: list[Setting]
    handles: bool
    calls: int
    variables: dict[str, str]
    tolerance: Tolerance
    answer: Answer
    cause: GuiltyPasses
    advice: list[str]
    minimal: bool


def fault_name(number: int) -> str:
    return f"{SMALLEST}-{number}" if number else SMALLEST


def has_fault(result: Path, number: int = 0) -> bool:
    return (result / fault_name(number) / _FAULT).exists()


def keep_smallest(
    smallest: ModelShrinker, cause: GuiltyPasses, advice: list[str], out: OutDir, number: int = 0
) -> None:
    """Save the case of a result's fault, so that ``reduce`` needs neither the model nor the script."""
    judge, case, directory = smallest.judge, smallest.judge.case, out.renew(fault_name(number))
    checked_copy(case.model, directory)
    if case.model.parameters:
        shutil.copyfile(case.model.parameters, directory / PARAMETERS)
    for call, feeds in enumerate(case.calls):
        write_inputs(feeds, directory / _INPUTS.format(call))
    fault = PredictorFault(
        settings=list(case.settings),
        reference=list(case.reference),
        handles=case.handles,
        calls=len(case.calls),
        variables=judge.worker.variables,
        tolerance=judge.tolerance,
        answer=smallest.answer,
        cause=cause,
        advice=advice,
        minimal=smallest.finished,
    )
    run_files.write(directory / _FAULT, fault)
    out.note_checksums(fault_name(number))


def _read_fault(directory: Path) -> PredictorFault:
    """A result may come from elsewhere, and its settings go into a script, so only known ones pass."""
    fault = run_files.read(directory / _FAULT, directory.parent, PredictorFault)
    for setting in (*fault.settings, *fault.reference):
        if setting.method not in REPEATED or not all(name.isidentifier() for name in setting.kwargs):
            raise run_files.damaged(directory / _FAULT, f"it has the unknown setting {setting.method!r}")
    return fault


def _read_case(directory: Path, fault: PredictorFault, scratch: Path) -> Case:
    for path in directory.iterdir():
        run_files.inside(path, directory.parent)
    model = checked_copy(open_model(directory / PROGRAM), scratch / "model")
    calls = [read_inputs(directory / _INPUTS.format(call), model.program) for call in range(fault.calls)]
    return Case(model, calls, fault.settings, fault.reference, fault.handles)


class ModelSubject(Subject):
    def __init__(
        self,
        result: Result,
        worker: TrialWorker,
        journal: Journal,
        scratch: Path,
        timeout: float | None,
        kept: Path,
    ) -> None:
        """``kept`` is what ``keep_smallest`` wrote."""
        super().__init__(result, worker, journal, scratch, timeout or COMPILE_SECONDS)
        self._fault = fault = _read_fault(kept)
        self._case = _read_case(kept, fault, scratch)
        self._env = {n: value for n, value in switches(fault.variables).items() if not switches_a_stage(n)}
        self.tolerance, self.flaky, self.workaround = fault.tolerance, fault.cause.flaky, fault.advice
        self.crashes = fault.answer.outcome == "crashes"
        self.aim_at(fault.answer.comparison)

    def shrink(self) -> list[Reproducer]:
        with PredictorWorker(self.worker.python, self._env, self.timeout) as worker:
            case = self._case
            if not self._fault.minimal:  # the time of `probe` ran out
                judge = PredictorJudge(worker, case, self.tolerance)
                smallest = ModelShrinker(judge, self._fault.answer, self.flaky, self.journal.progress)
                smallest.run()
                case = smallest.judge.case
            saved, spelt = self._reproducer(case, in_python=False), self._reproducer(case, in_python=True)
        if not self.shows(saved, "the saved model"):
            raise ReplayError("the Predictor is right here. oneDNN picks its kernels by processor")
        self.failure = self.check.failure
        return [spelt, saved]

    def _reproducer(self, case: Case, in_python: bool) -> Reproducer:
        program, spelling = case.model.program, None
        names = {name: f"x{n}" for n, name in enumerate(program.inputs)}
        names |= {name: f"w{n}" for n, name in enumerate(program.parameters)}
        if in_python:
            spelling = self.spell({"program": str(case.model.path), "names": names}, self._env)
        if spelling is None:
            names = {name: name for name in names}
        stored = read_tensors(case.model.parameters) if case.model.parameters else []
        weights = {names[name]: ArrayTensor(w.array()) for name, w in zip(sorted(program.parameters), stored)}
        deleted = [s.args[0] for s in case.settings if s.method == "delete_pass" and s.args]
        deleted = [name for name in dict.fromkeys(deleted) if isinstance(name, str) and name.isidentifier()]
        fields = {
            "parameters": list(weights),
            "deleted": deleted,
            "settings": [s.as_python() for s in case.settings if s not in deleting(deleted)],
            "reference": [setting.as_python() for setting in case.reference],
            "handles": case.uses_handles,
            "device": "gpu" if any(s.method == "enable_use_gpu" for s in case.settings) else "cpu",
        }
        ops = [
            re.sub(r"\W", "_", program.values[n].op.partition(".")[2]) for n in ModelCutter(case.model).ops
        ]
        passes = [name for name in self._fault.cause.passes if name.isidentifier()]
        return of_ops(
            "predictor",
            fields,
            {names[name]: value.shape for name, value in (program.inputs | program.parameters).items()},
            [{names[name]: ArrayTensor(a) for name, a in feeds.items()} | weights for feeds in case.calls],
            spelling,
            about=f"{listed(ops, ' + ')} in Paddle Inference" + (f" with {listed(passes)}" if passes else ""),
            env=self._env,
            ops=ops,
            passes=passes,
            files={} if spelling else {PROGRAM: program.text},
        )
