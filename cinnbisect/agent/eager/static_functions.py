"""What ``to_static`` puts in the place of a function: an object of the class ``StaticFunction``."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from paddle.jit.dy2static import program_translator
from paddle.jit.dy2static.program_translator import StaticFunction

from ..pir.patching import required, wrap

# A function or a method has these, and its wrapper does not.
_HIDDEN = {"__code__", "__defaults__", "__kwdefaults__", "__globals__", "__closure__", "__qualname__"}
_HIDDEN |= {"__annotations__", "__self__", "__func__"}


def wrap_calls(replacement: Callable[..., Any]) -> None:
    """Route each call that ``to_static`` would compile through ``replacement``, in AST and SOT mode."""
    for name in ("ASTStaticFunction", "SymbolicStaticFunction"):
        wrap(required(program_translator, name), "_perform_call", replacement)


def name_of(function: Any) -> str:
    plain = inspect.unwrap(function.dygraph_function)
    return getattr(plain, "__qualname__", type(plain).__name__)


def _missing(function: Any, name: str) -> AttributeError:
    return AttributeError(f"{type(function).__name__!r} object has no attribute {name!r}")


def notice_inspection(on_inspection: Callable[[], None]) -> None:
    """Tell when some code looks at a wrapper as at a function. From then on, a failure may be its fault."""

    def attribute(function: Any, name: str) -> Any:
        if name in _HIDDEN:
            on_inspection()
        raise _missing(function, name)

    StaticFunction.__getattr__ = attribute


def hide_wrappers() -> None:
    """Make each ``StaticFunction`` pass for the function or method that it wraps.

    Code such as ``recompute`` reads a function's signature, and fails on the wrapper's. If it failed in
    the eager run too, that would not count against ``to_static``. The object itself has to stay, because
    a script may still call ``paddle.jit.save``, or ask the object for its ``rollback``.
    """

    def attribute(function: Any, name: str) -> Any:
        if name not in _HIDDEN:
            raise _missing(function, name)
        return getattr(function.dygraph_function, name)

    def clone(function: Any) -> Any:  # Paddle's own makes an object of `__class__`
        return type(function)(function.dygraph_function, function._input_spec, **function._kwargs)

    StaticFunction.__getattr__, StaticFunction._clone = attribute, clone
    hidden = {"__class__": property(lambda function: type(function.dygraph_function))}
    for kind in StaticFunction.__subclasses__():
        # Assigning to a class's `__class__` would change its metaclass, so the property comes by a new base.
        kind.__bases__ = (type("PassesForFunction", (StaticFunction,), hidden),)
