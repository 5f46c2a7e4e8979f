"""``run`` on whatever it is given: a script, a saved model, or an earlier result to be checked again."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from pathlib import Path

from cinnbisect.formats.report_file import REPORT, read_report
from cinnbisect.jobs.probe import probe
from cinnbisect.jobs.request import Request
from cinnbisect.jobs.run import Finish, run
from cinnbisect.jobs.saved_request import resume_request, save_request
from cinnbisect.model.errors import InputError
from cinnbisect.model.result import Finding, Result
from cinnbisect.model.run import Run
from cinnbisect.pipeline.out_dir import DEFAULT_PARENT, OutDir, new_numbered
from cinnbisect.pipeline.publish import Rows, publish
from cinnbisect.probe.model_files import is_model
from cinnbisect.runner.launch import Progress
from cinnbisect.runner.script import find_python
from cinnbisect.search.journal import crash_cause

_MAY_CHANGE = ("python", "base_python", "timeout", "budget", "out", "force")  # when a result is checked again


def run_any(request: Request, progress: Progress = lambda _: None, finish: Finish = publish) -> Result:
    if os.path.isfile(request.script / REPORT):
        return _check_again(request, progress, finish)
    if not is_model(request.script):
        return run(request, progress, finish)
    if request.script_args or request.train or request.to_static or request.watch or request.base_python:
        raise InputError(
            f"{request.script} is a saved model. Leave out --train, --to-static, --watch, --base-python "
            "and anything after --."
        )

    def save_and_finish(result: Result, out: OutDir, runs: tuple[Run, Run] | None, rows: Rows) -> None:
        with contextlib.suppress(FileNotFoundError):  # a model of the old format has no base run
            save_request(request, out)
        finish(result, out, runs, rows)

    return probe(request, progress, save_and_finish)


def _check_again(asked: Request, progress: Progress, finish: Finish) -> Result:
    old, here, path = read_report(asked.script), Path.cwd(), asked.script.resolve()
    unset = Request(asked.script, [])
    given = {
        field.name: getattr(asked, field.name)
        for field in dataclasses.fields(asked)
        if getattr(asked, field.name) not in (getattr(unset, field.name), [], ())
    }
    if given.keys() - set(_MAY_CHANGE):
        raise InputError(
            f"{asked.script} is a result, which fixes what is run and compared. Give only --python, "
            "--base-python, --timeout, --budget, --out or --force, or give the script in its place."
        )
    if asked.out and (path.is_relative_to(asked.out.resolve()) or asked.out.resolve().is_relative_to(path)):
        raise InputError(f"the output would go into, or replace, the input {path}. Choose another --out.")
    given |= {name: find_python(given[name]) for name in ("python", "base_python") if name in given}
    request = resume_request(path)
    if request is None:
        raise InputError(
            f"{asked.script} was not written in this place by your own `cinnbisect run` or `sweep`, and a "
            "result from elsewhere must not choose what runs here. Give run the script or the model."
        )
    if Path.cwd() != here:
        given["out"] = here / asked.out if asked.out else new_numbered(here / DEFAULT_PARENT)
    if "chosen because" in old.remark:  # a named profile would leave the stages below it out
        given["profile"] = None

    def compare_and_finish(new: Result, out: OutDir, runs: tuple[Run, Run] | None, rows: Rows) -> None:
        if old.verdict in ("mismatch", "crash"):
            state = _state_of_fault(old, new)
            new.details["again"] = {"result": str(asked.script), "fault": state}
            builds = f"it was found on Paddle {old.other.paddle}, and this is {new.other.paddle or 'unknown'}"
            rows = [*rows, ("again", f"{state}: the fault of {asked.script}; {builds}")]
        finish(new, out, runs, rows)

    return run_any(request.replace(**given), progress, compare_and_finish)


def _state_of_fault(old: Result, new: Result) -> str:
    """Only a match says that it is fixed. Another fault may hide it, or be the same one in another form."""
    if new.verdict == "match" and new.profile == old.profile:
        return "fixed"
    if new.verdict == old.verdict == "crash":
        same = crash_cause(new.other.error or new.reason) == crash_cause(old.other.error or old.reason)
    elif old.findings:
        same = any(_place(then) == _place(now) for then in old.findings for now in new.findings)
    else:
        same = new.verdict == old.verdict and not new.findings and _symptom(old) == _symptom(new)
    return "still there" if same else "cannot tell"


def _place(finding: Finding) -> tuple[str, list[str]]:
    """Lines are left out, since the user may have edited the script."""
    return finding.phase, finding.ops


def _symptom(result: Result) -> object:
    red = [test.name for test in result.other.tests if test.outcome == "red"]
    return result.symptom and (result.symptom.result, result.symptom.test), red
