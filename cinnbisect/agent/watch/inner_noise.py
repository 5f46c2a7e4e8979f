"""Move a program's inner values in the experiments on rounding, where moving its inputs does too little.

Inputs move by the rounding step of their own dtype, so one half-precision value does not loosen the test of
the results that owe it nothing. That is far too little to change how a float32 value rounds when it is cast
to half precision, so the value is moved again there.

Equal inputs stay equal, so scores that tie go on tying, while a correct kernel may break the tie by its
rounding. So a top-k takes its indices from an operand that is moved by position. Its values stay, since a
script may compare them with the scores, and a test for equality would then fail in every row.

A saturated tanh hardly moves with its input, while a correct kernel may still give its last bit otherwise.
Its gradient, 1 - y * y, consists of that bit. So the result itself is moved, and that of a sigmoid too.
"""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import paddle

from ..common import agreement
from ..common.rounding import Nudge
from ..pir import ir
from ..pir.graph import Json
from .execution import Halves, Results, Snapshot, fed_value

_HALF = ("float16", "bfloat16")
_RANKING = {"pd_op.topk", "pd_op.argsort", "pd_op.argmax", "pd_op.argmin", "pd_op.kthvalue"}
_SATURATING = ("pd_op.tanh", "pd_op.sigmoid")
# The whole tensor moves the same way, which adds up from layer to layer. A quarter of the nudge's distance
# makes enough elements round the other way.
_CAST_SHARE = 0.25


class InnerNoise:
    def __init__(self, ops: Json, kernels: Json) -> None:
        def count(graph: Json, name: str) -> int:
            return sum(node["name"] == name for node in graph["nodes"])

        # If the compiler has replaced such an op, how it breaks ties is the very thing to test.
        self._ranking = {name for name in _RANKING if 0 < count(ops, name) == count(kernels, name)}
        self.has_half = any(dtype in _HALF for dtype, _ in ops["values"])
        self._is_essential = self.has_half or bool(self._ranking)
        self._saturates = any(count(ops, name) for name in _SATURATING)

    def is_needed(self, snapshot: Snapshot) -> bool:
        """A large model's further executor costs much memory, so its gradients have a floor instead."""
        has_gradients = snapshot.gradients is not None and not snapshot.is_large
        return self._is_essential or (self._saturates and has_gradients)

    def add_to(self, halves: Halves) -> None:
        choose = random.Random(0).choice
        for half, program in halves.items():
            ops, fed = list(ir.all_ops(program.global_block())), {}
            with ir.editing(program):
                for label in self.feeds(Nudge(1, 0)) if ops else ():
                    ir.pir.set_insertion_point(program.global_block().ops[0])
                    fed[label] = fed_value(f"{half}:{label}", [], paddle.float32)
                for op in (op for op in ops if op.name() == "pd_op.cast" or op.name() in self._ranking):
                    value, target = op.operand_source(0), ir.dtype_name(op.result(0).dtype)
                    if ir.is_dense(value) and ir.dtype_name(value.dtype) == "float32":
                        ir.pir.set_insertion_point(op)
                        if op.name() in self._ranking:
                            _take_indices_from(op, _moved_by_position(value, fed["share"]))
                        elif target in _HALF:
                            op.operand(0).set_source(
                                paddle._C_ops.multiply(value, fed[target + choose("+-")])
                            )
                for op in (op for op in ops if op.name() in _SATURATING):
                    if ir.dtype_name(op.result(0).dtype) == "float32":
                        _scale_result(op, fed["float32" + choose("+-")])

    def feeds(self, nudge: Nudge) -> Results:
        def share(dtype: str) -> float:
            return 0.0 if nudge.whole else nudge.share(agreement.machine_epsilon(dtype))

        numbers = {"share": share("float32")}
        for dtype in (*_HALF, "float32"):
            moved = _CAST_SHARE * share(dtype) * (1 + nudge.salt / 16)
            numbers |= {f"{dtype}+": 1 + moved, f"{dtype}-": 1 - moved}
        return {label: (np.array(number, np.float32), "float32") for label, number in numbers.items()}


def _scale_result(op: Any, factor: Any) -> None:
    value = op.result(0)
    ir.pir.set_insertion_point_after(op)
    moved = paddle._C_ops.multiply(value, factor)
    value.replace_all_uses_with(moved)
    moved.get_defining_op().operand(0).set_source(value)


def _take_indices_from(op: Any, moved: Any) -> None:
    mapping = ir.pir.IrMapping()
    for position, operand in enumerate(op.operands_source()):
        mapping.add(operand, operand if position else moved)
    twin = op.clone(mapping, ir.pir.CloneOptions(False, True, True))
    op.results()[-1].replace_all_uses_with(twin.results()[-1])


def _moved_by_position(value: Any, share: Any) -> Any:
    # With a seed of its own, the op leaves the script's generator alone.
    draws = paddle.uniform(paddle.shape(value), "float32", -1.0, 1.0, seed=1)
    return paddle._C_ops.add(value, paddle._C_ops.multiply(value, paddle._C_ops.multiply(draws, share)))
