"""Run copies of a static-graph script's program, each under an executor of its own."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from paddle.base import executor

from ..pir import ir
from ..pir.graph import Point
from ..pir.taps import Taps
from ..watch.execution import Execution, Halves, Tensors, Variant

OPTIMIZER = re.compile(
    r"pd_op\.(merged_)?(sgd|momentum|adam\w*|adagrad|adadelta|rmsprop|lamb|[nr]adam|asgd|rprop)_$"
)


def gradient_points(program: Any) -> dict[str, Point]:
    """Find what the optimizer reads. A new weight would hide a wrong gradient, which moves it so little."""
    block, points = program.global_block(), {}
    ops = list(block.ops)
    for before, op in zip(ops, ops[1:]):
        if OPTIMIZER.match(op.name()) and {"param", "grad"} <= set(op.get_input_names()):
            operands = dict(zip(op.get_input_names(), op.operands_source()))
            if ir.is_dense(operands["grad"]) and operands["param"].has_name:
                points[f"grad:param:{operands['param'].name}"] = Point(
                    operands["grad"], before, block, "forward"
                )
    return points


def new_executor(program: Any, place: Any, scope: Any) -> Any:
    plan = ir.core.Plan([ir.core.Job("default")], {"default": program})
    return executor._StandaloneExecutor(place, plan, scope)


def labelled_outputs(fetched: list[Any]) -> Tensors:
    """The Executor returns arrays or tensors, as the script asked. A tensor array is left out."""
    found = {}
    for number, item in enumerate(fetched):
        if isinstance(item, np.ndarray):
            found[f"output:{number}"] = ir.core.eager.Tensor(item, ir.core.CPUPlace())
        elif isinstance(item, ir.core.DenseTensor) and item._is_initialized():
            found[f"output:{number}"] = ir.as_eager(item)
    return found


def tensors_in(scope: Any, labels: list[str]) -> Tensors | None:
    """Return the variables behind some labels, or None if one is missing."""
    variables = [scope.find_var(label.partition(":")[2]) for label in labels]
    if not all(found is not None and found.get_tensor()._is_initialized() for found in variables):
        return None
    return {label: ir.as_eager(found.get_tensor()) for label, found in zip(labels, variables)}


class ExecutorLoader:
    def __init__(self, place: Any, feed_names: list[str], undecomposed: Any) -> None:
        self._place, self._feed_names, self._undecomposed = place, feed_names, undecomposed

    def load(self, halves: Halves) -> Variant:
        program = halves["forward"]
        taps = Taps(program, gradient_points(program), self._place)
        return Variant((program, ir.core.Scope(), []), halves, [("forward", taps)])

    def load_undecomposed(self) -> Variant:
        return self.load({"forward": self._undecomposed.clone()})

    def freed_after_forward(self) -> list[str]:
        return []

    def execute(
        self, variant: Variant, inputs: Tensors, with_gradients: bool, prepare: Callable[[Any], None]
    ) -> Execution:
        program, scope, made = variant.handle
        prepare(scope)
        for label, tensor in inputs.items():
            scope.var(label.partition(":")[2]).get_tensor()._share_data_with(tensor.get_tensor())
        if not made:  # an executor looks its parameters up as it is made
            made.append(new_executor(program, self._place, scope))
        outputs = labelled_outputs(made[0].run(self._feed_names, True))
        parameters = tensors_in(scope, [label for label in inputs if label.startswith("param:")])
        return Execution(outputs, inputs | (parameters or {}), lambda _: {})
