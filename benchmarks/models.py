"""What `run` costs on convolutional models: processor time over that of two plain runs, and peak memory.

Usage: python benchmarks/models.py [healthy] [wrong] [kept] [DIRECTORY of a GraphNet sample]...
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from full_size import BIN, ENV, HERE, MISSED, report, show

TARGETS = {"match": (2, 2), "mismatch": (3, 2), "kept": (None, 1.4)}  # for the time and the memory


def measure(*command):
    """Return the processor seconds of all of a command's processes, and the peak of their memory in MB."""
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    root, seconds, peak = psutil.Popen(list(map(str, command)), env=ENV, **silent), {}, 0
    while root.poll() is None:
        with contextlib.suppress(psutil.Error):
            processes = [root, *root.children(recursive=True)]
            seconds |= {process.pid: sum(process.cpu_times()[:2]) for process in processes}
            peak = max(peak, sum(process.memory_info().rss for process in processes))
        time.sleep(0.1)
    return sum(seconds.values()), peak / 2**20


def compare(name, out):
    if Path(name).is_dir():
        case, words = Path(name), []
        plain = [HERE.parent / "cinnbisect/agent/run_case.py", "graphnet", case.absolute() / "model.py"]
    else:
        case, words = HERE / "conv_net.py", ["--", name]
        plain = [case, name]
    alone = measure(sys.executable, *plain)
    ours = measure(BIN / "cinnbisect", "run", case, "--profile", "onednn", "--out", out, *words)
    verdict = report(out)["verdict"]
    most_time, most_memory = TARGETS.get(name) or TARGETS.get(verdict, (0, 0))
    slowdown, growth = ours[0] / alone[0] / 2, ours[1] / alone[1]
    figure = f"{slowdown:.1f} ({ours[0]:.0f} s, {alone[0]:.1f} s)"
    show(f"{name} ({verdict}), time", figure, most_time is None or slowdown <= most_time)
    show("  its memory", f"{growth:.1f} ({ours[1]:.0f} MB, {alone[1]:.0f} MB)", growth <= most_memory)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("healthy", "wrong", "kept"):
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, Path(scratch))
    sys.exit(bool(MISSED))
