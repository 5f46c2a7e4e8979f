"""The campaign's compiler. Several ops become correctly rounded NumPy kernels, of which one may be faulty."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import paddle

sys.path.append(str(Path(__file__).parent.parent / "symptoms"))
import kit

TRIAL = json.loads(os.environ["CAMPAIGN"])
ODD_ROWS, CHANCE = 5, np.random.default_rng(TRIAL["seed"])
RIGHT = {
    "tanh": np.tanh,
    "exp": np.exp,
    "sin": np.sin,
    "cos": np.cos,
    "subtract": np.subtract,
    "mean": lambda x: x.mean(-1, keepdims=True),
    "tanh_grad": lambda y, gradient: gradient * (1 - y * y),
}
SPOIL = {
    "scale": lambda y: y * 1.5,
    "unwritten": lambda y: y * (np.arange(len(y)) < len(y) // 2)[:, None],
    "shifted": lambda y: np.roll(y, 1, 0),
    "nan": lambda y: np.where(np.arange(y.size).reshape(y.shape) == 0, np.nan, y),
    "one element": lambda y: y - 20 * (np.arange(y.size).reshape(y.shape) == 0),
    "half precision": lambda y: y.astype("float16"),
    "raises": lambda y: y[len(y)],
}
WHEN = {
    "always": lambda count, y: True,
    "odd shape": lambda count, y: len(y) == ODD_ROWS,
    "one call": lambda count, y: count == TRIAL["count"],  # it does not repeat when the call runs again
    "from a call on": lambda count, y: count >= TRIAL["count"],
    "now and then": lambda count, y: count >= TRIAL["count"] and CHANCE.random() < 0.2,
    "one iteration": lambda count, y: count % 4 == TRIAL["count"],
}


def kernel(name, faulty):
    kept = []

    def run(count, *tensors):
        y = RIGHT[name](*(tensor.numpy().astype("float64") for tensor in tensors))
        how = TRIAL["how"] if faulty and WHEN[TRIAL["when"]](count, y) else None
        y = SPOIL.get(how, np.asarray)(y).astype("float32")
        if how == "overwrites its input":
            tensors[0].get_tensor().set(np.resize(y, tensors[0].shape), paddle.CPUPlace())
        if how == "reuses its buffer":
            kept[:] = kept or [paddle.base.core.eager.Tensor(y, paddle.CPUPlace())]
            kept[0].get_tensor().set(y, paddle.CPUPlace())
            return kept[0]
        return y

    return run


def wrong_dropout(_, x):
    mask = np.random.default_rng().random(x.shape) < TRIAL["kept"]
    return x * mask / np.float32(0.9), mask.astype("uint8")


def compile_program(program):
    is_backward = bool(kit.find(program, "tanh_grad"))
    for name in ["tanh_grad"] if is_backward else RIGHT:
        found = kit.find(program, name)
        for op in found[-1:] if name == "subtract" else found[:1]:
            operands = op.operands_source()[: 2 if name in ("subtract", "tanh_grad") else 1]
            kit.replace(op, kernel(name, name == TRIAL["op"]), operands, raw=True)
    for op in kit.find(program, "dropout") if TRIAL["op"] == "dropout" else ():
        if not op.attrs()["is_test"]:
            kit.replace(op, wrong_dropout, [op.operand_source(0)])
