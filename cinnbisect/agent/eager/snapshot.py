"""A snapshot is one call of a function, written as Python that needs none of the user's files.

The eager run keeps one for each recorded call, and ``cinnbisect reduce`` makes its reproducer from that.
``cinnbisect.formats.snapshot_file`` describes the fields.
"""

from __future__ import annotations

import os
from typing import Any

import paddle
from paddle.jit.dy2static.program_translator import ASTStaticFunction

from ..pir import ir
from ..recording.writer import Json
from .reachable import copy_of, is_tensor
from .speller import Mentions, Speller

_SOT_VARIABLES = ("MIN_GRAPH_SIZE", "SOT_ALLOW_DYNAMIC_SHAPE", "STRICT_MODE")


def _contexts() -> list[str]:
    contexts = [] if paddle.is_grad_enabled() else ["paddle.no_grad()"]
    tracer = paddle.base.framework._dygraph_tracer()
    if tracer._amp_level.name != "O0":
        contexts.append(
            f"paddle.amp.auto_cast(level={tracer._amp_level.name!r}, dtype={tracer._amp_dtype!r})"
        )
    return contexts


def _argument_names(function: Any, count: int) -> list[str]:
    code = getattr(function, "__code__", None)
    names = list(code.co_varnames[hasattr(function, "__self__") : code.co_argcount]) if code else []
    return [*names, *["x"] * count][:count]


def _spell_call(speller: Speller, function: Any, args: Any, kwargs: Any, input_spec: Any) -> Json:
    if paddle.get_default_dtype() != "float32":
        speller.statements.append(f"paddle.set_default_dtype({paddle.get_default_dtype()!r})")
    arguments = [
        speller.spell(value, name) for name, value in zip(_argument_names(function, len(args)), args)
    ]
    arguments += [f"{name}={speller.spell(value, name)}" for name, value in kwargs.items()]
    return {
        "function": speller.spell(function, "function"),
        "arguments": ", ".join(arguments),
        "input_spec": speller.spell(input_spec, "spec") if input_spec else "",
    }


def take(
    function: Any, args: Any, kwargs: Any, mentions: Mentions, input_spec: Any = None
) -> tuple[Json, dict[str, Any]]:
    """Return a call's snapshot, and the live tensors and arrays that it loads by name.

    Copying a function can reveal that it uses an attribute of an object that was already written without
    it. So the work is repeated until nothing new is mentioned. Keeping ``mentions`` saves that next time.
    """
    while True:
        known, speller = mentions.count(), Speller(mentions)
        call = _spell_call(speller, function, args, kwargs, input_spec)
        if mentions.count() == known:
            break
    bases_first = sorted(speller.classes, key=lambda kind: len(kind.__mro__))
    snapshot = {
        "imports": list(speller.imports),
        "classes": dict(speller.classes[kind] for kind in bases_first),
        "functions": speller.functions,
        "globals": list(speller.globals),
        "statements": speller.statements,
        "contexts": _contexts(),
        "left_out": list(speller.left_out),
    }
    return snapshot | call, speller.data


def copy_of_data(thing: Any) -> ir.Copy | None:
    return copy_of(thing) if is_tensor(thing) else (thing.copy(), thing.dtype.name)


def of_static_call(function: Any, args: Any, kwargs: Any, mentions: Mentions) -> tuple[Json, dict[str, Any]]:
    """Like ``take``, for a ``StaticFunction``. A script's objects may do anything, and the run must go on."""
    try:
        snapshot, data = take(function.dygraph_function, args, kwargs, mentions, function._input_spec)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"[:300]}, {}
    env = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("FLAGS_") or name in _SOT_VARIABLES
    }
    return snapshot | {"full_graph": isinstance(function, ASTStaticFunction), "env": env}, data
