"""Spell a program's ops as Python calls.

There is no table of ops. A call is guessed from the names of the op's operands and attributes, and
accepted only if making it builds that very op again.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import paddle

from ..pir import ir

_MODULES = ("paddle.nn.functional", "paddle", "paddle.linalg")  # paddle.conv2d is only a recent alias
_FUNCTIONS = {"p_norm": "vector_norm", "elementwise_pow": "pow", "depthwise_conv2d": "conv2d"}
# What the ops call the parameters of public functions.
_SYNONYMS = {name: name + "s" for name in ("stride", "padding", "dilation")}
_SYNONYMS |= {"weight": "filter", "p": "porder", "fill_value": "value", "keepdim": "keep_dim", "axis": "axes"}
_PACKING = ("builtin.combine", "builtin.split")
_CONSTANTS = ("pd_op.full", "pd_op.full_int_array")
_MAX_ORDERS = 100  # of an op's operands among its attributes


@dataclass(eq=False)
class _Operand:
    """A tensor among a call's arguments."""

    value: Any


@dataclass
class _PythonCall:
    function: str
    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)


def spell_program(program: Any, inputs: dict[str, Any], outputs: dict[str, Any]) -> list[str] | None:
    """Return the lines of the function ``model``, or None if some op has no spelling."""
    given = {value.hash(): name for name, value in inputs.items()}
    speller = OpSpeller(dict(given))
    try:
        for op in program.global_block().ops:
            is_input = op.num_results() == 1 and op.result(0).hash() in given
            if not is_input and op.name() not in (*_PACKING, *_CONSTANTS, "pd_op.fetch"):
                speller.add(op)
        results = ", ".join(f'"{name}": {speller.text(_Operand(value))}' for name, value in outputs.items())
    except LookupError:
        return None
    body = [*speller.lines, f"return {{{results}}}"]
    return [f"def model({', '.join(inputs)}):", *(f"    {line}" for line in body)]


class OpSpeller:
    def __init__(self, names: dict[int, str]) -> None:
        self._names = names
        self._uses: Counter[str] = Counter()
        self.lines: list[str] = []

    def add(self, op: Any) -> None:
        for call in _guesses(op):
            if (returned := _rebuilds(call, op)) is not None:
                break
        else:
            raise LookupError(op.name())
        words = [*map(self.text, call.args), *(f"{k}={self.text(v)}" for k, v in call.kwargs.items())]
        stem, results = op.name().partition(".")[2].rstrip("_"), _results(op)

        def target(item: Any) -> str:
            if isinstance(item, list):
                return f"[{', '.join(map(target, item))}]"
            if item is None:
                return "_"
            name = self._names[results[item].hash()] = f"{stem}_{self._uses[stem]}"
            self._uses[stem] += 1
            return name

        self.lines.append(f"{target(returned[0])} = {call.function}({', '.join(words)})")

    def text(self, item: Any) -> str:
        if isinstance(item, _Operand):
            if item.value.hash() not in self._names and item.value.get_defining_op().name() in _CONSTANTS:
                self.add(item.value.get_defining_op())
            return self._names[item.value.hash()]
        if isinstance(item, list):
            return f"[{', '.join(map(self.text, item))}]"
        if isinstance(item, ir.core.DataType):
            return f"paddle.{ir.dtype_name(item)}"
        if isinstance(item, ir.core.Place):
            return "paddle.CPUPlace()" if item.is_cpu_place() else "paddle.base.core.Place()"
        if isinstance(item, float) and not math.isfinite(item):
            return f'float("{item}")'
        if isinstance(item, str):
            return json.dumps(item)
        if item is None or isinstance(item, (int, float)):
            return repr(item)
        raise LookupError(item)


def _results(op: Any) -> list[Any]:
    """Return an op's results, with those that are lists unpacked."""
    found: list[Any] = []
    for result in op.results():
        packed = ir.exists(result) and result.is_combine()
        splits = [user for user in result.all_used_ops() if user.name() == "builtin.split"] if packed else []
        found += splits[0].results() if splits else [result]
    return found


def _argument(value: Any, as_literal: bool) -> Any:
    if not ir.exists(value):
        return None
    op = value.get_defining_op()
    if op.name() == "builtin.combine":
        return [_Operand(item) for item in op.operands_source()]
    if as_literal and op.name() in _CONSTANTS and len(value.shape) < 2:
        number = ir.attributes(op)["value"]
        return int(number) if isinstance(number, float) and "int" in ir.dtype_name(value.dtype) else number
    return _Operand(value)


