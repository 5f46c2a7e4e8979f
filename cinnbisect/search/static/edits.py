"""Ways to make a case smaller. None has to keep its meaning, since a trial judges each result."""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Callable, Collection, Iterator, Sequence

from cinnbisect.agent.common.eager_format import CUT_HOOK
from cinnbisect.model import secrets
from cinnbisect.search.static.case import SELF, FunctionCase, functions_of, header, statements_in

_CUT_FUNCTION = "__rest__"
_LONGEST_SHAPE = 5  # a longer list of numbers is taken for data
_CALLED_BY_PADDLE = ("forward", "backward")


class _Replacer(ast.NodeTransformer):
    def __init__(self, replacements: dict[ast.AST, list[ast.stmt] | ast.expr]) -> None:
        self._replacements = replacements

    def visit(self, node: ast.AST) -> object:
        return self._replacements[node] if node in self._replacements else self.generic_visit(node)


def _replaced(
    case: FunctionCase, tree: ast.Module, replacements: dict[ast.AST, list[ast.stmt] | ast.expr]
) -> FunctionCase:
    _Replacer(replacements).visit(tree)
    for node in statements_in(tree):
        if getattr(node, "body", None) == []:
            node.body = [ast.Pass()]  # type: ignore[attr-defined]
    return case.edited(tree)


def _names(node: ast.AST, context: type[ast.expr_context] | None = None) -> list[str]:
    parts = sorted(
        (p for p in ast.walk(node) if isinstance(p, ast.Name)), key=lambda p: (p.lineno, p.col_offset)
    )
    return list(dict.fromkeys(part.id for part in parts if context is None or isinstance(part.ctx, context)))


def _locals(function: ast.FunctionDef, before: int) -> list[str]:
    """Return the variables that are assigned before a position in a function's body."""
    names = [node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)]
    names += [name for node in function.body[:before] for name in _names(node, ast.Store)]
    return list(dict.fromkeys(names))


def _position(function: ast.FunctionDef, blamed: Collection[str]) -> int | None:
    """Return the place in a function's body of the first statement that is blamed, or holds one that is."""
    holds = (any(header(part) in blamed for part in (node, *statements_in(node))) for node in function.body)
    return next((place for place, found in enumerate(holds) if found), None)


def _growing_steps(count: int) -> list[int]:
    """Return 0, 1, 2, 4, 8 and so on, and the last of ``range(count)``."""
    return sorted({0, count - 1, *(1 << power for power in range(count.bit_length()))} & set(range(count)))


def late_starts(case: FunctionCase, blamed: Collection[str]) -> Iterator[FunctionCase]:
    """Yield cases that hand the rest of a function, with the values of its variables, to ``CUT_HOOK``.

    A snapshot of that call is a new case, without the function's start and without its callers.
    """
    for number, found in enumerate(functions_of(case.tree())):
        last = _position(found, blamed) if blamed else len(found.body) - 1
        for start in () if last is None else (last - step for step in _growing_steps(last + 1)):
            tree = case.tree()
            function = list(functions_of(tree))[number]
            rest = function.body[start:]
            used = {name for node in rest for name in _names(node)}
            variables = [name for name in _locals(function, start) if name in used and _is_read(name, rest)]
            new = ast.parse(f"def {_CUT_FUNCTION}({', '.join(variables)}): pass").body[0]
            new.body = copy.deepcopy(rest)  # type: ignore[attr-defined]
            _rename_self(new)
            function.body[start:] = ast.parse(f"{CUT_HOOK}({', '.join([_CUT_FUNCTION, *variables])})").body
            tree.body.insert(-1, new)
            yield case.edited(tree)


def _rename_self(function: ast.stmt) -> None:
    """``to_static`` takes any function whose first argument is called ``self`` for a method."""
    for node in ast.walk(function):
        if isinstance(node, ast.Name) and node.id == "self":
            node.id = SELF
        elif isinstance(node, ast.arg) and node.arg == "self":
            node.arg = SELF


def _is_read(name: str, statements: Sequence[ast.stmt]) -> bool:
    """Say whether a variable's present value may be read, before a plain assignment replaces it."""
    for node in statements:
        updated = (part.target for part in ast.walk(node) if isinstance(part, ast.AugAssign))
        if name in _names(node, ast.Load) or any(name in _names(target) for target in updated):
            return True
        if isinstance(node, ast.Assign) and name in _names(node, ast.Store):
            return False
    return False


