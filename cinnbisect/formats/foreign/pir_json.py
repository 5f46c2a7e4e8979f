"""A program in Paddle's PIR JSON format, checked without Paddle.

Paddle's own reader trusts its file: it crashes on some damage, and computes zeros from other. So
it is given only ``PirModel.text``, which is written anew from what was checked here.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Struct

from cinnbisect.agent.common.op_kinds import why_unsafe
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Value

MAX_BYTES = 256 << 20  # the file holds no weights, and parsing it takes many times its size in memory
MAX_NESTING = 200  # each level of control flow takes six

_DTYPES = {
    **{f"0.t_{kind[0]}{bits}": f"{kind}{bits}" for kind in ("int", "float") for bits in (16, 32, 64)},
    "0.t_bool": "bool",
    "0.t_i8": "int8",
    "0.t_ui8": "uint8",
    "0.t_bf16": "bfloat16",
    "0.t_c64": "complex64",
    "0.t_c128": "complex128",
    "0.t_f8e4m3fn": "float8_e4m3fn",
    "0.t_f8e5m2": "float8_e5m2",
}
_DIALECTS = {"0": "builtin", "1": "pd_op", "2": "cf"}
_BUILTIN = ("combine", "split", "slice", "constant", "shadow_output", "parameter")
# A call stack names files, which a report would quote. The recorder has its own use for `chunk_id`.
_DROPPED_ATTRIBUTES = ("op_callstack", "chunk_id")
_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*(?:"|\\?\Z)', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class _Tagged(Struct, rename={"kind": "#", "data": "D"}):
    kind: str
    data: Any = None


class _Attribute(Struct, rename={"name": "N", "value": "AT"}):
    name: str
    value: _Tagged


class _JsonOperand(Struct, rename={"id": "%"}):
    id: int


class _JsonResult(Struct, rename={"id": "%", "type": "TT"}):
    id: int
    type: _Tagged | None = None


class _JsonArgument(Struct, rename={"id": "#", "type": "TT"}):
    id: int
    type: _Tagged


class _JsonBlock(Struct):
    ops: list[dict[str, Any]]
    args: list[_JsonArgument] = []


class _JsonRegion(Struct):
    blocks: list[_JsonBlock]


class _JsonProgram(Struct):
    regions: list[_JsonRegion]


class _JsonOp(
    Struct, rename={"name": "#", "attributes": "A", "operands": "I", "results": "O", "marks": "OA"}
):
    name: str
    attributes: list[_Attribute]
    operands: list[_JsonOperand]
    results: list[_JsonResult]
    marks: list[_Attribute] = []
    regions: list[_JsonRegion] = []

    def attribute(self, name: str) -> Any:
        return next((a.value.data for a in (*self.attributes, *self.marks) if a.name == name), None)


class _Parameter(Struct, rename={"attributes": "A", "result": "O", "marks": "OA"}):
    attributes: tuple[int, int, int, str]
    result: _JsonResult
    marks: list[int] = []  # the first says whether it is saved


class _DenseType(Struct, array_like=True):
    dtype: _Tagged
    shape: Annotated[tuple[Annotated[int, msgspec.Meta(ge=-1, le=1 << 62)], ...], msgspec.Meta(max_length=32)]


@dataclass
class PirValue:
    """A value. ``route`` locates its op: an op's index, then a block's and an op's for each nested region."""

    op: str
    layer: str
    type: Value | None  # None for all but a dense tensor
    route: tuple[int, ...]  # ends at a block for that block's argument
    index: int
    operands: tuple[int, ...] = ()
    name: str = ""  # of an input or a parameter


@dataclass
class PirModel:
    text: bytes = b""
    values: dict[int, PirValue] = field(default_factory=dict)  # by id
    inputs: dict[str, Value] = field(default_factory=dict)
    parameters: dict[str, Value] = field(default_factory=dict)
    scratch: list[str] = field(default_factory=list)  # parameters that are never saved, nor needed
    outputs: dict[str, int] = field(default_factory=dict)  # the id that each fetch reads, in order


class _Refused(Exception):
    """The file is not damaged, but is of a kind that we do not run."""


