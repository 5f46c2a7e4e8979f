"""Judge the Predictors that a script made and the models that it exported, and follow up what is wrong."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cinnbisect.agent.common.minimize import clean_calls_needed
from cinnbisect.agent.common.predictor_config import CINN_FLAG, MIN_CALLS, MORE_SETTINGS, Setting
from cinnbisect.analysis.verdict import Assessment
from cinnbisect.formats.run_dir import is_run, open_run
from cinnbisect.model.reasons import Code
from cinnbisect.model.result import Result
from cinnbisect.model.run import RunInfo
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.pipeline.run import record_and_diff
from cinnbisect.probe import deployed
from cinnbisect.probe.deployed import Checked
from cinnbisect.probe.examination import Examination, Summary, check, search
from cinnbisect.probe.judge import Answer
from cinnbisect.probe.kept_models import ENABLE_CINN, KeptModel, kept_models
from cinnbisect.probe.predictor import UNOPTIMISED, PredictorWorker
from cinnbisect.report import wording
from cinnbisect.runner.env import Env
from cinnbisect.runner.launch import record
from cinnbisect.runner.profiles import load_profile
from cinnbisect.runner.script import find_python
from cinnbisect.search.journal import Journal

MAX_RELAUNCHES = 5  # to try one setting on a fault that shows only in the script, and only now and then


def check_script(
    earlier: Result, run: Path, python: str | None, env: Env, journal: Journal, out: OutDir
) -> Checked | None:
    """Judge the models in the script's first run, or in the compiled one, which goes further.

    ``earlier`` is about its compiled programs. Return None if that stays the answer.
    """
    other = Path(earlier.other.path)
    run = other if earlier.other.path and is_run(other) else run
    script = open_run(run) if is_run(run) else None
    kept = kept_models(run, script.info) if script else []
    used = [model for model in kept if model.is_used]
    idle = {model.name for model in kept if not (model.is_used or model.facts.layer)}
    idle -= {model.name for model in used if not model.facts.layer}
    unused = [f"the script never ran its Predictor of {name}" for name in sorted(idle)]
    unused += [
        f"the export {model.name} was not compared with its layer. To do that, leave --profile out"
        for model in kept
        if model.facts.layer and not model.is_used
    ]
    if script is None or not used or earlier.verdict in ("mismatch", "crash"):
        earlier.notices += unused + [f"{model.name} was not checked" for model in used]
        return None
    compiles = bool(script.calls or any(watch.calls for watch in script.watches))
    with contextlib.ExitStack() as stack:
        examinations, workers = list[Examination](), dict[str, PredictorWorker]()
        for model in used:
            key = str(model.variables)  # Paddle reads them as it starts, so each set needs a worker
            if key not in workers:
                worker = PredictorWorker(python or find_python(env.python), model.variables, env.timeout)
                workers[key] = stack.enter_context(worker)
            examinations.append(_examine(model, workers[key], env, journal))
        first = deployed.worst(examinations)
        if not deployed.predictor_decides(first.answer, earlier.verdict, compiles):
            earlier.notices += [f"{each.summary.model}: {each.answer.text}" for each in examinations]
            return None
        seen = deployed.assess(examinations, _profile_name(used), env.tolerance)
        seen.notices += unused
        _add_ending(seen, script.info, run, env)
        if first.answer.outcome == "crashes":
            model = used[examinations.index(first)]
            seen.other.error_source = model.raised_at or script.info.error_source
        result = deployed.result_of(seen, examinations, True, out)
    stages = {"static" if model.facts.layer else "compiler" for model in used}
    result.stages = [stage for stage in ("static", "compiler") if stage in stages]
    doubted = [each.summary.layer for each in examinations if each.summary.layer and each.answer.comparison]
    others_are_right = not any(each.answer.is_wrong and not each.summary.layer for each in examinations)
    located = _find_line(doubted[0], env, out) if doubted and others_are_right and not compiles else None
    if located is not None:
        located.details["deployed"] = result.details["deployed"]
    rows = [row for examination in examinations for row in _rows(examination.summary, located or result)]
    return Checked(located or result, rows, examinations, None if located else seen.runs)


def _examine(model: KeptModel, worker: PredictorWorker, env: Env, journal: Journal) -> Examination:
    examination = model.examine(worker, env.tolerance, env.progress)
    summary, facts = examination.summary, model.facts
    if facts.layer:
        summary.answer = _about_export(summary.answer, model)
    elif summary.answer.is_wrong and _repeat(examination, model):
        search(examination, journal, env.progress, env.profile.delete_passes)
        if ENABLE_CINN in model.settings and ENABLE_CINN not in facts.settings:
            by_method = f"leave out {ENABLE_CINN.as_python()}"
            summary.advice = [line.replace(by_method, f"set {CINN_FLAG}=0") for line in summary.advice]
        if facts.not_repeated:
            methods = wording.listed(list(dict.fromkeys(facts.not_repeated)))
            examination.notices.append(f"the search for passes repeats the script's Config without {methods}")
    elif summary.answer.is_wrong:
        _try_in_script(examination, model, worker, env)
    return examination


def _about_export(answer: Answer, model: KeptModel) -> Answer:
    layer = f"{model.facts.layer} in eager mode"
    if answer.comparison is None:
        text = f"the export agrees with {layer} in {wording.plural(answer.calls, 'call')}"
        unknown = f"the export could not be compared with {layer}: {answer.detail}"
        unknown += ". Run it in a Predictor in the script, or give --profile to leave this stage out"
        return answer.replace(text=text if answer.outcome == "agrees" else unknown)
    text = f"the export differs from {layer} in {answer.output}, {wording.difference(answer.comparison)}"
    if not model.facts.in_training:
        return answer.replace(text=text, detail="the export differs from the layer even with no optimisation")
    text += ", but the layer was saved in training mode. Call its eval() first"
    return answer.replace(outcome="unknown", detail=text, text=text)


def _repeat(examination: Examination, model: KeptModel) -> bool:
    """Look for the script's fault in a new Predictor: in that call alone, then after the first ones."""
    judge, sought = examination.judge, examination.answer
    assert judge is not None
    wrong = judge.case.calls[examination.position]
    before = [model.feeds(call) for call in model.calls[:MIN_CALLS] if call < (sought.call or 0)]
    for calls in ([wrong], [*before, *[wrong] * MIN_CALLS]):
        again = check(judge.of(judge.case.replace(calls=calls)), model.name)
        if again.answer.outcome == sought.outcome:
            examination.judge, examination.found = again.judge, again.found
            examination.position = again.position
            if not model.facts.created:  # the script's own error was not kept
                examination.summary.answer = again.answer
            return True
    return False


