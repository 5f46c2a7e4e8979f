"""Ask Paddle Inference's Predictor, optimised against unoptimised, whether a finding shows there."""

from __future__ import annotations

import contextlib
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from msgspec import Struct

from cinnbisect.agent.common import wire
from cinnbisect.model.result import Comparison, Result, Tolerance
from cinnbisect.model.tensor import Tensor
from cinnbisect.numerics.compare import compare
from cinnbisect.probe.recorded import Recorded
from cinnbisect.probe.tensor_table import as_tensors
from cinnbisect.report import wording
from cinnbisect.runner.entry_points import Entry, agent_command
from cinnbisect.runner.env import Env
from cinnbisect.runner.environment import environment
from cinnbisect.runner.processes import ProcessTree
from cinnbisect.runner.script import find_python

FIRST_CALLS = (0, 1, 2)  # some kernels go wrong only once they have cached something

Outputs = dict[int, Tensor]


class Answer(Struct):
    """``unknown`` means that the unoptimised Predictor failed, so there was nothing to compare with."""

    outcome: Literal["agrees", "differs", "crashes", "unknown"]
    shows_finding: bool | None = None  # None where there is no finding, or the outputs cannot tell
    calls: int = 0  # how many were compared
    call: int | None = None  # the first that differs or crashes
    output: str = ""
    comparison: Comparison | None = None
    detail: str = ""
    text: str = ""


@dataclass
class Predictions:
    calls: list[int]
    plain: list[Outputs] = field(default_factory=list)
    optimised: list[Outputs] = field(default_factory=list)
    failure: str = ""  # why there are fewer of these than calls
    interrupted: bool = False  # from outside, which says nothing about the model


def predict(env: Env, directory: Path, devices: Sequence[str], step: int, log: Path) -> Predictions:
    """``step`` is that of the finding. Of the other calls, the first few and the ends of ranges are kept."""
    calls = sorted({*FIRST_CALLS, step, *(end for ends in env.steps for end in ends)})
    found, limit = Predictions(calls), env.other_launch().timeout
    cinn = env.profile.compiler == "cinn"
    # The Predictor turns CINN on for itself; the variable would do so for the unoptimised one too.
    variables = environment(env.profile.env, env.profile.cinn_backend) | {"FLAGS_use_cinn": "0"}
    with tempfile.TemporaryDirectory(prefix="cinnbisect-") as scratch, open(log, "wb") as output:
        target = Path(scratch, "outputs.bin")
        target.touch()
        arguments = str(directory), list(devices), cinn, calls, str(target)
        command = agent_command(find_python(env.python), Entry.PREDICT, *arguments)
        with ProcessTree(command, variables, stdout=output, stderr=subprocess.STDOUT, cwd=scratch) as tree:
            try:
                code = tree.root.wait(limit)
            except subprocess.TimeoutExpired:
                found.failure = f"still running after {limit:g} s"
            else:
                found.failure = signal.Signals(-code).name if code < 0 else f"exit status {code}"
                found.interrupted = -code in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
        _read(target, found)
    return found


def _read(path: Path, found: Predictions) -> None:
    with open(path, "rb") as file, contextlib.suppress(EOFError):
        while True:
            message, arrays = wire.receive(file)
            if "error" in message:
                found.failure = message["error"]
            else:
                side = found.plain if len(found.plain) < len(found.calls) else found.optimised
                side.append(as_tensors(arrays))


def judge(found: Predictions, names: Sequence[str], result: Result, recorded: Recorded | None) -> Answer:
    answer = _outcome(found, names, result.tolerance)
    relation = ""
    if result.verdict == "crash" and answer.outcome != "unknown":
        answer.shows_finding = answer.outcome == "crashes"
        relation = "it fails there too" if answer.shows_finding else "the crash does not show there"
    elif result.findings and recorded is not None and answer.outcome in ("agrees", "differs"):
        answer.shows_finding, relation = _shows(found, answer, recorded, result.tolerance)
    answer.text = f"{relation}: {_describe(answer)}" if relation else _describe(answer)
    return answer


def _outcome(found: Predictions, names: Sequence[str], tolerance: Tolerance) -> Answer:
    compared = len(found.optimised)
    for call, plain, optimised in zip(found.calls, found.plain, found.optimised):
        for number, name in enumerate(names):
            seen = compare(plain[number], optimised[number], tolerance)
            if not seen.agrees:
                return Answer("differs", calls=compared, call=call, output=name, comparison=seen)
    if compared == len(found.calls):
        return Answer("agrees", calls=compared)
    if found.interrupted or len(found.plain) < len(found.calls):
        return Answer("unknown", calls=compared, detail=found.failure)
    return Answer("crashes", calls=compared, call=found.calls[compared], detail=found.failure)


def _shows(
    found: Predictions, answer: Answer, recorded: Recorded, tolerance: Tolerance
) -> tuple[bool | None, str]:
    """Other outputs alone could come from another fault. The same wrong outputs could not."""
    base, wrong = recorded.base_outputs(), recorded.outputs()
    if _same(base, wrong, tolerance):
        return None, "the finding does not reach the outputs on these inputs, so the Predictor cannot show it"
    if answer.outcome == "agrees":
        return False, "the finding does not show there"
    position = found.calls.index(recorded.step)
    if position < len(found.optimised) and _same(wrong, list(found.optimised[position].values()), tolerance):
        return True, "the finding shows there, with the same wrong outputs"
    return None, "it is wrong there too, but in another way, so the cause may be another"


def _same(left: Sequence[Tensor | None], right: Sequence[Tensor | None], tolerance: Tolerance) -> bool:
    pairs = zip(left, right)
    return len(left) == len(right) and all(a and b and compare(a, b, tolerance).agrees for a, b in pairs)


def _describe(answer: Answer) -> str:
    when = f" at call {answer.call}" if answer.call else ""
    if answer.comparison is not None:
        how = f"{answer.output}, {wording.difference(answer.comparison)}"
        return f"the optimised Predictor differs from the unoptimised{when} in {how}"
    if answer.outcome == "crashes":
        return f"only the optimised Predictor fails{when}, with {answer.detail}"
    if answer.outcome == "unknown":
        return f"the Predictor could not be checked: {answer.detail}"
    return f"the optimised Predictor agrees with the unoptimised in {wording.plural(answer.calls, 'call')}"
