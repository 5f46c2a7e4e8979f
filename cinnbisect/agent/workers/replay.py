"""Rerun part of a recorded program, unfused, on given values. This runs in a process of its own."""

from __future__ import annotations

import functools
import json
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import paddle

from ..common import wire
from ..common.op_kinds import is_replayable
from ..common.sealed import unseal
from ..common.status import Refusal
from ..pir import ir
from ..pir.graph import Point
from ..pir.taps import copy_behind
from .serve import Json, Say, serve, use_device

_PACKING = ("builtin.combine", "builtin.split", "builtin.slice")
_NARROW_TYPE = re.compile(r'"0\.t_(f32|f16|bf16)"')
_NARROW_ATTRIBUTE = re.compile(r'("1\.a_dtype",\s*"D":\s*)"(float32|float16|bfloat16)"')


class CannotReplay(Refusal):
    pass


def _computes(op: Any) -> bool:
    return op.name() in _PACKING or (is_replayable(op.name()) and not op.num_regions())


def _widened(text: str) -> str:
    text = _NARROW_ATTRIBUTE.sub(r'\1"float64"', _NARROW_TYPE.sub('"0.t_f64"', text))
    return text.replace('"0.t_c64"', '"0.t_c128"').replace('"complex64"', '"complex128"')


class RecordedProgram:
    """The flat copy of a program's ops, addressed by the values of its graph."""

    def __init__(self, path: Path, wide: bool = False) -> None:
        """``path`` is the ``.pir.json`` file. With ``wide``, every float is float64."""
        if wide:
            with tempfile.TemporaryDirectory() as directory:
                widened = Path(directory, "wide.json")
                widened.write_text(_widened(path.read_text("utf-8")), "utf-8")
                self._program = ir.load_program(widened)
        else:
            self._program = ir.load_program(path)
        self._ops = list(self._program.global_block().ops)
        self._positions = {op.id(): index for index, op in enumerate(self._ops)}
        described = path.with_name(path.name.replace(".pir.json", ".json"))
        self._table = json.loads(unseal(described.read_bytes()))["replay_values"]

    def value(self, number: int) -> Any:
        if str(number) not in self._table:
            raise CannotReplay("Paddle cannot save one of its ops")
        position, result = self._table[str(number)]
        return self._ops[position].result(result)

    def ops_between(self, given: Iterable[Any], wanted: Iterable[Any]) -> list[Any]:
        """Return, in order, the ops that compute ``wanted`` from ``given``."""
        seen, stack, found = {value.hash() for value in given}, list(wanted), set()
        while stack:
            value = stack.pop()
            if not ir.exists(value) or value.hash() in seen:
                continue
            seen.add(value.hash())
            op = value.get_defining_op()
            if not _computes(op):
                is_input = op.name() in ("pd_op.data", "builtin.parameter")
                raise CannotReplay(
                    "an input was not recorded" if is_input else f"{op.name()} is not a computing op"
                )
            found.add(self._positions[op.id()])
            stack += op.operands_source()
        return [self._ops[position] for position in sorted(found)]

    def cut(self, given: Iterable[int], wanted: Iterable[int]) -> tuple[Any, list[Any]]:
        """Return a new program, whose inputs are named by their numbers, and the wanted values in it."""
        inputs = {number: self.value(number) for number in given if str(number) in self._table}
        results = [self.value(number) for number in wanted]
        program, mapping, fed = paddle.static.Program(), ir.pir.IrMapping(), {}
        with ir.editing(program):
            for number, value in inputs.items():
                fed[value.hash()] = paddle._pir_ops.data(
                    str(number), value.shape, value.dtype, ir.core.Place()
                )
                mapping.add(value, fed[value.hash()])
            for op in self.ops_between(inputs.values(), results):
                if op.name() == "pd_op.dropout" and op.result(1).hash() in fed:
                    mapping.add(op.result(0), _masked(op, mapping))
                    continue
                ir.clone(op, mapping)
                for result in op.results():  # cloning has remapped those that were given
                    if ir.exists(result) and result.hash() in fed:
                        mapping.add(result, fed[result.hash()])
        return program, [mapping.look_up(value) for value in results]


def _masked(dropout: Any, mapping: Any) -> Any:
    """Apply the recorded mask, where dropout itself would draw a new one."""
    ir.pir.reset_insertion_point_to_end()
    x, *_, rate = (
        mapping.look_up(value) if ir.exists(value) else None for value in dropout.operands_source()
    )
    return ir.dropout_with_mask(dropout, x, mapping.look_up(dropout.result(1)), rate)


@functools.cache
def _root_scope() -> Any:
    """Paddle never frees a scope that has no parent, nor the tensors in it."""
    return ir.core.Scope()


def _execute(program: Any, results: list[Any], feeds: wire.Arrays, place: Any) -> list[Any]:
    _root_scope().drop_kids()
    scope, ops = _root_scope().new_scope(), program.global_block().ops
    names = [ir.attributes(op)["name"] for op in ops if op.name() == "pd_op.data"]
    with ir.editing(program):
        for number, value in enumerate(results):
            # Fetching is not copying: a later op may write the value in place.
            copy = copy_behind(Point(value, value.get_defining_op(), None, ""), place)
            ir.pir.reset_insertion_point_to_end()
            paddle._pir_ops.fetch(copy, f"fetch{number}", number).persistable = True
    plan = ir.core.Plan([ir.core.Job("default")], {"default": program})
    executor = paddle.base.executor._StandaloneExecutor(place, plan, scope)
    for name in names:
        tensor = ir.core.DenseTensor()
        tensor.set(feeds[int(name)][0], place)
        ir.core.set_feed_variable(scope, tensor, name, 0)
    return [ir.read_tensor(tensor) for tensor in executor.run(names, False)]


@functools.lru_cache(maxsize=64)
def _recorded(path: str, wide: bool) -> RecordedProgram:
    return RecordedProgram(Path(path), wide)


def _answer(request: Json, feeds: wire.Arrays, say: Say) -> None:
    program, results = _recorded(request["program"], request["wide"]).cut(feeds, request["wanted"])
    found = _execute(program, results, feeds, paddle.device._convert_to_place(paddle.get_device()))
    say({}, {number: tensor for number, tensor in zip(request["wanted"], found) if tensor is not None})


def main(answers: int, device: str) -> None:
    def start() -> None:
        try:
            use_device(device)
        except Exception:  # the run may come from another machine
            use_device("cpu")
        paddle.enable_static()

    serve(answers, start, _answer)
