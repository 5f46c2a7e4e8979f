"""A model's inputs: read from a file, or generated from its signature."""

from __future__ import annotations

import math
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from cinnbisect.formats.foreign.pir_json import PirModel
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Value
from cinnbisect.model.tensor import DTYPES, Array, is_inexact
from cinnbisect.numerics.compare import type_name
from cinnbisect.probe.model_files import fits
from cinnbisect.report.wording import listed

# Of all inputs together. A mistyped --shape, or an .npz that unpacks to a huge array, must not fill memory.
MAX_BYTES = 2 << 30
# For the sizes that a model leaves open. A batch of one would hide faults that mix up axes, and image
# models halve their height and width five times, so those must be multiples of 32.
OPEN_BATCH, OPEN_SIZE = 2, 64

Shape = tuple[int, ...]


@dataclass
class Inputs:
    arrays: dict[str, Array]
    origin: str  # in words
    notices: list[str]
    generated: bool = False


def signature(inputs: Mapping[str, Value | Array]) -> str:
    return listed([f"{name} {type_name(str(v.dtype), v.shape)}" for name, v in inputs.items()]) or "nothing"


def get_inputs(model: PirModel, file: Path | None, seed: int, shapes: Sequence[str]) -> Inputs:
    if file is None:
        return _generate(model, seed, _parse_shapes(shapes, model.inputs))
    if shapes:
        raise InputError("--shape is for generated inputs, and --inputs gives their shapes. Leave one out.")
    try:
        return _read(file, model.inputs)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror or error}. Check the path.") from error
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        example = next(iter(model.inputs), "x")
        raise InputError(
            f"{file} is not a whole .npz file: {error}. Write it with numpy.savez(FILE, {example}=ARRAY)."
        ) from error


def read_inputs(file: Path, model: PirModel) -> dict[str, Array]:
    return get_inputs(model, file, 0, ()).arrays


def _input_named(name: str, declared: Mapping[str, Value]) -> str:
    """Exported without an ``InputSpec``, the argument ``x`` is called ``_jst.0.x.0``. Take either name."""
    traced = [known for known in declared if re.fullmatch(rf"_jst\.\d+\.{re.escape(name)}\.\d+", known)]
    return traced[0] if name not in declared and len(traced) == 1 else name


def _read(file: Path, declared: dict[str, Value]) -> Inputs:
    if file.exists() and not file.is_file():
        raise ValueError("it is not a plain file")
    with zipfile.ZipFile(file) as archive:
        members = {_input_named(name.removesuffix(".npy"), declared): name for name in archive.namelist()}
        if missing := [name for name in declared if name not in members]:
            raise InputError(
                f"{file} has no array named {missing[0]!r}: it holds {listed(list(members)) or 'nothing'}, "
                f"and the model takes {signature(declared)}. Save each array under its input's name."
            )
        shapes = {}
        for name, wanted in declared.items():
            with archive.open(members[name]) as member:
                shapes[name] = _check_header(member, f"{file}: the input {name!r}", wanted)
        _check_size(shapes, declared)
        arrays = {}
        for name, wanted in declared.items():
            with archive.open(members[name]) as member:
                arrays[name] = _as_declared(
                    np.lib.format.read_array(member, allow_pickle=False), wanted.dtype
                )
    unused = [name for name in members if name not in declared]
    notices = [f"the model has no inputs for these arrays of {file.name}: {listed(unused)}"] if unused else []
    return Inputs(arrays, f"from {file}", notices)


def _check_header(member: IO[bytes], what: str, wanted: Value) -> Shape:
    """Check an array's dtype and shape, and return the shape, without unpacking its elements."""
    old = np.lib.format.read_magic(member) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(
        member
    )
    # NumPy has no bfloat16 or float8. These come as float32 to be rounded, or as their bits.
    narrow = wanted.dtype.startswith(("bfloat", "float8"))
    accepted = ["float32", *["uint16"] * (wanted.dtype == "bfloat16")] if narrow else [wanted.dtype]
    if dtype.name not in accepted:
        raise InputError(
            f"{what} has the dtype {dtype.name}, but the model takes {wanted.dtype}. "
            f"Convert it with .astype({accepted[0]!r})."
        )
    if not fits(shape, wanted.shape) or min(shape, default=0) < 0:
        raise InputError(f"{what} has {_shapes_differ(shape, wanted.shape)}. Save an array of that shape.")
    return shape


