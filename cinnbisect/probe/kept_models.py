"""Read what ``agent/programs/predictors.py`` kept of a script's models, and judge each call that it made."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from cinnbisect.agent.common import predictor_config as files
from cinnbisect.agent.common import wire
from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.agent.common.predictor_config import CINN_FLAG, Facts, Setting
from cinnbisect.formats import run_files
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Source
from cinnbisect.model.run import RunInfo
from cinnbisect.model.tensor import Tensor
from cinnbisect.numerics.compare import compare
from cinnbisect.probe.examination import Examination, Summary
from cinnbisect.probe.inputs import get_inputs
from cinnbisect.probe.judge import Answer, PredictorJudge
from cinnbisect.probe.model_files import checked_copy, open_model
from cinnbisect.probe.predictor import Case, Feeds, Prediction, PredictorWorker, as_tensors, unoptimised
from cinnbisect.report import wording
from cinnbisect.runner.launch import Progress
from cinnbisect.search.replay_trials import switches

BATCH_BYTES = 64 << 20  # of the calls that are in memory together
ENABLE_CINN = Setting("enable_cinn")


def kept_models(run: Path, script: RunInfo) -> list[KeptModel]:
    paths = sorted(run.glob(f"{files.PREDICTORS}/*/{files.FACTS}"))
    return [KeptModel(path.parent, run_files.read(path, run, Facts), script) for path in paths]


class KeptModel:
    def __init__(self, directory: Path, facts: Facts, script: RunInfo) -> None:
        self.directory, self.facts, self.name = directory, facts, facts.model or "a model in memory"
        self.source = msgspec.convert(facts.source, Source) if facts.source else None
        self.raised_at = msgspec.convert(facts.raised_at, Source) if facts.raised_at else None
        # The worker clears the flag, which would reach the unoptimised Predictor too.
        by_flag = CINN_FLAG in facts.flags and ENABLE_CINN not in facts.settings and not facts.layer
        self.settings = [*facts.settings, *[ENABLE_CINN] * by_flag]
        self.variables = {name: value for name, value in switches(facts.flags).items() if name != CINN_FLAG}
        self.failures = {call: error for error, calls in facts.raised.items() for call in calls}
        fed = sorted(int(path.stem.partition("-")[2]) for path in directory.glob(files.INPUTS.format("*")))
        ended = {call for call in fed if self._file(files.OUTPUTS, call).exists()}
        if not facts.created:
            fed, self.failures = [0], {0: "an error"}
        elif (
            script.ending in ("failed", "timeout") and fed and fed[-1] not in ended and not facts.why_not_kept
        ):
            self.failures.setdefault(fed[-1], script.error or script.detail)  # the process died in it
        self.calls = [call for call in fed if call in ended or call in self.failures]  # those with files

    @property
    def is_used(self) -> bool:
        return (
            not self.facts.not_asked if self.facts.layer else bool(self.facts.calls or not self.facts.created)
        )

    @property
    def covered(self) -> int:
        return len(self.calls) + self.facts.repeats if self.facts.created else 0

    def is_like(self, other: KeptModel) -> bool:
        """Say whether two launches of a script made these for the same purpose."""
        return (self.source, self.facts.layer, Path(self.name).name) == (
            other.source,
            other.facts.layer,
            Path(other.name).name,
        )

    def _file(self, name: str, call: int) -> Path:
        return self.directory / name.format(call)

    def _read(self, name: str, call: int) -> dict[str, Tensor]:
        with open(self._file(name, call), "rb") as file:
            message, arrays = wire.receive(file)
        return dict(zip(message["names"], as_tensors(arrays).values()))

    def feeds(self, call: int) -> Feeds:
        return {name: tensor.array() for name, tensor in self._read(files.INPUTS, call).items()}

    def case(self, scratch: Path) -> Case:
        """Return the case without its calls. Raise ``InputError`` if the model cannot be run."""
        copies = [self.directory / name for name in (files.PROGRAM, files.OLD_PROGRAM)]
        path = next(filter(Path.exists, copies), None)
        if path is None or not self.calls:
            raise InputError(self.facts.why_not_kept or "the script ran it without its inputs. Feed each one")
        try:
            model = checked_copy(open_model(path), scratch / self.directory.name)
        except InputError as error:
            raise InputError(str(error).replace(str(path), self.name).rstrip(".")) from error
        return Case(model, [], self.settings, unoptimised(self.settings), self.facts.handles)

    def _batches(self) -> Iterator[list[int]]:
        """A call that failed stands alone, since it may end the unoptimised Predictor's run too."""
        batch, size = list[int](), 0
        for call in self.calls:
            if batch and (size > BATCH_BYTES or call in self.failures or batch[-1] in self.failures):
                yield batch
                batch, size = [], 0
            batch.append(call)
            size += sum(path.stat().st_size for path in self.directory.glob(f"*puts-{call}.bin"))
        yield batch

    def _replay(self, case: Case, batch: Sequence[int]) -> tuple[Case, Prediction]:
        """Return some calls as a case, and what the script got from them."""
        program = case.model.program
        calls = map(self.feeds, batch) if self.facts.created else [get_inputs(program, None, 0, ()).arrays]
        if batch[0] in self.failures:
            own = Prediction([], self.failures[batch[0]], created=self.facts.created)
        else:  # a layer's outputs have no names, only the order of the model's
            names = [str(n) if self.facts.layer else name for n, name in enumerate(program.outputs)]
            outputs = (self._read(files.OUTPUTS, call) for call in batch)
            own = Prediction([[tensors[name] for name in names] for tensors in outputs])
        return case.replace(calls=list(calls)), own

    def examine(self, worker: PredictorWorker, tolerance: Tolerance, progress: Progress) -> Examination:
        """Compare the script's calls with an unoptimised Predictor's, up to the first wrong one."""
        facts, config = self.facts, [setting.as_python() for setting in self.settings]
        summary = Summary(
            self.name, Answer("unknown"), [], config, self.source, self._coverage(), facts.layer
        )
        examination, compared, rounded = Examination(summary), 0, False
        try:
            empty = self.case(worker.scratch)
        except InputError as error:
            summary.answer = Answer("unknown", detail=str(error))
            return examination
        for batch in (waiting := list(self._batches())):
            progress(f"checking {self.name}: call {batch[0]:,} of {facts.calls:,}")
            case, own = self._replay(empty, batch)
            judge = PredictorJudge(worker, case, tolerance)
            if own.failure and judge.reference.failure and not judge.reference.interrupted:
                continue  # a bad request, which fails in any Predictor
            answer = judge.answer(own)
            if answer.is_wrong and facts.layer and len(batch) > 1:
                waiting += [[call] for call in batch]  # an export may keep state, which the layer did not
                continue
            if answer.comparison and facts.layer:  # show the layer as the base, and its export as the other
                own, judge.reference = judge.reference, own
                output = list(case.model.program.outputs).index(answer.output)
                comparison = compare(judge.reference.outputs[0][output], own.outputs[0][output], tolerance)
                answer = answer.replace(comparison=comparison)
            examination.judge, examination.found, examination.position = judge, own, answer.call or 0
            if answer.outcome != "agrees":
                summary.answer = answer.replace(call=batch[answer.call or 0] if answer.is_wrong else None)
                return examination
            compared, rounded = compared + len(batch), rounded or answer.rounded
        summary.answer = self._without_a_fault(compared, rounded)
        return examination

    def _without_a_fault(self, compared: int, rounded: bool) -> Answer:
        facts = self.facts
        if (missing := facts.calls - facts.not_asked - self.covered) > 0:
            why = facts.why_not_kept or "their tensors could not be read. Use `probe` on the model"
            return Answer("unknown", detail=f"{missing:,} of its {facts.calls:,} calls were not kept: {why}")
        if not compared:
            return Answer(
                "unknown", detail="every call failed, in an unoptimised Predictor too. Check the inputs"
            )
        return Answer("agrees", calls=self.covered, rounded=rounded)

    def _coverage(self) -> str:
        if not self.facts.created:
            return "none, so the inputs were generated"
        raised = sorted(call for calls in self.facts.raised.values() for call in calls)
        where = f" at {wording.places([self.raised_at])}" if self.raised_at else ""
        text = f"{self.covered:,} of {self.facts.calls:,} kept"
        return text + (f"; {wording.counted('call', raised)} raised{where}" if raised else "")
