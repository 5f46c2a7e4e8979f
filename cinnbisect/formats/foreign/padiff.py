"""The model dumps of PaDiff 0.3: JSON trees that point to ``.npy`` files."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from tokenize import TokenError
from typing import TypeVar

import numpy as np
from msgspec import Struct

from cinnbisect.formats import run_files
from cinnbisect.formats.run_files import damaged
from cinnbisect.formats.text_file import decode
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Source
from cinnbisect.model.tensor import DTYPES, Array

REPORT = "report.json"
PARAMETER_FILES = ("params.json", "weights.json", "grads.json")
MAX_DEPTH = 100  # of layers within layers: beyond real models, and within Python's recursion limit
_MAX_STACK = 20_000  # characters searched for the user's frame, which is among the innermost
_FRAME = re.compile(r"File (.+?): ?(\d{1,9})\s+\S+[ \t]*\r?\n\s*([^\r\n]*)")
_LIBRARY = re.compile(r"[\\/](padiff|paddle[\\/](nn|base|fluid)|torch[\\/]nn)[\\/]")
_MAPPED_BYTES = 32 << 20  # each mapping holds a file descriptor, so only large tensors get one

T = TypeVar("T")


class ArrayEntry(Struct):
    path: str
    dtype: str = ""


class CallNode(Struct):
    name: str
    route: str
    type: str = "net"
    # Early versions list bare paths.
    fwd_outputs: list[ArrayEntry | str | None] = []
    bwd_grads: list[ArrayEntry | str | None] = []
    children: list[CallNode] = []
    stack: str = ""


class MappedRoutes(Struct):
    route: list[str] = []


class CallReport(Struct):
    model_name: str
    framework: str
    tree: list[CallNode] | CallNode
    layer_map: MappedRoutes | None = None


class LayerNode(Struct):
    name: str
    route: str
    available: bool = True
    weights: dict[str, str | None] = {}
    grads: dict[str, str | None] = {}
    children: list[LayerNode] = []


class Parameters(Struct):
    model_name: str
    framework: str
    tree: LayerNode


def is_dump(directory: Path) -> bool:
    """``report.json`` is a common name, so look for PaDiff's first keys."""
    for name in (REPORT, *PARAMETER_FILES):
        with contextlib.suppress(OSError):
            if (directory / name).is_file():
                with open(directory / name, "rb") as file:
                    if b'"model_name"' in (start := file.read(4096)) and b'"framework"' in start:
                        return True
    return False


def read(directory: Path, name: str, kind: type[T]) -> T | None:
    path = directory / name
    if not path.exists():
        return None
    found = run_files.decode(path, decode(run_files.read_bytes(path, directory), path).encode(), kind, False)
    tree = getattr(found, "tree", [])
    level = tree if isinstance(tree, list) else [tree]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in node.children]
    if level:
        raise damaged(path, f"its layers are nested more than {MAX_DEPTH} deep")
    return found


def source_of(stack: str) -> Source | None:
    """Return the innermost frame of the user's. PaDiff lists the frames from the inside out."""
    frames = (found for found in _FRAME.finditer(stack[:_MAX_STACK]) if not _LIBRARY.search(found[1]))
    return next((Source(found[1], int(found[2]), found[3].strip()) for found in frames), None)


def read_array(directory: Path, entry: ArrayEntry | str) -> Array:
    """A dump holds absolute paths. Only their last two components are used, so that it may be moved."""
    given = entry if isinstance(entry, str) else entry.path
    names = re.split(r"[\\/]", given)[-2:]
    if "\0" in given or ".." in names:
        raise damaged(directory, f"it names the file {given!r}, which is not in it")
    path = run_files.inside(directory.joinpath(*names), directory)
    if not path.is_file():
        raise damaged(path, "it is missing")
    try:
        mapped = np.lib.format.open_memmap(path, "r")  # this checks the size, and never unpickles
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check its permissions.") from error
    except (ValueError, EOFError, OverflowError, SyntaxError, TokenError) as error:
        raise damaged(path, f"it is not a whole array of numbers ({error})") from error
    array = np.asarray(mapped) if mapped.nbytes > _MAPPED_BYTES else np.array(mapped)
    if array.dtype.name not in DTYPES:
        raise damaged(path, f"it holds {array.dtype}, and not numbers")
    array = array.astype(DTYPES[array.dtype.name], copy=False)
    # Paddle hands bfloat16 to NumPy as uint16, and has no uint16 of its own.
    declared = "" if isinstance(entry, str) else entry.dtype
    return array.view(DTYPES["bfloat16"]) if array.dtype == np.uint16 and "uint16" not in declared else array
