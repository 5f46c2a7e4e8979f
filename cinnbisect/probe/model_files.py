"""Find a saved model's two files, and check that they belong together."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path

from cinnbisect.agent.common.predictor_config import PROGRAM
from cinnbisect.formats.foreign.paddle_tensor import read_tensors
from cinnbisect.formats.foreign.pir_json import PirModel, read_model
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Value
from cinnbisect.numerics.compare import type_name
from cinnbisect.report.wording import listed, plural

_SUFFIXES = (".json", ".pdiparams", ".pdmodel")


@dataclass
class SavedModel:
    path: Path  # the .json
    parameters: Path | None  # the .pdiparams, for a model that needs one
    program: PirModel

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
    """``given`` is the .json, its prefix or its directory."""
    path = _locate(given)
    program = read_model(path)
    if not program.parameters:
        return SavedModel(path, None, program)
    parameters = path.with_suffix(".pdiparams")
    _check_parameters(parameters, path, program.parameters)
    return SavedModel(path, parameters, program)


def checked_copy(model: SavedModel, directory: Path) -> SavedModel:
    """Paddle's reader trusts its file, so it is given only what ``read_model`` has checked."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / PROGRAM).write_bytes(model.program.text)
    return SavedModel(directory / PROGRAM, model.parameters, model.program)


def _locate(given: Path) -> Path:
    if os.path.isdir(given) and not os.path.isfile(f"{given}.json"):
        return _in_directory(given)
    if given.suffix == ".pdmodel" and os.path.isfile(given):
        raise _too_old(given)
    if os.path.isfile(given) and given.suffix != ".pdiparams":
        return given
    prefix = given.with_suffix("") if given.suffix in _SUFFIXES else given
    if os.path.isfile(f"{prefix}.json"):
        return Path(f"{prefix}.json")
    if os.path.isfile(f"{prefix}.pdmodel"):
        raise _too_old(Path(f"{prefix}.pdmodel"))
    raise InputError(
        f"there is no file {prefix}.json. Give a model's .json file, its prefix or its directory."
    )


def _in_directory(directory: Path) -> Path:
    """A model's directory may hold other JSON too. Prefer a file with a .pdiparams, then the usual name."""
    files = sorted(path for path in directory.glob("*.json") if path.is_file())
    paired = [path for path in files if path.with_suffix(".pdiparams").exists()]
    usual = [path for path in files if path.name == "inference.json"]
    old = sorted([*directory.glob("*.pdmodel"), *directory.glob("__model__")])
    if old and not paired and not usual:
        raise _too_old(old[0])
    found = paired or usual or files
    if not found:
        raise InputError(f"{directory} holds no .json file. Give the directory that paddle.jit.save wrote.")
    if len(found) > 1:
        raise InputError(f"{directory} holds several models: {listed([p.name for p in found])}. Name one.")
    return found[0]


def _too_old(path: Path) -> InputError:
    if path.with_suffix(".json").is_file():
        return InputError(f"{path} is in Paddle 2's format. Give {path.with_suffix('.json')} instead.")
    return InputError(
        f"{path} is in Paddle 2's format, not PIR. Export the model again with paddle.jit.save on Paddle 3, "
        f"or convert it there, with OLD as {path.with_suffix('')}:\n"
        "  import paddle\n"
        "  paddle.enable_static()\n"
        "  executor = paddle.static.Executor(paddle.CPUPlace())\n"
        "  with paddle.pir_utils.OldIrGuard():\n"
        "      old, _, _ = paddle.static.load_inference_model(OLD, executor)\n"
        "  paddle.base.core.serialize_pir_program(paddle.pir.translate_to_pir(old.desc), OLD + '.json')"
    )


def _check_parameters(path: Path, model: Path, declared: dict[str, Value]) -> None:
    """The file stores no names, only tensors in the order of their names, so count and types are checked."""
    if not path.exists():
        raise InputError(
            f"{model} needs {plural(len(declared), 'parameter')}, but {path} is missing. "
            "Put the .pdiparams that was saved with it there."
        )
    tensors, advice = read_tensors(path), "Use the .pdiparams that was saved with it."
    if len(tensors) != len(declared):
        raise InputError(
            f"{model} needs {plural(len(declared), 'parameter')}, but {path} holds {len(tensors)}. {advice}"
        )
    for name, tensor in zip(sorted(declared), tensors):
        wanted = declared[name]
        scalar = tensor.size == math.prod(wanted.shape) == 1  # Paddle 2 saved these with one dimension
        if tensor.dtype != wanted.dtype or not (scalar or fits(tensor.shape, wanted.shape)):
            raise InputError(
                f"{model} declares the parameter {name} as {type_name(wanted.dtype, wanted.shape)}, "
                f"but {path} holds {type_name(tensor.dtype, tensor.shape)}. {advice}"
            )


def fits(shape: tuple[int, ...], declared: tuple[int, ...]) -> bool:
    return len(shape) == len(declared) and all(want in (-1, size) for size, want in zip(shape, declared))
