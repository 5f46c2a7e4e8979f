"""What PaddleAPEX's ``run_paddle.py`` writes: pickled outputs, and logs of time and memory."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cinnbisect.formats import run_files
from cinnbisect.formats.api_replay import Outcome, Replay, ReplayedCall, ReplayFile
from cinnbisect.formats.foreign import safe_pickle
from cinnbisect.formats.foreign.apex_trace import dtype_named
from cinnbisect.formats.run_files import damaged
from cinnbisect.model.graph import Phase
from cinnbisect.model.tensor import DTYPES, Array, ArrayTensor, Tensor

_FOLDERS: dict[Phase, str] = {"forward": "output", "backward": "output_backward"}
_TIMES, _MEMORY = "profile_analyze.log", "memory_analyze.log"
_CALL = re.compile(r"(\w+(?:\.\w+)+?)[*_]([0-9]{1,12})")  # a copy made on Windows has `_`


def _outputs_in(path: Path, phase: Phase) -> dict[str, Path]:
    found = ((_CALL.fullmatch(file.name), file) for file in (path / _FOLDERS[phase]).glob("*"))
    return {f"{name[1]}*{name[2]}": file for name, file in found if name and file.is_file()}


def is_results(path: Path) -> bool:
    return path.is_dir() and (
        bool(_outputs_in(path, "forward")) or any((path / n).is_file() for n in (_TIMES, _MEMORY))
    )


def _figures(path: Path, root: Path) -> Iterator[tuple[str, Phase, float]]:
    """Each line starts with a call's name and ends with a number, which is -1 where that failed."""
    content = run_files.read_bytes(path, root) if path.is_file() else b""
    text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    for number, line in enumerate(text.splitlines(), 1):
        words = line.split()
        call = re.fullmatch(r"([\w.]+\*[0-9]+)(?:\.(forward|backward))?:?", words[0]) if words else None
        if call is None:
            continue
        try:
            figure = float(words[-1])
        except ValueError as error:
            raise damaged(path, f"line {number} does not end in a number") from error
        if 0 <= figure < math.inf:
            yield call[1], "backward" if call[2] == "backward" else "forward", figure


def _arrays(value: Any) -> Iterator[Array]:
    """A tensor is saved as its name and its array."""
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _arrays(item)


def _load(file: Path) -> list[Tensor] | None:
    content = safe_pickle.load(file)
    if not (isinstance(content, list) and len(content) == 2 and isinstance(content[0], bool)):
        content = [False, content]  # early releases saved the result alone
    was_bfloat16, result = content
    tensors: list[Tensor] = []
    for array in _arrays(result):
        if array.dtype.name == "uint16":
            array = array.view(DTYPES["bfloat16"])
        elif was_bfloat16 and array.dtype.name == "float32":
            # One flag covers all outputs. An output that bfloat16 cannot hold exactly was float32 all along.
            narrow = array.astype(DTYPES["bfloat16"])
            array = narrow if np.array_equal(narrow.astype(np.float32), array, equal_nan=True) else array
        tensors.append(ArrayTensor(array))
    return None if result is None else tensors


def read_results(path: Path) -> Replay:
    files = {phase: _outputs_in(path, phase) for phase in _FOLDERS}
    calls: dict[str, ReplayedCall] = {}

    def outcome(name: str, phase: Phase) -> Outcome:
        api = name.partition("*")[0]
        call = calls.setdefault(name, ReplayedCall(api, name, random="dropout" in api))
        if name in files[phase]:
            return call.outcomes.setdefault(phase, Outcome("ran"))
        return call.outcomes.setdefault(phase, Outcome("skipped", "PaddleAPEX saved no output"))

    for name, phase, microseconds in _figures(path / _TIMES, path):
        outcome(name, phase).microseconds = microseconds
    for name, phase, size in _figures(path / _MEMORY, path):
        outcome(name, phase).peak_bytes = int(size)
    for phase, found in files.items():
        for name in sorted(found, key=lambda name: (name.partition("*")[0], int(name.partition("*")[2]))):
            outcome(name, phase)

    def outputs(call: ReplayedCall, phase: Phase) -> list[Tensor] | None:
        return _load(run_files.inside(files[phase][call.name], path))

    dtype = dtype_named(path.resolve().name)
    return Replay(
        path, ReplayFile(dtype if dtype in DTYPES else "recorded", "", "", list(calls.values())), outputs
    )
