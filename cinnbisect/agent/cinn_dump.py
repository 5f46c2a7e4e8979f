"""Read the programs that CINN dumps under ``FLAGS_logging_pir_py_code_dir``.

A dump has Python's syntax, but it is data: it is parsed and never executed. The reader lives in
the agent, which needs it while the program is still in memory.
"""

from __future__ import annotations

import ast
import tokenize
import warnings
from dataclasses import dataclass, field
from pathlib import Path

MAX_BYTES = 256 << 20
MAX_NESTING = 64

Type = tuple[str, list[int]]  # dtype and shape

_GROUPS = ("cinn_op.fusion", "cinn_op.group")
_DTYPES = {"bf16": "bfloat16", "c64": "complex64", "c128": "complex128", "ui8": "uint8", "bool": "bool"}
_DTYPES |= {f"f{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}


class DumpError(Exception):
    """The file is not a dump, or not one that this reader understands."""


@dataclass
class Op:
    name: str
    id: int
    output_types: list[Type]
    inputs: list[str] = field(default_factory=list)  # variables, which are unique within a program
    outputs: list[str] = field(default_factory=list)
    blocks: list[list[Op]] = field(default_factory=list)


@dataclass
class Fusion:
    op: Op
    members: list[str]
    yields: list[str]  # the member behind each result
    inputs: list[str]  # in order of first use, as the kernel takes them
    input_types: list[Type]
    output_types: list[Type]
    depth: int  # how many `if` or `while` ops enclose it


@dataclass
class Program:
    name: str
    ops: list[Op]
    types: dict[str, Type]

    def fusions(self) -> list[Fusion]:
        """Return the fusion ops, or before clustering the group ops, in block order."""
        return self._fusions(self.ops, 0)

    def _fusions(self, ops: list[Op], depth: int) -> list[Fusion]:
        found = []
        for op in ops:
            if op.name in _GROUPS and op.blocks:
                found.append(self._describe(op, depth))
            else:
                found += [fusion for block in op.blocks for fusion in self._fusions(block, depth + 1)]
        return found

    def _describe(self, fusion: Op, depth: int) -> Fusion:
        body = fusion.blocks[0]
        makers: dict[str, str] = {}
        for op in body:
            stored = op.name == "cinn_op.yield_store" and op.inputs  # an identity, in older releases
            makers.update(dict.fromkeys(op.outputs, makers.get(op.inputs[0], "") if stored else op.name))
        inputs = list(dict.fromkeys(name for op in body for name in op.inputs if name not in makers))
        members = [op.name for op in body if op.name not in ("cf.yield", "cinn_op.yield_store")]
        yields = [makers.get(name, "") for op in body if op.name == "cf.yield" for name in op.inputs]
        types = [self.types.get(name, ("opaque", [])) for name in inputs]
        return Fusion(fusion, members, yields, inputs, types, fusion.output_types, depth)


def read(path: Path) -> list[Program]:
    if path.stat().st_size > MAX_BYTES:
        raise DumpError(f"it is larger than {MAX_BYTES >> 20} MB")
    try:
        with tokenize.open(path) as file:
            return parse(file.read())
    except (UnicodeDecodeError, SyntaxError) as error:
        raise DumpError("it is not UTF-8 text") from error


def parse(text: str) -> list[Program]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
    except SyntaxError as error:
        raise DumpError(f"line {error.lineno} is cut short or is not a dump's syntax") from error
    except (ValueError, RecursionError, MemoryError) as error:
        raise DumpError("it is binary, or nested too deeply") from error
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    programs = [node for node in classes if node.name.startswith("PirProgram_")]
    if not programs:
        only_inputs = any(node.name.startswith("PirProgram") for node in classes)
        raise DumpError("it holds example inputs and no program" if only_inputs else "it holds no program")
    try:
        return [_ProgramReader(node).program() for node in programs]
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, StopIteration) as error:
        raise DumpError(f"a program in it is incomplete or has an unknown form ({error!r})") from error


def _method(node: ast.expr) -> str:
    """Return ``name`` for ``self.name(...)``."""
    is_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    return node.func.attr if is_method else ""  # type: ignore[attr-defined]


def _type(node: ast.expr) -> Type:
    if not isinstance(node, ast.Call) or _method(node) != "t_dtensor":
        return "opaque", []
    dtype = _method(node.args[1]).removeprefix("t_")
    return _DTYPES.get(dtype, dtype), [int(size) for size in ast.literal_eval(node.args[0])]


def _elements(node: ast.expr | None) -> list[ast.expr]:
    return list(node.elts) if isinstance(node, (ast.List, ast.Tuple)) else []


def _keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def _attribute(node: ast.expr) -> str:
    if not isinstance(node, ast.Attribute):
        raise ValueError(f"line {node.lineno}")
    return node.attr


class _ProgramReader:
    def __init__(self, definition: ast.ClassDef) -> None:
        self._name = definition.name
        self._methods = {node.name: node for node in definition.body if isinstance(node, ast.FunctionDef)}
        self._types: dict[str, Type] = {}
        self._declared = {
            _attribute(statement.targets[0]): statement.value
            for statement in self._methods["__init__"].body
            if isinstance(statement, ast.Assign)
            and isinstance(statement.value, ast.Call)
            and _method(statement.value) == "Op"
        }

    def program(self) -> Program:
        (module,) = self._statements(self._methods["__call__"].body, 0)
        return Program(self._name, module.blocks[0], self._types)

    def _statements(self, body: list[ast.stmt], depth: int) -> list[Op]:
        ops = []
        for statement in body:
            call = getattr(statement, "value", None)
            if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.func.id == "call":
                target = statement.targets[0] if isinstance(statement, ast.Assign) else None
                ops.append(
                    self._op(call, [target] if isinstance(target, ast.Name) else _elements(target), depth)
                )
        return ops

    def _op(self, call: ast.Call, results: list[ast.expr], depth: int) -> Op:
        declaration = self._declared[_attribute(call.args[0])]
        name, number = (ast.literal_eval(argument) for argument in declaration.args[:2])
        op = Op(
            str(name), int(number), [_type(node) for node in _elements(_keyword(declaration, "output_types"))]
        )
        op.outputs = [node.id for node in results if isinstance(node, ast.Name)]
        self._types.update(zip(op.outputs, op.output_types))
        # Block arguments are never declared, so their types come from their readers.
        for node, declared in zip(call.args[1:], _elements(_keyword(declaration, "input_types"))):
            if isinstance(node, ast.Name):
                op.inputs.append(node.id)
                self._types.setdefault(node.id, _type(declared))
        for region in _elements(_keyword(call, "blocks")):
            op.blocks += [self._block(_elements(block)[0], depth + 1) for block in _elements(region)]
        return op

    def _block(self, reference: ast.expr, depth: int) -> list[Op]:
        if depth > MAX_NESTING:
            raise DumpError(f"its blocks nest deeper than {MAX_NESTING}")
        method = self._methods.pop(_attribute(reference))  # each is read once, so none can recur
        inner = next(node for node in method.body if isinstance(node, ast.FunctionDef))
        return self._statements(inner.body, depth)
