"""Replace parts of Paddle, after checking that they are there."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..common.status import Refusal
from . import ir


def required(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise Refusal(
            f"this Paddle is not supported: it has no {getattr(owner, '__name__', owner)}.{name}. "
            "Use a release from 3.0 to 3.3."
        )
    return getattr(owner, name)


def wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Route a function or method through ``replacement``, which gets the original first."""
    original = required(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def untraced(hook: Callable[..., Any]) -> Callable[..., Any]:
    """SOT translates every frame that starts under a ``to_static`` function, and must not take a hook's."""

    def outside(original: Any, *args: Any, **kwargs: Any) -> Any:
        callback = ir.core.set_eval_frame(None)

        def inside(*args: Any, **kwargs: Any) -> Any:
            ir.core.set_eval_frame(callback)
            try:
                return original(*args, **kwargs)
            finally:
                ir.core.set_eval_frame(None)

        try:
            return hook(original if callback is None else inside, *args, **kwargs)
        finally:
            ir.core.set_eval_frame(callback)

    return outside
