"""Find a saved model's two files, and check that they belong together."""

from __future__ import annotations

import math
import os
import shutil
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from cinnbisect.agent.common.predictor_config import OLD_PROGRAM, PROGRAM
from cinnbisect.formats.foreign.paddle_tensor import DTYPE_CODES, FileTensor, read_tensors
from cinnbisect.formats.foreign.pdmodel import read_old_model
from cinnbisect.formats.foreign.pir_json import PirModel, read_model
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Value
from cinnbisect.model.tensor import Array
from cinnbisect.numerics.compare import type_name
from cinnbisect.report.wording import listed, plural

_SUFFIXES = (".json", ".pdiparams", ".pdmodel")
_SMALL_PARAMETER = 1 << 18  # elements; changing the larger ones too would take seconds


@dataclass
class SavedModel:
    path: Path  # the .json or the .pdmodel
    parameters: Path | None  # the .pdiparams, for a model that needs one
    program: PirModel

    @property
    def is_old(self) -> bool:
        """A Predictor runs Paddle 2's format with other passes and kernels, so it is never converted."""
        return self.path.suffix == ".pdmodel"

    @property
    def files(self) -> list[Path]:
        return [self.path, self.parameters] if self.parameters else [self.path]


def is_model(path: Path) -> bool:
    """Say whether a path is meant as a saved model, sound or not, rather than as a script."""
    if os.path.isdir(path):
        return any(any(path.glob(f"*{suffix}")) for suffix in _SUFFIXES)
    if path.suffix.lower() in _SUFFIXES:
        return True
    return not os.path.exists(path) and any(os.path.exists(f"{path}{suffix}") for suffix in _SUFFIXES)


def open_model(given: Path) -> SavedModel:
    """``given`` is the .json or the .pdmodel, its prefix or its directory."""
    path = _locate(given)
    is_old = path.suffix == ".pdmodel"
    program = read_old_model(path) if is_old else read_model(path)
    if not program.parameters:
        return SavedModel(path, None, program)
    parameters = path.with_suffix(".pdiparams")
    if not parameters.exists():
        raise InputError(
            f"{path} needs {plural(len(program.parameters), 'parameter')}, but {parameters} is missing. "
            "Put the .pdiparams that was saved with it there."
        )
    # Paddle 2's loader goes by the stored types alone, and its tools did not keep the declared ones true.
    _check_parameters(parameters, path, program.parameters, with_types=not is_old)
    return SavedModel(path, parameters, program)


def checked_copy(model: SavedModel, directory: Path) -> SavedModel:
    """Paddle's reader trusts its file, so it is given only the bytes that were checked."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / (OLD_PROGRAM if model.is_old else PROGRAM)
    path.write_bytes(model.program.text)
    return SavedModel(path, model.parameters, model.program)


def with_parameters(model: SavedModel, change: Callable[[Array], Array], path: Path) -> SavedModel:
    """Return the model with its smaller parameters changed, in a copy of their file at ``path``."""
    if model.parameters is None:
        return model
    with open(shutil.copyfile(model.parameters, path), "r+b") as file:
        for tensor in read_tensors(model.parameters):
            if isinstance(tensor, FileTensor) and tensor.size <= _SMALL_PARAMETER:
                file.seek(tensor.offset)
                file.write(change(tensor.array()).tobytes())
    return SavedModel(model.path, path, model.program)


def write_parameters(arrays: Iterable[Array], path: Path) -> None:
    """Write a ``.pdiparams``, in the format that ``paddle_tensor`` reads."""
    codes = {dtype: code for code, dtype in DTYPE_CODES.items()}
    with open(path, "wb") as file:
        for array in arrays:
            descriptor = bytearray()
            for number in (8, codes[array.dtype.name], *(n for size in array.shape for n in (16, size))):
                while number >= 0x80:
                    descriptor.append(number & 0x7F | 0x80)
                    number >>= 7
                descriptor.append(number)
            file.write(struct.pack("<IQIi", 0, 0, 0, len(descriptor)) + descriptor + array.tobytes())


def _locate(given: Path) -> Path:
    if os.path.isfile(given) and given.suffix != ".pdiparams":
        return given
    prefix = given.with_suffix("") if given.suffix in _SUFFIXES else given
    for path in (f"{prefix}.json", f"{prefix}.pdmodel"):
        if os.path.isfile(path) and given.suffix not in (".json", ".pdmodel"):
            return Path(path)
    if os.path.isdir(given):
        return _in_directory(given)
    missing = given if given.suffix == ".pdmodel" else f"{prefix}.json"
    raise InputError(f"there is no file {missing}. Give a model's .json file, its prefix or its directory.")


def _in_directory(directory: Path) -> Path:
    """A model's directory may hold other JSON too. Prefer a file with a .pdiparams, then the usual name."""
    files = sorted(path for path in directory.glob("*.json") if path.is_file())
    paired = [path for path in files if path.with_suffix(".pdiparams").exists()]
    usual = [path for path in files if path.name == "inference.json"]
    found = paired or usual or sorted(directory.glob("*.pdmodel")) or files
    if not found:
        raise InputError(
            f"{directory} holds no .json file and no .pdmodel. Give the directory that paddle.jit.save wrote."
        )
    if len(found) > 1:
        raise InputError(f"{directory} holds several models: {listed([p.name for p in found])}. Name one.")
    return found[0]


def _check_parameters(path: Path, model: Path, declared: dict[str, Value], with_types: bool) -> None:
    """The file stores no names, only tensors in the order of their names, so count and types are checked."""
    tensors, advice = read_tensors(path), "Use the .pdiparams that was saved with it."
    if len(tensors) != len(declared):
        raise InputError(
            f"{model} needs {plural(len(declared), 'parameter')}, but {path} holds {len(tensors)}. {advice}"
        )
    for name, tensor in zip(sorted(declared), tensors if with_types else ()):
        wanted = declared[name]
        scalar = tensor.size == math.prod(wanted.shape) == 1  # Paddle 2 saved these with one dimension
        if tensor.dtype != wanted.dtype or not (scalar or fits(tensor.shape, wanted.shape)):
            raise InputError(
                f"{model} declares the parameter {name} as {type_name(wanted.dtype, wanted.shape)}, "
                f"but {path} holds {type_name(tensor.dtype, tensor.shape)}. {advice}"
            )


def fits(shape: tuple[int, ...], declared: tuple[int, ...]) -> bool:
    return len(shape) == len(declared) and all(want in (-1, size) for size, want in zip(shape, declared))
