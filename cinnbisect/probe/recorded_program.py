"""Ask the real Predictor whether it has a fault that ``run`` found under the ``onednn`` profile.

That profile applies the Predictor's passes inside ``to_static``, where some of them go wrong in ways of their
own. So the recorded program is saved as an inference model, and run on the recorded inputs.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from cinnbisect.agent.common.labels import OUTPUT
from cinnbisect.agent.common.predictor_config import MIN_CALLS, PARAMETERS, PROGRAM, Setting
from cinnbisect.agent.common.sealed import unseal
from cinnbisect.formats.foreign.pir_json import read_model
from cinnbisect.formats.run_dir import open_run
from cinnbisect.model.errors import InputError
from cinnbisect.model.result import Finding, Result
from cinnbisect.model.run import Call
from cinnbisect.probe.judge import Answer, PredictorJudge
from cinnbisect.probe.model_cuts import ModelCutter
from cinnbisect.probe.model_files import SavedModel, write_parameters
from cinnbisect.probe.predictor import Case, Feeds, PredictorWorker, deleting, unoptimised
from cinnbisect.runner.profiles import load_profile


def in_predictor(result: Result, finding: Finding | None, passes: Sequence[str], python: str) -> Answer:
    """Ask about a finding, or with None about the crash. ``passes`` are the guilty ones, if they are known.

    The answer's ``shows_finding`` is None if the Predictor cannot tell.
    """
    if finding is not None and finding.phase == "backward":
        return Answer("unknown", detail="the fault is in the backward pass, which a Predictor does not have")
    with PredictorWorker(python, {}) as worker:
        try:
            calls = open_run(Path(result.base.path)).calls
            call = calls[finding.base_call or 0] if finding else next(iter(calls), None)
            # A wrong value that reaches no result of the call has to become an output, to be seen.
            hidden = [finding.value.base_value] if finding and finding.value and not result.symptom else []
            model, feeds = _as_model(call, hidden, worker.scratch)
        except InputError as error:
            return Answer("unknown", detail=str(error))
        case = Case(model, [feeds] * MIN_CALLS, [Setting("enable_mkldnn")], unoptimised([]))
        judge = PredictorJudge(worker, case, result.tolerance)
        answer = judge.trial(case.settings)
        if answer.outcome == "unknown":
            return answer
        if answer.outcome == "agrees":
            only_program = finding is not None or len({each.program.key for each in calls}) == 1
            text = "the fault does not show in Paddle Inference" if only_program else "for the first program"
            return answer.replace(
                shows_finding=False if only_program else None, text=f"{text}: {answer.text}"
            )
        innocent = [name for name in load_profile("onednn").passes if passes and name not in passes]
        alone = judge.trial([*case.settings, *deleting(innocent)])
    is_the_same = alone.outcome == ("crashes" if finding is None else "differs")
    if is_the_same and passes:
        return alone.replace(shows_finding=True, text=f"Paddle Inference has this fault too: {alone.text}")
    return answer.replace(text=f"Paddle Inference is wrong too, perhaps for another reason: {answer.text}")


def _as_model(call: Call | None, more: Sequence[int | None], directory: Path) -> tuple[SavedModel, Feeds]:
    """Save the ops behind a call's outputs, and behind ``more`` values, with the call's own weights."""
    if call is None or call.program.replay is None:
        raise InputError("the run holds no program to save")
    path, graph = call.program.replay, call.program.ops
    document = json.loads(path.read_bytes())
    ops = document["program"]["regions"][0]["blocks"][0]["ops"]
    described = json.loads(unseal(path.with_name(path.name.replace(".pir.json", ".json")).read_bytes()))
    ids = {}  # the id in the file, by the graph's value
    for value, (position, index) in described["replay_values"].items():
        results = ops[position]["O"]
        ids[int(value)] = (results[index] if isinstance(results, list) else results)["%"]
    outputs = [value for label, value in graph.outputs.items() if label.startswith(OUTPUT)]
    wanted = [ids[value] for value in dict.fromkeys([*outputs, *more]) if value is not None and value in ids]
    if not wanted:
        raise InputError("Paddle cannot save the ops behind the program's outputs")
    name = {
        "N": "name",
        "AT": {"#": "0.a_str", "D": "output"},
    }  # the reader wants an output; the cut has its own
    ops.append({"#": "1.fetch", "A": [name], "I": [{"%": wanted[0]}], "O": []})
    (directory / PROGRAM).write_text(json.dumps(document), "utf-8")
    whole = SavedModel(directory / PROGRAM, None, read_model(directory / PROGRAM))
    model = ModelCutter(whole).computing(wanted, directory / "model")
    values = model.program.values
    tensors = {values[n].name: call.tensors.get(value) for value, n in ids.items() if n in values}
    arrays = {name: tensor.array() for name, tensor in tensors.items() if name and tensor and tensor.stored}
    if not arrays.keys() >= {*model.program.inputs, *model.program.parameters}:
        raise InputError("the run did not keep all of the program's inputs and weights. Raise --budget")
    if model.program.parameters:
        model.parameters = directory / PARAMETERS
        write_parameters([arrays[name] for name in sorted(model.program.parameters)], model.parameters)
    return model, {name: arrays[name] for name in model.program.inputs}
