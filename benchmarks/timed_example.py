"""The healthy BERT example, which here says how long its steps up to step 500 took, after the first few."""

import builtins
import runpy
import sys
import time
from pathlib import Path

FIRST, LAST = 4, 499  # before the first, the recorded steps end and each copy of the program is built
times = {}


def note(text):
    if text.startswith("step "):
        times[int(text.split()[1])] = time.perf_counter()
    if text.startswith(f"step {LAST} "):
        builtins.print(f"steps took {times[LAST] - times[FIRST]}")


sys.argv[1:] = ["--one-scale", "--steps", str(LAST + 2)]
runpy.run_path(str(Path(__file__).parent.parent / "examples" / "train_bert.py"), {"print": note}, "__main__")
