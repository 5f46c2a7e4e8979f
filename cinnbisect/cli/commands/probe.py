"""``cinnbisect probe``"""

from __future__ import annotations

import argparse

from cinnbisect.cli import output
from cinnbisect.jobs.probe import probe
from cinnbisect.jobs.request import Request


def run(args: argparse.Namespace) -> int:
    return probe(Request.of(args), output.progress, output.finish).exit_code
