"""``cinnbisect sweep``"""

from __future__ import annotations

import argparse
import dataclasses

from cinnbisect.cli import output
from cinnbisect.jobs.request import Request
from cinnbisect.sweep.job import SweepRequest, sweep
from cinnbisect.sweep.reports import PAGE, print_sweep


def run(args: argparse.Namespace) -> int:
    args.script = args.paths[0]
    args.each = Request.of(args)
    request = SweepRequest(*(getattr(args, field.name) for field in dataclasses.fields(SweepRequest)))
    swept, out = sweep(request, output.progress)
    output.end_progress()
    print_sweep(swept, out)
    output.progress(f"The report is {out / PAGE}\n")
    return swept.exit_code
