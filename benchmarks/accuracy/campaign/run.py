"""Plant seeded faults that change the loss, run healthy controls that drift, and count the answers.

It holds if no fault gets `match`, no healthy run gets an alarm, and no innocent line is blamed.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
BIN = Path(sys.executable).parent
ENV = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
# A fault counts if it moves a loss or a gradient by this share. A control counts if its loss curve leaves
# that of eager training by more than the default tolerance.
CHANGED, DRIFTED = 0.01, 1e-3
LINES = {
    "mean": "mean = x.mean",
    "tanh": "paddle.tanh(",
    "tanh_grad": "paddle.tanh(",
    "exp": "paddle.exp(",
    "sin": "paddle.sin(",
    "cos": "paddle.cos(",
    "subtract": "scores - mask",
    "dropout": "functional.dropout(",
}
GROSS = ("scale", "unwritten", "shifted", "nan")


def usual(rng):
    return {
        "seed": rng.randrange(10**6),
        "steps": 14,
        "calls": rng.randint(1, 3),
        "rows": 8,
        "rate": 0.02,
        "gain": 1.0,
        "offset": 0.0,
        "mask": 0.0,
        "dropout": False,
        "loop": False,
        "python_op": False,
        "forks": False,
        "counts": False,
        "odd_call": None,
        "op": None,
        "how": None,
        "when": "always",
        "options": [],
    }


def gross(rng, ops=("tanh", "exp", "cos")):
    return {"op": rng.choice(ops), "how": rng.choice(GROSS)}


def odd_call(rng, steps, calls):
    return {"when": "odd shape", "odd_call": [rng.randrange(*steps), rng.randrange(calls[0], calls[1])]}


KINDS = {
    "late shape": lambda r: gross(r) | odd_call(r, (3, 14), (0, 2)) | {"calls": 2},
    "late micro-batch": lambda r: (
        gross(r) | {"calls": 6, "when": "one call", "count": 6 * r.randrange(3) + r.randint(3, 5)}
    ),
    "one late call": lambda r: gross(r) | {"when": "one call", "calls": 2, "count": r.randrange(6, 28)},
    "gradient": lambda r: gross(r, ["tanh_grad"]) | {"when": "from a call on", "count": r.randrange(14)},
    "evaluation": lambda r: gross(r) | {"when": "odd shape", "odd_call": "evaluation"},
    "beside a mask": lambda r: {
        "op": "subtract",
        "how": "one element",
        "mask": r.choice([1e4, 1e9]),
        "when": "from a call on",
        "count": r.randrange(10),
    },
    "within rtol": lambda r: {"op": "mean", "how": "half precision", "offset": r.uniform(25, 60)},
    "overwrite": lambda r: {
        "op": r.choice(["exp", "mean"]),
        "how": "overwrites its input",
        "when": "from a call on",
        "count": r.randrange(10),
    },
    "earlier result": lambda r: {"op": "subtract", "how": "reuses its buffer", "calls": r.randint(2, 3)},
    "loop iteration": lambda r: (
        gross(r, ["sin"]) | {"loop": True, "when": "one iteration", "count": r.randrange(3)}
    ),
    "past the budget": lambda r: (
        gross(r)
        | {
            "rows": 1 << 14,
            "steps": 5,
            "calls": 1,
            "when": "from a call on",
            "count": r.randrange(5),
            "options": ["--budget", "8MB"],
        }
    ),
    "caught exception": lambda r: gross(r) | odd_call(r, (3, 14), (0, 1)) | {"how": "raises"},
    "forked evaluation": lambda r: gross(r) | {"when": "odd shape", "odd_call": "evaluation", "forks": True},
    "beside Python": lambda r: gross(r) | odd_call(r, (3, 14), (0, 1)) | {"python_op": True},
    "beside dropout": lambda r: gross(r) | odd_call(r, (3, 14), (0, 1)) | {"dropout": True},
    "flaky": lambda r: gross(r) | {"when": "now and then", "count": r.randrange(10), "calls": 2},
    "through float16": lambda r: {"op": r.choice(["tanh", "exp", "cos"]), "how": "half precision"},
    "random mask": lambda r: {
        "op": "dropout",
        "dropout": True,
        "rows": 64,
        "kept": r.choice([0.1, 0.5, 0.8]),
    },
}


def control(rng):
    """A large gain and learning rate make training chaotic."""
    return {
        "gain": rng.uniform(2, 4),
        "rate": rng.uniform(0.5, 1.5),
        "steps": 30,
        "offset": rng.choice([0, 3]),
        "mask": rng.choice([0, 1e4, 1e9]),
        "dropout": rng.random() < 0.3,
        "loop": rng.random() < 0.3,
        "python_op": rng.random() < 0.2,
        "forks": rng.random() < 0.2,
        "counts": rng.random() < 0.2,
    }


def attempt(number, kind, seed):
    rng = random.Random(f"{seed} {number}")
    trial = usual(rng) | KINDS.get(kind, control)(rng)
    with tempfile.TemporaryDirectory() as work:
        command = [BIN / "cinnbisect", "run", HERE / "model.py", "--profile", HERE / "profile.yaml"]
        env = ENV | {"CAMPAIGN": json.dumps(trial)}
        subprocess.run([*command, *trial["options"], "--out", f"{work}/out"], env=env, capture_output=True)
        report = json.loads(Path(work, "out", "report.json").read_text())
        log = Path(work, "out", "profile", "log.txt").read_text()
    rows = [list(map(float, found)) for found in re.findall(r"^gaps (\S+) (\S+)$", log, re.M)]
    outcome = judge(trial, report, *map(max, zip(*rows)))
    if outcome not in ("located", "match"):
        print(
            f"{outcome:14} {number} {kind}: {report['verdict']} {report['reason']} {json.dumps(trial)}",
            flush=True,
        )
    return kind, outcome


def judge(trial, report, gap, drift):
    if trial["op"] is None:
        if report["verdict"] != "match":
            return "inconclusive" if report["verdict"] == "inconclusive" else "FALSE ALARM"
        return "match" if drift > DRIFTED else "no drift"
    if report["verdict"] == "crash":
        return "CRASH"
    text = (HERE / "model.py").read_text().splitlines()
    (guilty,) = [number for number, line in enumerate(text, 1) if LINES[trial["op"]] in line]
    if any(guilty not in [source["line"] for source in finding["sources"]] for finding in report["findings"]):
        return "WRONG LINE"
    if gap < CHANGED and not (trial["how"] == "half precision" and trial["op"] != "mean"):
        return "no effect"
    if report["verdict"] == "match":
        return "FALSE MATCH"
    return "located" if report["findings"] else "not located"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=6, help="of each kind")
    parser.add_argument("--controls", type=int, default=33)
    parser.add_argument("--only", default="", help="run the kinds whose name contains this")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    kinds = [kind for kind in KINDS for _ in range(args.faults)] + ["healthy"] * args.controls
    chosen = [(number, kind, args.seed) for number, kind in enumerate(kinds) if args.only in kind]
    with ThreadPoolExecutor(args.jobs) as pool:
        outcomes = list(pool.map(lambda trial: attempt(*trial), chosen))
    for kind in dict.fromkeys(kind for kind, _ in outcomes):
        print(f"{kind:18}", dict(Counter(outcome for found, outcome in outcomes if found == kind)))
    total = Counter(outcome for _, outcome in outcomes)
    print("campaign:", dict(total))
    return any(outcome.isupper() for outcome in total)


if __name__ == "__main__":
    sys.exit(main())
