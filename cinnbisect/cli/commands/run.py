"""``cinnbisect run``"""

from __future__ import annotations

import argparse
import shlex
from typing import Any

from cinnbisect.cli import shared

ORDER = 10


def register(subparsers: Any) -> None:
    summary = "run a script without and with the compiler, and name the first wrong group"
    example = (
        "cinnbisect run run_bert.sh\ncinnbisect run train.py --profile onednn --steps 0-2,100 -- --batch 8"
    )
    parser = shared.add_command(subparsers, "run", summary, example, run)
    shared.add_script(parser)
    shared.add_tolerance(parser)


def run(args: argparse.Namespace) -> int:
    from cinnbisect.pipeline.out_dir import claim
    from cinnbisect.pipeline.run import record_and_diff

    env = shared.env_of(args)
    with claim(args.out, args.force, [args.script]) as out:
        env.out = out.path
        result = record_and_diff(env, out, shared.tolerance_of(args))
        if result.verdict in ("mismatch", "crash"):
            result.next_commands = [_bisect_command(args, env.profile.reference)]
        if any(finding.confirmed for finding in result.findings[:1]):
            result.next_commands.append(shlex.join(["cinnbisect", "reduce", str(out.path)]))
        return shared.finish(result, out)


def _bisect_command(args: argparse.Namespace, profile: str) -> str:
    words = ["cinnbisect", "bisect", str(args.script), "--profile", args.profile or profile]
    for option in ("base", "steps", "python", "rtol", "atol", "timeout"):
        if getattr(args, option) is not None:
            words += [f"--{option}", str(getattr(args, option))]
    return shlex.join([*words, "--", *args.script_args] if args.script_args else words)
