"""Write and compare files without either framework."""

import struct
from pathlib import Path

import numpy as np

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.formats.foreign.paddle_tensor import DTYPE_CODES
from cinnbisect.saved_tensors import compare


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def tensor_bytes(array):
    array = np.asarray(array)
    code = next(code for code, name in DTYPE_CODES.items() if name == array.dtype.name)
    descriptor = b"\x08" + varint(code) + b"".join(b"\x10" + varint(size) for size in array.shape)
    return struct.pack("<IQIi", 0, 0, 0, len(descriptor)) + descriptor + array.tobytes()


def diff(base, other, **tolerance):
    return compare.diff(Path(base), Path(other), Tolerance(**tolerance))[0]
