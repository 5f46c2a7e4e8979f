"""``cinnbisect bisect``"""

from __future__ import annotations

import argparse

from cinnbisect.cli import output
from cinnbisect.jobs.bisect import bisect
from cinnbisect.jobs.request import Request


def run(args: argparse.Namespace) -> int:
    return bisect(Request.of(args), output.progress, output.finish).exit_code
