"""The tensors of a run directory. Each file is checked against its checksum while it is read."""

from __future__ import annotations

import math
import os
import stat
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from zlib_ng import zlib_ng

from cinnbisect.formats.run_files import TensorEntry, damaged
from cinnbisect.model.errors import InputError
from cinnbisect.model.tensor import CHUNK, DTYPES, Array, ArrayTensor, Tensor


class TensorFile:
    """One file, which may hold many values of both runs."""

    def __init__(self, path: Path, size: int, crc32: int) -> None:
        self.path, self.size, self.crc32, self.verified = path, size, crc32, False
        try:
            found = os.lstat(path)
        except OSError as error:
            raise damaged(path, "it is missing") from error
        if not stat.S_ISREG(found.st_mode):
            raise damaged(path, "it is not a plain file")
        if found.st_size != size:
            raise damaged(path, f"it holds {found.st_size} bytes where its shape needs {size}")
        self.identity = found.st_dev, found.st_ino, crc32

    def pieces(self, size: int) -> Iterator[Array]:
        """Yield the bytes through one buffer. The last piece comes only if the checksum holds."""
        buffer, crc32 = np.empty(min(size, self.size), np.uint8), 0
        try:
            with open(self.path, "rb") as file:
                for start in range(0, self.size, size):
                    piece = buffer[: min(size, self.size - start)]
                    if file.readinto(piece.data) != piece.size:
                        raise damaged(self.path, "it was cut short")
                    if not self.verified:
                        crc32 = zlib_ng.crc32(piece.data, crc32)
                        if start + size >= self.size:
                            self._accept(crc32)
                    yield piece
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}. Check its permissions.") from error

    def _accept(self, crc32: int) -> None:
        if crc32 != self.crc32:
            raise damaged(self.path, "its checksum does not match")
        self.verified = True


class StoredTensor(Tensor):
    def __init__(self, entry: TensorEntry, file: TensorFile | None) -> None:
        self.dtype, self.shape, self.digest, self.rms = entry.dtype, entry.shape, entry.digest, entry.rms
        self._file, self.stored = file, file is not None

    def chunks(self) -> Iterator[Array]:
        if self._file is None:
            raise InputError("this tensor did not fit the disk budget. Record again with a larger --budget.")
        dtype = DTYPES[self.dtype]
        return (piece.view(dtype) for piece in self._file.pieces(CHUNK * dtype.itemsize))


class TensorFiles:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.files: dict[tuple[str, int, int], TensorFile] = {}

    def open(self, entry: TensorEntry, listed_in: Path) -> Tensor:
        if entry.dtype not in DTYPES:
            raise damaged(listed_in, f"it has a tensor of the unknown dtype {entry.dtype!r}")
        if entry.hex is not None:
            return _inline(entry, listed_in)
        file = None
        if entry.crc32 is not None:
            key = entry.digest, math.prod(entry.shape) * DTYPES[entry.dtype].itemsize, entry.crc32
            if key not in self.files:
                self.files[key] = TensorFile(self._directory / entry.digest, *key[1:])
            file = self.files[key]
        tensor = StoredTensor(entry, file)
        if entry.summary is not None:
            summary = self.open(entry.summary, listed_in)
            tensor.summary = summary if summary.stored and summary.shape[1:] == (3,) else None
        return tensor


def _inline(entry: TensorEntry, listed_in: Path) -> Tensor:
    try:
        tensor = ArrayTensor(
            np.frombuffer(bytes.fromhex(entry.hex or ""), DTYPES[entry.dtype]).reshape(entry.shape)
        )
    except ValueError as error:
        raise damaged(listed_in, "a tensor's bytes do not fill its shape") from error
    tensor.digest = entry.digest
    return tensor


def verify(files: Iterable[TensorFile]) -> None:
    """Read what no comparison has read, so that a damaged run never passes as a match."""
    by_identity: dict[object, TensorFile] = {}
    for file in sorted(files, key=lambda file: file.verified):
        by_identity[file.identity] = file

    def read(batch: list[TensorFile]) -> None:
        for file in batch:
            for _ in file.pieces(1 << 20):
                pass

    unread = sorted((file for file in by_identity.values() if not file.verified), key=lambda file: file.size)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(read, (unread[::2], unread[1::2])))
