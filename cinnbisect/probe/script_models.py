"""Check the Predictors that a script made, from what ``agent/programs/predictors.py`` kept of them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from cinnbisect.agent.common import predictor_config as files
from cinnbisect.agent.common import wire
from cinnbisect.agent.common.predictor_config import Setting
from cinnbisect.analysis.verdict import Assessment
from cinnbisect.formats import run_files
from cinnbisect.formats.run_dir import open_run
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Source
from cinnbisect.model.reasons import Code
from cinnbisect.model.result import Result
from cinnbisect.model.run import RunInfo
from cinnbisect.model.tensor import Tensor
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.probe import deployed, reproducer
from cinnbisect.probe.deployed import Checked
from cinnbisect.probe.examination import Examination, Examiner, Summary
from cinnbisect.probe.inputs import get_inputs
from cinnbisect.probe.judge import Answer
from cinnbisect.probe.model_files import checked_copy, open_model
from cinnbisect.probe.predictor import Case, Prediction, PredictorWorker, as_tensors, unoptimised
from cinnbisect.report import wording
from cinnbisect.runner.env import Env
from cinnbisect.runner.script import find_python
from cinnbisect.search.journal import Journal
from cinnbisect.search.replay_trials import switches


class Facts(Struct):
    model: str  # the path that the script gave; empty for a model in memory
    source: Source | None
    settings: list[Setting]
    not_repeated: list[str]  # the other methods of `Config` that the script called
    flags: dict[str, str]
    calls: int
    kept_calls: list[int]
    created: bool = False  # otherwise `create_predictor` failed
    handles: bool = True
    over_budget: bool = False


def check_script(
    earlier: Result, run: Path, python: str | None, env: Env, journal: Journal, out: OutDir
) -> Checked | None:
    """Judge the Predictors in the script's first run. ``earlier`` is about its compiled programs.

    Return None if ``earlier`` stays the answer. It then says what became of any Predictors.
    """
    kept = [
        (path.parent, run_files.read(path, run, Facts))
        for path in sorted(run.glob(f"{files.PREDICTORS}/*/{files.FACTS}"))
    ]
    used = [(directory, facts) for directory, facts in kept if facts.calls or not facts.created]
    idle = {_name(facts) for _, facts in kept} - {_name(facts) for _, facts in used}
    unused = [f"the script never ran its Predictor of {name}" for name in sorted(idle)]
    if not used or earlier.verdict in ("mismatch", "crash"):
        earlier.notices += unused + [f"the Predictor of {_name(facts)} was not checked" for _, facts in used]
        return None
    examiner = Examiner(env.tolerance, journal, env.progress, env.profile.delete_passes)
    with contextlib.ExitStack() as stack:
        examinations, workers = list[Examination](), dict[str, PredictorWorker]()
        for directory, facts in used:
            flags = switches(facts.flags)  # Paddle reads them as it starts, so each set needs a worker
            if str(flags) not in workers:
                workers[str(flags)] = stack.enter_context(
                    PredictorWorker(python or find_python(env.python), flags, env.timeout)
                )
            examinations.append(_examine(directory, facts, workers[str(flags)], examiner, len(examinations)))
        wrong, script = deployed.first_wrong(examinations), open_run(run)
        if script.calls and all(examination.answer.outcome == "agrees" for examination in examinations):
            earlier.notices += [f"{each.summary.model}: {each.answer.text}" for each in examinations]
            return None
        seen = deployed.assess(examinations, _profile_name(examinations), examiner.tolerance)
        reproducer.keep_smallest(wrong, out)
    seen.notices += unused
    _add_ending(seen, script.info, run)
    result = deployed.result_of(seen, examinations, judged=True)
    rows = [row for examination in examinations for row in _rows(examination.summary, result)]
    return Checked(result, rows, examinations, seen.runs)


def _add_ending(seen: Assessment, script: RunInfo, run: Path) -> None:
    seen.other.command = script.command
    if script.ending == "stopped":
        seen.notices.append(
            "the script was stopped before its end, so a later Predictor would not be checked"
        )
    elif script.ending != "finished" and seen.other.ending != "failed":
        text = f"the script failed: {script.detail}"
        seen.rule_out_match(text, Code.PARTLY_COMPARED, first=True)
        seen.other.log_tail, seen.other.path = script.log_tail, str(run)


def _name(facts: Facts) -> str:
    return facts.model or "a model in memory"


def _profile_name(examinations: Sequence[Examination]) -> str:
    """The script's ``Config`` decides what runs, whatever --profile says, so it names the result."""
    if any("config.enable_cinn()" in examination.summary.config for examination in examinations):
        return "cinn"
    passes = [name for each in examinations if each.found for name in each.found.passes]
    return "onednn" if any("onednn" in name for name in passes) else "predictor"