def on_copies(case: FunctionCase) -> FunctionCase:
    """Let the function of a late start work on copies of its tensors, which used to be its own variables."""
    tree = case.tree()
    calls = {ast.unparse(node.func): node for node in ast.walk(tree.body[-1]) if isinstance(node, ast.Call)}
    for function in functions_of(tree):
        if function in tree.body and function.name == ast.unparse(calls["to_static"].args[0]):
            pairs = zip(function.args.args, calls["compiled"].args)
            tensors = [name.arg for name, value in pairs if ast.unparse(value).startswith("tensor(")]
            function.body[:0] = ast.parse("\n".join(f"{name} = {name}.clone()" for name in tensors)).body
    return case.edited(tree)


def dead_assignments(tree: ast.Module) -> list[ast.stmt]:
    """Return the assignments to a local variable whose value is never read."""
    found: list[ast.stmt] = []
    for function in functions_of(tree):
        nodes = statements_in(function)
        shared = {
            name for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal)) for name in node.names
        }
        for node in nodes:
            if isinstance(node, ast.Assign) and all(isinstance(t, ast.Name) for t in node.targets):
                # In a branch or a loop, any statement of the function may come next.
                later = (
                    function.body[function.body.index(node) + 1 :] if node in function.body else [function]
                )
                if not any(name in shared or _is_read(name, later) for name in _names(node, ast.Store)):
                    found.append(node)
    return found


def without_dead_assignments(case: FunctionCase, spared: Collection[str]) -> FunctionCase:
    """``to_static`` drops an op whose result is unused. If that is a random op, all later draws change.

    That looks like a fault, and is none. So only the user's own dead code, which is ``spared``, may stay.
    """
    tree = case.tree()
    dead = [node for node in dead_assignments(tree) if header(node) not in spared]
    return (
        without_dead_assignments(_replaced(case, tree, {node: [] for node in dead}), spared) if dead else case
    )


def early_returns(case: FunctionCase, blamed: Collection[str]) -> Iterator[FunctionCase]:
    """Yield cases in which a function returns a variable of some statement, right after that statement."""
    for number, found in enumerate(functions_of(case.tree())):
        first = _position(found, blamed) if blamed else 0
        for end in (
            () if first is None else (first + step for step in _growing_steps(len(found.body) - first))
        ):
            known = set(_locals(found, end + 1)) - {"self", SELF}
            names = [*_names(found.body[end], ast.Store), *reversed(_names(found.body[end]))]
            for name in dict.fromkeys(name for name in names if name in known):
                tree = case.tree()
                list(functions_of(tree))[number].body[end + 1 :] = [ast.Return(ast.Name(name))]
                yield case.edited(tree)


def _droppable(tree: ast.Module) -> list[ast.stmt | ast.expr]:
    """Return the statements, and the members of lists of layers, in the order of the text."""
    found: list[ast.stmt | ast.expr] = [node for f in functions_of(tree) for node in statements_in(f)]
    # The driver's variables are dropped as soon as nothing uses them, and cannot go before.
    found += [node for node in statements_in(tree.body[-1]) if not _defined_by(node)]
    found += [key for table in _layer_lists(tree) for key in table.keys if _is_position(key) and key]
    kept = (node for node in found if not isinstance(node, (ast.Pass, ast.Global)))
    return sorted(kept, key=lambda node: (node.lineno, node.col_offset))


def _layer_lists(tree: ast.Module) -> list[ast.Dict]:
    """A ``Sequential`` or a ``LayerList`` is written as ``make(kind, **{"0": first, "1": second})``."""
    values = (
        node.value for node in ast.walk(tree.body[-1]) if isinstance(node, ast.keyword) and not node.arg
    )
    return [value for value in values if isinstance(value, ast.Dict)]


def _is_position(key: ast.expr | None) -> bool:
    return isinstance(key, ast.Constant) and str(key.value).isdigit()


def count_droppable(case: FunctionCase) -> int:
    return len(_droppable(case.tree()))


def keeping(case: FunctionCase, kept: Collection[int]) -> FunctionCase:
    tree = case.tree()
    dropped = {node for n, node in enumerate(_droppable(tree)) if n not in kept}
    for table in _layer_lists(tree):
        table.values = [value for key, value in zip(table.keys, table.values) if key not in dropped]
        table.keys = [key for key in table.keys if key not in dropped]
    return _replaced(case, tree, {node: [] for node in dropped})


def _simpler_forms(node: ast.AST) -> list[list[ast.stmt] | ast.expr]:
    """Return what may stand for a node: a branch of an ``if``, the argument of a call, and the like."""
    if isinstance(node, (ast.If, ast.For, ast.While, ast.With, ast.Try)):
        return [part for part in (node.body, getattr(node, "orelse", [])) if part]
    parts: list[ast.expr] = []
    if isinstance(node, ast.Call):
        parts = [*node.args[:1], *([node.func.value] if isinstance(node.func, ast.Attribute) else [])]
    elif isinstance(node, (ast.BinOp, ast.BoolOp, ast.IfExp, ast.UnaryOp)):
        parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
    elif isinstance(node, ast.Return) and isinstance(node.value, (ast.Tuple, ast.List)):
        return [[ast.Return(part)] for part in node.value.elts]
    return [part for part in parts if not isinstance(part, (ast.Constant, ast.Starred))]


