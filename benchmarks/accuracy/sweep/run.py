"""Put known faults of Paddle 3.3.1 into different surroundings, sweep them, and score the grouping.

It holds if every planted fault is found, no cause holds two different faults, and at most two faults are
split over several causes. The faults are those of ../cases, and the labels are model-labelled.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

BIN = Path(sys.executable).parent
ENV = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
MAX_SPLIT = 2

# Each line takes `h` of shape [2, N, N, N], and gives one of that shape. `w` is a parameter of that shape.
FAULTS = {
    "onednn": {
        "attention_residual": "paddle.matmul(h, w).transpose([0, 2, 1, 3]).reshape([0, 0, N * N])"
        ".add(w.sin().flatten(2)).sin().reshape(h.shape)",
        "conv_row_bias": "paddle.sin(self.plain(h) + self.row)",
        "crash_conv_leaky_relu": "F.leaky_relu(self.conv(h), 0.1)",
        "crash_interpolate": "F.interpolate(h, scale_factor=2, mode='nearest')[:, :, :N, :N]",
        "fc_two_scales": "paddle.sin(self.linear(h.reshape([-1, N])) * 0.25 * 1.5).reshape(h.shape)",
        "nhwc_layout_mix": "self.last(h.transpose([0, 2, 3, 1])).sin().transpose([0, 3, 1, 2])",
        "softplus_threshold": "F.softplus(h + w, beta=1, threshold=1)",
        "unsqueeze_axis_order": "h + (h.mean(1).transpose([0, 2, 1]).unsqueeze([2, 1]) * w[0]).sum(1)",
    },
    "prim": {
        "prim_bce_zero_logit": "h + F.binary_cross_entropy_with_logits(h - h.detach(), "
        "(w > 0).astype('float32'), reduction='none')",
        "prim_inf_norm": "h / (paddle.linalg.norm(h - w, p=float('inf'), axis=-1, keepdim=True) + 1)",
        "prim_lerp_weight": "paddle.lerp(h, w, F.sigmoid(h))",
        "prim_put_duplicates": "paddle.put_along_axis(h, (w > 0).astype('int64') + 1, w, axis=3)",
    },
}
# The size N, the line before the fault, and the line after it.
SURROUNDINGS = {
    "bare": (4, "h", "h"),
    "convnet": (8, "F.relu(self.stem(h))", "F.relu(self.tail(h)).mean([2, 3])"),
    "mlp": (6, "F.gelu(self.up(h))", "self.down(paddle.tanh(h))"),
    "gated": (5, "h * F.sigmoid(h)", "F.softmax(h * x)"),
    "normed": (12, "F.layer_norm(h, [N]) + x", "paddle.concat([h, x], 1).sum(1)"),
}
# These have two faults each, of which the first would hide the second.
PAIRS = [("crash_conv_leaky_relu", "fc_two_scales"), ("conv_row_bias", "softplus_threshold")]

CASE = """\
import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

N = {size}


class LayerCase(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem, self.conv, self.tail = (nn.Conv2D(N, N, 3, padding=1) for _ in range(3))
        self.plain = nn.Conv2D(N, N, 1, bias_attr=False)
        self.last = nn.Conv2D(N, N, 3, padding=1, bias_attr=False, data_format="NHWC")
        self.up, self.linear, self.down = (nn.Linear(N, N) for _ in range(3))
        self.row = self.create_parameter([N], default_initializer=nn.initializer.Normal())
        self.w = self.create_parameter([2, N, N, N], default_initializer=nn.initializer.Normal())

    def forward(self, x):
        h, w = x, self.w
        h = {before}
{faults}
        return {after}


def create_numpy_inputs():
    return (np.random.default_rng(N).standard_normal((2, N, N, N), "float32"),)
"""


def write_cases(directory, profile, only, places):
    """Return the line of each fault in each case."""
    lines, planted = FAULTS[profile], {}
    plans = [((name,), place) for name in lines for place in places]
    plans += [(pair, "gated") for pair in PAIRS if pair[0] in lines and "gated" in places]
    for names, place in (plan for plan in plans if not only or set(plan[0]) <= set(only)):
        size, before, after = SURROUNDINGS[place]
        faults = "\n".join(f"        h = {lines[name]}" for name in names)
        path = directory / f"{'+'.join(names)}-{place}.py"
        path.write_text(CASE.format(size=size, before=before, faults=faults, after=after))
        planted[str(path)] = names
    return planted


def score(planted, swept):
    """Return the causes of each fault, and the cases that lack one. Only those with one fault name causes."""
    causes, missed = defaultdict(set), []
    for path, names in planted.items():
        if len(names) == 1:
            causes[names[0]].update(swept[path])
    for path, names in planted.items():
        if not all(causes[name] & set(swept[path]) for name in names):
            missed.append(Path(path).stem)
    return causes, missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[], metavar="FAULT")
    parser.add_argument("--surroundings", nargs="+", default=list(SURROUNDINGS), choices=SURROUNDINGS)
    parser.add_argument("--jobs", default="2")
    parser.add_argument("--keep", type=Path, help="work in this new directory, and keep it")
    args = parser.parse_args()
    planted, swept, titles = {}, {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for profile in FAULTS:
            cases, out = ((args.keep or Path(scratch)).absolute() / (profile + end) for end in ("", "-out"))
            cases.mkdir(parents=True, exist_ok=True)
            if not (written := write_cases(cases, profile, args.only, args.surroundings)):
                continue
            options = ["--profile", profile, "--out", out, "--jobs", args.jobs, "--no-reduce"]
            options += ["--train"] if profile == "prim" else []
            subprocess.run([BIN / "cinnbisect", "sweep", *written, *options], env=ENV)
            sweep = json.loads((out / "sweep.json").read_text("utf-8"))
            planted |= written
            swept |= {case["path"]: case["causes"] for case in sweep["cases"]}
            titles |= {cause["id"]: cause["title"] for cause in sweep["causes"]}
    causes, missed = score(planted, swept)
    merged = [name for name in titles if sum(name in found for found in causes.values()) > 1]
    split = [name for name, found in causes.items() if len(found) > 1]
    for name, found in causes.items():
        print(f"{name}: {'; '.join(titles[cause] for cause in sorted(found)) or 'not found'}")
    print(f"{len(planted)} cases of {len(causes)} faults gave {len(titles)} causes")
    print(f"missed: {missed}\nmerged: {[titles[name] for name in merged]}\nsplit: {split}")
    return int(bool(missed or merged or len(split) > MAX_SPLIT))


if __name__ == "__main__":
    sys.exit(main())
