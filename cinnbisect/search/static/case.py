"""The part of a reproducer that comes from the user's script."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from cinnbisect.formats.snapshot_file import FunctionSnapshot
from cinnbisect.model.graph import Source
from cinnbisect.model.tensor import Tensor

DRIVER = "calls"  # the generator that builds the objects, calls the function and yields each result
SELF = "self_"  # what `self` is called once a part of a method has become a function
_LOADS_DATA = re.compile(r"\b(tensor\(|parameter\(|DATA\[)'(\w+)'")


@dataclass(frozen=True)
class FunctionCase:
    code: str  # imports, classes, functions, and last the driver
    data: Mapping[str, Tensor]
    calls: int = 1

    def tree(self) -> ast.Module:
        """Return a new tree each time, which the caller may edit."""
        return ast.parse(self.code)

    def edited(self, tree: ast.Module) -> FunctionCase:
        return FunctionCase(ast.unparse(ast.fix_missing_locations(tree)), self.data, self.calls)

    @cached_property
    def size(self) -> int:
        return sum(1 for _ in ast.walk(self.tree()))

    @cached_property
    def headers(self) -> set[str]:
        return {header(node) for function in functions_of(self.tree()) for node in statements_in(function)}

    @property
    def statements(self) -> int:
        return sum(len(statements_in(function)) for function in functions_of(self.tree()))

    def used_data(self) -> dict[str, Tensor]:
        return {name: self.data[name] for _, name in _LOADS_DATA.findall(self.code) if name in self.data}


def header(statement: ast.stmt) -> str:
    """Return the text by which a statement is known again after other statements have changed."""
    return re.sub(rf"\b{SELF}\b", "self", ast.unparse(statement).partition("\n")[0])


def statements_in(node: ast.AST) -> list[ast.stmt]:
    return [part for part in ast.walk(node) if isinstance(part, ast.stmt) and part is not node]


def functions_of(tree: ast.Module) -> Iterator[ast.FunctionDef]:
    """Yield the user's functions and methods."""
    for node in tree.body[:-1]:
        members = node.body if isinstance(node, ast.ClassDef) else [node]
        yield from (member for member in members if isinstance(member, ast.FunctionDef))


def statements_at(snapshot: FunctionSnapshot, sources: Sequence[Source]) -> set[str]:
    """Return the headers of the statements that hold some of the user's lines."""
    found = set()
    for function in snapshot.functions:
        # The snapshot has the path as Python had it, which may be relative.
        lines = [source.line for source in sources if source.file.endswith(function.file.lstrip("./"))]
        nodes = statements_in(ast.parse(function.text).body[0]) if lines else []
        for node, (first, last) in zip(nodes, function.lines):
            if any(first <= line <= last for line in lines):
                found.add(header(node))
    return found


def _definitions(snapshots: Sequence[FunctionSnapshot]) -> list[ast.stmt]:
    def name_of(node: ast.stmt) -> str:
        return node.name if isinstance(node, ast.FunctionDef) else ast.unparse(node)

    members: dict[str, dict[str, ast.stmt]] = {"": {}}
    for function in (function for snapshot in snapshots for function in snapshot.functions):
        node = ast.parse(function.text).body[0]
        members.setdefault(function.owner, {}).setdefault(name_of(node), node)
    imports = dict.fromkeys(line for snapshot in snapshots for line in snapshot.imports)
    body = [*ast.parse("\n".join(imports)).body, *members[""].values()]
    for name, text in {n: text for snapshot in snapshots for n, text in snapshot.classes.items()}.items():
        body.append(ast.parse(text).body[0])
        if isinstance(kind := body[-1], ast.ClassDef) and name in members:
            kind.body[-1:] = members[name].values()  # in place of its `pass`
    return body


def _changes(earlier: FunctionSnapshot, later: FunctionSnapshot) -> Iterator[str]:
    """Yield statements that do what the script did to the objects between two calls."""
    made = {text.partition(" = make(")[0]: text for text in earlier.statements if " = make(" in text}
    for text in (text for text in later.statements if text not in earlier.statements):
        name = text.partition(" = make(")[0]
        if name not in made:
            yield text
            continue
        # The compiled function is bound to the old object, so that one has to change.
        old, new = _attributes(made[name]), _attributes(text)
        for key, value in ({"training": "True"} if "training" in old else {}).items() | new.items():
            if old.get(key) != new.get(key, value):
                yield f"{name}.{key} = {new.get(key, value)}"


def _attributes(statement: str) -> dict[str, str]:
    keywords = (node for node in ast.walk(ast.parse(statement)) if isinstance(node, ast.keyword))
    return {
        node.arg: ast.unparse(node.value)
        for node in keywords
        if node.arg and node.arg not in ("grad", "trainable")
    }


def _call(snapshot: FunctionSnapshot, arguments: str) -> list[str]:
    if not snapshot.contexts:
        return [f"yield compiled({arguments})"]
    return [f"with {', '.join(snapshot.contexts)}:", f"    result = compiled({arguments})", "yield result"]


def build_case(calls: Sequence[tuple[FunctionSnapshot, Mapping[int, Tensor]]]) -> FunctionCase:
    """Make a case of one call, or of two where the first is what makes the second go wrong."""
    snapshots = [snapshot for snapshot, _ in calls]
    first = snapshots[0]
    data: dict[str, Tensor] = {}
    spec = f", input_spec={first.input_spec}" if first.input_spec else ""
    lines = [
        *first.statements,
        f"compiled = to_static({first.function}{spec}, full_graph={first.full_graph})",
    ]
    for number, (snapshot, tensors) in enumerate(calls):
        held = {name: tensors[value] for name, value in snapshot.data.items() if value in tensors}
        data = held | data
        arguments = snapshot.arguments
        if number:
            lines += _changes(first, snapshot)
            arguments = _LOADS_DATA.sub(r"\1'\2_later'", arguments)
            data |= {f"{name}_later": tensor for name, tensor in held.items()}
        lines += _call(snapshot, arguments)
    assigned = {line.partition(" = ")[0] for line in lines}
    if shared := sorted({name for snapshot in snapshots for name in snapshot.globals} & assigned):
        lines.insert(0, f"global {', '.join(shared)}")
    driver = ast.parse("\n    ".join([f"def {DRIVER}(to_static):", *lines])).body
    return FunctionCase("", data, len(calls)).edited(ast.Module([*_definitions(snapshots), *driver], []))
