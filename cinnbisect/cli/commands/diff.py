"""``cinnbisect diff``"""

from __future__ import annotations

import argparse
import importlib
from pathlib import Path
from typing import Any

from cinnbisect.cli import shared

ORDER = 30

# Other tools' formats. Each module has `recognises(path)` and
# `diff(base, other, tolerance, out, args) -> (result, runs or None)`.
_FOREIGN = ("cinnbisect.saved_tensors.compare", "cinnbisect.ops.diff", "cinnbisect.nan_logs.compare")

# The options that belong to one format, with its module and its name for users.
_REPLAYS, _LOGS = (_FOREIGN[1], "replays of API calls"), (_FOREIGN[2], "NaN/Inf logs")
_OWNERS = {"reference": _REPLAYS, "standard": _REPLAYS, "loss_scale": _LOGS, "table": _LOGS}


def register(subparsers: Any) -> None:
    summary = "compare two saved runs, layer dumps, replays of API calls or NaN/Inf logs"
    example = (
        "cinnbisect diff base/ cinn/ --rtol 1e-3\n"
        "cinnbisect diff cpu/float16 gpu/float16 --reference cpu/float64\n"
        "cinnbisect diff fp32_logs/ fp16_logs/ --loss-scale 1024"
    )
    parser = shared.add_command(subparsers, "diff", summary, example, run)
    parser.add_argument("base", type=Path, metavar="BASE", help="the reference")
    parser.add_argument("other", type=Path, metavar="OTHER", help="the run to judge")
    shared.add_tolerance(parser)
    shared.add_python(parser)
    shared.add_out(parser)
    replays = parser.add_argument_group(_REPLAYS[1])
    replays.add_argument(
        "--reference",
        type=Path,
        metavar="REPLAY",
        help="a more exact replay, against which both are measured",
    )
    replays.add_argument("--standard", choices=("default", "apex"), help="whose rules grade the calls")
    logs = parser.add_argument_group(_LOGS[1])
    logs.add_argument(
        "--loss-scale", type=shared.non_negative, metavar="N", help="OTHER's gradients are N times BASE's"
    )
    logs.add_argument(
        "--table", type=Path, metavar="FILE", help="the .csv or .xlsx for all rows (default: OUT/tensors.csv)"
    )


def _refuse_options(args: argparse.Namespace, module: str | None) -> None:
    from cinnbisect.model.errors import InputError

    for option, (owner, name) in _OWNERS.items():
        if getattr(args, option) is not None and owner != module:
            raise InputError(
                f"--{option.replace('_', '-')} is for {name}, which {args.base} and {args.other} are not. "
                "Leave it out."
            )
    if args.python and module in (_REPLAYS[0], _LOGS[0]):
        raise InputError("--python is for runs that need Paddle to confirm a finding. Leave it out.")


def run(args: argparse.Namespace) -> int:
    from cinnbisect.formats.run_dir import is_run, open_run
    from cinnbisect.pipeline.diff import compare_runs
    from cinnbisect.pipeline.out_dir import claim
    from cinnbisect.runner.script import find_python

    paths, tolerance = (args.base, args.other), shared.tolerance_of(args)
    if not any(map(is_run, paths)):
        for module in map(importlib.import_module, _FOREIGN):
            if any(map(module.recognises, paths)):
                _refuse_options(args, module.__name__)
                with claim(args.out, args.force, [*paths, *filter(None, [args.reference])]) as out:
                    result, runs = module.diff(args.base, args.other, tolerance, out, args)
                    return shared.finish(result, out, runs)
    base, other = map(open_run, paths)
    _refuse_options(args, None)
    with claim(args.out, args.force, paths) as out:
        return shared.finish(
            compare_runs(base, other, tolerance, find_python(args.python)), out, (base, other)
        )
