"""``bisect``: find a fault as ``run`` does, and then its stage, its passes and a setting that avoids it."""

from __future__ import annotations

import contextlib
import functools
import shlex
from collections.abc import Iterator
from pathlib import Path

from cinnbisect.analysis.verdict import conclude
from cinnbisect.formats import run_files
from cinnbisect.formats.report_file import REPORT, read_report
from cinnbisect.jobs.request import Request
from cinnbisect.jobs.run import Finish
from cinnbisect.jobs.saved_request import resume_request, save_request
from cinnbisect.model.errors import InconclusiveError, InputError
from cinnbisect.model.result import Result
from cinnbisect.pipeline.out_dir import DEFAULT_PARENT, OutDir, claim, new_numbered
from cinnbisect.pipeline.publish import publish
from cinnbisect.pipeline.run import record_and_assess
from cinnbisect.probe.bisection import bisect_anything
from cinnbisect.probe.deployed import Checked
from cinnbisect.probe.model_files import is_model
from cinnbisect.probe.subject import DEFAULT_STEPS, Probed, driver, open_subject
from cinnbisect.runner.env import Env
from cinnbisect.runner.launch import Progress
from cinnbisect.runner.profiles import load_profile
from cinnbisect.runner.script import find_python
from cinnbisect.search.bisect.job import Command, Search, search_saved_call
from cinnbisect.search.bisect.summary import Bisection
from cinnbisect.search.bisect.trials import Script
from cinnbisect.search.journal import JOURNAL, Journal, digest, is_unfinished
from cinnbisect.search.replay_trials import recorded_profile
from cinnbisect.search.worker import on_the_runs_card

_WITH_A_RESULT = ("python", "timeout", "budget", "out", "force")  # the options that change no answer
_FOUND = "found.json"  # the fault that an unfinished search is about
_FAULTY = ("mismatch", "crash")


def bisect(request: Request, progress: Progress = lambda _: None, finish: Finish = publish) -> Result:
    """``request.script`` is a script, a saved model, or the result of ``run``."""
    is_result = (request.script / REPORT).is_file()
    with (_from_result if is_result else _search)(request, progress) as (request, found, out):
        result = found.result
        eager = result.base.settings.get("eager")
        if result.stage and (result.stage != "static" or eager) and (result.findings or not result.symptom):
            result.next_commands = [request.reduce_line(result, out.path)]
        finish(result, out, found.runs, found.rows)
        return result


@contextlib.contextmanager
def _from_result(asked: Request, progress: Progress) -> Iterator[tuple[Request, Checked, OutDir]]:
    path, here = asked.script.absolute(), Path.cwd()
    result = _searchable(asked)
    result.next_commands = []
    request = resume_request(path)
    if request is None:
        profile = load_profile(asked.profile) if asked.profile else recorded_profile(result, asked.script)
        python = on_the_runs_card(find_python(asked.python), result.other)
        with claim(asked.out, asked.force, [asked.script]) as out:
            answer = search_saved_call(result, profile, python, Journal(progress), asked.timeout)
            result.notices.append(
                "only the recorded program was searched, and no setting was tried. The script is run again "
                "only for a result that your own `cinnbisect run` wrote in this place. Else give the script"
            )
            yield asked, _checked(result, answer), out
        return
    if asked.profile not in (None, request.profile):
        raise InputError(f"{asked.script} was made with --profile {request.profile}. Leave --profile out.")
    asked = asked.replace(python=asked.python and find_python(asked.python))
    request = request.replace(
        **{name: getattr(asked, name) for name in _WITH_A_RESULT if getattr(asked, name)}
    )
    if Path.cwd() != here:
        result.notices.append(f"the script ran in {Path.cwd()}, where its commands below have to run too")
        request = request.replace(out=here / asked.out if asked.out else new_numbered(here / DEFAULT_PARENT))
    with _search(request, progress, result, path) as searched:
        yield searched


