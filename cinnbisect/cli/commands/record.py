"""``cinnbisect record``"""

from __future__ import annotations

import argparse
from typing import Any

from cinnbisect.cli import shared

ORDER = 20


def register(subparsers: Any) -> None:
    example = (
        "cinnbisect record run_bert.sh --profile onednn --as-base --out base\n"
        "cinnbisect record run_bert.sh --profile onednn --out onednn"
    )
    parser = shared.add_command(subparsers, "record", "record one run, for a later diff", example, run)
    shared.add_script(parser, base=False)
    parser.add_argument("--as-base", action="store_true", help="record the profile's base, as `run` would")
    parser.add_argument(
        "--node", help="this machine's name, where several record into one --out (default: its rank)"
    )


def run(args: argparse.Namespace) -> int:
    from cinnbisect.pipeline.record import record_one
    from cinnbisect.report.terminal import Screen

    recording, path = record_one(shared.env_of(args), args.out, args.force, args.as_base, args.node)
    shared.end_progress()
    info, screen = recording.info, Screen()
    if recording.recorded and info.ending in ("finished", "stopped"):
        screen.line(f"Recorded {info.profile} (compiler: {info.compiler}) into {path}")
        return 0
    screen.labelled("Cannot record: " if not info.log_tail else "The script failed: ", info.detail, "bold")
    for line in info.log_tail.splitlines():
        screen.line(f"  {line}")
    return 125
