"""``cinnbisect run``"""

from __future__ import annotations

import argparse

from cinnbisect.cli import output
from cinnbisect.jobs.any_case import run_any
from cinnbisect.jobs.request import Request


def run(args: argparse.Namespace) -> int:
    return run_any(Request.of(args), output.progress, output.finish).exit_code
