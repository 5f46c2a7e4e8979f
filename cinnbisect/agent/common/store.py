"""The tensors of a run: raw bytes, stored once by content, within a disk budget."""

from __future__ import annotations

import hashlib
import os
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import summary
from .sealed import write_atomically

INLINE_BYTES = 128  # smaller tensors live in the call's own file
FILE_BYTES = 4096  # what even the smallest file takes on disk
_RESERVE = 200e6  # held back, or half of a small budget, for summaries: enough for 30 GB of tensors
_CHUNK = 1 << 17

Entry = dict[str, Any]


def numbers(array: NDArray[Any], dtype: str) -> Iterator[NDArray[Any]]:
    """Yield chunks of numbers. Paddle hands bfloat16 to NumPy as the upper halves of float32s."""
    flat = array.reshape(-1)
    for start in range(0, flat.size, _CHUNK):
        chunk = flat[start : start + _CHUNK]
        yield (
            (chunk.view(np.uint16).astype(np.uint32) << 16).view(np.float32) if dtype == "bfloat16" else chunk
        )


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def digest_of(array: NDArray[Any]) -> str:
    return hashlib.sha256(_bytes_of(array)).hexdigest()[:32]


class TensorStore:
    def __init__(self, directory: Path, budget: float = float("inf"), sibling: Path | None = None) -> None:
        """``sibling`` is another run's store: a tensor that it holds is linked, and costs nothing."""
        self._directory, self._sibling = directory, sibling
        self._left, self._lock = budget, threading.Lock()
        self._reserve = min(budget / 2, _RESERVE)
        self._known: dict[tuple[str, str], Entry] = {}
        directory.mkdir(parents=True, exist_ok=True)

    def put(self, array: NDArray[Any], dtype: str, wanted: bool = False) -> Entry:
        """Store a tensor and return its entry in the call's file.

        One that is ``wanted`` may use the part of the budget that is otherwise held back for summaries.
        """
        raw, digest = _bytes_of(array), digest_of(array)
        entry = self._known.get((digest, dtype))
        if entry is None or (wanted and "crc32" not in entry):
            entry = self._known[digest, dtype] = self._describe(array, dtype, raw, digest, wanted)
        return {"dtype": dtype, "shape": list(array.shape), "digest": digest, **entry}

    def set_room(self, room: float) -> None:
        self._left = room

    def _describe(self, array: NDArray[Any], dtype: str, raw: memoryview, digest: str, wanted: bool) -> Entry:
        if len(raw) <= INLINE_BYTES:
            return {"hex": raw.hex()}
        # NumPy has no float8, so those are kept whole or by digest alone.
        inexact = ("float" in dtype or "complex" in dtype) and "float8" not in dtype
        entry: Entry = {}
        if inexact:
            entry["rms"] = summary.rms([summary.norm(chunk) for chunk in numbers(array, dtype)])
        if self._write(digest, raw, 0 if wanted else self._reserve):
            entry["crc32"] = zlib.crc32(raw)
        elif inexact:
            sums = np.concatenate([summary.summarize(chunk) for chunk in numbers(array, dtype)])
            entry["summary"] = self.put(sums, "float64", True) if sums.nbytes < len(raw) // 8 else None
        return entry

    def _write(self, digest: str, raw: memoryview, reserve: float) -> bool:
        path = self._directory / digest
        if path.exists() or self._link(path):
            return True
        cost = -(-len(raw) // FILE_BYTES) * FILE_BYTES
        with self._lock:
            if not cost <= self._left - reserve:
                return False
            self._left -= cost
        write_atomically(path, raw)
        return True

    def _link(self, path: Path) -> bool:
        if self._sibling is None:
            return False
        try:
            os.link(self._sibling / path.name, path)
        except OSError:  # it is not there, there are no hard links, or the other thread came first
            return path.exists()
        return True
