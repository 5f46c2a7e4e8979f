"""Write one process's part of a run directory. ``docs/run-format.md`` describes the layout."""

from __future__ import annotations

import itertools
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ..common import cinn_dump
from ..common.sealed import write_atomically, write_sealed
from ..common.store import TensorStore, digest_of
from .background import Background
from .held_tensors import HeldTensors

Json = dict[str, Any]

_THREADED_BYTES = 32 << 20


class ProcessWriter:
    def __init__(self, run: Path, rank: int, store: TensorStore) -> None:
        self.store = store
        self.directory = _claim(run / "processes", rank)
        self.facts: Json = {}  # the rest of process.json
        self._programs = self._calls = 0
        self.background = Background()
        self.save_facts()

    def save_facts(self) -> None:
        self.background.wait()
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

    def start_call(self, program: int, step: int, held: bool = False) -> CallWriter:
        """The call counts from its first ``save``, which must come before the next call starts."""
        self.background.wait()
        return (HeldCall if held else CallWriter)(
            self, self._calls, {"program": program, "step": step, "tensors": {}}
        )

    def save_call(self, number: int, call: Json) -> None:
        write_sealed(self.directory / f"call-{number}.json", call)
        if number >= self._calls:
            self._calls = number + 1
            self.save_facts()


class CallWriter:
    keeps_suspects = False  # and nothing else

    def __init__(self, process: ProcessWriter, number: int, call: Json) -> None:
        self._process, self.number, self._call = process, number, call

    def note(self, **fields: Any) -> None:
        self._process.background.wait()
        self._call.update(fields)

    def add(self, value: int, array: NDArray[Any], dtype: str) -> None:
        self._call["tensors"][str(value)] = self._process.store.put(array, dtype, self.keeps_suspects)

    def add_suspects(self, copies: dict[int, tuple[NDArray[Any], str]], room: float) -> None:
        """Store tensors that did not fit at first, in the ``room`` that the command has found for them."""
        self._process.store.set_room(room)
        for value, (array, dtype) in copies.items():
            self._call["tensors"][str(value)] = self._process.store.put(array, dtype, wanted=True)
        self.save()

    def add_all(
        self, tensors: Iterable[tuple[int, NDArray[Any], str]], unless_like: dict[int, int] | None = None
    ) -> None:
        """Hash and write on two threads. ``unless_like`` leaves out a value that equals an earlier one."""

        def add(item: tuple[int, NDArray[Any], str]) -> None:
            earlier = self._call["tensors"].get(str((unless_like or {}).get(item[0])))
            if earlier is None or earlier["digest"] != digest_of(item[1]):
                self.add(*item)

        self._process.background.wait()
        items = list(tensors)
        queue = iter(items)
        helper = Background()
        if _is_worth_a_thread(items):
            helper.start(lambda: list(map(add, queue)))
        list(map(add, queue))
        helper.wait()

    def add_and_save(self, copies: dict[int, tuple[NDArray[Any], str]]) -> None:
        """Nothing else changes what the taps copied, so the script need not wait until that is written."""
        items = [(value, *found) for value, found in copies.items()]

        def work() -> None:
            self.add_all(items)
            self.save()

        if _is_worth_a_thread(items):
            self._process.background.start(work)
        else:
            work()

    def save(self) -> None:
        """May be repeated: the forward half is saved at once, in case the backward half crashes."""
        self._process.background.wait()
        self._process.save_call(self.number, self._call)


def _is_worth_a_thread(items: list[tuple[int, NDArray[Any], str]]) -> bool:
    return sum(array.nbytes for _, array, _ in items) >= _THREADED_BYTES


class HeldCall(CallWriter):
    """A call too large to keep. Its tensors wait in memory until they are judged, and few are then stored."""

    keeps_suspects = True

    def __init__(self, process: ProcessWriter, number: int, call: Json) -> None:
        super().__init__(process, number, call | {"compared": {}})
        self.held = HeldTensors(process.directory)

    def add_and_save(self, copies: dict[int, tuple[NDArray[Any], str]]) -> None:
        self.held.update(copies)
        self.save()

    def not_compared(self) -> list[int]:
        return [value for value in self.held if value not in self._call["compared"]]

    def add_comparison(self, value: int, entry: Json) -> None:
        self._call["compared"][value] = entry

    def keep(self, values: Iterable[int]) -> None:
        new = (value for value in dict.fromkeys(values) if str(value) not in self._call["tensors"])
        for value in [value for value in new if value in self.held]:
            self.add(value, *self.held[value])
        self.save()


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
