"""``cinnbisect doctor``"""

from __future__ import annotations

import argparse
import shutil
import tempfile
from pathlib import Path

from cinnbisect.doctor.checks import describe_build, profile_for, try_capture
from cinnbisect.model.errors import InputError
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.report.terminal import Screen
from cinnbisect.runner.script import find_python


def run(args: argparse.Namespace) -> int:
    python, screen = find_python(args.python), Screen()
    build = describe_build(python)
    if build.unsupported:
        raise InputError(build.unsupported)
    profile = profile_for(build)
    cinn = f"cannot run: {build.no_cinn}" if build.no_cinn else "can run"
    screen.rows([("python", python), ("paddle", build.paddle), ("device", build.device), ("CINN", cinn)])
    screen.line(f"\nTesting the capture under the {profile.name} profile (compiler: {profile.describe()})")
    scratch, keep = Path(tempfile.mkdtemp(prefix="cinnbisect-doctor-")), False
    try:
        outcomes = try_capture(python, profile, OutDir(scratch))
        screen.rows(
            (outcome.name, f"{'ok' if outcome.passed else 'FAILED'}: {outcome.text}") for outcome in outcomes
        )
        keep = not all(outcome.passed for outcome in outcomes)
    finally:
        if not keep:
            shutil.rmtree(scratch, ignore_errors=True)
    screen.line(
        f"\nThe test failed. Its runs and logs are in {scratch}"
        if keep
        else "\nThe capture works on this build."
    )
    return int(keep)
