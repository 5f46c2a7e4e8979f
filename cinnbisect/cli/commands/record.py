"""``cinnbisect record``"""

from __future__ import annotations

import argparse

from cinnbisect.cli import output
from cinnbisect.jobs.request import Request
from cinnbisect.pipeline.record import record_one
from cinnbisect.report.terminal import Screen


def run(args: argparse.Namespace) -> int:
    request = Request.of(args)
    recording, path = record_one(
        request.env(output.progress),
        request.out,
        request.force,
        request.input_files(),
        args.as_base,
        args.node,
    )
    output.end_progress()
    info, screen = recording.info, Screen()
    if recording.recorded and info.ending in ("finished", "stopped"):
        screen.line(f"Recorded {info.profile} (compiler: {info.compiler}) into {path}")
        return 0
    screen.labelled("Cannot record: " if not info.log_tail else "The script failed: ", info.detail, "bold")
    for line in info.log_tail.splitlines():
        screen.line(f"  {line}")
    return 125
