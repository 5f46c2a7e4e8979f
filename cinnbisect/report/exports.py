"""Write groups and tensors in other tools' formats."""

from __future__ import annotations

import contextlib
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import networkx as nx
import numpy as np

from cinnbisect.model.errors import InputError
from cinnbisect.model.result import Group
from cinnbisect.model.tensor import DTYPES, Tensor
from cinnbisect.report import graph
from cinnbisect.report.tables import write_csv


def check_targets(paths: Sequence[Path], force: bool) -> None:
    """Refuse before anything is written."""
    if len({os.path.realpath(path) for path in paths}) < len(paths):
        raise InputError("two exports name the same file. Give each its own.")
    for path in paths:
        if os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path)):
            raise InputError(f"{path} is not a plain file. Choose another name.")
        if os.path.exists(path) and not force:
            raise InputError(f"{path} exists. Add --force to replace it, or choose another name.")


@contextlib.contextmanager
def _whole(path: Path) -> Iterator[Path]:
    """Let a file appear complete or not at all."""
    partial = path.with_name(f".{os.urandom(4).hex()}.partial")
    try:
        yield partial
        os.replace(partial, path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another place.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_table(groups: Sequence[Group], path: Path) -> None:
    with _whole(path) as partial:
        write_csv(partial, graph.COLUMNS, graph.table_rows(groups))


def write_dot(groups: Sequence[Group], path: Path) -> None:
    with _whole(path) as partial, open(partial, "w", encoding="utf-8") as file:
        file.writelines(graph.dot_lines(graph.group_graph(groups)))


def write_graphml(groups: Sequence[Group], path: Path) -> None:
    with _whole(path) as partial:
        nx.write_graphml_xml(graph.group_graph(groups), partial, named_key_ids=True)


def write_npz(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Stream the tensors. bfloat16 and float8, which the format lacks, become float32 without loss."""
    with _whole(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, tensor in tensors.items():
            narrow = tensor.dtype.startswith(("bfloat", "float8"))
            dtype = DTYPES["float32" if narrow else tensor.dtype]
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                header = {"descr": dtype.str, "fortran_order": False, "shape": tensor.shape}
                np.lib.format.write_array_header_1_0(file, header)
                for chunk in tensor.chunks():
                    file.write(chunk.astype(dtype, copy=False).tobytes())
