"""Paddle's binary tensors, read without Paddle.

A record is a version, the offsets of sequences (LoD), a second version, a protobuf that gives the dtype and
the shape, and the elements. It has no magic number and no checksum, so every size is checked.
"""

from __future__ import annotations

import contextlib
import io
import math
import os
import struct
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from cinnbisect.model.errors import InputError
from cinnbisect.model.tensor import CHUNK, DTYPES, Array, Tensor

DTYPE_CODES = {
    0: "bool",
    1: "int16",
    2: "int32",
    3: "int64",
    4: "float16",
    5: "float32",
    6: "float64",
    19: "uint64",  # size_t
    20: "uint8",
    21: "int8",
    22: "bfloat16",
    23: "complex64",
    24: "complex128",
    32: "float8_e4m3fn",
    33: "float8_e5m2",
    36: "uint16",
    37: "uint32",
    38: "uint64",
}
# All far above what Paddle writes. Random bytes are refused by these before anything is allocated.
MAX_LOD_LEVELS = 32
MAX_DIMENSIONS = 32
MAX_DESCRIPTOR_BYTES = 1024
MAX_SIZE_BITS = 58  # at 16 bytes an element, the size in bytes still fits 63 bits


class FileTensor(Tensor):
    """Elements inside a file, which is open only while they are read."""

    def __init__(self, path: Path, offset: int, dtype: str, shape: tuple[int, ...]) -> None:
        self.path, self.offset, self.dtype, self.shape = path, offset, dtype, shape

    def chunks(self) -> Iterator[Array]:
        """Read through one small buffer. A mapped file would count as resident, and is often unaligned."""
        buffer = np.empty(min(self.size, CHUNK), DTYPES[self.dtype])
        with _opened(self.path) as (file, _):
            file.seek(self.offset)
            for start in range(0, self.size, CHUNK):
                chunk = buffer[: self.size - start]
                if file.readinto(chunk.view(np.uint8).data) != chunk.nbytes:
                    raise ValueError("it was cut short while it was being read")
                yield chunk


def read_tensor(path: Path) -> Tensor:
    """Read a file that holds exactly one tensor."""
    with _opened(path) as (file, size):
        tensor = _record(path, file, size)
        if extra := size - file.tell():
            raise ValueError(f"{extra} bytes follow its elements")
        return tensor


def read_tensors(path: Path) -> list[FileTensor]:
    """Read a file of concatenated tensors, such as a ``.pdiparams``."""
    tensors = []
    with _opened(path) as (file, size):
        while file.tell() < size:
            tensors.append(_record(path, file, size))
    return tensors


def copy_tensors(path: Path, positions: Collection[int], target: Path) -> None:
    """Write a file that holds some of another's concatenated tensors."""
    ends = [0, *(t.offset + t.size * DTYPES[t.dtype].itemsize for t in read_tensors(path))]
    with open(path, "rb") as file, open(target, "wb") as copy:
        for position in sorted(positions):
            file.seek(ends[position])
            copy.write(file.read(ends[position + 1] - ends[position]))


def looks_like_tensor(path: Path) -> bool:
    """Say whether a file begins as a tensor does. It may still be cut short."""
    try:
        with _opened(path) as (file, size):
            _header(file, size)
    except InputError:
        return False
    return True


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[io.BufferedReader, int]]:
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise ValueError("it is not a plain file")
        with open(path, "rb") as file:
            yield file, os.fstat(file.fileno()).st_size
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check its name and permissions.") from error
    except ValueError as error:
        raise InputError(f"{path} is not a whole Paddle tensor: {error}. Copy or save it again.") from error


def _record(path: Path, file: io.BufferedReader, size: int) -> FileTensor:
    dtype, shape = _header(file, size)
    start, needed = file.tell(), math.prod(shape) * DTYPES[dtype].itemsize
    if needed > size - start:
        raise ValueError(f"it is truncated, with {size - start} of the {needed} bytes that its shape needs")
    file.seek(start + needed)
    return FileTensor(Path(path), start, dtype, shape)


def _header(file: io.BufferedReader, size: int) -> tuple[str, tuple[int, ...]]:
    version, levels = _unpack(file, "<IQ")
    if version or levels > MAX_LOD_LEVELS:
        raise ValueError("it does not begin with a tensor's header")
    for _ in range(levels):
        (length,) = _unpack(file, "<Q")
        file.seek(min(file.tell() + length, size))
    version, length = _unpack(file, "<Ii")
    if version or not 0 < length <= MAX_DESCRIPTOR_BYTES:
        raise ValueError("its header is damaged")
    return _descriptor(bytes(_unpack(file, f"{length}B")))


def _unpack(file: io.BufferedReader, layout: str) -> tuple[int, ...]:
    data = file.read(struct.calcsize(layout))
    if len(data) < struct.calcsize(layout):
        raise ValueError("it is truncated within its header")
    return struct.unpack(layout, data)


def _descriptor(data: bytes) -> tuple[str, tuple[int, ...]]:
    """Decode ``TensorDesc``. All of it is varints: tag 8 and the dtype, then tag 16 before each size."""
    numbers, number, shift = [], 0, 0
    for byte in data:
        number, shift = number | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            numbers.append(number)
            number = shift = 0
    if shift or len(numbers) % 2 or numbers[::2] != [8] + [16] * (len(numbers) // 2 - 1):
        raise ValueError("its description of dtype and shape is damaged")
    code, *shape = numbers[1::2]
    if code not in DTYPE_CODES:
        raise ValueError(f"it has the unknown dtype code {code}")
    if len(shape) > MAX_DIMENSIONS or math.prod(filter(None, shape)) >> MAX_SIZE_BITS:
        raise ValueError("its shape is impossible")
    return DTYPE_CODES[code], tuple(shape)
