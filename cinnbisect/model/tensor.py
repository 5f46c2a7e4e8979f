"""Tensors that may be larger than memory, and are therefore read in chunks."""

from __future__ import annotations

import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cinnbisect.agent.common.agreement import NARROW_EPSILON
from cinnbisect.agent.common.agreement import is_inexact as is_inexact
from cinnbisect.agent.common.compare import Comparison
from cinnbisect.model.errors import InputError

Array = NDArray[Any]

# Elements per chunk: a few buffers of this size stay in the processor's cache.
CHUNK = 1 << 18

_PLAIN = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"


class _Dtypes(Mapping[str, "np.dtype[Any]"]):
    """Imports ml_dtypes only for a tensor that needs it, because that takes over a second."""

    _names = (*_PLAIN.split(), *NARROW_EPSILON)

    def __getitem__(self, name: str) -> np.dtype[Any]:
        if name not in self._names:
            raise KeyError(name)
        kind: Any = getattr(importlib.import_module("ml_dtypes"), name) if name in NARROW_EPSILON else name
        dtype: np.dtype[Any] = np.dtype(kind)
        return dtype

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


DTYPES = _Dtypes()


class Tensor(ABC):
    """A value as it was at run time."""

    dtype: str
    shape: tuple[int, ...]
    digest: str | None = None  # equal digests mean equal bytes
    rms: float | None = None  # over finite elements, where the source knows it already
    scale: float | None = None  # like `rms`, without an attention mask's entries
    summary: Tensor | None = None  # stands in for elements that did not fit the disk budget
    compared: Mapping[int, Comparison] = {}  # by base value: what the agent saw in memory
    stored = True  # false when only the digest and the summary were kept

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @abstractmethod
    def chunks(self) -> Iterator[Array]:
        """Yield the elements in row-major order, ``CHUNK`` at a time. A chunk is valid until the next."""

    def array(self) -> Array:
        """Return all elements, in the tensor's shape."""
        flat = np.empty(self.size, DTYPES[self.dtype])
        for number, chunk in enumerate(self.chunks()):
            flat[number * CHUNK : number * CHUNK + chunk.size] = chunk
        return flat.reshape(self.shape)


class ArrayTensor(Tensor):
    """A tensor in memory, or mapped from a file."""

    def __init__(self, array: Array) -> None:
        self._array = np.asarray(array)
        self.dtype, self.shape = self._array.dtype.name, self._array.shape

    def chunks(self) -> Iterator[Array]:
        flat = self._array.reshape(-1)
        for start in range(0, flat.size, CHUNK):
            yield flat[start : start + CHUNK]

    def array(self) -> Array:
        return self._array


class UnkeptTensor(Tensor):
    """A value that was compared in memory. For the base's side, ``value`` is its key in ``compared``."""

    stored = False

    def __init__(
        self, dtype: str, shape: tuple[int, ...], rms: float | None, value: int | None = None
    ) -> None:
        self.dtype, self.shape, self.rms, self.value = dtype, shape, rms, value

    def chunks(self) -> Iterator[Array]:
        raise InputError("this tensor was compared in memory and not kept. Run again with a larger --budget.")


class View(Tensor):
    """Another tensor's elements in a new shape, and possibly negated."""

    def __init__(self, tensor: Tensor, shape: tuple[int, ...], negated: bool = False) -> None:
        self._tensor, self.negated = tensor, negated
        self.dtype, self.shape, self.rms, self.stored = tensor.dtype, shape, tensor.rms, tensor.stored
        if not negated:
            self.digest, self.summary, self.compared = tensor.digest, tensor.summary, tensor.compared

    def chunks(self) -> Iterator[Array]:
        for chunk in self._tensor.chunks():
            yield -chunk if self.negated else chunk
