"""``cinnbisect reduce``"""

from __future__ import annotations

import argparse
from pathlib import Path

from cinnbisect.cli import output
from cinnbisect.formats.report_file import read_report
from cinnbisect.model.result import Result
from cinnbisect.probe.reproducer import has_fault, reduce_fault
from cinnbisect.report import wording
from cinnbisect.report.terminal import Screen
from cinnbisect.runner.profiles import load_profile
from cinnbisect.runner.script import find_python, quoted
from cinnbisect.search.reduce.shrink import reduce_result
from cinnbisect.search.reproducer import SCRIPT
from cinnbisect.search.static.job import is_against_eager, reduce_function

MAX_CODE_LINES = 12  # more would not leave the answer on one screen

Answer = tuple[str, list[tuple[str, str]], Path]  # the title, labelled lines, and the reproducer's directory


def run(args: argparse.Namespace) -> int:
    result = read_report(args.out)
    if has_fault(args.out):
        python = find_python(args.python)
        title, rows, directory = reduce_fault(
            args.out, result, python, args.timeout, args.force, output.progress
        )
    else:
        title, rows, directory = _of_function(args, result) if is_against_eager(result) else _of_program(args)
    output.end_progress()
    screen = Screen()
    screen.labelled("REDUCED  ", title, "bold green")
    screen.line()
    screen.rows((label, text) for label, text in [*rows, ("report", str(directory / "report.md"))] if text)
    screen.line()
    screen.line(f"Next: {quoted([args.python or 'python', directory / SCRIPT])}")
    return 0


def _of_function(args: argparse.Namespace, result: Result) -> Answer:
    python = find_python(args.python)
    done = reduce_function(args.out, result, python, args.timeout, args.force, args.trust, output.progress)
    before, after = done.statements
    rows = [
        ("code", "\n".join(done.code) if len(done.code) <= MAX_CODE_LINES else ""),
        ("kept", f"{after} of {wording.plural(before, 'statement')}"),
        ("note", "time ran out, so a smaller one may exist" if done.out_of_time else ""),
        ("calls", f"{done.calls} of the same function" if done.calls > 1 else ""),
        ("prints", "\n".join(done.output[-6:])),
        ("checked", f"in a fresh process, after {wording.plural(done.trials, 'trial')}"),
    ]
    return done.title, rows, done.directory


def _of_program(args: argparse.Namespace) -> Answer:
    profile = load_profile(args.profile) if args.profile else None
    done = reduce_result(
        args.out, find_python(args.python), profile, args.timeout, args.force, output.progress
    )
    reproducer = done.reproducer
    form = "in Python" if done.in_python else "as a saved program"
    passes = reproducer.profile.active_passes
    rows = [
        ("ops", f"{len(reproducer.op_names)}, {form}: {wording.op_chain(reproducer.op_names)}"),
        ("passes", wording.listed(passes)),
        ("calls", f"{reproducer.calls} of the same executor" if reproducer.calls > 1 else ""),
        ("prints", "\n".join(done.output[:6])),
        ("flaky", "the fault does not show in every run" if done.flaky else ""),
        ("checked", f"in a fresh process, after {wording.plural(done.trials, 'trial')}"),
    ]
    return reproducer.title, rows, done.directory
