"""Run copies of a ``to_static`` program, through the layer object that Paddle runs the program with."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import paddle
from paddle.jit.dy2static import utils

from ..pir import ir
from ..pir.graph import Point
from ..watch.execution import Execution, Halves, Results, Tensors, Variant, read_all

Names = dict[str, list[str]]  # Paddle's names for the inputs, parameters and outputs, and their gradients

_serial = itertools.count(1)


@dataclass
class Returned:
    """What the hooks saw of one call of a layer."""

    prepare: Callable[[Any], None] = lambda scope: None  # gets the scope before the program runs in it
    scope: Any = None
    outputs: list[Any] | None = None  # as the program gave them, before Paddle nested them again


def input_labels(names: Names) -> list[str]:
    """Name inputs by their place in the function, because Paddle's names vary by run."""
    return [*(f"input:{i}" for i in range(len(names["fx"]))), *(f"param:{name}" for name in names["fp"])]


def labelled_outputs(outputs: list[Any] | None) -> Tensors:
    tensors = enumerate(outputs or ())
    return {f"output:{i}": found for i, found in tensors if isinstance(found, ir.core.eager.Tensor)}


def gradient_points(backward: Any, names: Names) -> dict[str, Point]:
    """Find the gradients that enter and leave a backward program. Paddle hands the script only their sums."""
    block, points = backward.global_block(), {}
    kwargs = block.kwargs()
    for number, name in enumerate(names["bo_g"]):
        if name in kwargs and not kwargs[name].use_empty():
            points[f"grad:output:{number}"] = Point(kwargs[name], None, block, "backward")
    last = block.ops[-1:]  # CINN is given an empty backward program where nothing needs a gradient
    ends = (op for op in block.ops if op.name() == "builtin.shadow_output")
    leaving = {ir.attributes(op)["output_name"]: op.operand_source(0) for op in ends}
    for label, name in zip(input_labels(names), names["bx_g"] + names["bp_g"]):
        if name in leaving:
            points[f"grad:{label}"] = Point(leaving[name], last[0], block, "backward")
    return {label: point for label, point in points.items() if ir.is_dense(point.value)}


def copy_of_runnable(runnable: Any, halves: Halves) -> Any:
    """Return Paddle's wrapper around other programs. Paddle gives it an executor of its own."""
    other = copy.copy(runnable)
    other.forward_program = halves["forward"]
    other.backward_program = halves.get("backward") or runnable.backward_program.clone()
    other.program_name_attr = copy.deepcopy(runnable.program_name_attr)
    other.cinnbisect_serial = next(_serial)
    return other


def _gradient_type(value: Any) -> Any:
    if not ir.exists(value):
        return None
    kinds = ir.core.VarDesc.VarType
    return kinds.DENSE_TENSOR if ir.is_dense(value) else kinds.SELECTED_ROWS


class LayerLoader:
    def __init__(self, template: Any, layer: Any, call: Callable[[Any, Any], Any]) -> None:
        """``template`` is the program's wrapper from before it ran, and ``call`` Paddle's own method."""
        self._template, self._call = template, call
        self._layer = copy.copy(layer)  # the script may switch its own between training and evaluation
        self._labels = input_labels(template.program_name_attr)
        self._gradient_types = [_gradient_type(value) for value in template.param_grad_values]

    def load(self, halves: Halves) -> Variant:
        return Variant(copy_of_runnable(self._template, halves), halves)

    def load_undecomposed(self) -> Variant:
        layer = copy.copy(self._layer)
        layer._hookers, layer.cinnbisect_unhooked = [], True  # the only hooker is the one that decomposes
        layer._backend = utils.Backend.PHI if hasattr(utils, "Backend") else None
        with ir.without_decomposition():
            runnable = layer._create_program(is_infer_mode=not layer.training)
        runnable.cinnbisect_serial = next(_serial)
        halves = {"forward": runnable.forward_program, "backward": runnable.backward_program}
        return Variant(
            runnable, {half: program for half, program in halves.items() if program.global_block().ops}
        )

    def freed_after_forward(self) -> list[str]:
        return list(self._template.program_name_attr["no_need_buffers"])

    def execute(
        self, variant: Variant, inputs: Tensors, with_gradients: bool, prepare: Callable[[Any], None]
    ) -> Execution:
        layer, returned = self._layer, Returned(prepare)
        given = [inputs[label] for label in self._labels if label.startswith("input:")]
        layer._params = [inputs[label] for label in self._labels[len(given) :]]
        for parameter, kind in zip(layer._params, self._gradient_types):
            if kind is not None:  # Paddle's backward pass fails on a parameter that has not been told this
                parameter._set_grad_type(kind)
        layer.cinnbisect_variant = variant.handle
        layer.cinnbisect_returned = layer._outputs.cinnbisect_returned = returned
        try:
            with paddle.set_grad_enabled(with_gradients):
                self._call(layer, given)
            outputs = labelled_outputs(returned.outputs)
        finally:
            layer._params, returned.outputs = [], None
        return Execution(outputs, inputs, functools.partial(_backward, outputs, inputs))


def _backward(outputs: Tensors, inputs: Tensors, incoming: Results) -> Results:
    roots = {label: t for label, t in outputs.items() if f"grad:{label}" in incoming and not t.stop_gradient}
    leaves = {label: tensor for label, tensor in inputs.items() if not tensor.stop_gradient}
    if not roots or not leaves:
        return {}
    seeds = [ir.eager_like(tensor, incoming[f"grad:{label}"][0]) for label, tensor in roots.items()]
    # The leaves are the agent's own copies, so no gradient of the script's is touched.
    paddle.autograd.backward(list(roots.values()), seeds)
    found = {label: tensor.grad for label, tensor in leaves.items()}
    return read_all({label: tensor for label, tensor in found.items() if tensor is not None}, "grad:")
