"""The kinds of Python file that can be run, told apart without running them."""

from __future__ import annotations

import ast
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from cinnbisect import agent
from cinnbisect.model.errors import InputError

Kind = Literal["script", "graphnet", "layercase", "unittest", "pytest"]
WITHOUT_A_LOOP = ("graphnet", "layercase")  # the kinds to which --train adds the backward pass
SAMPLE_FILES = ("model.py", "input_meta.py", "weight_meta.py")  # of a GraphNet sample

_DRIVER = Path(agent.__file__).with_name("run_case.py")
_INPUT_MAKERS = {"create_tensor_inputs", "create_paddle_inputs", "create_numpy_inputs"}


def is_sample(directory: Path) -> bool:
    return all(os.path.isfile(directory / name) for name in SAMPLE_FILES)


def script_of(path: Path) -> Path:
    """A GraphNet sample may be named by its directory."""
    return path / SAMPLE_FILES[0] if is_sample(path) else path


def parse(path: Path) -> ast.Module | None:
    """Return None for a file that this Python cannot read. The user's own Python will say why."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None


def imported_by(tree: ast.Module) -> set[str]:
    """Return each part of each name that a file imports."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            names += [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
    return {part for name in names for part in name.split(".")}


def has_main_block(tree: ast.Module) -> bool:
    return any(isinstance(node, ast.If) and "__main__" in ast.unparse(node.test) for node in tree.body)


def is_named_as_tests(path: Path) -> bool:
    return path.stem.startswith("test_") or path.stem.endswith("_test")


def kind_of(path: Path) -> Kind:
    """A file of tests that starts them itself, as with ``unittest.main()``, is a script."""
    if path.name == SAMPLE_FILES[0] and is_sample(path.parent):
        return "graphnet"
    tree = parse(path) if path.suffix == ".py" else None
    if tree is None:
        return "script"
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    functions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    if functions & _INPUT_MAKERS and any(node.name == "LayerCase" for node in classes):
        return "layercase"
    return "script" if has_main_block(tree) else _runner_of_tests(path, tree, functions, classes)


def _runner_of_tests(path: Path, tree: ast.Module, functions: set[str], classes: list[ast.ClassDef]) -> Kind:
    imported = imported_by(tree)
    if not (is_named_as_tests(path) or imported & {"unittest", "pytest"}):
        return "script"
    tests = {name for name in functions if name.startswith("test")}
    suites = [c for c in classes if "Test" in c.name or any("Test" in ast.unparse(base) for base in c.bases)]
    called = {
        ast.unparse(node.func)
        for statement in tree.body
        if not isinstance(statement, (ast.ClassDef, ast.FunctionDef))
        for node in ast.walk(statement)
        if isinstance(node, ast.Call)
    }
    if not (tests or suites) or any(name in tests or name.endswith(("main", ".run")) for name in called):
        return "script"
    plain = tests or any(not suite.bases for suite in suites)  # which unittest would not find
    return "pytest" if plain or "pytest" in imported else "unittest"


def python_arguments(path: Path) -> list[str]:
    """Return what follows ``python`` in the command that runs a file."""
    kind, file = kind_of(path), os.path.abspath(path)
    if kind == "pytest":
        return ["-m", "pytest", "-p", "no:cacheprovider", file]
    return [file] if kind == "script" else [str(_DRIVER), kind, file]


def arguments(path: Path, given: Sequence[str], train: bool) -> list[str]:
    """Return a case's own arguments."""
    if train and kind_of(path) not in WITHOUT_A_LOOP:
        raise InputError(
            f"--train is for a GraphNet sample or a LayerCase file, and {path} is neither. "
            "Leave it out, or put it after -- if it is the script's own."
        )
    return [*given, "--train"] if train else list(given)