def _try_in_script(examination: Examination, model: KeptModel, worker: PredictorWorker, env: Env) -> None:
    """A new Predictor is right, so the fault needs something of the script's, such as its threads.

    It is the optimised Predictor's only if it goes away when the script's own Predictors are unoptimised.
    """
    summary = examination.summary
    if model.facts.not_repeated and summary.answer.outcome == "differs":
        methods = wording.listed(list(dict.fromkeys(model.facts.not_repeated)))
        why = f"{methods} cannot be repeated, and may lower its precision. If so, give --rtol"
    else:
        for settings in [[Setting("disable_mkldnn")]] * model.facts.onednn + [list(UNOPTIMISED)]:
            needed = clean_calls_needed(len(model.failures), model.facts.calls)
            if clean := _clean_calls(model, settings, needed, worker, env):
                if clean < needed:
                    examination.notices.append(
                        f"{clean} right calls may be luck, for a fault as rare as this"
                    )
                summary.advice, summary.tried_on_script = [s.as_python() for s in settings], clean
                detail = summary.answer.detail or "the script's own calls show this"
                summary.answer = summary.answer.replace(detail=detail)
                examination.notices.append(
                    f"a new Predictor of {model.name} is right on the same inputs, so the fault needs "
                    "something else that the script does, and no pass or op can be named"
                )
                return
        why = "so does an unoptimised one in its place. Check how the script uses it"
    what = f"fails with {summary.answer.detail}" if summary.answer.detail else "differs from a new one"
    summary.answer = Answer("unknown", detail=f"the script's own Predictor {what}, but {why}")


def _clean_calls(
    model: KeptModel, settings: Sequence[Setting], needed: int, worker: PredictorWorker, env: Env
) -> int:
    """Launch the script with more settings for its Predictors. Count the model's calls, if all are right."""
    variable, clean = {MORE_SETTINGS: json.dumps(list(map(dataclasses.asdict, settings)))}, 0
    for _ in range(MAX_RELAUNCHES):
        env.progress(f"trying {'; '.join(s.as_python() for s in settings)} in the script")
        with tempfile.TemporaryDirectory(dir=worker.scratch) as directory:
            info = record(env.launch(env.base_profile.with_env(variable), Path(directory))).info
            again = [m for m in kept_models(Path(directory), info) if m.is_used and m.is_like(model)]
            answers = [each.examine(worker, env.tolerance, env.progress).answer for each in again]
        if not answers or any(answer.outcome != "agrees" for answer in answers):
            return 0
        if (clean := clean + sum(answer.calls for answer in answers)) >= needed:
            break
    return clean


def _find_line(layer: str, env: Env, out: OutDir) -> Result | None:
    """Compare the layer under ``to_static`` with eager mode. If the fault is there, that names its line."""
    if env.to_static or not layer.isidentifier():  # a function is no class to name
        return None
    env = copy.copy(env)
    env.profile = env.given_profile = load_profile("static")
    env.given_base, env.base_recording, env.to_static = None, None, layer
    env.remark = "chosen because the export differs from the layer"
    out.renew(env.base_path.name)
    result = record_and_diff(env, out, env.tolerance)
    result.stage = "static"
    return result if result.findings else None


def _add_ending(seen: Assessment, script: RunInfo, run: Path, env: Env) -> None:
    seen.other.command = script.command
    if script.ending == "stopped" and env.bounded:
        seen.notices.append("the script was stopped before its end, so a later model would not be checked")
    elif script.ending == "stopped":
        text = "the script outlasted the watch. Give --watch all, or --watch N to check only N more calls"
        seen.rule_out_match(text, Code.PARTLY_COMPARED)
    elif script.ending != "finished" and seen.other.ending != "failed":
        seen.rule_out_match(
            f"the script failed: {script.detail}. Mend that first", Code.PARTLY_COMPARED, first=True
        )
        seen.other.log_tail, seen.other.path = script.log_tail, str(run)


def _profile_name(models: Sequence[KeptModel]) -> str:
    """The script's ``Config`` decides what runs, whatever --profile says, so it names the result."""
    if any(ENABLE_CINN in model.settings for model in models):
        return "cinn"
    if all(model.facts.layer for model in models):
        return "export"
    return "onednn" if any(model.facts.onednn for model in models) else "predictor"


def _rows(summary: Summary, result: Result) -> deployed.Rows:
    verb = "saved" if summary.layer else "created"
    places = [fault.place for fault in summary.faults if fault.place]
    rows = [
        (
            "model",
            summary.model + (f", {verb} at {wording.places([summary.source])}" if summary.source else ""),
        ),
        ("calls", summary.coverage if summary.answer.is_wrong and not summary.layer else ""),
        ("ids", "; ".join(wording.ranges(place.ids) for place in places)),
        *deployed.rows(summary, result),
    ]
    return [row for row in rows if row[1]]
