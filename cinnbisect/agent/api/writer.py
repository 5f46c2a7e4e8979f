"""Write a trace on a thread of its own, so that the script waits only for the copy of each tensor."""

from __future__ import annotations

import contextlib
import json
import math
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..common.agreement import Copy
from ..common.api_options import MARKER, TRACE_FORMAT, TraceOptions
from ..common.sealed import write_atomically, write_sealed
from ..common.store import TensorStore, numbers

_WAITING_BYTES = 256 << 20  # of copies not yet on disk; past this the script waits
_SHAPE_ELEMENTS = 8  # integer tensors up to this size are shapes and axes, which no statistics can stand for


def statistics(array: NDArray[Any], dtype: str) -> dict[str, Any]:
    """Describe the finite elements, and count the rest. A complex tensor is described by its parts."""
    found: dict[str, Any] = {"dtype": dtype, "shape": list(array.shape)}
    if "float8" in dtype:  # NumPy cannot read these
        return found
    low, high, mean, squares, count, nan, inf = math.inf, -math.inf, 0.0, 0.0, 0, 0, 0
    with np.errstate(all="ignore"):
        for chunk in numbers(array, dtype):
            values = (np.append(chunk.real, chunk.imag) if "complex" in dtype else chunk).astype(np.float64)
            if not np.isfinite(values).all():
                nan, inf = nan + int(np.isnan(values).sum()), inf + int(np.isinf(values).sum())
                values = values[np.isfinite(values)]
            if values.size:
                low, high = min(low, float(values.min())), max(high, float(values.max()))
                step, total = float(values.mean()) - mean, count + values.size
                squares += float(values.var()) * values.size + step * step * count * values.size / total
                mean, count = mean + step * values.size / total, total
    if count:
        found.update(min=low, max=high)
        if math.isfinite(mean + squares):
            found.update(mean=mean, std=math.sqrt(squares / count))
    return {**found, "nan": nan, "inf": inf}


def _decade(number: float) -> tuple[bool, int] | None:
    return (number < 0, math.ceil(math.log10(abs(number)))) if number else None


def _likeness(call: dict[str, Any]) -> str:
    """Calls are duplicates when all is equal but their values, and those reach the same power of ten."""
    inputs = [
        (
            [tensor.get(name) for name in ("dtype", "shape", "stop_gradient")],
            _decade(max(abs(tensor.get("min", 0)), abs(tensor.get("max", 0)))),
            [tensor.get("min", 0) < 0, bool(tensor.get("nan")), bool(tensor.get("inf"))],
            tensor.get("data"),
        )
        for tensor in call["inputs"]
    ]
    return json.dumps([call["api"], call["args"], call["kwargs"], call.get("skipped"), inputs])


class PartWriter:
    """The calls of one step of one process."""

    def __init__(self, path: Path, facts: dict[str, Any]) -> None:
        self.path, self.facts = path, facts
        self.calls: dict[str, dict[str, Any]] = {}  # by likeness, or by name
        self.numbers: Counter[str] = Counter()
        self.changed, self.open = True, True


class TraceWriter:
    def __init__(self, options: TraceOptions) -> None:
        self._options, self.directory = options, Path(options.out)
        self._store = TensorStore(self.directory / "tensors", options.budget)
        write_atomically(self.directory / MARKER, json.dumps({"cinnbisect_trace": TRACE_FORMAT}).encode())
        self._thread = ThreadPoolExecutor(1, "cinnbisect-trace")
        self._jobs: list[Future[None]] = []  # since the last `save`
        self._bytes = 0  # of the copies that were handed over since the script last waited

    def _submit(self, job: Callable[[], None], copies: list[Copy]) -> None:
        if self._bytes > _WAITING_BYTES:
            wait(self._jobs[-1:])
            self._bytes = 0
        self._bytes += sum(array.nbytes for array, _ in copies)
        with contextlib.suppress(RuntimeError):  # Python is shutting down, and the script's steps are over
            self._jobs.append(self._thread.submit(job))

    def add_call(
        self, part: PartWriter, call: dict[str, Any], copies: list[Copy], stopped: list[bool]
    ) -> None:
        def job() -> None:
            call["name"] = f"{call['api']}*{part.numbers[call['api']]}"
            part.numbers[call["api"]] += 1
            call["inputs"] = [{**self._describe(*c), "stop_gradient": s} for c, s in zip(copies, stopped)]
            first = part.calls.setdefault(_likeness(call) if self._options.unique else call["name"], call)
            first["count"] = first.get("count", 0) + 1
            if first is call:
                for tensor, copy in zip(call["inputs"], copies):
                    self._keep(tensor, copy)

        self._submit(job, copies)

    def add_gradient(self, part: PartWriter, call: dict[str, Any], output: int, copy: Copy) -> None:
        def job() -> None:
            if "count" in call and output not in call["gradients"]:  # it is no duplicate
                call["gradients"][output] = self._describe(*copy)
                self._keep(call["gradients"][output], copy)
                part.changed = True

        self._submit(job, [copy])

    def _describe(self, array: NDArray[Any], dtype: str) -> dict[str, Any]:
        tensor = statistics(array, dtype)
        if "int" in dtype and array.size <= _SHAPE_ELEMENTS:
            tensor["data"] = self._store.put(array, dtype)
        return tensor

    def _keep(self, tensor: dict[str, Any], copy: Copy) -> None:
        if self._options.real_data:
            entry = self._store.put(*copy, wanted=True)
            if "hex" in entry or "crc32" in entry:
                tensor["data"] = entry
            else:
                tensor["over_budget"] = True

    def save(self, part: PartWriter) -> None:
        """Wait for the thread, and write a step's file. Raise what went wrong in the background."""
        jobs, self._jobs, self._bytes = self._jobs, [], 0
        for job in jobs:
            job.result()
        if part.changed and part.calls:
            write_sealed(part.path, {**part.facts, "calls": list(part.calls.values())})
        part.changed = False
