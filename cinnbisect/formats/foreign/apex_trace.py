"""PaddleAPEX's traces: ``rank<r>_step<s>/forward_rank<r>_all.json``, with pickles of the real data."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
import numpy as np

from cinnbisect.formats import run_files
from cinnbisect.formats.api_trace import (
    MAX_NESTING,
    PART,
    Argument,
    Part,
    Trace,
    TracedCall,
    TracedTensor,
    Value,
    part_order,
)
from cinnbisect.formats.foreign import safe_pickle
from cinnbisect.formats.foreign.nan_log import SHORT_DTYPES
from cinnbisect.formats.run_files import damaged
from cinnbisect.model.errors import InputError
from cinnbisect.model.tensor import DTYPES, Array

_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)


class _NotReplayable(Exception):
    pass


def dtype_named(name: str) -> str:
    """Read any of ``FP32``, ``FLOAT32`` and ``paddle.float32``."""
    plain = name.strip().lower().removeprefix("paddle.")
    return SHORT_DTYPES.get(plain, plain)


def _files_in(directory: Path) -> list[Path]:
    """With `split_dump`, the `half` and `other` files repeat what the `all` file has."""
    files = sorted(directory.glob("forward_rank*.json"))
    return [file for file in files if file.stem.endswith("_all")] or files


def trace_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    steps = sorted(path.glob("rank*_step*"), key=lambda step: part_order(step.name))
    return _files_in(path) or [run_files.inside(file, path) for step in steps for file in _files_in(step)]


def _tensor(entry: dict[str, Any]) -> TracedTensor:
    fields = {"dtype": dtype_named(entry["dtype"]), "shape": entry["shape"]}
    fields["stop_gradient"] = bool(entry.get("stop_gradient", True))
    fields["pickle"] = entry.get("real_data_path") or ""
    for ours, theirs in (("min", "Min"), ("max", "Max")):
        if entry.get(theirs) is not None and math.isfinite(number := float(entry[theirs])):
            fields[ours] = number
    if fields["dtype"] not in DTYPES:
        raise _NotReplayable(f"a tensor has the unknown dtype {fields['dtype']}")
    return msgspec.convert(fields, TracedTensor)


def _plain(value: Any) -> Value:
    if isinstance(value, float) and not math.isfinite(value):
        return Argument("float", text=repr(value))
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    raise _NotReplayable(f"an argument is a {type(value).__name__}, which cannot be replayed")


def _value(entry: Any, inputs: list[TracedTensor], depth: int = 0) -> Value:
    if depth > MAX_NESTING:
        raise ValueError(f"an argument nests deeper than {MAX_NESTING} levels")
    if isinstance(entry, list):
        return Argument("list", items=[_value(item, inputs, depth + 1) for item in entry])
    if isinstance(entry, str):
        return Argument("dtype", text=dtype_named(entry))
    if not isinstance(entry, dict) or "type" not in entry:
        raise _NotReplayable("PaddleAPEX could not record one of its arguments")
    if entry["type"] == "paddle.Tensor":
        inputs.append(_tensor(entry))
        return Argument("tensor", len(inputs) - 1)
    if entry["type"] == "slice":
        return Argument("slice", items=[_plain(item) for item in entry["value"]])
    return Argument("ellipsis") if entry["type"] == "ellipsis" else _plain(entry["value"])


def _call(name: str, entry: dict[str, Any]) -> TracedCall:
    call = TracedCall(name.partition("*")[0], name)
    try:
        call.args = [_value(value, call.inputs) for value in entry["args"]]
        call.kwargs = {key: _value(value, call.inputs) for key, value in entry["kwargs"].items()}
        found = [value for value in entry.get("dout_list") or [] if isinstance(value, dict)]
        # Several gradients are listed in order of arrival, so we cannot tell which output each belongs to.
        call.gradients = {0: _tensor(found[0])} if len(found) == 1 else {}
    except _NotReplayable as reason:
        call.skipped = str(reason)
    index = call.args[1] if call.api.endswith(("__getitem__", "__setitem__")) and len(call.args) > 1 else None
    # JSON has made a list of `x[0, 1:]`'s tuple. A list of numbers alone is a valid index too.
    if isinstance(index, Argument) and index.kind == "list" and any(type(i) is not int for i in index.items):
        index.kind = "tuple"
    return call


def _part(file: Path) -> Part:
    found = PART.fullmatch(file.resolve().parent.name)
    rank = re.search(r"rank([0-9]{1,9})", file.name)
    try:
        entries = json.loads(run_files.read_bytes(file, file.resolve().parent))
        calls = [_call(name, entry) for name, entry in entries.items()]
    except (*_MALFORMED, msgspec.ValidationError) as error:
        cause = f"a call lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise InputError(f"{file} is not a PaddleAPEX trace: {cause}. Give a forward_rank*.json.") from error
    return Part(int(found[1] if found else rank[1] if rank else 0), int(found[2]) if found else 0, calls)


def _beside(directory: Path, name: str) -> Path | None:
    """Find a file by its last component alone. Windows has no `*`, so a copy made there has `_`."""
    plain = PureWindowsPath(name).name
    for candidate in (plain, plain.replace("*", "_")):
        try:
            if (directory / candidate).is_file():
                return run_files.inside(directory / candidate, directory)
        except OSError:  # too long a name
            break
    return None


def read_apex_trace(path: Path, real: Path | None = None) -> Trace:
    """``real`` is the directory of the pickles, if they do not lie beside the JSON."""
    parts: dict[str, Part] = {}
    homes: dict[str, Path] = {}
    for file in trace_files(path):
        part = _part(file)
        name = f"rank{part.rank}_step{part.step}"
        if name in parts:
            known = {call.name for call in parts[name].calls}
            part.calls = parts[name].calls + [call for call in part.calls if call.name not in known]
        parts[name] = part
        homes[name] = file.parent if real is None else real / name if (real / name).is_dir() else real

    def data(part: str, tensor: TracedTensor) -> Array | None:
        if not tensor.pickle:
            return None
        file = _beside(homes[part], tensor.pickle)
        if file is None:
            raise InputError(
                f"{homes[part]} lacks the real data {tensor.pickle[:200]}. "
                "Name its directory with --real, or use --statistics."
            )
        found = safe_pickle.load(file)
        array = found[1] if isinstance(found, tuple) and len(found) == 2 else found
        if isinstance(array, np.ndarray) and (array.dtype.name, tensor.dtype) == ("uint16", "bfloat16"):
            array = array.view(DTYPES["bfloat16"])
        if not isinstance(array, np.ndarray) or array.shape != tensor.shape:
            raise damaged(file, "it does not hold the tensor that the trace describes")
        return array.astype(DTYPES[tensor.dtype], copy=False)

    return Trace(parts, data)
