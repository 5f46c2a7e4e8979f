"""The tensors of a call that is judged in memory.

The compiled call's values and the uncompiled program's are each about twice as large as the model. So that
only one set is in memory at a time, the first waits in a temporary file, which the system need never write.
"""

from __future__ import annotations

import ctypes
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

Copy = tuple[NDArray[Any], str]

SMALL_BYTES = 1 << 16  # these stay in memory
DISK_SHARE = 0.25  # of the free space; with less room than that, all stay


def return_free_memory() -> None:
    """glibc keeps freed memory for reuse, but in pieces that the largest tensors do not fit."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


class HeldTensors(Mapping[int, Copy]):
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._arrays: dict[int, Copy] = {}
        self._filed: dict[int, tuple[int, tuple[int, ...], np.dtype[Any], str]] = {}  # offset and types
        self._file: IO[bytes] | None = None

    def update(self, copies: Mapping[int, Copy]) -> None:
        self._arrays.update(copies)

    def move_to_file(self, but: set[int]) -> None:
        large = [v for v, (array, _) in self._arrays.items() if array.nbytes > SMALL_BYTES and v not in but]
        size = sum(self._arrays[value][0].nbytes for value in large)
        if not large or size > DISK_SHARE * shutil.disk_usage(self._directory).free:
            return
        self._file = self._file or tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
        for value in large:
            array, dtype = self._arrays.pop(value)
            self._filed[value] = self._file.seek(0, 2), array.shape, array.dtype, dtype
            self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return_free_memory()

    def size_of(self, value: int) -> int:
        if value in self._arrays:
            return self._arrays[value][0].nbytes
        return math.prod(self._filed[value][1]) * self._filed[value][2].itemsize

    def clear(self) -> None:
        if self._file is not None:
            self._file.close()
        self._arrays, self._filed, self._file = {}, {}, None

    def __getitem__(self, value: int) -> Copy:
        if value in self._arrays or self._file is None:
            return self._arrays[value]
        offset, shape, kind, dtype = self._filed[value]
        array = np.empty(shape, kind)
        self._file.seek(offset)
        self._file.readinto(array.reshape(-1).view(np.uint8).data)  # type: ignore[attr-defined]
        return array, dtype

    def __contains__(self, value: object) -> bool:
        return value in self._arrays or value in self._filed

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self._arrays.keys() | self._filed.keys()))

    def __len__(self) -> int:
        return len(self._arrays.keys() | self._filed.keys())
