"""Intercept the API calls between layers: functions, tensor methods, and custom operators."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cinnbisect.layers.capture.frameworks import Framework, patched
from cinnbisect.model.errors import InputError

Record = Callable[[str, Callable[..., Any], Sequence[Any], dict[str, Any]], Any]

_OPERATORS = "add sub mul truediv floordiv mod pow matmul neg"
_METHODS = [f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r")] + ["__getitem__"]
_SPELLINGS = {"truediv": "divide", "div": "divide", "sub": "subtract", "mul": "multiply", "cat": "concat"}
_SPELLINGS |= {"permute": "transpose", "view": "reshape", "clamp": "clip", "to": "cast", "astype": "cast"}
# These compute nothing. Some, such as `register_hook`, must also get the user's own tensor, not our alias.
_NOT_RECORDED = ("__get__", "__set__", "size", "dim", "numel", "register_hook", "backward", "requires_grad_")
_NOT_RECORDED_PREFIXES = ("is_", "in_", "set_", "get_", "enable_", "disable_", "retain_", "create_")


def enabled_by_environment() -> bool:
    return os.environ.get("PADIFF_API_CHECK", "").upper() in ("ON", "1", "TRUE")


def plain_name(name: str) -> str:
    """Return one spelling for an operation, be it a function, a method or an operator of either framework."""
    word = name.strip("_")
    word = word[1:] if word[:1] in "ri" and word[1:] in _OPERATORS.split() else word
    return _SPELLINGS.get(word, word)


def _shown(name: str) -> str:
    """Return the name for reports: `add` for `__add__`, and `add_` for `__iadd__`, which writes in place."""
    if not name.startswith("__"):
        return name
    writes = name == "__setitem__" or (name[2] == "i" and name[3:-2] in _OPERATORS.split())
    return plain_name(name) + "_" * writes


def _is_wanted(name: str) -> bool:
    return name not in _NOT_RECORDED and not name.startswith(_NOT_RECORDED_PREFIXES)


@contextlib.contextmanager
def watching_apis(framework: Framework, layers: Sequence[Any], record: Record) -> Iterator[None]:
    """``layers`` are those that the user wrote."""
    lib = framework.lib

    def wrapped(name: str, function: Any) -> Any:
        return functools.wraps(function)(lambda *args, **kwargs: record(name, function, args, kwargs))

    with contextlib.ExitStack() as stack:
        for owner, name in _third_party():
            stack.enter_context(patched(owner, name, wrapped(name, getattr(owner, name))))
        if framework.name == "torch":
            stack.enter_context(_torch_mode(lib, record))
        else:
            wrappers: dict[int, Any] = {}
            for owner, name in _paddle_functions(lib):
                function = getattr(owner, name)
                wrapper = wrapped(_shown(name), function)
                wrappers.setdefault(id(function), wrapper)
                stack.enter_context(patched(owner, name, wrapper))
            _wrap_references(layers, wrappers, stack)
            run = lib._C_ops._run_custom_op

            def run_custom(op: str, *args: Any) -> Any:
                return record(op, lambda *inputs: run(op, *inputs), args, {})

            stack.enter_context(patched(lib._C_ops, "_run_custom_op", run_custom))
        yield


def _wrap_references(layers: Sequence[Any], wrappers: dict[int, Any], stack: contextlib.ExitStack) -> None:
    """Reach functions that were taken earlier, by ``self.act = F.gelu`` or ``from paddle import tanh``."""
    namespaces = [vars(layer) for layer in layers]
    namespaces += [getattr(inspect.unwrap(type(layer).forward), "__globals__", {}) for layer in layers]
    for names in {id(names): names for names in namespaces}.values():
        for name, function in list(names.items()):
            if id(function) in wrappers:
                names[name] = wrappers[id(function)]
                stack.callback(_restore, names, name, function, names[name])


def _restore(names: dict[str, Any], name: str, function: Any, wrapper: Any) -> None:
    if names.get(name) is wrapper:  # else the model has assigned something else meanwhile
        names[name] = function


def _paddle_functions(paddle: Any) -> Iterator[tuple[Any, str]]:
    owners = [
        (module, module.__all__) for module in (paddle, paddle.nn.functional, paddle.linalg, paddle.fft)
    ]
    owners.append((paddle.base.core.eager.Tensor, [*paddle.tensor.tensor_method_func, *_METHODS, "astype"]))
    for owner, names in owners:
        for name in dict.fromkeys(names):
            if _is_wanted(name) and inspect.isroutine(getattr(owner, name, None)):
                yield owner, name


def _torch_mode(torch: Any, record: Record) -> Any:
    def intercept(_mode: Any, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "operator").removesuffix(".default")
        if not _is_wanted(name):
            return function(*args, **kwargs or {})
        return record(_shown(name), function, args, kwargs or {})

    return type("Watching", (torch.overrides.TorchFunctionMode,), {"__torch_function__": intercept})()


def _third_party() -> Iterator[tuple[Any, str]]:
    for dotted in os.environ.get("PADDLE_THIRDPARTY_API", "").replace(",", " ").split():
        holder, _, name = dotted.rpartition(".")
        try:
            owner = pkgutil.resolve_name(holder)
            getattr(owner, name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"PADDLE_THIRDPARTY_API names {dotted}, which cannot be found: {error}. Give module.function."
            ) from error
        yield owner, name
