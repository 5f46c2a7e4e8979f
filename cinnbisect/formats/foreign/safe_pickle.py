"""Read a pickle of arrays and plain values, as ``paddle.save`` writes them, and no other.

Not even NumPy's own constructors are called: they can be made to read raw memory. Stand-ins note
what the pickle asks for, and the arrays are then built from its bytes.
"""

from __future__ import annotations

import io
import math
import pickle
import pickletools
import re
from pathlib import Path
from typing import Any

import numpy as np

from cinnbisect.model.errors import InputError
from cinnbisect.model.tensor import DTYPES, Array

MAX_BYTES = 16 << 30
MAX_OPCODES = 500_000  # an array takes about twenty
MAX_NESTING = 16

# Opcodes that `find_class` cannot guard. Dictionaries and sets hash their items, which a deeply nested
# tuple turns into a crash, and the others make objects without asking it.
_REFUSED = re.compile(r"DICT|SET|ITEMS?$|INST|OBJ|EXT|PERSID|BUFFER")


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        if not isinstance(code, str) or not re.fullmatch(r"b1|[iu][1248]|f[248]|c8|c16", code):
            raise ValueError("it holds an array of something other than numbers")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(">" if state[1] == ">" else "<")


class _Array:
    def __init__(self, *_: object) -> None:
        self.array: Array | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.fill(data, dtype, shape, "F" if fortran else "C")

    def fill(self, data: object, dtype: object, shape: tuple[int, ...], order: Any = "C") -> _Array:
        if not isinstance(data, (bytes, bytearray)) or not isinstance(dtype, _Dtype):
            raise ValueError("it holds an array of something other than numbers")
        sizes = len(shape) <= 32 and all(type(size) is int and size >= 0 for size in shape)
        if not sizes or math.prod(shape) * dtype.dtype.itemsize != len(data):
            raise ValueError("an array's bytes do not fill its shape")
        array = np.frombuffer(data, dtype.dtype).reshape(shape, order=order)
        self.array = array.astype(DTYPES[array.dtype.name], order="C", copy=False)
        return self


def _tuple(items: tuple[Any, ...]) -> tuple[Any, ...]:
    if not isinstance(items, tuple):
        raise ValueError("it makes a tuple of something else")
    return items


def _latin1(text: str = "", _: str = "") -> bytes:
    """Protocol 2 holds bytes as text."""
    return text.encode("latin1")


_STAND_INS: dict[str, Any] = {
    "builtins.tuple": _tuple,
    "builtins.bytes": _latin1,
    "_codecs.encode": _latin1,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": None,  # only ever an argument of `_reconstruct`
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, data: _Array().fill(data, dtype, ()),
    "numpy.core.numeric._frombuffer": lambda *args: _Array().fill(*args),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        known = f"{module}.{name}".replace("numpy._core.", "numpy.core.").replace("__builtin__.", "builtins.")
        if known not in _STAND_INS:
            raise ValueError(f"it refers to {module[:60]}.{name[:60]}, and only plain values are read")
        return _STAND_INS[known]


def _check_opcodes(content: bytes) -> None:
    for count, (opcode, argument, _) in enumerate(pickletools.genops(content)):
        if _REFUSED.search(opcode.name):
            raise ValueError(f"it uses the opcode {opcode.name}, and only lists and plain values are read")
        if count > MAX_OPCODES or (opcode.name.endswith("PUT") and int(argument or 0) > MAX_OPCODES):
            raise ValueError(f"it holds more than {MAX_OPCODES:,} items")


def _plain(value: object, depth: int, room: list[int]) -> Any:
    room[0] -= 1  # a pickle can refer to one list many times
    if depth > MAX_NESTING or room[0] < 0:
        raise ValueError(f"it nests deeper than {MAX_NESTING} levels, or holds over {MAX_OPCODES:,} items")
    if isinstance(value, (list, tuple)):
        return type(value)(_plain(item, depth + 1, room) for item in value)
    if isinstance(value, _Array) and value.array is not None:
        return value.array
    if value is None or isinstance(value, (bool, int, float, str, bytes)):
        return value
    raise ValueError("it holds something other than arrays and plain values")


def load(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 30} GB")
        content = path.read_bytes()
        _check_opcodes(content)
        return _plain(_Unpickler(io.BytesIO(content)).load(), 0, [MAX_OPCODES])
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        cause = str(error)[:200] or type(error).__name__
        raise InputError(f"{path} is not a pickle of arrays: {cause}. Copy or write it again.") from error