def _guesses(op: Any) -> Iterator[_PythonCall]:
    dialect, _, name = op.name().partition(".")
    if dialect != "pd_op":  # asking another dialect's op for its attribute names crashes
        return
    found = ir.attributes(op)
    attrs = {key: found[key] for key in op.get_attr_names() if key in found}
    spellings = [[_argument(value, literal) for value in op.operands_source()] for literal in (True, False)]
    for operands, module in itertools.product(spellings, _MODULES):
        function = f"{module}.{_FUNCTIONS.get(name, name)}"
        if inspect.isfunction(_resolve(function)):
            yield from _public_calls(function, operands, dict(zip(op.get_input_names(), operands)) | attrs)
    # Attributes that may be tensors are listed with the operands, yet passed among the attributes.
    for operands in spellings:
        places = itertools.combinations(range(len(operands) + len(attrs)), len(operands))
        for taken in itertools.islice(places, _MAX_ORDERS):
            tensors, others = iter(operands), iter(attrs.values())
            args = [next(tensors if n in taken else others) for n in range(len(operands) + len(attrs))]
            yield _PythonCall(f"paddle._C_ops.{name}", args)


def _public_calls(function: str, operands: list[Any], named: dict[str, Any]) -> Iterator[_PythonCall]:
    call, parameters = _PythonCall(function, []), inspect.signature(_resolve(function)).parameters
    for position, (name, parameter) in enumerate(parameters.items()):
        key = next((key for key in (name, _SYNONYMS.get(name)) if key in named), None)
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.default is parameter.empty:
            call.args += [named[key]] if key else operands[position : position + 1]
        elif key and not (type(named[key]) is type(parameter.default) and named[key] == parameter.default):
            call.kwargs[name] = named[key]
    if "dtype" in call.kwargs:
        yield _PythonCall(function, call.args, {k: v for k, v in call.kwargs.items() if k != "dtype"})
    yield call
    if "broadcast" in parameters:
        yield _PythonCall(function, call.args, call.kwargs | {"broadcast": False})


def _resolve(function: str) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), function.split(".")[1:], paddle)


def _rebuilds(call: _PythonCall, op: Any) -> list[Any] | None:
    """If the call builds ``op``, return in a list what it returns, with each result as its position."""
    program = paddle.static.Program()
    stand_ins: dict[int, Any] = {}

    def live(item: Any) -> Any:
        if isinstance(item, _Operand):
            value = item.value
            if value.hash() not in stand_ins:
                stand_ins[value.hash()] = paddle.static.data(f"x{len(stand_ins)}", value.shape, value.dtype)
            return stand_ins[value.hash()]
        return [live(inner) for inner in item] if isinstance(item, list) else item

    try:
        with ir.editing(program):
            returned = _resolve(call.function)(
                *live(call.args), **{k: live(v) for k, v in call.kwargs.items()}
            )
    except Exception:  # a wrong guess may fail in any way
        return None
    helpers = {*_PACKING, *_CONSTANTS, "pd_op.data"} - {op.name()}
    built = [new for new in program.global_block().ops if new.name() not in helpers]
    if len(built) != 1 or not _same_op(op, built[0], stand_ins):
        return None
    positions = {value.hash(): n for n, value in enumerate(_results(built[0])) if ir.exists(value)}

    def position(item: Any) -> Any:
        if isinstance(item, (list, tuple)):
            return [position(inner) for inner in item]
        return positions.get(item.hash()) if isinstance(item, paddle.pir.Value) else None

    return [position(returned)] if len(_results(built[0])) == len(_results(op)) else None


def _same_op(old: Any, new: Any, stand_ins: dict[int, Any]) -> bool:
    return (
        (old.name(), ir.attribute_text(old), old.num_operands())
        == (new.name(), ir.attribute_text(new), new.num_operands())
    ) and all(_same_value(*pair, stand_ins) for pair in zip(old.operands_source(), new.operands_source()))


def _same_value(old: Any, new: Any, stand_ins: dict[int, Any]) -> bool:
    if not (ir.exists(old) and ir.exists(new)):
        return ir.exists(old) == ir.exists(new)
    if old.hash() in stand_ins and new.is_same(stand_ins[old.hash()]):
        return True
    producer = old.get_defining_op()
    return producer.name() in (*_CONSTANTS, "builtin.combine") and _same_op(
        producer, new.get_defining_op(), stand_ins
    )
