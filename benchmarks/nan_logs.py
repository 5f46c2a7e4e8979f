"""Row pairs a second when comparing NaN/Inf logs: cinnbisect against Paddle's own function.

python benchmarks/nan_logs.py [ROWS]

Both get the same logs, in one process, and are timed in CPU seconds from the call to the finished
file. The logs imitate PIR training, with stable names so that Paddle can pair them at all.
"""

import contextlib
import io
import random
import sys
import tempfile
import time
from pathlib import Path

from paddle.amp import debugging

from cinnbisect.ops import compare_accuracy

OPS = ("matmul", "add", "layer_norm", "gelu", "softmax", "transpose", "matmul_grad", "add_grad", "scale")
ROWS_PER_STEP = 3000


def write_log(directory, rows, error=0.0, shuffled=False):
    directory.mkdir()
    values, noise, lines = random.Random(0), random.Random(directory.name), []
    for number in range(rows):
        place = number % ROWS_PER_STEP
        size = values.uniform(0.1, 10) * (1 + noise.uniform(-error, error))
        lines.append(
            f"[PRECISION] in [device=cpu, op={OPS[place % len(OPS)]}, "
            f"tensor=0x55c0529e54e0_inner_var_{place}, dtype=fp32], numel={768 << place % 4}, num_zero=0, "
            f"max={size:e}, min={-size * values.random():e}, mean={size * values.uniform(-0.1, 0.1):e}\n"
        )
    for start in range(0, rows if shuffled else 0, 8):
        lines[start : start + 8] = noise.sample(lines[start : start + 8], len(lines[start : start + 8]))
    (directory / "worker_cpu").write_text("".join(lines))
    return str(directory)


def timed(function, *args):
    started = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        result = function(*args)
    return time.process_time() - started, result


def main(rows):
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        base, close = write_log(root / "base", rows), write_log(root / "close", rows, 1e-6)
        theirs = timed(debugging.compare_accuracy, base, close, str(root / "paddle.xlsx"))[0]
        print(f"{'Paddle, XLSX':<34}{rows / theirs:>9,.0f} pairs/s")
        for name, other, suffix, verdict in (
            ("XLSX", close, "xlsx", "match"),
            ("CSV", close, "csv", "match"),
            ("CSV, rows reordered", write_log(root / "shuffled", rows, 1e-6, True), "csv", "match"),
            ("CSV, every row off", write_log(root / "apart", rows, 0.5), "csv", "mismatch"),
        ):
            ours, result = timed(compare_accuracy, base, other, root / f"ours.{suffix}")
            assert (result.verdict, result.coverage.checked) == (verdict, rows), result.coverage
            print(f"{'cinnbisect, ' + name:<34}{rows / ours:>9,.0f} pairs/s {theirs / ours:>6.1f} times")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 50_000)
