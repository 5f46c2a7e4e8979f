"""Messages between the command and its replay process: a line of JSON, then the arrays' bytes."""

from __future__ import annotations

import json
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[int, tuple[NDArray[Any], str]]  # each with its true dtype, which NumPy may lack

_CARRIERS = {"bfloat16": "uint16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}


def send(stream: IO[bytes], message: dict[str, Any], arrays: Arrays | None = None) -> None:
    arrays = arrays or {}
    layout = [[number, dtype, list(array.shape)] for number, (array, dtype) in arrays.items()]
    stream.write(json.dumps({**message, "arrays": layout}).encode() + b"\n")
    for array, _ in arrays.values():
        stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    stream.flush()


def receive(stream: Any) -> tuple[dict[str, Any], Arrays]:
    """Raise ``EOFError`` when the other side has gone."""
    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    message, arrays = json.loads(line), {}
    for number, dtype, shape in message.pop("arrays"):
        array = np.empty(shape, _CARRIERS.get(dtype, dtype))
        if stream.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
            raise EOFError
        arrays[number] = array, dtype
    return message, arrays


def with_dtype(array: NDArray[Any]) -> tuple[NDArray[Any], str]:
    """Pair an array that came from Paddle with its true dtype. Paddle hands over bfloat16 as uint16."""
    return array, "bfloat16" if array.dtype == np.uint16 else array.dtype.name
