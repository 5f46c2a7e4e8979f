"""``cinnbisect bisect``"""

from __future__ import annotations

import argparse
import copy
import functools
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cinnbisect.cli import shared

if TYPE_CHECKING:
    from cinnbisect.pipeline.out_dir import OutDir
    from cinnbisect.runner.env import Env

ORDER = 40
_PASSED_ON = ("inputs", "seed", "steps", "python", "rtol", "atol", "timeout")


def register(subparsers: Any) -> None:
    summary = "find the stage, and the passes or op types, that bring a fault in"
    example = (
        "cinnbisect bisect train.py --profile onednn --out search   # the same line resumes it\n"
        "cinnbisect bisect inference.json --inputs inputs.npz"
    )
    parser = shared.add_command(subparsers, "bisect", summary, example, run)
    shared.add_script(parser)
    shared.add_tolerance(parser)
    model = parser.add_argument_group("where SCRIPT is a saved model, as for probe")
    model.add_argument("--inputs", type=Path, metavar="FILE.npz", help="an array for each input, by name")
    model.add_argument("--seed", type=int, help="for generated inputs (default: 0)")
    model.add_argument(
        "--shape", action="append", default=[], metavar="NAME=SIZES", help="of one generated input"
    )


def run(args: argparse.Namespace) -> int:
    from cinnbisect.model.errors import InputError
    from cinnbisect.pipeline.out_dir import claim
    from cinnbisect.probe import is_model
    from cinnbisect.search.bisect.passes import bisect
    from cinnbisect.search.bisect.stages import Ladder
    from cinnbisect.search.journal import JOURNAL, Journal, is_unfinished

    saved = is_model(args.script)
    if not saved and (args.inputs or args.shape or args.seed is not None):
        raise InputError(f"--inputs, --seed and --shape are for a saved model, and {args.script} is not one.")
    if saved and args.script_args:
        raise InputError(f"{args.script} is a saved model, which takes no arguments after --.")
    env, question = None if saved else shared.env_of(args), _question(args)
    with claim(args.out, args.force, keep=not args.force and is_unfinished(args.out)) as out:
        journal = Journal(shared.progress, out.own(JOURNAL), question)
        try:
            env = env or _model_env(args, out)
            env.out = out.path
            ladder = Ladder(env, out, shared.tolerance_of(args), eager=not saved)
            result, answer = bisect(ladder, journal, functools.partial(_command, args, saved))
        except KeyboardInterrupt:
            shared.progress(f"To resume, repeat the command with --out {shlex.quote(str(out.path))}\n")
            raise
        except InputError:
            journal.discard_if_empty()
            raise
        if result.stage in ("prim", "compiler"):
            plugin = result.stage == "compiler" and ":" in env.profile.compiler
            words = ["--profile", args.profile] if plugin else []
            words += ["--python", args.python] if args.python else []
            result.next_commands = [shlex.join(["cinnbisect", "reduce", str(out.path), *words])]
        return shared.finish(result, out, rows=answer.rows(result.stage))


def _model_env(args: argparse.Namespace, out: OutDir) -> Env:
    from cinnbisect.probe import DEFAULT_STEPS, prepare

    driven = copy.copy(args)
    driven.script, driven.script_args = prepare(args.script, out, args.inputs, args.seed or 0, args.shape)
    env = shared.env_of(driven)
    env.steps = DEFAULT_STEPS if args.steps is None else env.steps
    return env


def _question(args: argparse.Namespace) -> str:
    """Return a digest of what the trials depend on, so that no other search resumes from them."""
    from cinnbisect.runner.profiles import load_profile
    from cinnbisect.search.journal import digest

    profiles = [load_profile(name) if name else None for name in (args.profile, args.base)]
    plugins = [Path(profile.compiler.rpartition(":")[0]) for profile in profiles if profile]
    options = [args.script.resolve(), args.script_args, args.shape, *(getattr(args, n) for n in _PASSED_ON)]
    return digest(repr([profiles, options]), filter(None, [args.script, args.inputs, *plugins]))


def _command(args: argparse.Namespace, saved: bool, options: list[str], only_records: bool) -> str:
    verb = "probe" if saved else "record" if only_records else "run"
    words = ["cinnbisect", verb, str(args.script), *options]
    words += ["--base", options[1]] if saved and only_records else []
    for name in _PASSED_ON:
        if getattr(args, name) is not None and not (verb == "record" and name.endswith("tol")):
            words += [f"--{name}", str(getattr(args, name))]
    words += [word for shape in args.shape for word in ("--shape", shape)]
    return shlex.join([*words, "--", *args.script_args] if args.script_args else words)
