"""``cinnbisect bisect``"""

from __future__ import annotations

import argparse
import functools
import shlex

from cinnbisect.cli import output
from cinnbisect.cli.request import Request
from cinnbisect.model.errors import InputError
from cinnbisect.pipeline.out_dir import OutDir, claim
from cinnbisect.probe.bisection import bisect_anything
from cinnbisect.probe.model_files import is_model
from cinnbisect.probe.subject import DEFAULT_STEPS, Subject, driver, open_subject
from cinnbisect.runner.env import Env
from cinnbisect.search.bisect.stages import Ladder
from cinnbisect.search.journal import JOURNAL, Journal, digest, is_unfinished


def run(args: argparse.Namespace) -> int:
    request = Request.of(args)
    subject = _saved_model(request)
    saved = subject is not None
    source = subject or request.env()
    files = request.input_files(subject.model.files if subject else ())
    question = _question(request)
    resume = not request.force and is_unfinished(request.out)
    with claim(request.out, request.force, files, keep=resume) as out:
        journal = Journal(output.progress, out.own(JOURNAL), question)
        try:
            env = source if isinstance(source, Env) else _model_env(request, source, out)
            env.out = out.path
            ladder = Ladder(env, out, request.tolerance, eager=not saved)
            found = bisect_anything(subject, ladder, journal, functools.partial(_command, request, saved))
        except KeyboardInterrupt:
            output.progress(f"To resume, repeat the command with --out {shlex.quote(str(out.path))}\n")
            raise
        except InputError:
            journal.discard_if_empty()
            raise
        result = found.result
        if result.stage in ("prim", "compiler") or (result.stage and result.base.settings.get("eager")):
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
    env = request.replace(script=script, script_args=args).env(DEFAULT_STEPS)
    env.watches = False
    return env


def _question(request: Request) -> str:
    """Return a digest of what the trials depend on, so that no other search resumes from them."""
    profiles = request.profiles()
    plugins = [profile.plugin for profile in profiles if profile]
    line = request.replace(script=request.script.resolve(), profile=None, base=None).command_line("bisect")
    return digest(repr([profiles, line]), filter(None, [request.script, request.inputs, *plugins]))


def _command(request: Request, saved: bool, profile: str, base: str | None, only_records: bool) -> str:
    if saved:  # `probe` cannot only record, so it compares the profile with itself
        return request.replace(profile=profile, base=profile if only_records else base).command_line("probe")
    return request.replace(profile=profile, base=base).command_line("record" if only_records else "run")