def read_model(path: Path) -> PirModel:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        return _model(_parse(content))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check its permissions.") from error
    except _Refused as error:
        raise InputError(f"{path} {error}") from error
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{path} is damaged: {error}. Copy it again, or export the model again.") from error


def _parse(content: bytes) -> Any:
    advice = "Give the .json file that paddle.jit.save wrote."
    if len(content) > MAX_BYTES:
        raise _Refused(f"is larger than the limit of {MAX_BYTES >> 20} MB. {advice}")
    if content.startswith(b"version https://git-lfs"):
        raise _Refused("is a Git LFS pointer, not the model. Fetch it with `git lfs pull`.")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        if error.end == len(error.object):
            raise ValueError("it is truncated") from error
        raise _Refused(f"is not JSON: it is not UTF-8 text. {advice}") from error
    if not text.strip():
        raise ValueError("it is empty")
    brackets = np.frombuffer(_STRING.sub(b"", text.encode()).translate(None, _NOT_BRACKETS), np.uint8)
    depths = np.cumsum(np.where(np.isin(brackets, list(b"[{")), np.int8(1), np.int8(-1)), dtype=np.int32)
    if depths.max(initial=0) > MAX_NESTING:
        raise _Refused(f"nests deeper than the limit of {MAX_NESTING} levels. {advice}")
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if text.lstrip().startswith("{") and depths[-1] > 0 and depths.min() > 0:
            raise ValueError(
                f"it is truncated: the JSON is unfinished after {len(content):,} bytes"
            ) from error
        where = f"line {error.lineno}, column {error.colno}"
        raise _Refused(f"is not JSON: {error.msg.lower()} at {where}. {advice}") from error
    header = document.get("base_code") if isinstance(document, dict) else None
    if not isinstance(header, dict) or header.get("magic") != "pir":
        raise _Refused(f'is JSON, but not a PIR model: it has no `base_code` with the magic "pir". {advice}')
    return document


def _model(document: dict[str, Any]) -> PirModel:
    version = document["base_code"].get("version")
    if type(version) is not int or not 0 <= version < 1000:
        raise ValueError("its `base_code` has no usable version")
    program = _convert(document.get("program"), _JsonProgram, "its program")
    if [len(region.blocks) for region in program.regions] != [1]:
        raise ValueError("its program is not one region of one block")
    reader = _JsonProgramReader()
    reader.block(program.regions[0].blocks[0], ())
    model = reader.finish()
    if not model.outputs:
        raise _Refused("has no outputs, so it is not an inference model. Export it with paddle.jit.save.")
    model.text = json.dumps(document, separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode()
    return model


def _convert(data: Any, kind: Any, what: str) -> Any:
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"{what} is malformed ({str(error).replace('$.', '')})") from error


def _dense(declared: _Tagged | None, number: int) -> Value | None:
    if declared is None or declared.kind != "0.t_dtensor":
        return None
    found = _convert(declared.data, _DenseType, f"the type of value {number}")
    return Value(_DTYPES[found.dtype.kind], found.shape) if found.dtype.kind in _DTYPES else None


def _full_name(short: str) -> str:
    """Return an op's name as Paddle prints it, if the op only computes."""
    dialect, _, name = short.partition(".")
    if dialect not in _DIALECTS or not re.fullmatch(r"[a-z0-9_]+", name):
        raise _Refused(
            f"holds the op {short[:80]!r}, which is not one of Paddle's plain ops. Give the model as it was "
            "exported, before any optimisation. For custom ops, use `cinnbisect run` on your own script."
        )
    full = f"{_DIALECTS[dialect]}.{name}"
    reason = why_unsafe(full)
    if dialect == "0" and name not in _BUILTIN:
        reason = reason or "has no place in an inference model"
    if reason:
        raise _Refused(
            f"holds the op {full}, which {reason}. Only ops that compute are run: export the model "
            "without it or, if you trust the model, use `cinnbisect run` on a script that loads it."
        )
    return full


