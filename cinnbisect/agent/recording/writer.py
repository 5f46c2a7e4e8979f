"""Write one process's part of a run directory. ``docs/run-format.md`` describes the layout."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ..common import cinn_dump
from ..common.sealed import write_atomically, write_sealed
from ..common.store import TensorStore, digest_of

Json = dict[str, Any]

_THREADED_BYTES = 32 << 20


class ProcessWriter:
    def __init__(self, run: Path, rank: int, store: TensorStore, keep: list[str] | None = None) -> None:
        self._store, self._keep = store, None if keep is None else set(keep)
        self.directory = _claim(run / "processes", rank)
        self.facts: Json = {}  # the rest of process.json
        self._programs = self._calls = 0
        self.save_facts()

    def save_facts(self) -> None:
        write_sealed(self.directory / "process.json", {**self.facts, "calls": self._calls})

    @property
    def next_replay_path(self) -> Path:
        return self.directory / f"program-{self._programs}.pir.json"

    def add_program(self, program: Json, dumps: dict[str, bytes] | None = None) -> int:
        """Store a program, after its replay file if it has one, and with CINN's dump of each half."""
        for half, content in (dumps or {}).items():
            write_atomically(self.directory / f"program-{self._programs}.{half}{cinn_dump.SUFFIX}", content)
        if dumps:
            program = {**program, "dump_crc32": {half: zlib.crc32(dump) for half, dump in dumps.items()}}
        if self.next_replay_path.exists():
            program = {**program, "replay_crc32": zlib.crc32(self.next_replay_path.read_bytes())}
        write_sealed(self.directory / f"program-{self._programs}.json", program)
        self._programs += 1
        return self._programs - 1

    def start_call(self, program: int, step: int) -> CallWriter:
        """The call counts from its first ``save``, which must come before the next call starts."""
        return CallWriter(self, self._calls, {"program": program, "step": step, "tensors": {}})

    def put(self, call: int, value: int, array: NDArray[Any], dtype: str) -> Json:
        wanted = None if self._keep is None else f"{self.directory.name}/{call}/{value}" in self._keep
        return self._store.put(array, dtype, wanted)

    def save_call(self, number: int, call: Json) -> None:
        write_sealed(self.directory / f"call-{number}.json", call)
        if number >= self._calls:
            self._calls = number + 1
            self.save_facts()


class CallWriter:
    def __init__(self, process: ProcessWriter, number: int, call: Json) -> None:
        self._process, self.number, self._call = process, number, call

    def note(self, **fields: Any) -> None:
        self._call.update(fields)

    def add(self, value: int, array: NDArray[Any], dtype: str) -> None:
        self._call["tensors"][str(value)] = self._process.put(self.number, value, array, dtype)

    def add_all(
        self, tensors: Iterable[tuple[int, NDArray[Any], str]], unless_like: dict[int, int] | None = None
    ) -> None:
        """Hash and write on two threads. ``unless_like`` leaves out a value that equals an earlier one."""

        def add(item: tuple[int, NDArray[Any], str]) -> None:
            earlier = self._call["tensors"].get(str((unless_like or {}).get(item[0])))
            if earlier is None or earlier["digest"] != digest_of(item[1]):
                self.add(*item)

        items = list(tensors)
        if sum(array.nbytes for _, array, _ in items) < _THREADED_BYTES:
            list(map(add, items))
            return
        # Plain threads, because a pool refuses work once the interpreter has begun to exit.
        queue, errors = iter(items), []

        def work() -> None:
            try:
                list(map(add, queue))
            except Exception as error:
                errors.append(error)

        helper = threading.Thread(target=work)
        with contextlib.suppress(RuntimeError):  # from Python 3.12 on, so does a thread
            helper.start()
        work()
        if helper.ident is not None:
            helper.join()
        if errors:
            raise errors[0]

    def save(self) -> None:
        """May be repeated: the forward half is saved at once, in case the backward half crashes."""
        self._process.save_call(self.number, self._call)


def _claim(parent: Path, rank: int) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        directory = parent / f"rank-{rank}.{number}"
        try:
            os.mkdir(directory)
        except FileExistsError:
            continue
        return directory
    raise AssertionError
