"""``--tensors``: how the values with some ids differ between the two runs."""

from __future__ import annotations

import dataclasses
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.agent.common.model_plan import read_arrays
from cinnbisect.model.errors import InputError
from cinnbisect.model.tensor import Tensor
from cinnbisect.numerics.compare import compare, type_name, widen
from cinnbisect.probe.model_files import SavedModel
from cinnbisect.probe.predictor import as_tensors
from cinnbisect.probe.recorded import Recorded
from cinnbisect.probe.subject import driver
from cinnbisect.runner.env import Env
from cinnbisect.runner.launch import record
from cinnbisect.runner.script import command_for


class Side(Struct):
    dtype: str
    shape: tuple[int, ...]
    nan: int


class Row(Struct):
    """The differences are over the elements that are finite in both, and None where types differ."""

    id: int
    op: str
    layer: str
    base: Side | None = None
    other: Side | None = None
    agrees: bool | None = None
    max_abs: float | None = None
    mean_abs: float | None = None
    relative_mean: float | None = None  # `mean_abs` over the base's mean magnitude
    rerun: bool = False  # the compiled run had no such value, so it was run again with the value kept
    note: str = ""


def parse_ids(words: Sequence[str], model: SavedModel) -> list[int]:
    """Read ids such as ``12``, ``%12``, ``12,13`` and ``12-20``. A range takes the tensors that it holds."""
    values, ids = model.program.values, list[int]()
    tensors = sorted(number for number, value in values.items() if value.type)
    for word in (part for text in words for part in re.findall(r"[^\s,，]+", text) or [text]):
        found = re.fullmatch(r"%?(-?[0-9]{1,18})(?:-%?([0-9]{1,18}))?", word)
        if found is None:
            raise InputError(f'cannot read the id {word!r}. Give the numbers under "%" in {model.path}.')
        first, last = int(found[1]), int(found[2] or found[1])
        if not (within := [number for number in tensors if first <= number <= last]):
            if first == last and first in values:
                raise InputError(f"the value {first} of {values[first].op} is not one tensor. Leave it out.")
            span = f"{tensors[0]} to {tensors[-1]}" if tensors else "none"
            raise InputError(f"{model.path} has no tensor with the id {word}. Its ids run from {span}.")
        ids += within
    return list(dict.fromkeys(ids))


def tensor_rows(
    ids: list[int], model: SavedModel, recorded: Recorded, env: Env, directory: Path
) -> tuple[list[Row], str]:
    """Return a row for each id, and a notice if a run that was needed for some of them failed.

    A value inside a fused kernel is in no recording. Keeping it prevents the fusion, so it is computed
    in a second pair of runs, on which the verdict does not rest.
    """
    values = model.program.values
    pairs = {number: recorded.pair(number) for number in ids}
    missing = [number for number in ids if pairs[number] is None]
    base, other, failure = _rerun(missing, recorded.step, env, directory) if missing else ({}, {}, "")
    rows = []
    for number in ids:
        row = Row(number, values[number].op, values[number].layer, rerun=number in missing)
        _measure(row, *(pairs[number] or (base.get(number), other.get(number))), env.tolerance)
        group = recorded.group_of(number) if row.rerun else None
        if row.agrees is None:
            row.note = (
                "the second run failed"
                if failure
                else ("not computed" if row.base is row.other else "computed by one run only")
            )
        elif group is not None and len(group.ops) > 1:
            row.note = f"inside {'wrong ' if group.status == 'wrong' else ''}group {group.id}"
        rows.append(row)
    return rows, failure


def _rerun(
    ids: list[int], step: int, env: Env, directory: Path
) -> tuple[dict[int, Tensor], dict[int, Tensor], str]:
    env.progress("computing the tensors that the compiled run lacks")
    sides, failure = [], ""
    # The base run's own record says how it was launched, device included.
    assert env.base_recording is not None
    variables = env.base_recording.info.settings.get("env", {})
    launches = env.launch(env.base_profile.replace(env=variables), env.base_path), env.other_launch()
    with tempfile.TemporaryDirectory(prefix="cinnbisect-") as scratch:
        for number, launch in enumerate(launches):
            # What a launch writes outside its run directory is undone.
            request, target = Path(scratch, "ids.json"), Path(scratch, str(number), "tensors.bin")
            request.write_text(str(ids))
            again = dataclasses.replace(
                launch,
                command=command_for(*driver(directory, str(request), str(target)), env.python),
                directory=target.parent,
                steps=((step, step),),
                sibling=None,
                budget=0,
            )
            info = record(again).info
            sides.append(as_tensors(read_arrays(target)) if target.exists() else {})
            if not target.exists():
                failure = f"the second {info.profile} run, for --tensors, failed: {info.detail}"
    return sides[0], sides[1], failure


def _side(tensor: Tensor | None) -> Side | None:
    if tensor is None:
        return None
    return Side(tensor.dtype, tensor.shape, sum(int(np.isnan(widen(c)).sum()) for c in tensor.chunks()))


def _measure(row: Row, base: Tensor | None, other: Tensor | None, tolerance: Tolerance) -> None:
    row.base, row.other = _side(base), _side(other)
    if base is None or other is None:
        return
    seen = compare(base, other, tolerance)
    row.agrees = seen.agrees
    if not seen.base_type:
        row.max_abs, row.mean_abs = seen.max_abs, seen.mean_abs
        magnitude = _mean_magnitude(base)
        row.relative_mean = (  # JSON has no infinity
            min(seen.mean_abs / magnitude, sys.float_info.max)
            if magnitude
            else None
            if seen.mean_abs
            else 0.0
        )


def _mean_magnitude(tensor: Tensor) -> float:
    total, count = 0.0, 0
    for chunk in map(widen, tensor.chunks()):
        finite = np.abs(chunk[np.isfinite(chunk)])
        total, count = total + float(finite.sum()), count + finite.size
    return total / max(count, 1)


def _cells(row: Row) -> list[str]:
    sides = (row.base, row.other)
    types = dict.fromkeys(type_name(side.dtype, side.shape) if side else "-" for side in sides)
    numbers = ("-" if n is None else f"{n:.3g}" for n in (row.max_abs, row.mean_abs, row.relative_mean))
    nans = "/".join(str(side.nan) if side else "-" for side in sides)
    remarks = ("differs" if row.agrees is False else "", row.note)
    return [
        row.op.partition(".")[2] or row.op,
        " → ".join(types),
        *numbers,
        nans,
        "; ".join(filter(None, remarks)),
    ]


def table(rows: list[Row]) -> list[tuple[str, str]]:
    """Return labelled lines for the terminal."""
    cells = [["op", "type", "max abs", "mean abs", "rel mean", "NaN", ""], *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    labels = ["tensor", *(f"{row.id}{'*' if row.rerun else ''}" for row in rows)]
    lines = [(label, "  ".join(map(str.ljust, line, widths)).rstrip()) for label, line in zip(labels, cells)]
    if any(row.rerun for row in rows):
        lines.append(
            ("*", "from a second run that keeps these values; that can undo a fusion, and its fault")
        )
    return lines
