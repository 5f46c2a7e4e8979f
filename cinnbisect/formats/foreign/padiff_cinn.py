"""The directories that PaDiff's ``cinn_diff`` made: saved tensors, clusters and fusion groups.

``saved_tensors`` is known from real dumps. The other files are read as Paddle's source writes them,
since no released build does.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from cinnbisect.formats import run_files
from cinnbisect.formats.foreign.paddle_tensor import read_tensor
from cinnbisect.formats.run_files import damaged
from cinnbisect.formats.text_file import decode
from cinnbisect.model.errors import InputError
from cinnbisect.model.tensor import Tensor

TENSORS = "saved_tensors"
_TENSOR_NAME = re.compile(r"(.+?)-(input|output)-(.+)", re.DOTALL)
_PASS_NAME = re.compile(r"[a-z]+_(\d+)_.*_after\.dot")
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_DOT = re.compile(
    rf'subgraph\s+"?(?P<subgraph>\w+)"?\s*\{{|(?P<open>\{{)|(?P<close>\}})'
    rf'|"?\b(?P<tail>\w+)"?\s*->\s*"?(?P<head>\w+)"?'
    rf'|"?\b(?P<node>\w+)"?\s*\[(?P<attributes>(?:{_QUOTED}|[^\]"\[])*)\]|{_QUOTED}',
    re.DOTALL,
)
_LABEL = re.compile(rf"\blabel\s*=\s*({_QUOTED}|\w+)", re.DOTALL)


@dataclass
class SavedTensor:
    op: str
    written: bool  # an output of the op
    variable: str
    tensor: Tensor


@dataclass(eq=False)
class Computation:
    """A cluster, or one of its fusion groups."""

    name: str
    ops: list[str]
    inputs: list[str]
    outputs: list[str]


@dataclass(eq=False)
class Cluster(Computation):
    makers: dict[str, str] = field(default_factory=dict)  # the op that writes each variable
    cinn_names: dict[str, str] = field(default_factory=dict)  # by Paddle's name
    groups: list[Computation] = field(default_factory=list)  # their variables have CINN's names


def tensor_directory(path: Path) -> Path | None:
    if path.name == TENSORS and path.is_dir():
        return path
    return path / TENSORS if (path / TENSORS).is_dir() else None


def _entries(directory: Path) -> list[Path]:
    """Return a directory's entries, sorted so that tmp_2 comes before tmp_10."""
    try:
        found = list(directory.iterdir()) if directory.is_dir() else []
    except OSError as error:
        raise InputError(f"cannot read {directory}: {error.strerror}. Check its permissions.") from error
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))


def read_saved_tensors(root: Path) -> list[SavedTensor]:
    directory = tensor_directory(root)
    if directory is None:
        raise InputError(f"{root} has no {TENSORS} directory. Give both directories that cinn_diff made.")
    found = []
    for path in _entries(directory):
        # share_buffer lets a variable reuse another's memory, so its files hold that other's stale numbers.
        if (name := _TENSOR_NAME.fullmatch(path.name)) and name[1] != "share_buffer" and name[1][0] != ".":
            tensor = read_tensor(run_files.inside(path, root))
            found.append(SavedTensor(name[1], name[2] == "output", name[3], tensor))
    return found


def _text(path: Path, root: Path) -> str:
    return decode(run_files.read_bytes(path, root), path).replace("\r\n", "\n")


def _names(path: Path, root: Path) -> list[str]:
    text = _text(path, root).strip()
    if not (text.startswith("[") and text.endswith("]")):
        raise damaged(path, "it is not a list such as [a, b, ]")
    return [name for part in text[1:-1].split(",") if (name := part.strip())]


def read_clusters(root: Path) -> list[Cluster]:
    directories = [path for path in _entries(root) if re.fullmatch(r"cluster_\d+", path.name)]
    maps, compiled, clusters = _variable_maps(root), _compiled_graphs(root) if directories else [], []
    for directory in directories:
        lists = (_names(directory / f"cluster_{part}.txt", root) for part in ("ops", "inputs", "outputs"))
        cluster = Cluster(directory.name, next(lists), next(lists), next(lists))
        if (directory / "subgraph.txt").exists():
            cluster.makers = _makers(directory / "subgraph.txt", root)
        if maps:
            cluster.cinn_names = maps.get(_text(directory / "graph_compilation_key.txt", root).strip(), {})
        cluster.groups = next((groups for names, groups in compiled if _fits(cluster, names, groups)), [])
        clusters.append(cluster)
    return clusters


