"""Save the models that the tests probe: ``python export_models.py DIRECTORY [SCRIPT...]``.

A script must leave a ``to_static`` layer in ``net`` and its input in ``x``.
"""

import runpy
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.static import InputSpec


class TwoScales(nn.Layer):
    """oneDNN folds both scales into the second Linear, and the later one replaces the earlier."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 3)

    def forward(self, x):
        h = self.second(paddle.sin(self.first(x))) * 0.25
        return self.head(paddle.sin(h * 1.5))


class ThreeFaults(TwoScales):
    """No one pass causes two of them.

    After a oneDNN scale the sine overwrites what the cosine reads. And a matmul that takes in a transpose, a
    reshape and an addition adds to the wrong elements.
    """

    def forward(self, x):
        angle = x * 3.0
        heads = paddle.tanh(x.tile([1, 6])).reshape([-1, 2, 3, 4])
        mixed = paddle.matmul(paddle.cos(heads[..., :3]), heads).transpose([0, 2, 1, 3]).reshape([0, 0, 8])
        return super().forward(x), paddle.sin(angle) - paddle.cos(angle), mixed + heads.reshape([-1, 3, 8])


class TwoKernels(nn.Layer):
    """One of oneDNN's kernels raises, and one ignores its threshold. Both need only the placement."""

    def forward(self, x):
        return F.interpolate(paddle.sin(x), scale_factor=2, mode="nearest"), Softplus()(x)


class Softplus(nn.Layer):
    """It is wrong only for inputs above the threshold."""

    def forward(self, x):
        return F.softplus(x, threshold=1)


class Convs(nn.Layer):
    def __init__(self, activation):
        super().__init__()
        self.stem, self.body = nn.Conv2D(3, 8, 3, padding=1), nn.Conv2D(8, 8, 3, padding=1)
        self.activation = activation

    def forward(self, x):
        h = F.relu(self.stem(x))
        return self.activation(self.body(h))


class Text(nn.Layer):
    """An LSTM has a parameter that is never saved, and NumPy has no bfloat16."""

    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(50, 4), nn.LSTM(4, 4)

    def forward(self, ids, shift):
        h = self.lstm(self.words(ids))[0] + shift.astype("float32")
        return h.astype("bfloat16"), paddle.log(h - 100)


def save_own(directory):
    image = [InputSpec([None, 3, None, None], "float32", "x")]
    models = {
        "two_scales": (TwoScales, [InputSpec([None, 4], "float32", "x")]),
        "three_faults": (ThreeFaults, [InputSpec([None, 4], "float32", "x")]),
        "two_kernels": (TwoKernels, image),
        "softplus": (Softplus, [InputSpec([None, 4], "float32", "x")]),
        "convs": (lambda: Convs(F.relu), image),
        "leaky": (lambda: Convs(lambda h: F.leaky_relu(h, 0.1)), image),
        "text": (Text, [InputSpec([None, 5], "int64", "ids"), InputSpec([1], "bfloat16", "shift")]),
    }
    for name, (build, spec) in models.items():
        with paddle.utils.unique_name.guard():
            paddle.seed(1)
            net = build()
            net.eval()
            paddle.jit.save(net, str(directory / name / "inference"), input_spec=spec)
    paddle.enable_static()
    with paddle.pir_utils.OldIrGuard():
        main, start = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, start):
            x = paddle.static.data("x", [None, 4])
            h, y = paddle.static.nn.fc(x, 8), main.global_block().create_var(name="y", dtype="float32")
            main.global_block().append_op(
                type="softplus", inputs={"X": h}, outputs={"Out": y}, attrs={"threshold": 0.1}
            )
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(start)
        paddle.static.save_inference_model(str(directory / "old/inference"), [x], [y], executor, program=main)


def save_from(script, directory):
    with paddle.utils.unique_name.guard():
        found = runpy.run_path(str(script))
        paddle.jit.save(found["net"], str(directory / "inference"))
    np.savez(directory / "inputs.npz", x=found["x"].numpy())


if __name__ == "__main__":
    target, *scripts = map(Path, sys.argv[1:])
    for path in scripts:
        save_from(path, target / path.parent.name)
    if not scripts:
        save_own(target)
