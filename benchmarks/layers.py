"""The cost of auto_diff on ResNet-18, against a plain forward and backward pass of both models.

OMP_NUM_THREADS=1 python benchmarks/layers.py [BATCH ...]
"""

import contextlib
import io
import runpy
import statistics
import sys
import time
from pathlib import Path

import paddle

from cinnbisect.layers import auto_diff

ROUNDS = 3
example = runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples" / "layers_resnet.py"))


def cpu_seconds(function, *args):
    start = time.process_time()
    function(*args)
    return time.process_time() - start


def plain(models, inputs):
    models[0].clear_gradients(False)
    models[1].zero_grad()
    for model, keywords in zip(models, inputs):
        model(**keywords).mean().backward()


def compared(models, inputs):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        agree = auto_diff(*models, inputs)
    assert agree, printed.getvalue()


def main():
    paddle.seed(0)
    models = paddle.vision.models.resnet18(), example["TorchResNet18"]()
    for batch in map(int, sys.argv[1:] or (1, 4)):
        inputs = example["images"](batch, 224)
        rounds = [[cpu_seconds(f, models, inputs) for f in (plain, compared)] for _ in range(ROUNDS + 1)]
        alone, both = map(statistics.median, zip(*rounds[1:]))  # the first round warms up
        print(f"batch {batch}: plain {alone:.2f} s, auto_diff {both:.2f} s, ratio {both / alone:.2f}")


if __name__ == "__main__":
    main()
