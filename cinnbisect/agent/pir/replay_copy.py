"""A copy of a program's ops that Paddle can save, for replay.

Paddle's writer drops the keyword arguments of a backward program and aborts on control-flow
stacks. So the copy is one flat block, in which whatever cannot be saved has become an input.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import paddle

from ..common.op_kinds import is_collective
from . import ir
from .graph import GraphBuilder

_PACKING = ("builtin.combine", "builtin.split", "builtin.slice", "builtin.parameter")
# Call stacks are bulky, and the writer refuses a parameter that CINN's front end has annotated.
_NOT_SAVED = ("op_callstack", "sym_shape_str", "origin_id")


def _is_tensors(value: Any) -> bool:
    return not ir.exists(value) or ir.is_dense(value) or bool(value.is_combine())


class FlatProgram:
    def __init__(self) -> None:
        self._program = paddle.static.Program()
        self._copies: dict[int, Any] = {}  # by the graph's value

    def add(self, program: Any, builder: GraphBuilder) -> None:
        """Copy the program that ``builder`` added last."""
        mapping = ir.pir.IrMapping()
        with ir.editing(self._program):
            for op in ir.all_ops(program.global_block()):
                if self._can_copy(op) and all(self._map(v, mapping, builder) for v in op.operands_source()):
                    copy = ir.clone(op, mapping)
                    for name in filter(copy.has_attr, _NOT_SAVED):
                        copy.erase_attr(name)
                    for old, new in zip(op.results(), copy.results()):
                        if ir.exists(old) and ir.is_dense(old):
                            self._copies.setdefault(builder.ids(old)[0], new)
                    for result, operand in (
                        ir.written_operands(op).items() if is_collective(op.name()) else ()
                    ):
                        mapping.add(op.operand_source(operand), copy.result(result))

    @staticmethod
    def _can_copy(op: Any) -> bool:
        name = op.name()
        known = name in _PACKING or (name.startswith("pd_op.") and name != "pd_op.fetch")
        return known and not op.num_regions() and all(map(_is_tensors, op.results()))

    def _map(self, value: Any, mapping: Any, builder: GraphBuilder) -> bool:
        if not ir.exists(value) or mapping.has(value):
            return True
        if not ir.is_dense(value):
            return False
        (number,) = builder.ids(value)
        if number not in self._copies:
            ir.pir.reset_insertion_point_to_end()
            self._copies[number] = paddle._pir_ops.data(
                f"value_{number}", value.shape, value.dtype, ir.core.Place()
            )
        mapping.add(value, self._copies[number])
        return True

    def value(self, number: int) -> Any:
        return self._copies[number]

    def ops_between(self, given: list[int], wanted: list[int]) -> list[Any] | None:
        """Return, in order, the ops that compute some values from others, or None if there are none."""
        if not all(number in self._copies for number in (*given, *wanted)):
            return None
        seen, stack, found = {self._copies[n].hash() for n in given}, [self._copies[n] for n in wanted], set()
        while stack:
            value = stack.pop()
            if ir.exists(value) and value.hash() not in seen:
                op = value.get_defining_op()
                if op.name() in ("pd_op.data", "builtin.parameter"):
                    return None
                seen.add(value.hash())
                found.add(op.id())
                stack += op.operands_source()
        return [op for op in self._program.global_block().ops if op.id() in found]

    def save(self, path: Path) -> dict[str, list[int]]:
        """Write the copy, and return each value's op and result within it."""
        positions = {op.id(): index for index, op in enumerate(self._program.global_block().ops)}
        table = {str(n): [positions[v.get_defining_op().id()], v.index()] for n, v in self._copies.items()}
        ir.save_program(self._program, path)
        return table
