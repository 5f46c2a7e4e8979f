"""`cinnbisect diff` on Paddle's own tensor files, against loading them and calling np.allclose.

python benchmarks/saved_tensors.py [MB]

Each of the two runs has that many megabytes (default 2048) in `saved_tensors/`. Both commands are
whole processes, timed by the wall clock with the files in the page cache.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from full_size import BIN, MISSED, PEAK, TESTS, best_of_turns, peak_mb, show, timed

sys.path.append(str(TESTS))
from saved_files import tensor_bytes

OPS = ("matmul_v2", "elementwise_add", "layer_norm", "gelu")
ROUNDS = 3

# It skips each file's header, whose last field is as long as the four bytes before it say.
YARDSTICK = """
import os, sys, numpy as np
def load(path):
    with open(path, "rb") as file:
        file.read(int.from_bytes(file.read(20)[16:], "little"))
        return np.fromfile(file, np.float32)
base, other = (f"{run}/saved_tensors" for run in sys.argv[1:])
print(all([np.allclose(load(f"{base}/{n}"), load(f"{other}/{n}"), 1e-3, 1e-3) for n in os.listdir(base)]))
"""


def write_run(root, files, elements, with_inputs, rounded):
    """A training step saves each variable twice: as one op's output, and as the next one's input."""
    directory, random = root / "saved_tensors", np.random.default_rng(0)
    directory.mkdir(parents=True, exist_ok=True)
    values = random.standard_normal(elements, np.float32)
    # Another order of summation moves most elements by a few rounding steps of the terms' size.
    noise = random.standard_normal(elements, np.float32) * np.float32(2e-7 * rounded)
    for number in range(files // 2 if with_inputs else files):
        content = tensor_bytes(((values + noise) * np.float32(1 + number / 7)).reshape(-1, 256))
        (directory / f"{OPS[number % 4]}-output-tmp_{number}").write_bytes(content)
        if with_inputs:
            (directory / f"{OPS[(number + 1) % 4]}-input-tmp_{number}").write_bytes(content)


def measure(work, what):
    os.sync()  # or writing the files back would slow both commands
    runs = work / "base", work / "other"
    command = [BIN / "cinnbisect", "diff", *runs, "--out", work / "out", "--force"]
    theirs, ours = best_of_turns([sys.executable, "-c", YARDSTICK, *runs], command, rounds=ROUNDS)
    peak = peak_mb(timed(sys.executable, "-c", PEAK, *command)[1])
    verdict = json.loads((work / "out/report.json").read_text())["verdict"]
    figure = f"{theirs / ours:.1f} times the speed ({ours:.2f} s, {theirs:.2f} s), {peak:.0f} MB, {verdict}"
    show(what, figure, theirs / ours >= 3 and peak < 300 and verdict == "match")


def main(megabytes):
    for files, with_inputs in ((8, False), (128, True)):
        elements = (megabytes << 20) // files // 4
        layout = f"{files} {'inputs and outputs' if with_inputs else 'outputs'} of {megabytes / files:g} MB"
        with tempfile.TemporaryDirectory() as scratch:
            work = Path(scratch)
            write_run(work / "base", files, elements, with_inputs, False)
            for rounded in (True, False):
                write_run(work / "other", files, elements, with_inputs, rounded)
                measure(work, f"{layout}, {'differing by rounding' if rounded else 'identical'}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2048)
    sys.exit(bool(MISSED))
