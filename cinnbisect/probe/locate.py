"""Find the ops that a Predictor gets wrong, by cutting the model down while the fault stays.

Nothing can look inside a Predictor without changing what its passes do. So each trial saves some of the
ops as a model, feeds it the values that the unoptimised Predictor computes, and judges it as the whole was.
"""

from __future__ import annotations

import re
import shutil
import time

from cinnbisect.agent.common import minimize
from cinnbisect.agent.common.minimize import FLAKY_RUNS, Choice, Oracle, smallest_subset
from cinnbisect.agent.common.predictor_config import Setting
from cinnbisect.model.errors import InputError
from cinnbisect.model.tensor import Array
from cinnbisect.probe.judge import Answer, PredictorJudge
from cinnbisect.probe.model_cuts import ModelCutter
from cinnbisect.probe.model_files import SavedModel
from cinnbisect.probe.predictor import Case
from cinnbisect.report import wording
from cinnbisect.runner.launch import Progress

# The last pass before the ops are lowered to kernels, after which the printed program no longer names them.
_LAST_REWRITE = "replace_fetch_with_shadow_output_pass"
_PRINTED_OP = re.compile(r'^ {4}\(.*?\) = "([\w.]+)"', re.MULTILINE)  # at the top level
_NO_KERNEL = re.compile(r"builtin\..*|.*\.(data|feed|fetch|full|full_int_array)")


class ModelShrinker:
    """Owns the smallest case so far that shows the fault."""

    def __init__(self, judge: PredictorJudge, answer: Answer, flaky: bool, progress: Progress) -> None:
        self.judge, self.answer, self._flaky, self._progress = judge, answer, flaky, progress
        self.cutter = ModelCutter(judge.case.model)
        self._start = judge, self.cutter  # before any op was dropped
        self.finished = True
        self._deadline = float("inf")
        self._values: dict[int, list[Array]] = {}  # by id: what the unoptimised Predictor gave in each call

    def run(self, seconds: float = float("inf")) -> None:
        self._deadline = time.monotonic() + seconds
        case, call = self.judge.case, self.answer.call or 0
        for calls in (case.calls[call : call + 1], case.calls[: call + 1]):
            if len(calls) < len(case.calls) and self._accept(case.replace(calls=calls)):
                break
        self._start = self.judge, self.cutter
        if self.cutter.ops:
            smallest_subset(self.cutter.ops, Oracle(self._try_ops))

    def find_overwrite(self) -> str:
        """Describe an op that damages a value which it has no part in computing, if the cut has one.

        The cut then gets back the op that reads the value next, since that is where the model goes wrong.
        """
        values, ops = self.cutter.model.program.values, self.cutter.ops
        value = self.cutter.model.program.outputs.get(self.answer.output)
        if value is None or not self.finished:
            return ""
        bystanders = [op for op in ops if op not in self.cutter.makers_of(value)]
        if not bystanders:
            return ""
        text = f"{wording.op_chain([values[bystanders[-1]].op])} overwrites the value {value}"
        smallest, (self.judge, self.cutter) = (self.judge, self.cutter), self._start
        self._values = {}
        readers = [op for op in self.cutter.readers_of(value) if op not in ops][:1]
        names = [self.cutter.model.program.values[op].op for op in readers]
        if not readers or self._try_ops((*ops, *readers)) != "bad":
            self.judge, self.cutter = smallest
        return f"{text}, which {wording.op_chain(names)} reads" if readers else text

    def kernels(self) -> list[str]:
        """Return the ops that the passes leave, as the Predictor prints them."""
        log = self.judge.predict([Setting("switch_ir_debug", [True, [_LAST_REWRITE]])]).log
        names = _PRINTED_OP.findall(log.partition(f"after {_LAST_REWRITE}")[2])
        return [name for name in names if not _NO_KERNEL.fullmatch(name)]

    def _try_ops(self, ops: Choice) -> minimize.Answer:
        """A cut that cannot be run counts as good, like any other that does not show the fault."""
        if time.monotonic() > self._deadline:
            self.finished = False
            return "good"
        self._progress(f"cutting the model down: {wording.plural(len(self.cutter.ops), 'op')} left")
        directory = self.judge.worker.scratch / f"cut-{time.monotonic_ns()}"
        try:
            model = self.cutter.cut(ops, directory)
            case = None if model is None else self._case_of(model)
        except InputError:  # the reader refuses this cut as a model
            case = None
        if case is None or not self._accept(case):
            shutil.rmtree(directory, ignore_errors=True)
            return "good"
        self.cutter = ModelCutter(case.model)
        return "bad"

    def _case_of(self, model: SavedModel) -> Case | None:
        """Feed a cut what its ops read in the model that it was cut from."""
        whole = self.judge.case
        values = model.program.values
        inner = {
            value.name: number
            for number, value in values.items()
            if value.name in model.program.inputs and value.name not in whole.model.program.inputs
        }
        if missing := [number for number in inner.values() if number not in self._values]:
            source = self.cutter.computing(missing, self.judge.worker.scratch / "values")
            found = self.judge.worker.predict(_fed(whole, source, {}), whole.reference)
            if found.failure:
                return None
            self._values |= {n: [call[i].array() for call in found.outputs] for i, n in enumerate(missing)}
        return _fed(whole, model, {name: self._values[number] for name, number in inner.items()})

    def _accept(self, case: Case) -> bool:
        judge = PredictorJudge(self.judge.worker, case, self.judge.tolerance)
        for _ in range(FLAKY_RUNS if self._flaky else 1):
            answer = judge.trial(case.settings)
            if answer.as_trial_of(self.answer).answer == "bad":
                self.judge, self.answer, self._values = judge, answer, {}
                return True
        return False


def _fed(whole: Case, model: SavedModel, inner: dict[str, list[Array]]) -> Case:
    calls = [
        {name: inner[name][call] if name in inner else feeds[name] for name in model.program.inputs}
        for call, feeds in enumerate(whole.calls)
    ]
    return whole.replace(model=model, calls=calls)