def _as_declared(array: Array, dtype: str) -> Array:
    array = array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
    return array.view(DTYPES[dtype]) if array.dtype == np.uint16 else array.astype(DTYPES[dtype], copy=False)


def _shapes_differ(shape: Shape, declared: Shape) -> str:
    open_sizes = ", where -1 is any size" if -1 in declared else ""
    return f"the shape {list(shape)}, but the model takes {list(declared)}{open_sizes}"


def _check_size(shapes: dict[str, Shape], declared: dict[str, Value]) -> None:
    sizes = (math.prod(filter(None, shapes[name])) * DTYPES[declared[name].dtype].itemsize for name in shapes)
    if sum(sizes) > MAX_BYTES:
        raise InputError(
            f"the inputs would take more than the limit of {MAX_BYTES >> 30} GB. Use smaller ones."
        )


def _parse_shapes(texts: Sequence[str], declared: dict[str, Value]) -> dict[str, Shape]:
    """Read ``x=2,3,48,320``. The name may be left out where there is one input."""
    shapes = {}
    for text in texts:
        found = re.fullmatch(r"(?:(.+)[=:])?\s*[\[(]?([^=:\[\]()]*)[\])]?\s*", text, re.DOTALL)
        sizes = re.split(r"\s*[,，x×]\s*|\s+", found[2].strip(" ,")) if found else [""]
        if found is None or not all(re.fullmatch(r"0*[1-9][0-9]{0,11}", size) for size in sizes):
            raise InputError(f"cannot read --shape {text!r}. Write sizes above zero, as in x=2,3,48,320.")
        only = next(iter(declared)) if len(declared) == 1 else ""
        name = _input_named(found[1].strip(), declared) if found[1] else only
        if name not in declared:
            raise InputError(
                f"--shape {text} names no input of the model, which takes {signature(declared)}. "
                "Write NAME=SIZES with one of these names."
            )
        if name in shapes:
            raise InputError(f"--shape is given twice for {name!r}. Leave one out.")
        shapes[name] = tuple(map(int, sizes))
        if not fits(shapes[name], declared[name].shape):
            raise InputError(f"--shape gives {name!r} {_shapes_differ(shapes[name], declared[name].shape)}.")
    return shapes


def _generate(model: PirModel, seed: int, given: dict[str, Shape]) -> Inputs:
    if seed < 0:
        raise InputError(f"--seed {seed} is negative. Give a whole number of zero or more.")
    shapes = {
        name: given.get(name) or _with_open_sizes_filled(value.shape) for name, value in model.inputs.items()
    }
    _check_size(shapes, model.inputs)
    generator, arrays = np.random.default_rng(seed), {}
    for name, value in model.inputs.items():
        if is_inexact(value.dtype):
            drawn: Array = generator.standard_normal(shapes[name], np.float32)
        else:  # 0 and 1 are safe as indices and as masks
            drawn = generator.integers(0, _table_rows(model, name) or 2, shapes[name], dtype=np.int64)
        arrays[name] = np.asarray(drawn).astype(DTYPES[value.dtype], copy=False)
    return Inputs(arrays, f"generated with seed {seed}", [], generated=True)


def _with_open_sizes_filled(shape: Shape) -> Shape:
    return tuple(size if size >= 0 else OPEN_SIZE if axis else OPEN_BATCH for axis, size in enumerate(shape))


def _table_rows(model: PirModel, name: str) -> int:
    """Return the rows of the smallest embedding that an input indexes, or 0 if it indexes none."""
    rows = []
    for value in model.values.values():
        if value.op == "pd_op.embedding" and len(value.operands) == 2 and all(value.operands):
            indices, table = (model.values[number] for number in value.operands)
            if indices.name == name and table.type and table.type.shape and table.type.shape[0] > 0:
                rows.append(table.type.shape[0])
    return (
        min(*rows, np.iinfo(model.inputs[name].dtype).max)
        if rows and model.inputs[name].dtype != "bool"
        else 0
    )


def write_inputs(arrays: dict[str, Array], path: Path) -> None:
    """Write a file that ``--inputs`` reads. ``numpy.savez`` would trip over an input named ``file``."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            narrow = array.dtype.name.startswith(("bfloat", "float8"))
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array.astype(np.float32) if narrow else array)
