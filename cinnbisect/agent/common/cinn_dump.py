"""Read the programs that CINN dumps under ``FLAGS_logging_pir_py_code_dir``.

A dump has Python's syntax, but it is data: it is parsed and never executed. The reader lives in
the agent, which needs it while the program is still in memory.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
import re
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .text import encoding_of

SUFFIX = ".cinn.txt"  # in a run, as in program-0.forward.cinn.txt; not .py, because it is data
MAX_BYTES = 256 << 20
MAX_NESTING = 64
# A syntax tree takes some 100 bytes for each byte of text. Declarations, nine tenths of a dump, are
# therefore parsed one at a time, and this limits what is parsed at once.
MAX_TREE_BYTES = 16 << 20

Type = tuple[str, list[int]]  # dtype and shape

_GROUPS = ("cinn_op.fusion", "cinn_op.group")
PLUMBING = ("cf.yield", "cinn_op.yield_store")  # they only pass values on
_OPAQUE: Type = ("opaque", [])
_INCIDENTAL = re.compile(r"__|stop_gradient$|place$")
_CLASS = re.compile(r"^(?=class PirProgram_)", re.MULTILINE)
_EXAMPLE_INPUT = "class PirProgram_example_input"
# With its further lines, where a code formatter has wrapped it.
_DECLARATION = re.compile(
    r'^([ \t]+)self\.(\w+) = self\.Op\(\s*"([\w.]+)",\s*(\d{1,19}),(.*(?:\n\1[ \t)].*)*)', re.MULTILINE
)
_DTYPES = {"bf16": "bfloat16", "c64": "complex64", "c128": "complex128", "ui8": "uint8", "bool": "bool"}
_DTYPES |= {"f8e4m3fn": "float8_e4m3fn", "f8e5m2": "float8_e5m2"}
_DTYPES |= {f"f{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}


class DumpError(Exception):
    """The file is not a dump, or not one that this reader understands."""


@dataclass
class Op:
    name: str
    id: int
    output_types: list[Type]
    input_types: list[Type] = field(default_factory=list)
    attrs: str = ""
    inputs: list[str] = field(default_factory=list)  # variables, each meaning its latest assignment
    outputs: list[str] = field(default_factory=list)
    blocks: list[list[Op]] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)  # the same as `attrs`, as numbers and lists

    @property
    def is_group(self) -> bool:
        return self.name in _GROUPS and bool(self.blocks)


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
class DumpedProgram:
    name: str
    ops: list[Op]

    def fusions(self) -> list[Fusion]:
        """Return the fusion ops, or before clustering the group ops, in block order."""
        return _fusions(self.ops, 0)


def _fusions(ops: list[Op], depth: int) -> list[Fusion]:
    found = []
    for op in ops:
        if op.is_group:
            found.append(_describe(op, depth))
        else:
            found += [fusion for block in op.blocks for fusion in _fusions(block, depth + 1)]
    return found


def _describe(fusion: Op, depth: int) -> Fusion:
    body = fusion.blocks[0]
    makers: dict[str, str] = {}
    inputs: dict[str, Type] = {}
    for op in body:
        inputs.update((name, kind) for name, kind in zip(op.inputs, op.input_types) if name not in makers)
        stored = op.name == "cinn_op.yield_store" and op.inputs  # an identity, in older releases
        makers.update(dict.fromkeys(op.outputs, makers.get(op.inputs[0], "") if stored else op.name))
    members = [op.name for op in body if op.name not in PLUMBING]
    yields = [makers.get(name, "") for op in body if op.name == "cf.yield" for name in op.inputs]
    return Fusion(fusion, members, yields, list(inputs), list(inputs.values()), fusion.output_types, depth)


def read(path: Path) -> list[DumpedProgram]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise DumpError(f"it is larger than {MAX_BYTES >> 20} MB")
        content = path.read_bytes()
    except OSError as error:
        raise DumpError(f"it cannot be read: {error.strerror}") from error
    # Only names and string attributes can be outside ASCII, and they are merely shown.
    return parse(content.decode(encoding_of(content), "replace"))


def parse(text: str) -> list[DumpedProgram]:
    preamble, *classes = _CLASS.split(text.replace("\r\n", "\n").replace("\r", "\n"))
    programs, line = [], preamble.count("\n") + 1
    for source in classes:
        if not source.startswith(_EXAMPLE_INPUT):
            programs.append(_parse_program(source, line))
        line += source.count("\n")
    if not programs:
        raise DumpError("it holds example inputs and no program" if classes else "it holds no program")
    return programs


def _parse_program(source: str, line: int) -> DumpedProgram:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about escapes in strings
            return _ProgramReader(source).program()
    except SyntaxError as error:
        where = line + (error.lineno or 1) - 1
        raise DumpError(f"line {where} is cut short or is not a dump's syntax") from error
    except (RecursionError, MemoryError) as error:
        raise DumpError(f"the program at line {line} is nested too deeply") from error
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError, StopIteration) as error:
        raise DumpError(f"the program at line {line} is cut short or has an unknown form") from error


def _tree(source: str) -> list[ast.stmt]:
    if len(source) > MAX_TREE_BYTES:
        raise DumpError(f"one program's blocks, or one op, take more than {MAX_TREE_BYTES >> 20} MB")
    return ast.parse(source).body


def _method(node: ast.expr) -> str:
    """Return ``name`` for ``self.name(...)``."""
    return node.func.attr if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else ""


def _type(node: ast.expr) -> Type:
    if not isinstance(node, ast.Call) or _method(node) != "t_dtensor":
        return _OPAQUE
    dtype = _method(node.args[1]).removeprefix("t_")
    return _DTYPES.get(dtype, dtype), [_integer(size) for size in _elements(node.args[0])]


def _integer(node: ast.expr) -> int:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_integer(node.operand)
    if not isinstance(node, ast.Constant) or not isinstance(node.value, int) or node.value >> 64:
        raise ValueError("not an integer")
    return node.value


def _elements(node: ast.expr | None) -> list[ast.expr]:
    return list(node.elts) if isinstance(node, (ast.List, ast.Tuple)) else []


def _keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def _attribute(node: ast.expr) -> str:
    if not isinstance(node, ast.Attribute):
        raise ValueError("not an attribute")
    return node.attr


def _value_text(node: ast.expr) -> str:
    """Return ``[1, 2]`` for ``self.a_array(self.a_i64(1), self.a_i64(2))``."""
    if not isinstance(node, ast.Call):
        return str(node.value) if isinstance(node, ast.Constant) else ast.unparse(node)
    parts = [_value_text(argument) for argument in node.args]
    return f"[{', '.join(parts)}]" if _method(node).endswith("array") else ":".join(parts)


def _param(node: ast.expr) -> Any:
    """Return ``[1, 2]`` for ``self.a_array(self.a_i64(1), self.a_i64(2))``. Floats are dumped as text."""
    if isinstance(node, ast.UnaryOp):
        return -_param(node.operand)
    if not isinstance(node, ast.Call):
        return node.value if isinstance(node, ast.Constant) else None
    kind, parts = _method(node), [_param(argument) for argument in node.args]
    if kind.endswith("array"):
        return parts
    if kind in ("a_f32", "a_f64", "a_scalar") and parts:
        with contextlib.suppress(ValueError, TypeError):
            return float(parts[0])
    return parts[0] if parts else None


def _attributes(node: ast.expr | None) -> dict[str, ast.expr]:
    pairs: list[tuple[str, ast.expr]] = []
    if isinstance(node, ast.Dict):
        pairs = [(_value_text(key), value) for key, value in zip(node.keys, node.values) if key]
    elif isinstance(node, ast.Call):
        pairs = [(keyword.arg, keyword.value) for keyword in node.keywords if keyword.arg]
    return {name: value for name, value in pairs if not _INCIDENTAL.match(name)}


def _attrs_text(attributes: dict[str, ast.expr]) -> str:
    shown = {name: _value_text(value) for name, value in attributes.items()}
    return ", ".join(f"{name}={text}" for name, text in sorted(shown.items()) if text)


def _declarations(statements: list[ast.stmt]) -> dict[str, Op]:
    declared = {}
    for statement in statements:
        call = getattr(statement, "value", None)
        if isinstance(statement, ast.Assign) and isinstance(call, ast.Call) and _method(call) == "Op":
            name, number = _value_text(call.args[0]), _integer(call.args[1])
            outputs, inputs = (
                [_type(node) for node in _elements(_keyword(call, side))]
                for side in ("output_types", "input_types")
            )
            attributes = _attributes(_keyword(call, "attrs"))
            op = Op(name, number, outputs, inputs, _attrs_text(attributes))
            op.params = {key: _param(value) for key, value in attributes.items()}
            declared[_attribute(statement.targets[0])] = op
    return declared


class _ProgramReader:
    def __init__(self, source: str) -> None:
        self._declared: dict[str, Op] = {}
        self._alike: dict[tuple[str, str], Op] = {}
        definition = _tree(_DECLARATION.sub(self._lift, source))[0]
        assert isinstance(definition, ast.ClassDef)
        self._name = definition.name
        self._methods = {node.name: node for node in definition.body if isinstance(node, ast.FunctionDef)}
        self._declared.update(_declarations(self._methods["__init__"].body))

    def _lift(self, found: re.Match[str]) -> str:
        """Read a declaration and blank its lines. One that does not parse alone stays with the rest."""
        indent, variable, name, number, rest = found.groups()
        if (name, rest) not in self._alike:  # a model repeats its layers, so most differ only in their ids
            try:
                self._alike[name, rest] = _declarations(_tree(found[0].lstrip()))[variable]
            except SyntaxError:
                return found[0]
        self._declared[variable] = replace(self._alike[name, rest], id=int(number))
        return f"{indent}pass" + "\n" * found[0].count("\n")

    def program(self) -> DumpedProgram:
        (module,) = self._statements(self._methods["__call__"].body, 0)
        return DumpedProgram(self._name, module.blocks[0])

    def _statements(self, body: list[ast.stmt], depth: int) -> list[Op]:
        ops = []
        for statement in body:
            call = getattr(statement, "value", None)
            if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.func.id == "call":
                target = statement.targets[0] if isinstance(statement, ast.Assign) else None
                results: list[ast.expr] = [target] if isinstance(target, ast.Name) else _elements(target)
                ops.append(self._op(call, results, depth))
        return ops

    def _op(self, call: ast.Call, results: list[ast.expr], depth: int) -> Op:
        declared = self._declared[_attribute(call.args[0])]
        op = Op(declared.name, declared.id, list(declared.output_types), attrs=declared.attrs)
        op.params = declared.params
        op.outputs = [node.id for node in results if isinstance(node, ast.Name)]
        for node, kind in zip(
            call.args[1:], itertools.chain(declared.input_types, itertools.repeat(_OPAQUE))
        ):
            if isinstance(node, ast.Name):  # an optional operand that is absent is `None`
                op.inputs.append(node.id)
                op.input_types.append(kind)
        for region in _elements(_keyword(call, "blocks")):
            op.blocks += [self._block(_elements(block)[0], depth + 1) for block in _elements(region)]
        return op

    def _block(self, reference: ast.expr, depth: int) -> list[Op]:
        if depth > MAX_NESTING:
            raise DumpError(f"its blocks nest deeper than {MAX_NESTING}")
        method = self._methods.pop(_attribute(reference))  # each is read once, so none can recur
        inner = next(node for node in method.body if isinstance(node, ast.FunctionDef))
        return self._statements(inner.body, depth)
