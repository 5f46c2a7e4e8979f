"""What a sweep of healthy cases costs, in processor time and in the memory of its own process.

Usage: python benchmarks/sweep.py [FEW MANY]   (default: 20 200)
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
ENV = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
ENV.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed copy has its bytecode, as NumPy does
MAX_TIME, MAX_GROWTH = 2.0, 1.1

CASE = """\
import paddle
from paddle import nn

net = nn.Sequential(nn.Linear(16, {width}), nn.GELU(), nn.Linear({width}, 16), nn.LayerNorm(16))
net.eval()
with paddle.no_grad():
    print(paddle.jit.to_static(net, full_graph=True)(paddle.randn([8, 16])).sum())
"""


def processor_seconds():
    return sum(os.times()[2:4])


def sweep(cases, out):
    """Return the processor time of all its processes, and the peak memory of the first."""
    before, peak = processor_seconds(), 0
    command = [BIN / "cinnbisect", "sweep", *cases, "--profile", "onednn", "--jobs", "2", "--out", out]
    with psutil.Popen(command, env=ENV, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
    if process.returncode:
        sys.exit("a healthy case did not match")
    return processor_seconds() - before, peak / 1e6


def main(few=20, many=200):
    with tempfile.TemporaryDirectory() as scratch:
        cases = [Path(scratch, f"case_{number}.py") for number in range(many)]
        for number, case in enumerate(cases):
            case.write_text(CASE.format(width=16 + number))
        before = processor_seconds()
        for case in cases[:few]:
            subprocess.run([sys.executable, case], env=ENV, check=True, capture_output=True)
        plain = 2 * (processor_seconds() - before)
        seconds, small = sweep(cases[:few], Path(scratch, "few"))
        _, large = sweep(cases, Path(scratch, "many"))
    print(f"time: {seconds / plain:.2f} times two plain runs of each; {seconds / few:.1f} s a case")
    print(f"memory: {small:.0f} MB for {few} cases, {large:.0f} MB for {many}")
    return int(seconds > MAX_TIME * plain or large > MAX_GROWTH * small)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
