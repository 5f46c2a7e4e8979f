"""Check one model in the real Predictor and, if that is wrong, find each fault's passes, ops and cure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from cinnbisect.model.graph import Source
from cinnbisect.probe.judge import Answer, PredictorJudge
from cinnbisect.probe.locate import ModelShrinker, Place
from cinnbisect.probe.pass_search import GuiltyPasses, PassSearch, best_to_delete
from cinnbisect.probe.predictor import IN_PLACE, PLACEMENT, Prediction, deleting
from cinnbisect.runner.launch import Progress
from cinnbisect.search.journal import Journal

# How long the model is cut down for one fault. Its passes are known by then, and `reduce` goes on from
# there without a limit.
CUTTING_SECONDS = 120
MAX_FAULTS = 8  # each takes some fifty Predictors


class ExaminedFault(Struct):
    answer: Answer  # how it showed in the model, once the faults before it were out of the way
    cause: GuiltyPasses
    place: Place | None  # None for a model that cannot be cut


class Summary(Struct):
    """An entry of ``Result.details["deployed"]``."""

    model: str
    answer: Answer
    advice: list[str] = []  # with all of these lines the Predictor was right
    config: list[str] = []  # the settings of the Predictor that was judged, as Python
    source: Source | None = None  # where a script created it
    coverage: str = ""  # which of a script's calls were checked
    layer: str = ""  # for an export: what the model was compared with
    faults: list[ExaminedFault] = []  # the crash of the answer first, then in the order of the model's ops
    delete_passes: list[str] = []  # those that the advice adds to the profile's
    tried_on_script: int = 0  # how many of its calls were right with the advice, where it was tried there

    def avoid(self) -> str:
        if self.advice:
            where = (
                f"in {self.tried_on_script} calls of the script"
                if self.tried_on_script
                else "on these inputs"
            )
            tried = f"With that, the Predictor agreed with the unoptimised one {where}."
            return "\n".join([*self.advice, tried])
        return "no setting that was tried makes the Predictor right" if self.faults else ""


@dataclass
class Examination:
    summary: Summary
    judge: PredictorJudge | None = None  # None for a model that could not be run at all
    found: Prediction = field(default_factory=lambda: Prediction([]))
    position: int = 0  # of the first wrong call among the case's; a script's own number for it may be higher
    cuts: list[ModelShrinker] = field(default_factory=list)  # one for each fault
    notices: list[str] = field(default_factory=list)

    @property
    def answer(self) -> Answer:
        return self.summary.answer


def check(judge: PredictorJudge, name: str) -> Examination:
    found = Prediction([]) if judge.reference.failure else judge.predict()
    summary = Summary(name, judge.answer(found), config=[s.as_python() for s in judge.case.settings])
    return Examination(summary, judge, found, summary.answer.call or 0)


def search(examination: Examination, journal: Journal, progress: Progress, deleted: Sequence[str]) -> None:
    """Fill in the faults and the advice. ``deleted`` are the passes that the profile has taken out.

    Each fault is put out of the way by deleting one of its own passes, and the model is then judged again.
    """
    whole, summary = examination.judge, examination.summary
    if whole is None or not summary.answer.is_wrong:
        return
    first = PassSearch(whole, summary.answer, journal)
    judge, found, answer = whole, examination.found, whole.answer(examination.found)
    faults, cures = list[tuple[ExaminedFault, ModelShrinker]](), list[str]()
    while answer.is_wrong and len(faults) < MAX_FAULTS:
        fault, cut = _explain(PassSearch(judge, answer, journal) if faults else first, judge, found, progress)
        faults.append((fault, cut))
        if not fault.cause.delete_passes:
            break
        cures += fault.cause.delete_passes
        judge, found, answer = _look_past(fault, judge, whole.adding(deleting(cures)), progress)
    if answer.outcome == "agrees" and (needed := first.cure(whole, list(dict.fromkeys(cures)))):
        summary.advice = [setting.as_python() for setting in deleting([*deleted, *needed])]
        summary.delete_passes = needed
    elif other_cure := first.other_cure():
        summary.advice = [*(setting.as_python() for setting in deleting(deleted)), other_cure]
    start = int(summary.answer.outcome == "crashes")
    faults[start:] = sorted(faults[start:], key=lambda pair: pair[0].place.ids[-1:] if pair[0].place else [])
    summary.faults, examination.cuts = [fault for fault, _ in faults], [cut for _, cut in faults]
    if len(faults) == MAX_FAULTS and answer.is_wrong:
        examination.notices.append(f"{summary.model} has more faults than these {MAX_FAULTS}")
    if not all(cut.finished for cut in examination.cuts):
        examination.notices.append(
            f"{summary.model} was cut down for {CUTTING_SECONDS} s, and a fault may need fewer ops than are "
            "named. `cinnbisect reduce` goes further"
        )


def _explain(
    passes: PassSearch, judge: PredictorJudge, found: Prediction, progress: Progress
) -> tuple[ExaminedFault, ModelShrinker]:
    answer, cause = judge.answer(found), passes.cause(found)
    cut = ModelShrinker(judge.adding(deleting(cause.innocent)), answer, cause.flaky, progress)
    cut.run(CUTTING_SECONDS)
    place = cut.place(may_overwrite=IN_PLACE in cause.passes)
    # Where the model has further faults, no deletion cures all of it, but one may cure these ops.
    ops_alone = cut.judge.with_settings(judge.case.settings)
    cause.delete_passes = (
        passes.cure(judge, cause.passes)
        or (passes.cure(ops_alone, cause.passes) if place else [])
        or best_to_delete(cause.passes)[:1]
    )
    return ExaminedFault(answer, cause, place), cut


def _look_past(
    fault: ExaminedFault, judge: PredictorJudge, whole: PredictorJudge, progress: Progress
) -> tuple[PredictorJudge, Prediction, Answer]:
    """Return a Predictor that shows another fault, or else ``whole``, which lacks every pass deleted so far.

    Deleting the placement would hide every other wrong oneDNN kernel, so that kind of op is cut out instead.
    """
    rest: PredictorJudge | None = judge.adding(deleting(fault.cause.delete_passes))
    if PLACEMENT in fault.cause.delete_passes:
        shrinker = ModelShrinker(judge, fault.answer, False, progress)
        rest = shrinker.without(fault.place.ops[-1]) if fault.place and fault.place.ops else None
    for candidate in [rest, whole] if rest and rest.case.model is not whole.case.model else [whole]:
        found = candidate.predict()
        if (answer := candidate.answer(found)).is_wrong:
            break
    return candidate, found, answer
