"""Tell the code of Paddle, NumPy and Python from the user's, and say how a script imports it."""

from __future__ import annotations

import functools
import sys
import types
from typing import Any

from ..common.frames import is_the_users
from .reachable import global_names

# A class is defined deep inside a package, and is better known from one of these.
_PUBLIC_MODULES = ("builtins", "paddle", "paddle.nn", "paddle.nn.functional", "paddle.autograd", "numpy")


def is_the_users_code(thing: Any) -> bool:
    """Say whether a module, a class or a function has to be copied, since a reproducer cannot import it."""
    if type(thing) is types.FunctionType:
        return is_the_users(thing.__code__.co_filename)
    module = thing if isinstance(thing, types.ModuleType) else sys.modules.get(thing.__module__)
    if module is None or module.__name__ == "__main__":
        return True
    file = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), "<")
    return is_the_users(file) and not file.endswith((".so", ".pyd"))


def home_of(thing: Any) -> tuple[str, str] | None:
    """Return the module from which a library's function or class can be imported, and its name there."""
    own = str(getattr(thing, "__name__", ""))
    for module in (*_PUBLIC_MODULES, getattr(thing, "__module__", None) or ""):
        for name in (own.lstrip("_"), own):  # `paddle.nn.functional.gelu` calls itself `_gelu`
            if module in sys.modules and vars(sys.modules[module]).get(name) is thing:
                return module, name
    return None


def import_statement(module: str, name: str, alias: str) -> str:
    """``name`` is "" for the module itself."""
    if not name:
        module, _, name = module.rpartition(".")
    start = f"from {module} import {name}" if module else f"import {name}"
    return start if alias == name else f"{start} as {alias}"


@functools.cache
def names_used_by(kind: type) -> frozenset[str]:
    """Return the attributes that the methods of a library's class may read, once it is initialised."""
    names: set[str] = set()
    for name, member in vars(kind).items():
        function = member.fget if isinstance(member, property) else member
        while function is not None and name not in ("__init__", "extra_repr"):
            if type(function) is types.FunctionType:
                names.update(global_names(function.__code__))
            function = getattr(function, "__dict__", {}).get("__wrapped__")
    return frozenset(names)
