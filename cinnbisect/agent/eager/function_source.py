"""The source of one of the user's functions, made fit to stand in another file."""

from __future__ import annotations

import ast
import copy
import functools
import linecache
import types
import warnings
from typing import Union

from .reachable import global_names

Definition = Union[ast.FunctionDef, ast.Lambda]


def _first_line(node: Definition) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


@functools.cache
def _definitions_in(file: str) -> list[Definition]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse("".join(linecache.getlines(file)))
    return [node for node in ast.walk(tree) if isinstance(node, (ast.FunctionDef, ast.Lambda))]


@functools.cache
def _definition(code: types.CodeType, file: str) -> Definition | None:
    for node in _definitions_in(file):
        arguments = tuple(argument.arg for argument in (*node.args.posonlyargs, *node.args.args))
        found = _first_line(node), getattr(node, "name", "<lambda>"), arguments
        if found == (code.co_firstlineno, code.co_name, code.co_varnames[: code.co_argcount]):
            return node
    return None


class FunctionSource:
    """A function without its docstring, its annotations and any ``to_static`` decorator."""

    def __init__(self, code: types.CodeType, node: Definition, decorated: bool) -> None:
        self._code, self._node = code, copy.deepcopy(node)
        self._texts: dict[str, str] = {}
        node = self._node
        for part in ast.walk(node):
            if isinstance(part, ast.arg):
                part.annotation = None
        node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
        decorators: list[ast.expr] = []
        if isinstance(node, ast.FunctionDef):
            node.returns = None
            if ast.get_docstring(node) is not None and len(node.body) > 1:
                del node.body[0]
            decorators = node.decorator_list = [
                _as_one_name(d) for d in node.decorator_list if _is_kept(d, decorated)
            ]
        parts = list(ast.walk(node))
        self.lines = [
            (part.lineno, _header_end(part)) for part in parts[1:] if isinstance(part, ast.stmt)
        ]  # of each statement in the user's file, in the order of `ast.walk`
        outer = {*global_names(code), *code.co_freevars} - {*code.co_varnames, *code.co_cellvars}
        outer.update(part.id for d in decorators for part in ast.walk(d) if isinstance(part, ast.Name))
        names = (part.id for part in parts if isinstance(part, ast.Name) and part.id in outer)
        self.outer_names = list(dict.fromkeys(names))  # its globals, and the variables of its closure
        self.called = {p.func.id for p in parts if isinstance(p, ast.Call) and isinstance(p.func, ast.Name)}
        self.attributes = {part.attr for part in parts if isinstance(part, ast.Attribute)}
        texts = (part.value for part in parts if isinstance(part, ast.Constant))
        self.attributes.update(t for t in texts if isinstance(t, str) and t.isidentifier())  # for `getattr`

    def text(self, name: str, renamed: dict[str, str], defaults: list[str], keywords: dict[str, str]) -> str:
        """Write the function under a ``name``. The default values of its arguments come as Python."""
        key = repr((name, renamed, defaults, keywords))
        if key not in self._texts:
            node = _Renamer(renamed, self._code.co_freevars).visit(copy.deepcopy(self._node))
            node.args.defaults = [_expression(text) for text in defaults]
            node.args.kw_defaults = [
                _expression(keywords[arg.arg]) if arg.arg in keywords else None
                for arg in node.args.kwonlyargs
            ]
            node.name = name
            self._texts[key] = (f"{name} = " if isinstance(node, ast.Lambda) else "") + ast.unparse(node)
        return self._texts[key]


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _header_end(statement: ast.stmt) -> int:
    """Return the last line of a statement, without its body."""
    body = getattr(statement, "body", None)
    return max(statement.lineno, body[0].lineno - 1) if body else statement.end_lineno or statement.lineno


def _is_kept(decorator: ast.expr, decorated: bool) -> bool:
    name = ast.unparse(decorator.func if isinstance(decorator, ast.Call) else decorator).rpartition(".")[2]
    # `not_to_static` hands back the very function, so nothing else shows that it was applied.
    return name == "not_to_static" or (decorated and name != "to_static")


def _as_one_name(decorator: ast.expr) -> ast.expr:
    """Treat ``utils.checked`` as one global: a decorator is needed before any object has been rebuilt."""
    if isinstance(decorator, ast.Call):
        decorator.func = _as_one_name(decorator.func)
    return ast.Name(ast.unparse(decorator), ast.Load()) if isinstance(decorator, ast.Attribute) else decorator


class _Renamer(ast.NodeTransformer):
    """In the new file, the variables of a closure are globals too."""

    def __init__(self, renamed: dict[str, str], closure: tuple[str, ...]) -> None:
        self._renamed, self._closure = renamed, closure

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Name(self._renamed.get(node.id, node.id), node.ctx)

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> ast.AST:
        return ast.Global([self._renamed.get(name, name) for name in node.names])

    def visit_Nonlocal(self, node: ast.Nonlocal) -> ast.AST:
        return self.visit_Global(node) if set(node.names) <= set(self._closure) else node


@functools.cache
def _source(code: types.CodeType, file: str, decorated: bool) -> FunctionSource | None:
    node = _definition(code, file)
    return None if node is None else FunctionSource(code, node, decorated)


def source_of_function(function: types.FunctionType, decorated: bool) -> FunctionSource | None:
    """``decorated`` says that the function was reached by way of its decorators, which must then stay."""
    # Code objects compare equal across files, so the file is part of the caches' keys.
    return _source(function.__code__, function.__code__.co_filename, decorated)
