"""``reduce`` for a fault of the Predictor: the cut-down model, and a script that runs it."""

from __future__ import annotations

import math
import shutil
import textwrap
from pathlib import Path

import jinja2
from msgspec import Struct

from cinnbisect.agent.common.agreement import DEFAULT_RTOL
from cinnbisect.agent.common.minimize import FLAKY_RUNS
from cinnbisect.agent.common.predictor_config import PARAMETERS, PROGRAM, REPEATED, Setting
from cinnbisect.formats import run_files
from cinnbisect.model.comparison import Tolerance
from cinnbisect.model.errors import InconclusiveError
from cinnbisect.model.result import Result
from cinnbisect.pipeline.out_dir import OutDir, claim
from cinnbisect.probe.inputs import read_inputs, write_inputs
from cinnbisect.probe.judge import Answer, PredictorJudge
from cinnbisect.probe.locate import ModelShrinker
from cinnbisect.probe.model_files import checked_copy, open_model
from cinnbisect.probe.pass_search import Cause
from cinnbisect.probe.predictor import Case, PredictorWorker, deleting
from cinnbisect.report import wording
from cinnbisect.runner.env import COMPILE_SECONDS
from cinnbisect.runner.launch import Progress
from cinnbisect.search.handover import DIRECTORY, check_room, run_reproducer, surroundings
from cinnbisect.search.replay_trials import switches
from cinnbisect.search.reproducer import SCRIPT, TEMPLATES

SMALLEST = "predictor-fault"  # in a result
_FAULT, _INPUTS = "fault.json", "inputs-{}.npz"
_TEMPLATES = TEMPLATES.overlay(
    loader=jinja2.ChoiceLoader([jinja2.PackageLoader(f"cinnbisect.{name}") for name in ("probe", "search")]),
    cache_size=0,
)
_LINE_WIDTH = 100  # of the list of deleted passes in the script


class PredictorFault(Struct):
    """With the model and the inputs beside it, this is the smallest case that showed the fault."""

    settings: list[Setting]  # they end by deleting the passes that the fault does not need
    reference: list[Setting]
    handles: bool
    calls: int
    variables: dict[str, str]
    tolerance: Tolerance
    answer: Answer
    cause: Cause
    advice: list[str]
    minimal: bool


def keep_smallest(smallest: ModelShrinker, cause: Cause, advice: list[str], out: OutDir) -> None:
    """Save the case that ``reduce`` starts from, so that it needs neither the model nor the script."""
    directory = out.renew(SMALLEST)
    judge, case = smallest.judge, smallest.judge.case
    _write_case(case, directory)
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
    out.note_checksums(SMALLEST)


def _write_case(case: Case, directory: Path) -> None:
    checked_copy(case.model, directory)
    if case.model.parameters:
        shutil.copyfile(case.model.parameters, directory / PARAMETERS)
    for call, feeds in enumerate(case.calls):
        write_inputs(feeds, directory / _INPUTS.format(call))


def has_fault(result: Path) -> bool:
    return (result / SMALLEST / _FAULT).exists()


