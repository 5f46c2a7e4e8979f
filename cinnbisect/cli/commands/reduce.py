"""``cinnbisect reduce``"""

from __future__ import annotations

import argparse

from cinnbisect.cli import output
from cinnbisect.report import wording
from cinnbisect.report.terminal import Screen
from cinnbisect.runner.profiles import load_profile
from cinnbisect.runner.script import find_python, quoted
from cinnbisect.search.reduce.shrink import reduce_result
from cinnbisect.search.reproducer import SCRIPT


def run(args: argparse.Namespace) -> int:
    profile = load_profile(args.profile) if args.profile else None
    done = reduce_result(
        args.out, find_python(args.python), profile, args.timeout, args.force, output.progress
    )
    output.end_progress()
    reproducer, screen = done.reproducer, Screen()
    form = "in Python" if done.in_python else "as a saved program"
    passes = reproducer.profile.passes if reproducer.profile.compiler == "passes" else ()
    rows = [
        ("ops", f"{len(reproducer.op_names)}, {form}: {wording.op_chain(reproducer.op_names)}"),
        ("passes", wording.listed(passes)),
        ("calls", f"{reproducer.calls} of the same executor" if reproducer.calls > 1 else ""),
        ("prints", "\n".join(done.output[:6])),
        ("flaky", "the fault does not show in every run" if done.flaky else ""),
        ("checked", f"in a fresh process, after {wording.plural(done.trials, 'trial')}"),
        ("report", str(done.directory / "report.md")),
    ]
    screen.labelled("REDUCED  ", reproducer.title, "bold green")
    screen.line()
    screen.rows((label, text) for label, text in rows if text)
    screen.line()
    screen.line(f"Next: {quoted([args.python or 'python', done.directory / SCRIPT])}")
    return 0
