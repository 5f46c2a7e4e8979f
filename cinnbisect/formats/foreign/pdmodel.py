"""A program in Paddle 2's format, read without Paddle for its inputs, its outputs and the safety of its ops.

The file is a protobuf. The numbers below are those of the fields in Paddle's ``framework.proto``.
"""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from cinnbisect.agent.common.op_kinds import why_unsafe
from cinnbisect.formats.foreign.paddle_tensor import DTYPE_CODES, MAX_DIMENSIONS
from cinnbisect.formats.foreign.pir_json import MAX_BYTES, PirModel, PirValue
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Value

_BLOCKS = 1  # of the program
_VARIABLES, _OPS = 3, 4  # of a block
_NAME, _TYPE, _PERSISTABLE = 1, 2, 3  # of a variable
_DENSE, _DESCRIPTION, _DTYPE, _SIZES = 3, 1, 1, 2  # each lies within the one before, but for the sizes
_OP_INPUTS, _OP_OUTPUTS, _OP_NAME = 1, 2, 3
_ARGUMENTS = 2  # of an op's input or output
_VARINT, _BYTES, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # protobuf's ways to store a field


class _Message:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0
        self.numbers: dict[int, list[int]] = defaultdict(list)
        self._parts: dict[int, list[bytes]] = defaultdict(list)
        while self._at < len(data):
            field, kind = divmod(self._varint(), 8)
            if kind == _VARINT:
                self.numbers[field].append(self._varint())
            elif kind == _BYTES or kind in _FIXED_SIZES:
                self._parts[field].append(self._take(_FIXED_SIZES.get(kind) or self._varint()))
            else:
                raise ValueError("it is not a protobuf")

    def _take(self, size: int) -> bytes:
        if not 0 <= size <= len(self._data) - self._at:
            raise ValueError("it is truncated")
        self._at += size
        return self._data[self._at - size : self._at]

    def _varint(self) -> int:
        number = 0
        for shift in range(0, 64, 7):
            (byte,) = self._take(1)
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number - (number >> 63 << 64)  # an open size is stored as -1
        raise ValueError("it is not a protobuf")

    def all(self, field: int) -> list[_Message]:
        return [_Message(part) for part in self._parts[field]]

    def one(self, field: int) -> _Message:
        return _Message(b"".join(self._parts[field]))

    def text(self, field: int) -> str:
        return b"".join(self._parts[field][-1:]).decode()


def read_old_model(path: Path) -> PirModel:
    """Only the inputs and outputs get ids, since the file has none."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES)
        return _model(content, path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check its permissions.") from error
    except ValueError as error:
        raise InputError(
            f"{path} is not a whole model in Paddle 2's format: {error}. Copy it again, or export it again."
        ) from error


def _model(content: bytes, path: Path) -> PirModel:
    model, blocks = PirModel(content), _Message(content).all(_BLOCKS)
    for name in (op.text(_OP_NAME) for block in blocks for op in block.all(_OPS)):
        if reason := why_unsafe(name):
            raise InputError(
                f"{path} holds the op {name}, which {reason}. Only ops that compute are run: "
                "export the model without it."
            )
    top = blocks[0] if blocks else _Message(b"")
    variables = {variable.text(_NAME): variable for variable in top.all(_VARIABLES)}
    types = {name: _dense_type(variable) for name, variable in variables.items()}
    stored = (name for name, variable in variables.items() if any(variable.numbers[_PERSISTABLE]))
    model.parameters = {name: kind for name in stored if (kind := types[name])}
    for op in (op for op in top.all(_OPS) if op.text(_OP_NAME) in ("feed", "fetch")):
        number, is_input = len(model.values) + 1, op.text(_OP_NAME) == "feed"
        name = op.one(_OP_OUTPUTS if is_input else _OP_INPUTS).text(_ARGUMENTS)
        kind = types.get(name)
        if kind is None:
            raise ValueError(f"its {'input' if is_input else 'output'} {name!r} is not a dense tensor")
        model.values[number] = PirValue("", "", kind, (), 0, name=name if is_input else "")
        if is_input:
            model.inputs[name] = kind
        else:
            model.outputs[name] = number
    if not model.outputs:
        raise ValueError("it has no outputs")
    return model


def _dense_type(variable: _Message) -> Value | None:
    numbers = variable.one(_TYPE).one(_DENSE).one(_DESCRIPTION).numbers
    dtype = DTYPE_CODES.get(next(iter(numbers[_DTYPE]), -1))
    shape = tuple(max(size, -1) for size in numbers[_SIZES])
    return Value(dtype, shape) if dtype and len(shape) <= MAX_DIMENSIONS else None