def _fits(cluster: Cluster, paddle_names: set[str], groups: list[Computation]) -> bool:
    """Say whether a compilation is this cluster's: its groups must write all of the cluster's outputs."""
    written = {name for group in groups for name in group.outputs}
    if paddle_names and not paddle_names.issuperset(cluster.outputs):
        return False
    return bool(cluster.outputs) and all(cluster.cinn_names.get(n, n) in written for n in cluster.outputs)


def _variable_maps(root: Path) -> dict[str, dict[str, str]]:
    path, maps, section = root / "paddle2cinn_varmap" / "paddle2cinn_varmap.txt", {}, None
    for number, line in enumerate(_text(path, root).splitlines() if path.exists() else (), 1):
        left, _, right = (part.strip() for part in line.rpartition(":"))
        if left == "graph_compilation_key":
            section = maps[right] = dict[str, str]()
        elif left and section is not None:
            section[left] = right
        elif line.strip():
            raise damaged(path, f"line {number} is not PADDLE_NAME:CINN_NAME below a graph_compilation_key")
    return maps


def _makers(path: Path, root: Path) -> dict[str, str]:
    text = _text(path, root)
    nodes = {m[1]: (m[2], m[3]) for m in re.finditer(r"^ *(\S+) : \[(.*), (op|var)\] *$", text, re.MULTILINE)}
    edges = re.findall(r"^ *(\S+) -> (\S+) *$", text, re.MULTILINE)
    return {nodes[b][0]: nodes[a][0] for a, b in edges if a in nodes and b in nodes and nodes[a][1] == "op"}


@dataclass
class _Dot:
    labels: dict[str, list[str]] = field(default_factory=dict)  # the lines of each node's label
    subgraphs: dict[str, str] = field(default_factory=dict)  # the subgraph in which it was declared
    edges: list[tuple[str, str]] = field(default_factory=list)


def _read_dot(path: Path, root: Path) -> _Dot:
    """Read the part of the DOT language that Paddle's and CINN's printers write."""
    dot, scopes, text = _Dot(), list[str](), _text(path, root)
    for found in _DOT.finditer(text):
        if found["subgraph"] or found["open"]:
            scopes.append(found["subgraph"] or "")
        elif found["close"]:
            if not scopes:
                raise damaged(path, "its braces do not pair")
            scopes.pop()
        elif found["tail"]:
            dot.edges.append((found["tail"], found["head"]))
        elif found["node"] and (label := _LABEL.search(found["attributes"])):
            dot.labels[found["node"]] = re.split(r"\\n|\n", label[1].strip('"'))
            dot.subgraphs[found["node"]] = scopes[-1] if scopes else ""
    if scopes or "digraph" not in text:
        raise damaged(path, "it is not a whole dot graph")
    return dot


def _compiled_graphs(root: Path) -> list[tuple[set[str], list[Computation]]]:
    """Return each compilation's variables in Paddle's names, if known, and its groups after the last pass."""
    found = []
    for directory in _entries(root / "cinn_pass"):
        if passes := [path for path in _entries(directory) if _PASS_NAME.fullmatch(path.name)]:
            drawn = [p for p in _entries(root / "cinn_graph" / directory.name) if p.suffix == ".dot"]
            names = {label[0] for path in drawn for label in _read_dot(path, root).labels.values()}
            found.append((names, _fusion_groups(_read_dot(passes[-1], root))))
    return found


def _fusion_groups(dot: _Dot) -> list[Computation]:
    groups: dict[str, Computation] = {}
    # A variable's label has its shape below its name. A node that is computed again ends in /k.
    names = {node: re.sub(r"/\d+$", "", label[0]) for node, label in dot.labels.items()}
    variables = {node for node, label in dot.labels.items() if any(line[:1] == "[" for line in label[1:])}
    for node in (node for node in names if node not in variables and dot.subgraphs[node]):
        group = Computation(dot.subgraphs[node].replace("cluster", "group"), [], [], [])
        groups.setdefault(dot.subgraphs[node], group).ops.append(names[node])
    written: dict[str, dict[str, bool]] = defaultdict(dict)  # by variable and group: is it a recomputation?
    for tail, head in dot.edges:
        if head in variables and tail not in variables and dot.subgraphs.get(tail):
            written[names[head]][dot.subgraphs[tail]] = names[head] != dot.labels[head][0]
    for name, writers in written.items():
        groups[min(writers, key=writers.__getitem__)].outputs.append(name)
    for tail, head in dot.edges:
        subgraph = dot.subgraphs.get(head, "") if tail in variables and head not in variables else ""
        if subgraph and subgraph not in written.get(names[tail], ()):
            groups[subgraph].inputs.append(names[tail])
    return list(groups.values())
