"""Check one model in the real Predictor and, if that is wrong, find the passes, a cure and the ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from cinnbisect.agent.common.predictor_config import Setting
from cinnbisect.model.comparison import Tolerance
from cinnbisect.model.graph import Source
from cinnbisect.probe.judge import Answer, PredictorJudge, half_precision
from cinnbisect.probe.locate import ModelShrinker
from cinnbisect.probe.pass_search import Cause, PassSearch
from cinnbisect.probe.predictor import IN_PLACE, Case, Prediction, PredictorWorker, deleting
from cinnbisect.report import wording
from cinnbisect.runner.launch import Progress
from cinnbisect.search.journal import Journal

# How long the model is cut down before the answer is given. The passes and the cure are known by then,
# and `reduce` goes on from there without a limit.
CUTTING_SECONDS = 120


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


class Summary(Struct):
    """An entry of ``Result.details["deployed"]``."""

    model: str
    answer: Answer
    advice: list[str] = []  # with these lines the Predictor was right
    config: list[str] = []  # the settings of the Predictor that was judged, as Python
    source: Source | None = None  # where a script created it
    coverage: str = ""  # which of a script's calls were checked
    cause: Cause | None = None
    place: Place | None = None

    def avoid(self) -> str:
        if self.advice:
            tried = "With that, the Predictor agreed with the unoptimised one on these inputs."
            return "\n".join([*self.advice, tried])
        return "no setting that was tried makes the Predictor right" if self.cause else ""


@dataclass
class Examination:
    summary: Summary
    judge: PredictorJudge | None = None  # this and the next are None for a model that could not be run at all
    found: Prediction | None = None
    position: int = 0  # of the first wrong call among the case's; a script's own number for it may be higher
    smallest: ModelShrinker | None = None
    notices: list[str] = field(default_factory=list)

    @property
    def answer(self) -> Answer:
        return self.summary.answer


@dataclass
class Examiner:
    tolerance: Tolerance
    journal: Journal
    progress: Progress
    deleted: Sequence[str] = ()  # by the profile; the advice repeats them, since it was tried with them

    def check(self, worker: PredictorWorker, case: Case, name: str) -> Examination:
        self.progress(f"checking the Predictor on {name}")
        judge = PredictorJudge(worker, case, self.tolerance)
        found = Prediction([]) if judge.reference.failure else judge.predict()
        summary = Summary(
            name, judge.answer(found), config=[setting.as_python() for setting in case.settings]
        )
        summary.answer.text = summary.answer.describe()
        examination = Examination(summary, judge, found, summary.answer.call or 0)
        if (half := half_precision(case.settings)) and self.tolerance.rtol is None:
            examination.notices.append(f"{name} computes in {half}, so that dtype's tolerance was used")
        return examination

    def search(self, examination: Examination, key: str = "") -> None:
        """Fill in the cause, the advice and the place of a fault, if there is one."""
        summary, judge, found = examination.summary, examination.judge, examination.found
        if not summary.answer.is_wrong or judge is None or found is None:
            return
        cause = summary.cause = PassSearch(judge, found, summary.answer, self.journal, key).run()
        if cause.delete_passes or cause.other_cure:
            lines = map(Setting.as_python, deleting([*self.deleted, *cause.delete_passes]))
            summary.advice = [*lines, *filter(None, [cause.other_cure])]
        guilty_only = judge.case.replace(settings=[*judge.case.settings, *deleting(cause.innocent)])
        smallest = ModelShrinker(
            PredictorJudge(judge.worker, guilty_only, self.tolerance),
            summary.answer,
            cause.flaky,
            self.progress,
        )
        smallest.run(CUTTING_SECONDS)
        overwrite = smallest.find_overwrite() if IN_PLACE in cause.passes else ""
        examination.smallest, summary.place = smallest, _place(smallest, overwrite)
        if not smallest.finished:
            examination.notices.append(
                f"after {CUTTING_SECONDS} s, {summary.model} was cut down to "
                f"{wording.plural(len(summary.place.ops), 'op')}; `cinnbisect reduce` goes further"
            )


def _place(smallest: ModelShrinker, overwrite: str) -> Place:
    ids, program = list(smallest.cutter.ops), smallest.cutter.model.program
    values = [program.values[number] for number in ids]
    parts = {
        "reads": [number for number, value in program.values.items() if value.name],
        "computes": ids,
        "wrong": [number for name, number in program.outputs.items() if name == smallest.answer.output],
    }
    layer = next((value.layer for value in values if value.layer.strip("/")), "")
    return Place(
        [value.op for value in values],
        ids,
        parts,
        smallest.kernels(),
        layer,
        smallest.answer,
        smallest.finished,
        overwrite,
    )
