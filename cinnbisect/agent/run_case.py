"""The script for a case that brings none: ``python run_case.py KIND FILE [ARGS]``.

It runs as a user's script would, so it imports nothing of the agent. Paddle is imported late, because
a case may set its flags first.
"""

from __future__ import annotations

import inspect
import sys
import unittest
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

# What PaddleTest has called the function that makes a case's inputs. A file may leave one of them empty.
INPUT_MAKERS = ("create_tensor_inputs", "create_paddle_inputs", "create_numpy_inputs")
# GraphNet's own runner draws this share of the recorded deviation, which keeps deep models finite.
SPREAD = 0.2


def load(path: Path) -> ModuleType:
    """An import would leave its bytecode beside each case."""
    module = ModuleType(path.stem)
    module.__file__ = str(path)
    sys.modules.setdefault(path.stem, module)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def draw(meta: dict[str, Any], generator: np.random.Generator) -> Any:
    """Return an array for a tensor that a GraphNet sample describes by its data or its statistics."""
    shape, dtype = [1 if size is None else size for size in meta["shape"]], meta.get("dtype", "float32")
    # A tensor that held a mask has infinite statistics, from which nothing can be drawn.
    meta = {key: value for key, value in meta.items() if not isinstance(value, float) or np.isfinite(value)}
    low = meta.get("min_val", min(0, meta.get("max_val", 2) - 2))
    low, high = (0, 1) if dtype == "bool" else (low, meta.get("max_val", max(2, low + 2)))
    if meta.get("data") is not None:
        return np.reshape(meta["data"], shape)
    if "float" not in dtype:
        return generator.integers(low, high, shape, endpoint=True)
    mean, deviation = meta.get("mean"), meta.get("std")
    if mean is None or deviation is None:
        return generator.uniform(low, high, shape)
    return np.clip(generator.standard_normal(shape, "float32") * (deviation * SPREAD) + mean, low, high)


def graphnet_sample(path: Path) -> tuple[Any, list[Any]]:
    import paddle

    layer, generator, tensors = load(path).GraphModule(), np.random.default_rng(0), {}
    for file in ("weight_meta.py", "input_meta.py"):
        for meta in (vars(c) for c in vars(load(path.with_name(file))).values() if isinstance(c, type)):
            array, dtype = np.asarray(draw(dict(meta), generator)), meta.get("dtype", "float32")
            tensors[meta["name"]] = paddle.to_tensor(array).astype(dtype)
    signature = inspect.getfullargspec(layer.forward)
    if not signature.varargs:
        return layer, [tensors[name] for name in signature.args[1:]]

    class Unpacking(paddle.nn.Layer):  # type: ignore[misc]
        """``to_static`` cannot take a function with ``*args``."""

        def forward(self, inputs: list[Any]) -> Any:
            return self.sample(*inputs)

    outer = Unpacking()
    outer.sample = layer
    return outer, [list(tensors.values())]


def layer_case(path: Path) -> tuple[Any, list[Any]]:
    module = load(path)
    import paddle

    made = (getattr(module, name)() for name in INPUT_MAKERS if hasattr(module, name))
    inputs = next((inputs for inputs in made if len(inputs)), ())
    return module.LayerCase(), [paddle.to_tensor(x) if isinstance(x, np.ndarray) else x for x in inputs]


def _floats(nest: Any) -> list[Any]:
    import paddle

    return [x for x in paddle.utils.flatten(nest) if isinstance(x, paddle.Tensor) and x.is_floating_point()]


def call(layer: Any, inputs: list[Any], train: bool) -> None:
    import paddle

    layer.train() if train else layer.eval()
    for tensor in _floats(inputs):
        tensor.stop_gradient = not train
    if train:  # an op may write to its input, which a leaf that needs a gradient does not allow
        inputs = [x.clone() if isinstance(x, paddle.Tensor) else x for x in inputs]
    with paddle.set_grad_enabled(train):
        outputs = paddle.jit.to_static(layer, full_graph=True)(*inputs)
    if ends := [x for x in _floats(outputs) if train and not x.stop_gradient]:
        # Equal gradients would hide a wrong order of elements, and behind a softmax they cancel.
        generator = np.random.default_rng(1)
        seeds = [
            paddle.to_tensor(generator.standard_normal(x.shape, "float32")).astype(x.dtype) for x in ends
        ]
        paddle.autograd.backward(ends, seeds)


def main(kind: str, file: str, *args: str) -> None:
    path = Path(file)
    sys.path[0], sys.argv = str(path.parent), [file, *args]
    if kind == "unittest":
        unittest.main(load(path))
    else:
        call(*(graphnet_sample if kind == "graphnet" else layer_case)(path), train="--train" in args)


if __name__ == "__main__":
    main(*sys.argv[1:])
