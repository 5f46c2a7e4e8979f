"""Find the cases among files and directories.

A file that the user names is a case. In a directory, only what is seen to use Paddle is one, since
a sweep must not run a script that merely lies beside the models, such as one that cleans up.
"""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from cinnbisect.model.errors import InputError
from cinnbisect.pipeline.out_dir import OWNED
from cinnbisect.probe.model_files import is_model
from cinnbisect.runner import cases

_NEVER_CASES = ("__init__.py", "setup.py", "conftest.py")
_HEAD_BYTES = 1 << 16  # of a shell script or a saved model, by which it is recognised
_WORK = (ast.Expr, ast.For, ast.While, ast.With)  # a statement of these kinds does more than define a name
_SETTING_UP = re.compile(r"(sys|os|warnings|logging)\.|.*\b(seed|set_\w+|(en|dis)able_\w+)\(")


def find_cases(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Return the cases, and the scripts and modules that were passed over."""
    found: dict[Path, Path] = {}
    passed_over = []
    for given in paths:
        if not (os.path.exists(given) or is_model(given)):
            raise InputError(f"{given} does not exist. Give scripts, tests, models, or directories of them.")
        for path, is_case in _walk(given) if given.is_dir() else [(given, True)]:
            if is_case:
                path = path.parent if cases.kind_of(path) == "graphnet" else path
                found.setdefault(path.resolve(), path)
            else:
                passed_over.append(path)
    if not found:
        raise InputError(
            f"there is no case in {', '.join(map(str, paths))}. A script in a directory must import Paddle "
            "and run something; name a file to have it run whatever it holds."
        )
    return list(found.values()), [path for path in passed_over if path.resolve() not in found]


def _walk(top: Path) -> Iterator[tuple[Path, bool]]:
    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}. Check its permissions.")

    seen = set()
    for name, directories, names in os.walk(top, onerror=refuse, followlinks=True):
        directory = Path(name)
        # Earlier results hold reproducers, and an environment holds Paddle's own tests.
        if directory.resolve() in seen or {OWNED, "pyvenv.cfg"} & set(names):
            directories.clear()
            continue
        seen.add(directory.resolve())
        directories[:] = sorted(child for child in directories if not child.startswith((".", "__pycache__")))
        if cases.is_sample(directory):  # it may hold other shapes for its inputs, which are no cases
            directories[:] = [child for child in directories if not child.startswith("shape_patches")]
            yield directory, True
        else:
            files = (directory / file for file in sorted(names) if not file.startswith("."))
            yield from _sort_out([file for file in files if file.is_file()])


def _head(file: Path) -> bytes:
    try:
        with open(file, "rb") as stream:
            return stream.read(_HEAD_BYTES)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}. Check its permissions.") from error


def _sort_out(files: list[Path]) -> Iterator[tuple[Path, bool]]:
    """Say of each script, module and model in one directory whether it is a case."""
    scripts = _paddle_scripts([f for f in files if f.suffix == ".py" and f.name not in _NEVER_CASES])
    launched = {file: _launched_by(file, scripts) for file in files if file.suffix == ".sh"}
    for file in files:
        if file.suffix == ".sh":
            yield file, bool(launched[file])
        elif file.suffix == ".py" and file.name not in _NEVER_CASES:
            yield file, file in scripts and not any(file in started for started in launched.values())
        elif _is_a_models_program(file):
            yield file, True


def _is_a_models_program(file: Path) -> bool:
    if file.suffix == ".pdmodel":
        return not file.with_suffix(".json").exists()
    # A damaged program beside its parameters is a case too, so that it is listed as broken.
    return file.suffix == ".json" and (
        file.with_suffix(".pdiparams").exists() or bool(re.search(rb'"magic":\s*"pir"', _head(file)))
    )


def _launched_by(launcher: Path, scripts: list[Path]) -> list[Path]:
    """A script that has a launcher runs through it, since that gives the arguments and variables."""
    lines = [line for line in os.fsdecode(_head(launcher)).splitlines() if not line.lstrip().startswith("#")]
    started = re.findall(r"(?:python|fleetrun|pytest)\b(.*)", "\n".join(lines).replace("\\\n", " "), re.I)
    names = set(re.findall(r"[^\s/\"']+\.py\b", " ".join(started)))
    return [script for script in scripts if script.name in names]


def _paddle_scripts(files: list[Path]) -> list[Path]:
    imports, runs, standalone = {}, set(), set()
    for file in files:  # a directory may hold thousands, so no tree is kept
        tree = cases.parse(file)
        if tree is None:  # it will be listed as broken
            imports[file] = {"paddle"} if b"paddle" in _head(file) else set()
        else:
            imports[file] = cases.imported_by(tree)
        if tree is None or cases.has_main_block(tree) or cases.is_named_as_tests(file):
            standalone.add(file)
        if tree is None or cases.has_main_block(tree) or cases.kind_of(file) != "script" or _does_work(tree):
            runs.add(file)
    users = {name for names in imports.values() for name in names if name.startswith("paddle")}
    while more := {file.stem for file in files if imports[file] & users} - users:
        users |= more
    modules = {name for file in files for name in imports[file] - {file.stem}}
    return [
        f for f in files if f in runs and imports[f] & users and (f in standalone or f.stem not in modules)
    ]


def _does_work(tree: ast.Module) -> bool:
    """Say whether a file without a main block does more than define things."""
    own = {node.name for node in tree.body if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    for statement in tree.body:
        if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
            continue
        calls = [ast.unparse(node.func) for node in ast.walk(statement) if isinstance(node, ast.Call)]
        if any(name in own or name.endswith("to_static") for name in calls):
            return True
        if calls and isinstance(statement, _WORK) and not _SETTING_UP.match(ast.unparse(statement)):
            return True
    return False
