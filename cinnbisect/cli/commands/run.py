"""``cinnbisect run``"""

from __future__ import annotations

import argparse

from cinnbisect.cli import output
from cinnbisect.jobs import run as job
from cinnbisect.jobs.request import Request


def run(args: argparse.Namespace) -> int:
    return job.run(Request.of(args), output.progress, output.finish).exit_code