def _examine(
    directory: Path, facts: Facts, worker: PredictorWorker, examiner: Examiner, number: int
) -> Examination:
    try:
        case = _case(directory, facts, worker.scratch / f"model-{number}")
    except InputError as error:
        answer = Answer(
            "unknown", detail=str(error).replace(str(directory / files.PROGRAM), facts.model).rstrip(".")
        )
        answer.text = answer.describe()
        return Examination(Summary(_name(facts), answer, source=facts.source))
    examination = examiner.check(worker, case, _name(facts))
    summary = examination.summary
    summary.source, summary.coverage = facts.source, _coverage(facts)
    examiner.search(examination, key=str(number))
    if facts.not_repeated:
        methods = wording.listed(list(dict.fromkeys(facts.not_repeated)))
        examination.notices.append(f"the search for passes repeats the script's Config without {methods}")
    if summary.answer.outcome == "agrees":
        _check_own_outputs(examination, directory, facts)
    if summary.answer.call is not None and facts.kept_calls:  # so far it counted only the kept calls
        summary.answer = msgspec.structs.replace(summary.answer, call=facts.kept_calls[examination.position])
    summary.answer.text = summary.answer.describe()
    return examination


def _case(directory: Path, facts: Facts, scratch: Path) -> Case:
    if not facts.model.endswith(".json"):
        raise InputError(
            "only a model that is loaded from a .json file can be checked. Export it with Paddle 3"
        )
    if facts.over_budget:
        raise InputError("a copy of the model does not fit the disk budget. Raise --budget, or use `probe`")
    model = checked_copy(open_model(directory / files.PROGRAM), scratch)
    inputs = [_read(directory / files.INPUTS.format(call)) for call in facts.kept_calls]
    calls = [{name: tensor.array() for name, tensor in tensors.items()} for tensors in inputs]
    if not facts.created:  # it failed before it was fed anything
        calls = [get_inputs(model.program, None, 0, ()).arrays]
    if not calls or any(feeds.keys() != model.program.inputs.keys() for feeds in calls):
        raise InputError("the script ran it without a tensor for each of its inputs")
    return Case(model, calls, facts.settings, unoptimised(facts.settings), facts.handles)


def _read(path: Path) -> dict[str, Tensor]:
    with open(path, "rb") as file:
        message, arrays = wire.receive(file)
    return dict(zip(message["names"], as_tensors(arrays).values()))


def _check_own_outputs(examination: Examination, directory: Path, facts: Facts) -> None:
    """A Predictor made again may lack a setting, or the calls in between. What the script got counts too."""
    judge, paths = examination.judge, [directory / files.OUTPUTS.format(call) for call in facts.kept_calls]
    assert judge is not None
    if not facts.created or not all(path.exists() for path in paths):
        seen = "failed"
    else:
        outputs = [
            [tensors[name] for name in judge.case.model.program.outputs] for tensors in map(_read, paths)
        ]
        answer = judge.answer(Prediction(outputs))
        if answer.comparison is None:
            return
        seen = f"differs from the unoptimised in {answer.output}, {wording.difference(answer.comparison)}"
    detail = f"the script's own Predictor {seen}, but one that was made again from its settings is right"
    examination.summary.answer = Answer("unknown", detail=detail)


def _coverage(facts: Facts) -> str:
    if not facts.created:
        return "none, so the inputs were generated"
    return f"{wording.counted('call', facts.kept_calls)} of the script's {facts.calls:,}"


def _rows(summary: Summary, result: Result) -> deployed.Rows:
    created = f", created at {wording.places([summary.source])}" if summary.source else ""
    rows = [
        ("model", summary.model + created),
        ("inputs", summary.coverage),
        ("ids", wording.ranges(summary.place.ids) if summary.place else ""),
        *deployed.rows(summary, result),
    ]
    return [row for row in rows if row[1]]
