"""The arrays that go into a replayed call. They depend on the trace alone, so every replay gets the same."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable

import numpy as np

from cinnbisect.agent.common.agreement import machine_epsilon
from cinnbisect.formats.api_trace import TracedTensor
from cinnbisect.model.errors import ReplayError
from cinnbisect.model.tensor import DTYPES, Array, is_inexact
from cinnbisect.numerics.compare import widen

FLOATS = ("float64", "float32", "float16", "bfloat16")
MAX_DRAWN = 1 << 29  # elements: drawing takes 16 bytes for each
_COMPLEX = {"float64": "complex128", "float32": "complex64"}


def coarsest(dtypes: Iterable[str]) -> str:
    return max((dtype for dtype in dtypes if machine_epsilon(dtype)), key=machine_epsilon, default="")


def generator(*labels: object) -> np.random.RandomState:
    """NumPy promises this generator's stream for all its releases, and two machines must agree."""
    return np.random.RandomState(int.from_bytes(hashlib.sha256(repr(labels).encode()).digest()[:4], "big"))


def draw(tensor: TracedTensor, random: np.random.RandomState) -> Array:
    """Return finite values within a tensor's recorded range."""
    if math.prod(max(size, 1) for size in tensor.shape) > MAX_DRAWN:
        raise ReplayError(f"an input without real data has more than {MAX_DRAWN:,} elements")
    low = min(-1.0, tensor.max or 0) if tensor.min is None else tensor.min
    high = max(1.0, low) if tensor.max is None else max(tensor.max, low)
    if tensor.dtype == "bool":
        share = (max(low, 0) + high) / 2 if tensor.mean is None else tensor.mean
        return np.asarray(random.random_sample(tensor.shape) < share)
    if not is_inexact(tensor.dtype):
        limits = np.iinfo(tensor.dtype)
        first, last = (min(max(int(end), limits.min), limits.max, 2**63 - 2) for end in (low, high))
        return np.asarray(random.randint(first, last + 1, tensor.shape, np.int64)).astype(tensor.dtype)
    with np.errstate(all="ignore"):
        values = _normal(tensor, low, high, random)
        if "complex" in tensor.dtype:
            values = values + 1j * _normal(tensor, low, high, random)
        return np.asarray(values).astype(DTYPES[tensor.dtype])


def _normal(tensor: TracedTensor, low: float, high: float, random: np.random.RandomState) -> Array:
    values = np.asarray(random.standard_normal(tensor.shape))
    if tensor.mean is not None and tensor.std is not None:
        return np.asarray(np.clip(tensor.mean + tensor.std * values, low, high))
    # Only the range is known. Take it to span three standard deviations on each side of the mean.
    return np.asarray(np.clip(low / 2 + high / 2 + (high / 6 - low / 6) * values, low, high))


def cast(array: Array, dtype: str | None) -> Array:
    """Integers, booleans and float8 stay as they are, and a complex number gets parts of ``dtype``."""
    name = array.dtype.name
    wanted = dtype if name in FLOATS else _COMPLEX.get(dtype or "") if "complex" in name else None
    if wanted is None or wanted == name:
        return array
    with np.errstate(all="ignore"):
        return (widen(array) if "bfloat16" in (name, wanted) else array).astype(DTYPES[wanted])


def digest(arrays: Iterable[Array], *labels: bytes) -> str:
    found = hashlib.sha256(b"".join(labels))
    for array in arrays:
        found.update(repr(array.shape).encode())
        found.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return found.hexdigest()[:32]
