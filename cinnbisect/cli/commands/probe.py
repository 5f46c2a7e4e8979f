"""``cinnbisect probe``"""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cinnbisect.cli import shared

if TYPE_CHECKING:
    from cinnbisect.probe.job import Options
    from cinnbisect.probe.subject import Subject

ORDER = 70


def register(subparsers: Any) -> None:
    summary = "name the first wrong group of a saved inference model, and check Paddle Inference on it"
    example = (
        "cinnbisect probe inference.json --inputs inputs.npz\n"
        "cinnbisect probe PP-OCRv5_mobile_rec --shape x=1,3,48,320 --tensors 412 415-420"
    )
    parser = shared.add_command(subparsers, "probe", summary, example, run)
    parser.add_argument(
        "model", type=Path, metavar="MODEL", help="the .json file, its prefix or its directory"
    )
    parser.add_argument("--inputs", type=Path, metavar="FILE.npz", help="an array for each input, by name")
    parser.add_argument("--seed", type=int, default=0, help="for generated inputs (default: 0)")
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="NAME=SIZES",
        help="of one generated input, as in x=1,3,48,320 (default: an open batch is 2, other open sizes 64)",
    )
    parser.add_argument(
        "--tensors",
        nargs="+",
        action="extend",
        default=[],
        metavar="ID",
        help="compare the values with these ids in the JSON, as in 12 15-20",
    )
    shared.add_profiles(parser)
    parser.add_argument(
        "--devices",
        nargs=2,
        default=[],
        metavar=("BASE", "OTHER"),
        help="compare two devices, as in cpu gpu; no compiler runs unless --profile names one",
    )
    parser.add_argument("--steps", help="the calls of the model to record, from 0, as in 0-2 (default: 0)")
    parser.add_argument("--no-predictor", action="store_true", help="do not check paddle.inference")
    shared.add_tolerance(parser)
    shared.add_limits(parser)
    shared.add_python(parser)
    shared.add_out(parser)


def run(args: argparse.Namespace) -> int:
    from cinnbisect.pipeline.out_dir import claim
    from cinnbisect.probe.job import probe
    from cinnbisect.probe.subject import open_subject

    subject = open_subject(args.model, args.inputs, args.seed, args.shape)
    options = _options(args, subject)
    files = [path for path in (subject.model.path, subject.model.parameters, args.inputs) if path]
    with claim(args.out, args.force, files) as out:
        result, details = probe(subject, options, out, shared.progress)
        if not args.devices:  # both commands work on one device
            if result.verdict in ("mismatch", "crash"):
                result.next_commands.append(_bisect_command(args, result.profile))
            if any(finding.confirmed for finding in result.findings[:1]):
                result.next_commands.append(shlex.join(["cinnbisect", "reduce", str(out.path)]))
        return shared.finish(result, out, rows=details.rows())


def _options(args: argparse.Namespace, subject: Subject) -> Options:
    from cinnbisect.probe import DEFAULT_STEPS
    from cinnbisect.probe.job import Options
    from cinnbisect.probe.tensor_table import parse_ids
    from cinnbisect.runner.options import parse_size, parse_steps
    from cinnbisect.runner.profiles import load_profile
    from cinnbisect.runner.script import find_python

    find_python(args.python)
    return Options(
        profile=load_profile(args.profile) if args.profile else None,
        base=load_profile(args.base) if args.base else None,
        devices=args.devices,
        steps=DEFAULT_STEPS if args.steps is None else parse_steps(args.steps),
        tensors=parse_ids(args.tensors, subject.model),
        predictor=not args.no_predictor,
        tolerance=shared.tolerance_of(args),
        python=args.python,
        timeout=args.timeout or None,
        budget=None if args.budget is None else parse_size(args.budget),
    )


def _bisect_command(args: argparse.Namespace, profile: str) -> str:
    words = ["cinnbisect", "bisect", str(args.model), "--profile", args.profile or profile]
    words += ["--seed", str(args.seed)] if args.seed else []
    words += [word for shape in args.shape for word in ("--shape", shape)]
    for option in ("inputs", "base", "steps", "python", "rtol", "atol", "timeout"):
        if getattr(args, option) is not None:
            words += [f"--{option}", str(getattr(args, option))]
    return shlex.join(words)