def reduce_fault(
    path: Path, result: Result, python: str, timeout: float | None, force: bool, progress: Progress
) -> tuple[str, list[tuple[str, str]], Path]:
    """Return the reproducer's title, lines for the terminal, and its directory."""
    fault = _read_fault(path / SMALLEST)
    with claim(path, keep=True) as out, PredictorWorker(python, switches(fault.variables), timeout) as worker:
        check_room(out, force)
        judge = PredictorJudge(worker, _read_case(path / SMALLEST, fault, worker.scratch), fault.tolerance)
        smallest = ModelShrinker(judge, fault.answer, fault.cause.flaky, progress)
        if not fault.minimal:
            smallest.run()
        progress("verifying the reproducer in a fresh process")
        directory = worker.scratch / DIRECTORY
        ops = [smallest.cutter.model.program.values[number].op for number in smallest.cutter.ops]
        title = _title(ops, fault)
        _write_case(smallest.judge.case, directory)
        _write_script(directory, smallest.judge, fault, title)
        printed = _verify(directory, worker, fault.cause.flaky)
        report = _TEMPLATES.get_template("report.md.jinja").render(
            surroundings(result, python),
            title=title,
            paddle=worker.paddle,
            device="gpu" if any(s.method == "enable_use_gpu" for s in fault.settings) else "cpu",
            ops=wording.op_chain(ops),
            fault=fault,
            printed=printed,
        )
        (directory / "report.md").write_text(wording.printable(report), "utf-8")
        shutil.move(directory, out.renew(DIRECTORY))
        out.note_checksums(DIRECTORY)
    rows = [
        ("ops", f"{len(ops)}, as a saved model: {wording.op_chain(ops)}"),
        ("passes", wording.listed(fault.cause.passes)),
        ("prints", "\n".join(printed)),
        ("flaky", "the fault does not show in every run" if fault.cause.flaky else ""),
        ("checked", "in a fresh process, on Paddle Inference's Predictor"),
    ]
    return title, rows, path / DIRECTORY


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


def _title(ops: list[str], fault: PredictorFault) -> str:
    what = "Different values from" if fault.answer.outcome == "differs" else "Crash in"
    names = wording.listed([name.partition(".")[2] for name in ops], " + ")
    passes = [name for name in fault.cause.passes if name.isidentifier()]
    return f"{what} {names} in Paddle Inference" + (f" with {wording.listed(passes)}" if passes else "")


def _write_script(directory: Path, judge: PredictorJudge, fault: PredictorFault, title: str) -> None:
    case, program, tolerance = judge.case, judge.case.model.program, judge.tolerance
    deleted = [s.args[0] for s in case.settings if s.method == "delete_pass" and s.args]
    deleted = [name for name in dict.fromkeys(deleted) if isinstance(name, str) and name.isidentifier()]
    kinds = {name: program.values[number].type for name, number in program.outputs.items()}
    rtols = {name: DEFAULT_RTOL.get(kind.dtype if kind else "", 0) for name, kind in kinds.items()}
    text = _TEMPLATES.get_template("repro.py.jinja").render(
        title=title,
        variables=judge.worker.variables,
        passes=[name for name in fault.cause.passes if name.isidentifier()],
        deleted=textwrap.wrap(" ".join(deleted), _LINE_WIDTH, break_long_words=False),
        settings=[s.as_python() for s in case.settings if s not in deleting(deleted)],
        reference=[setting.as_python() for setting in case.reference],
        parameters=case.model.parameters is not None,
        calls=len(case.calls),
        handles=case.uses_handles,
        dtypes={name: kind.dtype for name, kind in program.inputs.items()},
        crash=fault.answer.outcome == "crashes",
        timeout=_time_limit(judge.worker),
        rtols=rtols if tolerance.rtol is None else dict.fromkeys(rtols, tolerance.rtol),
        bfloat16=False,  # the script turns such outputs into float32
        atol=tolerance.atol,
    )
    (directory / SCRIPT).write_text(text, "utf-8")


def _time_limit(worker: PredictorWorker) -> int:
    return math.ceil(min(worker.time_limit, COMPILE_SECONDS))


def _verify(directory: Path, worker: PredictorWorker, flaky: bool) -> list[str]:
    """Return what the script prints."""
    limit = 2 * _time_limit(worker)  # the script has two sides
    for _ in range(FLAKY_RUNS if flaky else 1):
        status, printed = run_reproducer(worker.python, directory, limit)
        if status == 1 and printed:
            break
    else:
        raise InconclusiveError(
            f"in a fresh process the reproducer exits {status} without showing the fault. Check that "
            "--python and the processor are those of the run, since oneDNN picks its kernels by processor."
        )
    if run_reproducer(worker.python, directory, limit, "--no-compile")[0] != 0:
        raise InconclusiveError("the reproducer fails in the unoptimised Predictor too, so it shows nothing.")
    return printed