class _JsonProgramReader:
    def __init__(self) -> None:
        self.model = PirModel()
        self._visible = {0}  # 0 is an optional operand that was left out
        self._unsaved: set[str] = set()

    def finish(self) -> PirModel:
        """Set aside the parameters that are never saved and that only recurrent ops read.

        Those hold the state of a dropout, and are not needed. Any other parameter must have been saved.
        """
        model = self.model
        for value in model.values.values():
            if value.op.rstrip("_") not in ("pd_op.rnn", "pd_op.cudnn_lstm"):
                self._unsaved.difference_update(model.values[n].name for n in value.operands if n)
        model.scratch = sorted(self._unsaved)
        model.parameters = {
            name: kind for name, kind in model.parameters.items() if name not in self._unsaved
        }
        return model

    def block(self, block: _JsonBlock, route: tuple[int, ...]) -> None:
        """Each operand must have been made earlier, here or further out, which rules out cycles."""
        own = [argument.id for argument in block.args]
        for index, argument in enumerate(block.args):
            declared = _dense(argument.type, argument.id)
            self._define(argument.id, PirValue("block argument", "", declared, route, index))
        for position, raw in enumerate(block.ops):
            read = self._parameter if raw.get("#") == "p" else self._op
            own += read(raw, (*route, position))
        self._visible.difference_update(filter(None, own))

    def _define(self, number: int, value: PirValue) -> None:
        if number in self.model.values or not number:
            raise ValueError(f"the id {number} is given to two values")
        self.model.values[number] = value
        self._visible.add(number)

    def _parameter(self, raw: dict[str, Any], route: tuple[int, ...]) -> list[int]:
        op: _Parameter = _convert(raw, _Parameter, f"the parameter at position {route[-1]}")
        declared = _dense(op.result.type, op.result.id)
        self._define(op.result.id, PirValue("builtin.parameter", "", declared, route, 0))
        self._name(self.model.parameters, op.attributes[3], op.result.id)
        if op.marks[:1] == [0] or op.attributes[3].endswith("__non_persistable"):
            self._unsaved.add(op.attributes[3])
        return [op.result.id]

    def _op(self, raw: dict[str, Any], route: tuple[int, ...]) -> list[int]:
        op: _JsonOp = _convert(raw, _JsonOp, f"the op at position {route[-1]}")
        name, operands = _full_name(op.name), tuple(operand.id for operand in op.operands)
        for number in set(operands) - self._visible:
            raise ValueError(f"{name} reads the value {number}, which no op before it makes")
        raw["A"][:] = [entry for entry in raw["A"] if entry["N"] not in _DROPPED_ATTRIBUTES]
        for index, inner in enumerate(block for region in op.regions for block in region.blocks):
            self.block(inner, (*route, index))
        layer = op.attribute("struct_name")
        for index, result in enumerate(op.results):
            if result.id:
                declared = _dense(result.type, result.id)
                shown = layer if isinstance(layer, str) else ""
                self._define(result.id, PirValue(name, shown, declared, route, index, operands))
        self._add_to_signature(name, op)
        return [result.id for result in op.results]

    def _add_to_signature(self, name: str, op: _JsonOp) -> None:
        model = self.model
        if name == "pd_op.fetch":
            label = op.attribute("name")
            if not isinstance(label, str) or label in model.outputs:
                raise ValueError("an output has no name of its own")
            if len(op.operands) != 1 or not op.operands[0].id:
                raise ValueError(f"the output {label!r} does not read one value")
            model.outputs[label] = op.operands[0].id
        elif name in ("pd_op.data", "pd_op.feed", "builtin.parameter"):
            if len(op.results) != 1 or not op.results[0].id:
                raise ValueError(f"a {name} op does not have one result")
            flags = op.attribute("persistable")
            stored = name == "builtin.parameter" or flags == [{"#": "0.a_bool", "D": True}]
            label = op.attribute("parameter_name") or op.attribute("name")
            self._name(model.parameters if stored else model.inputs, label, op.results[0].id)

    def _name(self, table: dict[str, Value], name: object, number: int) -> None:
        declared = self.model.values[number].type
        if not isinstance(name, str) or not name.isprintable() or not name:
            raise ValueError("an input or a parameter has no readable name")
        if declared is None:
            raise _Refused(f"takes {name!r}, which is not a dense tensor. Export it with tensors as inputs.")
        other = self.model.inputs if table is self.model.parameters else self.model.parameters
        if table.setdefault(name, declared) != declared or name in other:
            raise ValueError(f"the name {name!r} is given to two different tensors")
        self.model.values[number].name = name
