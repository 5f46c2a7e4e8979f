"""``cinnbisect diff``"""

from __future__ import annotations

import argparse
import importlib

from cinnbisect.cli import output
from cinnbisect.formats.run_dir import is_run, open_run
from cinnbisect.model.errors import InputError
from cinnbisect.model.result import Tolerance
from cinnbisect.pipeline.diff import compare_runs
from cinnbisect.pipeline.out_dir import claim
from cinnbisect.runner.script import find_python

# Other tools' formats. Each module has `recognises(path)` and
# `diff(base, other, tolerance, out, args) -> (result, runs or None)`.
_FOREIGN = ("cinnbisect.saved_tensors.compare", "cinnbisect.ops.diff", "cinnbisect.nan_logs.compare")

# The options that belong to one format, with its module and its name for users.
_REPLAYS, _LOGS = (_FOREIGN[1], "replays of API calls"), (_FOREIGN[2], "NaN/Inf logs")
_OWNERS = {"reference": _REPLAYS, "standard": _REPLAYS, "loss_scale": _LOGS, "table": _LOGS}


def _refuse_options(args: argparse.Namespace, module: str | None) -> None:
    for option, (owner, name) in _OWNERS.items():
        if getattr(args, option) is not None and owner != module:
            raise InputError(
                f"--{option.replace('_', '-')} is for {name}, which {args.base} and {args.other} are not. "
                "Leave it out."
            )
    if args.python and module in (_REPLAYS[0], _LOGS[0]):
        raise InputError("--python is for runs that need Paddle to confirm a finding. Leave it out.")


def run(args: argparse.Namespace) -> int:
    paths, tolerance = (args.base, args.other), Tolerance(args.rtol, args.atol)
    if not any(map(is_run, paths)):
        for module in map(importlib.import_module, _FOREIGN):
            if any(map(module.recognises, paths)):
                _refuse_options(args, module.__name__)
                with claim(args.out, args.force, [*paths, *filter(None, [args.reference])]) as out:
                    result, runs = module.diff(args.base, args.other, tolerance, out, args)
                    return output.finish(result, out, runs)
    base, other = map(open_run, paths)
    _refuse_options(args, None)
    with claim(args.out, args.force, paths) as out:
        return output.finish(
            compare_runs(base, other, tolerance, find_python(args.python)), out, (base, other)
        )
