"""Run ``bisect`` and then ``reduce`` on each faulty case, and print what they cost as a Markdown table.

    python benchmarks/searches.py [CASES] [--only TEXT]

A case is a directory with ``model.py`` and ``truth.json``, which gives its ``profile``, its ``stage``
and its guilty ``passes`` and ``ops``. Seconds are processor time, children included, and the ratio
is to one plain run of the script.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

BIN = Path(sys.executable).parent
ENV = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
COLUMNS = (
    "Case | Stage | Passes | Right | Replays | Script trials | `bisect` s | Times the script "
    "| `reduce` trials | `reduce` s | Guilty op types | Ops in reproducer | Lines"
)


def timed(work, *command):
    before = os.times()
    done = subprocess.run(list(map(str, command)), cwd=work, env=ENV, capture_output=True, text=True)
    after = os.times()
    return done, sum(after[2:4]) - sum(before[2:4])


def measure(work, truth):
    script = truth.get("script", "model.py")
    _, plain = timed(work, sys.executable, script)
    _, seconds = timed(
        work, BIN / "cinnbisect", "bisect", script, "--profile", truth["profile"], "--out", "out"
    )
    report = json.loads((work / "out" / "report.json").read_text("utf-8"))
    ways = [trial["way"] for trial in report["details"]["bisect"]["trials"]]
    passes = report["passes"] or []
    right = (report["stage"], set(passes)) == (truth["stage"], set(truth.get("passes", [])))
    cells = [report["stage"], len(passes) or "", "yes" if right else "NO", ways.count("replay")]
    cells += [ways.count("script"), f"{seconds:.0f}", f"{seconds / plain:.0f}"]
    done, seconds = timed(work, BIN / "cinnbisect", "reduce", "out")
    if done.returncode:
        return [*cells, *[""] * 5]
    trials, ops = (re.search(pattern, done.stdout)[1] for pattern in (r"after (\d+) trial", r"ops +(\d+),"))
    lines = len((work / "out" / "repro" / "repro.py").read_text("utf-8").splitlines())
    return [*cells, trials, f"{seconds:.0f}", len(truth["ops"]), ops, lines]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", type=Path, nargs="?", default=Path(__file__).parent / "accuracy" / "cases")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    args = parser.parse_args()
    print(f"| {COLUMNS} |\n" + "|---" * (COLUMNS.count("|") + 1) + "|")
    for path in sorted(args.cases.glob("*/truth.json")):
        truth = json.loads(path.read_text("utf-8"))
        if truth["expect"] != "match" and args.only in path.parent.name:
            with tempfile.TemporaryDirectory() as work:
                shutil.copytree(path.parent, work, dirs_exist_ok=True)
                os.chmod(work, 0o700)
                cells = [path.parent.name, *measure(Path(work), truth)]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
