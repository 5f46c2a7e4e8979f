"""Find the ops that a Predictor gets wrong, by cutting the model down while the fault stays.

Nothing can look inside a Predictor without changing what its passes do. So each trial saves some of the
ops as a model, feeds it the values that the unoptimised Predictor computes, and judges it as the whole was.
"""

from __future__ import annotations

import functools
import shutil
import time
from pathlib import Path

from msgspec import Struct

from cinnbisect.agent.common import minimize
from cinnbisect.agent.common.minimize import FLAKY_RUNS, Choice, Oracle, smallest_subset
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Graph
from cinnbisect.model.tensor import Array
from cinnbisect.probe import graphs
from cinnbisect.probe.judge import Answer, PredictorJudge
from cinnbisect.probe.model_cuts import ModelCutter
from cinnbisect.probe.model_files import SavedModel
from cinnbisect.probe.predictor import Case, Prediction
from cinnbisect.report import wording
from cinnbisect.runner.launch import Progress


class Place(Struct):
    """The fewest ops that were seen to show the fault, as a model of their own."""

    ops: list[str]
    ids: list[int]  # of each op's first result, in the model's JSON
    parts: dict[str, list[int]]  # the ids that the ops read and compute, and that of the wrong output
    kernels: list[str]  # what the guilty passes make of the ops
    layer: str
    answer: Answer
    minimal: bool  # otherwise time ran out
    overwrite: str = ""  # which op overwrites which value, for a fault of that kind


class ModelShrinker:
    """Owns the smallest case so far that shows the fault."""

    def __init__(self, judge: PredictorJudge, answer: Answer, flaky: bool, progress: Progress) -> None:
        self.judge, self.answer, self._flaky, self._progress = judge, answer, flaky, progress
        self.found = Prediction([])  # what the wrong Predictor gave for that case
        self.kernels: Graph | None = None  # set by `place`
        self.finished = True
        self._start = judge  # before any op was dropped
        self._deadline = float("inf")
        self._values: dict[int, list[Array]] = {}  # by id: what the unoptimised Predictor gave in each call

    @functools.cached_property
    def cutter(self) -> ModelCutter:
        return ModelCutter(self.judge.case.model)

    def run(self, seconds: float = float("inf")) -> None:
        self._deadline = time.monotonic() + seconds
        case, call = self.judge.case, self.answer.call or 0
        if not self._accept(case.replace(calls=case.calls[call : call + 1])) and call:
            self._accept(case.replace(calls=case.calls[: call + 1]))  # the fault needs the calls before
        self._start = self.judge
        if not case.model.is_old and self.cutter.ops:
            smallest_subset(self.cutter.ops, Oracle(self._try_ops))

    def place(self, may_overwrite: bool) -> Place | None:
        if self.judge.case.model.is_old:
            return None
        overwrite = self._find_overwrite() if may_overwrite and self.finished else ""
        ids, program = list(self.cutter.ops), self.judge.case.model.program
        values = [program.values[number] for number in ids]
        parts = {
            "reads": [number for number, value in program.values.items() if value.name],
            "computes": ids,
            "wrong": [number for name, number in program.outputs.items() if name == self.answer.output],
        }
        self.kernels = graphs.kernels_of(self.judge.predict([graphs.PRINT_KERNELS]).log, program)
        kernels = [node.name for node in self.kernels.nodes if node.kind != "constant"]
        layer = next((value.layer for value in values if value.layer.strip("/")), "")
        return Place(
            [v.op for v in values], ids, parts, kernels, layer, self.answer, self.finished, overwrite
        )

    def without(self, op: str) -> PredictorJudge | None:
        """Return the judge of a model that lacks every op of one name, and is fed their results."""
        values = self.judge.case.model.program.values
        case = self._cut(tuple(n for n in self.cutter.ops if values[n].op != op), self._new_directory())
        return None if case is None else self.judge.of(case)

    def _find_overwrite(self) -> str:
        """Describe an op that damages a value which it has no part in computing, if the cut has one.

        The cut then gets back the op that reads the value next, since that is where the model goes wrong.
        """
        program, ops = self.judge.case.model.program, self.cutter.ops
        value = program.outputs.get(self.answer.output)
        bystanders = [] if value is None else [op for op in ops if op not in self.cutter.makers_of(value)]
        if value is None or not bystanders:
            return ""
        text = f"{wording.op_chain([program.values[bystanders[-1]].op])} overwrites the value {value}"
        smallest = self.judge
        self._move_to(self._start)
        readers = [op for op in self.cutter.readers_of(value) if op not in ops][:1]
        names = [self.cutter.model.program.values[op].op for op in readers]
        if not readers or self._try_ops((*ops, *readers)) != "bad":
            self._move_to(smallest)
        return f"{text}, which {wording.op_chain(names)} reads" if readers else text

    def _new_directory(self) -> Path:
        return self.judge.worker.scratch / f"cut-{time.monotonic_ns()}"

    def _try_ops(self, ops: Choice) -> minimize.Answer:
        """A cut that cannot be run counts as good, like any other that does not show the fault."""
        if time.monotonic() > self._deadline:
            self.finished = False
            return "good"
        self._progress(f"cutting the model down: {wording.plural(len(self.cutter.ops), 'op')} left")
        case = self._cut(ops, directory := self._new_directory())
        if case is not None and self._accept(case):
            return "bad"
        shutil.rmtree(directory, ignore_errors=True)
        return "good"

    def _cut(self, ops: Choice, directory: Path) -> Case | None:
        """Save some ops as a model, and feed it what they read in the model that they were cut from."""
        whole = self.judge.case
        try:
            model = self.cutter.cut(ops, directory)
            if model is None:
                return None
            inner = {
                value.name: number
                for number, value in model.program.values.items()
                if value.name in model.program.inputs and value.name not in whole.model.program.inputs
            }
            missing = [number for number in inner.values() if number not in self._values]
            source = self.cutter.computing(missing, self.judge.worker.scratch / "values") if missing else None
        except InputError:  # the reader refuses this cut as a model
            return None
        if source is not None:
            found = self.judge.worker.predict(_fed(whole, source, {}), whole.reference)
            if found.failure:
                return None
            self._values |= {n: [call[i].array() for call in found.outputs] for i, n in enumerate(missing)}
        return _fed(whole, model, {name: self._values[number] for name, number in inner.items()})

    def _accept(self, case: Case) -> bool:
        judge = self.judge.of(case)
        for _ in range(0 if judge.reference.failure else FLAKY_RUNS if self._flaky else 1):
            found = judge.predict()
            if (answer := judge.answer(found)).as_trial_of(self.answer).answer == "bad":
                self.answer, self.found = answer, found
                self._move_to(judge)
                return True
        return False

    def _move_to(self, judge: PredictorJudge) -> None:
        self.judge, self._values = judge, {}
        vars(self).pop("cutter", None)


def _fed(whole: Case, model: SavedModel, inner: dict[str, list[Array]]) -> Case:
    calls = [
        {name: inner[name][call] if name in inner else feeds[name] for name in model.program.inputs}
        for call, feeds in enumerate(whole.calls)
    ]
    return whole.replace(model=model, calls=calls)