def simplifications(case: FunctionCase) -> list[Callable[[], FunctionCase]]:
    """Return each way to put a part of a statement or of an expression in the place of the whole."""

    def nodes(tree: ast.Module) -> list[ast.AST]:
        return [node for function in functions_of(tree) for part in function.body for node in ast.walk(part)]

    def edit(place: int, form: int) -> Callable[[], FunctionCase]:
        def apply() -> FunctionCase:
            node = nodes(tree := case.tree())[place]
            return _replaced(case, tree, {node: _simpler_forms(node)[form]})

        return apply

    return [
        edit(p, form)
        for p, node in enumerate(nodes(case.tree()))
        for form in range(len(_simpler_forms(node)))
    ]


def without_unused(case: FunctionCase) -> FunctionCase:
    """Drop the definitions, objects and attributes that nothing mentions any more."""
    while True:
        tree = case.tree()
        names = set(_names(tree, ast.Load))
        words = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        words |= {
            str(n.value) for f in functions_of(tree) for n in ast.walk(f) if isinstance(n, ast.Constant)
        }
        classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
        unused: list[ast.AST] = [node for node in tree.body[:-1] if not _defined_by(node) & names]
        unused += [node for kind in classes for node in kind.body if _is_unused_method(node, words)]
        for node in statements_in(tree.body[-1]):
            if isinstance(node, ast.Global):
                node.names = [name for name in node.names if name in names]
                unused += [] if node.names else [node]
            elif isinstance(node, ast.Assign) and _defined_by(node) and not _defined_by(node) & names:
                unused.append(node)
            elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
                _drop_attributes(node.value, {kind.name for kind in classes}, words)
        smaller = _replaced(case, tree, {node: [] for node in unused})
        if smaller.code == case.code:
            return case
        case = smaller


def _defined_by(node: ast.stmt) -> set[str]:
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        return {alias.asname or alias.name for alias in node.names}
    return {node.name} if isinstance(node, (ast.FunctionDef, ast.ClassDef)) else set(_names(node, ast.Store))


def _is_unused_method(node: ast.stmt, words: set[str]) -> bool:
    if not isinstance(node, ast.FunctionDef):
        return False
    if node.name in _CALLED_BY_PADDLE and isinstance(node.body[0], ast.Pass):
        return True
    return not (node.name in words or node.name in _CALLED_BY_PADDLE or node.name.startswith("__"))


def _drop_attributes(call: ast.Call, own_classes: set[str], words: set[str]) -> None:
    """Only the user's own classes are pruned, since the code of Paddle's is not in sight."""
    if ast.unparse(call.func) == "make" and ast.unparse(call.args[0]) in own_classes:
        call.keywords = [
            k for k in call.keywords if k.arg in (*words, None, "training") or str(k.arg)[0] == "_"
        ]


def without_secrets(case: FunctionCase) -> FunctionCase:
    secrets.hide(case.code)  # this learns the values of attributes such as `token`
    tree = case.tree()
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            node.value = secrets.hide(node.value)
    return case.edited(tree)


def literals(tree: ast.Module) -> list[ast.Constant]:
    """Return the recorded numbers and text in the driver that may be data, as opposed to settings."""
    nodes = list(ast.walk(tree.body[-1]))
    lists = (
        node for node in nodes if isinstance(node, (ast.List, ast.Tuple)) and len(node.elts) > _LONGEST_SHAPE
    )
    in_lists = {part for node in lists for part in ast.walk(node)}

    def is_data(node: ast.Constant) -> bool:
        value = node.value
        if isinstance(value, (str, bytes)):
            return not re.fullmatch(r"b?'[\w.<>-]*'", ascii(value))  # a name, such as 'NCHW', is a setting
        if not isinstance(value, (int, float)) or value in (0, 1):
            return False
        return node in in_lists or float(f"{value:.3g}") != value

    return [node for node in nodes if isinstance(node, ast.Constant) and is_data(node)]


def with_plain_literals(case: FunctionCase, kept: Collection[int]) -> FunctionCase:
    tree = case.tree()
    for number, node in enumerate(literals(tree)):
        if number not in kept:
            node.value = {str: "text", bytes: b"text", int: 1}.get(type(node.value), 1.0)  # type: ignore[assignment]
    return case.edited(tree)
