"""``cinnbisect reduce``"""

from __future__ import annotations

import argparse

from cinnbisect.cli import output
from cinnbisect.jobs.reduce import ReduceRequest, reduce
from cinnbisect.report.terminal import Screen
from cinnbisect.runner.script import quoted
from cinnbisect.search.reproducer import SCRIPT


def run(args: argparse.Namespace) -> int:
    options = {name: getattr(args, name) for name in ("python", "profile", "timeout", "force", "trust")}
    done = reduce(ReduceRequest(args.out, **options), output.progress)
    output.end_progress()
    screen = Screen()
    if done.warning:
        screen.labelled("PRIVATE  ", done.warning, "bold yellow")
    screen.labelled("REDUCED  ", done.title, "bold green")
    screen.line()
    test = str(done.test or "none was written, since it did not fail")
    screen.rows([*done.rows, ("report", str(done.directory / "report.md")), ("test", test)])
    screen.line()
    screen.line(f"Next: {quoted([args.python or 'python', done.directory / SCRIPT])}")
    return 0
