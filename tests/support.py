"""Run the command as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parent
ROOT = TESTS.parent
ACCURACY = ROOT / "benchmarks" / "accuracy"
SAMPLES = TESTS / "data" / "samples"
BIN = Path(sys.executable).parent
ENV = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
ENV.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of commands would compile the package again


def run(*command, cwd=None, env=None, timeout=600):
    words = [str(word) for word in command]
    return subprocess.run(
        words,
        cwd=cwd,
        env=ENV | (env or {}),
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
    )


def cinnbisect(*args, **options):
    done = run(BIN / "cinnbisect", *args, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def report(out):
    return json.loads((out / "report.json").read_text("utf-8"))


def line_of(path, text):
    """Return the number of the only line that holds some text."""
    (number,) = [
        n for n, line in enumerate(Path(path).read_text("utf-8").splitlines(True), 1) if text in line
    ]
    return number