def _searchable(asked: Request) -> Result:
    result = read_report(asked.script)
    if result.verdict not in _FAULTY:
        raise InconclusiveError(
            f"there is nothing to search: the verdict in {asked.script / REPORT} is {result.verdict}."
        )
    given = {name for name, value in vars(asked).items() if value or (value == 0 and value is not False)}
    if given - {"script", "profile", *_WITH_A_RESULT}:
        raise InputError(
            f"{asked.script} is a result, which fixes what is run and compared. "
            "Give only --out, --force, --timeout, --budget or --python, or give the script in its place."
        )
    if "deployed" in result.details:
        raise InputError(f"{asked.script} is the result of a Predictor. Give bisect the model or the script.")
    return result


@contextlib.contextmanager
def _search(
    request: Request, progress: Progress, known: Result | None = None, its_path: Path | None = None
) -> Iterator[tuple[Request, Checked, OutDir]]:
    subject = _saved_model(request)
    source = subject or request.env(progress)
    if any(profile and profile.eager for profile in request.profiles()[:1]):
        raise InputError("nothing lies below the profile eager. Give one that compiles or decomposes.")
    files = [*request.input_files(subject.model.files if subject else ()), *filter(None, [its_path])]
    resume = not request.force and is_unfinished(request.out)
    with claim(request.out, request.force, files, keep=resume) as out:
        journal = Journal(progress, out.own(JOURNAL), _question(request, its_path))
        command = functools.partial(_command, request, subject is not None)
        try:
            env = source if isinstance(source, Env) else _model_env(request, source, out, progress)
            env.out = out.path

            def in_executor() -> Checked:
                result = known or _find_fault(request, env, out)
                return _narrow_down(result, env, out, journal, command, trusted=known is not None)

            found = (
                in_executor() if known else bisect_anything(subject, env, out, journal, command, in_executor)
            )
        except KeyboardInterrupt:
            progress(f"To resume, repeat the command with --out {shlex.quote(str(out.path))}\n")
            raise
        except InputError:
            journal.discard_if_empty()
            raise
        out.remove(out.path / _FOUND)
        yield request, found, out


def _find_fault(request: Request, env: Env, out: OutDir) -> Result:
    """Investigate as ``run`` does, but at every stage above the base, unless an interrupted search has."""
    with contextlib.suppress(InputError):
        earlier = run_files.read(out.path / _FOUND, out.path, Result)
        if earlier.base.python == find_python(env.python):  # an interpreter that only a file names is not run
            return earlier
    for entry in out.entries():
        if entry.is_dir() and entry.name != "model":
            out.renew(entry.name)
    env.every_stage = env.watches and env.given_base is None
    env.judges_in_memory = env.watches
    result = conclude(record_and_assess(env, out, request.tolerance))
    if result.verdict in _FAULTY:
        run_files.write(out.own(_FOUND), result)
        save_request(request.replace(profile=request.profile or env.profile.reference), out)
    return result


def _narrow_down(
    result: Result, env: Env, out: OutDir, journal: Journal, command: Command, trusted: bool
) -> Checked:
    """A ``trusted`` result is this user's own, so its interpreter may be run."""
    if result.verdict not in _FAULTY:
        return _checked(result, Bisection())
    seen = env.base_recording.python if env.base_recording else None
    named = result.base.python if trusted and not env.python else ""
    python = seen or on_the_runs_card(named or find_python(env.python), result.base)
    return _checked(result, Search(Script(result, env, out, python, journal), command).run())


def _checked(result: Result, answer: Bisection) -> Checked:
    result.details["bisect"] = answer.as_json()
    return Checked(result, answer.rows(result.stage), [], None)


def _saved_model(request: Request) -> Probed | None:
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


def _model_env(request: Request, subject: Probed, out: OutDir, progress: Progress) -> Env:
    script, args = driver(subject.write(out))
    env = request.replace(script=script, script_args=args).env(progress, DEFAULT_STEPS)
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
