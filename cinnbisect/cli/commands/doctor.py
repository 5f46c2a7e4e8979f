"""``cinnbisect doctor``"""

from __future__ import annotations

import argparse

from cinnbisect.cli import output
from cinnbisect.jobs import doctor
from cinnbisect.pipeline.out_dir import claim
from cinnbisect.report.terminal import Screen
from cinnbisect.runner.script import find_python


def run(args: argparse.Namespace) -> int:
    python, screen = find_python(args.python), Screen()
    build = doctor.describe_build(python)
    cinn = f"cannot run: {build.no_cinn}" if build.no_cinn else "can run"
    screen.rows([("python", python), ("paddle", build.paddle), ("device", build.device), ("CINN", cinn)])
    screen.line(f"\nTesting under the {build.profile.name} profile (compiler: {build.profile.describe()})")
    failed = False
    with claim(args.out, args.force) as out:
        for check in doctor.examine(python, build, out, output.progress):
            output.end_progress()
            screen.rows([(f"{check.name:<8}", f"{check.outcome}: {check.text}")])
            failed |= check.outcome == "FAILED"
    screen.line(f"\nA test failed. Its runs and logs are in {out.path}" if failed else "\nAll tests passed.")
    screen.line(
        f"For a bug report, attach {out.path / doctor.FILE}. Paths, names and addresses are left out."
    )
    return int(failed)
