"""``cinnbisect bisect``"""

from __future__ import annotations

import argparse
import functools
import shlex
from pathlib import Path

from cinnbisect.cli import output
from cinnbisect.formats.report_file import REPORT, read_report
from cinnbisect.jobs.request import Request
from cinnbisect.jobs.saved_request import resume_request
from cinnbisect.model.errors import InconclusiveError, InputError
from cinnbisect.model.result import Result
from cinnbisect.pipeline.out_dir import DEFAULT_PARENT, OutDir, claim, new_numbered
from cinnbisect.probe.bisection import bisect_anything
from cinnbisect.probe.deployed import Checked
from cinnbisect.probe.model_files import is_model
from cinnbisect.probe.subject import DEFAULT_STEPS, Subject, driver, open_subject
from cinnbisect.runner.env import Env
from cinnbisect.runner.profiles import load_profile
from cinnbisect.runner.script import find_python
from cinnbisect.search.bisect.job import bisect, bisect_recording
from cinnbisect.search.bisect.stages import Ladder
from cinnbisect.search.bisect.summary import Bisection
from cinnbisect.search.journal import JOURNAL, Journal, digest, is_unfinished
from cinnbisect.search.replay_trials import recorded_profile
from cinnbisect.search.worker import on_the_runs_card

_WITH_A_RESULT = ("python", "timeout", "budget", "out", "force")  # the options that change no answer


def run(args: argparse.Namespace) -> int:
    request = Request.of(args)
    return _from_result(request) if (request.script / REPORT).is_file() else _search(request)


def _from_result(asked: Request) -> int:
    path, here = asked.script.absolute(), Path.cwd()
    result = read_report(asked.script)
    if result.verdict not in ("mismatch", "crash"):
        raise InconclusiveError(
            f"there is nothing to search: the verdict in {asked.script / REPORT} is {result.verdict}."
        )
    given = {
        name: value
        for name, value in vars(asked).items()
        if value is not None and value is not False and value not in ([], ())
    }
    if given.keys() - {"script", "profile", *_WITH_A_RESULT}:
        raise InputError(
            f"{asked.script} is a result, which fixes what is run and compared. "
            "Give only --out, --force, --timeout, --budget or --python, or give the script in its place."
        )
    if "deployed" in result.details:
        raise InputError(f"{asked.script} is the result of a Predictor. Give bisect the model or the script.")
    result.next_commands = []
    given |= {"python": find_python(asked.python)} if asked.python else {}
    request = resume_request(path)
    if request is None:
        return _search_recording(asked, result)
    if asked.profile not in (None, request.profile):
        raise InputError(f"{asked.script} was made with --profile {request.profile}. Leave --profile out.")
    request = request.replace(**{name: given[name] for name in _WITH_A_RESULT if name in given})
    if Path.cwd() != here:
        result.notices.append(f"the script ran in {Path.cwd()}, where its commands below have to run too")
        request = request.replace(out=here / asked.out if asked.out else new_numbered(here / DEFAULT_PARENT))
    return _search(request, result, path)


def _search(request: Request, known: Result | None = None, its_path: Path | None = None) -> int:
    subject = _saved_model(request)
    saved = subject is not None
    source = subject or request.env(output.progress)
    files = [*request.input_files(subject.model.files if subject else ()), *filter(None, [its_path])]
    question = _question(request, its_path)
    resume = not request.force and is_unfinished(request.out)
    with claim(request.out, request.force, files, keep=resume) as out:
        journal = Journal(output.progress, out.own(JOURNAL), question)
        try:
            env = source if isinstance(source, Env) else _model_env(request, source, out)
            env.out = out.path
            ladder = Ladder(env, out, request.tolerance, eager=not saved)
            command = functools.partial(_command, request, saved)
            if known is None:
                found = bisect_anything(subject, ladder, journal, command)
            else:
                if not request.python:  # this user's own run has seen that interpreter
                    ladder.seen_python = on_the_runs_card(known.base.python, known.base) or None
                found = _checked(*bisect(ladder, journal, command, known))
        except KeyboardInterrupt:
            output.progress(f"To resume, repeat the command with --out {shlex.quote(str(out.path))}\n")
            raise
        except InputError:
            journal.discard_if_empty()
            raise
        return _finish(request, found, out)


def _search_recording(request: Request, result: Result) -> int:
    profile = load_profile(request.profile) if request.profile else recorded_profile(result, request.script)
    python = on_the_runs_card(find_python(request.python), result.other)
    with claim(request.out, request.force, [request.script]) as out:
        answer = bisect_recording(result, profile, python, Journal(output.progress), request.timeout)
        result.notices.append(
            "only the recorded program was searched, and no setting was tried. The script is run again "
            "only for a result that your own `cinnbisect run` wrote in this place. Otherwise give the script"
        )
        return _finish(request, _checked(result, answer), out)


def _checked(result: Result, answer: Bisection) -> Checked:
    return Checked(result, answer.rows(result.stage), [], None)


def _finish(request: Request, found: Checked, out: OutDir) -> int:
    result = found.result
    reducible = result.stage in ("prim", "compiler") or (result.stage and result.base.settings.get("eager"))
    if reducible and (result.findings or result.symptom is None):
        result.next_commands = [request.reduce_line(result, out.path)]
    return output.finish(result, out, found.runs, found.rows)


def _saved_model(request: Request) -> Subject | None:
    if not is_model(request.script):
        if request.inputs or request.shape or request.seed is not None:
            raise InputError(
                f"--inputs, --seed and --shape are for a saved model, and {request.script} is not one."
            )
        return None
    if request.to_static:
        raise InputError(f"--to-static is for a script, and {request.script} is a saved model. Leave it out.")
    if request.script_args:
        raise InputError(f"{request.script} is a saved model, which takes no arguments after --.")
    return open_subject(request.script, request.inputs, request.seed or 0, request.shape)


def _model_env(request: Request, subject: Subject, out: OutDir) -> Env:
    script, args = driver(subject.write(out))
    env = request.replace(script=script, script_args=args).env(output.progress, DEFAULT_STEPS)
    env.watches = False
    return env


def _question(request: Request, result: Path | None) -> str:
    """Return a digest of what the trials depend on, so that no other search resumes from them."""
    profiles = request.profiles()
    plugins = [profile.plugin for profile in profiles if profile]
    line = request.replace(script=request.script.resolve(), profile=None, base=None).command_line("bisect")
    return digest(
        repr([profiles, line]),
        filter(None, [request.script, request.inputs, *plugins, result and result / REPORT]),
    )


def _command(request: Request, saved: bool, profile: str, base: str | None, only_records: bool) -> str:
    if saved:  # `probe` cannot only record, so it compares the profile with itself
        return request.replace(profile=profile, base=profile if only_records else base).command_line("probe")
    return request.replace(profile=profile, base=base).command_line("record" if only_records else "run")
