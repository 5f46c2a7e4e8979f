"""Record the Paddle API calls of a step. Nothing here runs a kernel, so the script computes as it would."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import paddle

from ..common.api_options import TraceOptions
from ..common.frames import is_library_frame, source_at
from ..common.status import Refusal
from . import values
from .catalog import catalog
from .writer import PartWriter, TraceWriter


def _matching(patterns: list[str]) -> set[str]:
    # A list of another tool's may hold hundreds of plain names.
    plain = {pattern for pattern in patterns if pattern in catalog()}
    return plain.union(*(fnmatch.filter(catalog(), p) for p in patterns if any(sign in p for sign in "*?[")))


def _source() -> dict[str, Any] | None:
    frame: Any = sys._getframe(1)
    while frame is not None and is_library_frame(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return None
    source = source_at(frame.f_code.co_filename, frame.f_lineno)
    return source | {"file": source["file"].encode(errors="replace").decode()}


class ApiHooks:
    def __init__(self, options: TraceOptions, rank: int) -> None:
        self._options, self._rank = options, rank
        self._ignored = _matching(options.ignored)
        self._targets = (_matching(options.targets) if options.targets else set(catalog())) - self._ignored
        if not self._targets:
            raise Refusal(
                "target_op and ignored_op leave no API to trace. "
                "Write dotted names or patterns, as in paddle.matmul or paddle.nn.functional.*."
            )
        self.unknown = [pattern for pattern in options.targets if not _matching([pattern])]
        self._originals: list[tuple[Any, str, Any]] = []
        self._writer: TraceWriter | None = None
        self._suffix: str | None = None
        self._step: int | None = None
        self._part: PartWriter | None = None
        self._previous: PartWriter | None = None
        self._listening: tuple[int, int] | None = None  # a process and its thread; None inside a call
        self._lasting_hooks: list[Any] = []
        self.on_first_call: Callable[[], None] = lambda: None

    def install(self) -> None:
        for api in sorted(self._targets | self._ignored):
            owner, name = catalog()[api]
            original = getattr(owner, name)
            self._originals.append((owner, name, vars(owner).get(name, original)))
            setattr(owner, name, self._wrapper(api, original))

    def uninstall(self) -> None:
        while self._originals:
            setattr(*self._originals.pop())

    @staticmethod
    def allow_to_static(allowed: bool) -> bool:
        """A compiled function makes no API calls, so a traced step runs eagerly. Return the earlier state."""
        before = paddle.jit.dy2static.program_translator.ProgramTranslator().enable_to_static
        paddle.jit.enable_to_static(allowed)
        return bool(before)

    def begin(self, step: int) -> None:
        self._step, self._listening = step, (os.getpid(), threading.get_ident())

    def end(self, gradients_may_follow: bool = False) -> None:
        """Write the step. Where a step ends before its backward pass, the next end writes it again."""
        parts, self._previous = [self._previous, self._part], self._part if gradients_may_follow else None
        self._step = self._part = self._listening = None
        while self._lasting_hooks:
            self._lasting_hooks.pop().remove()
        for part in filter(None, parts):
            assert self._writer is not None
            part.open = part is self._previous
            self._writer.save(part)

    def _wrapper(self, api: str, original: Any) -> Any:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            listening = self._listening
            if listening is None or listening != (os.getpid(), threading.get_ident()):
                return original(*args, **kwargs)
            self._listening = None  # what an API calls in turn is part of it
            try:
                call = None if api in self._ignored else self._record(api, args, kwargs)
                result = original(*args, **kwargs)
                if call is not None:
                    self._await_gradients(call, values.outputs_of(api, result, args))
                return result
            finally:
                self._listening = listening

        return wrapper

    def _open_part(self) -> tuple[TraceWriter, PartWriter]:
        if self._writer is None:
            self._writer = TraceWriter(self._options)
            self.on_first_call()
        if self._part is None:
            directory, stem = self._writer.directory, f"rank{self._rank}_step{self._step}"
            if self._suffix is None:  # a script may start several processes of one rank in turn
                suffixes = (f"_{number}" if number else "" for number in itertools.count())
                self._suffix = next(s for s in suffixes if not (directory / f"{stem}{s}.json").exists())
            facts: dict[str, Any] = {"rank": self._rank, "step": self._step, "paddle": paddle.__version__}
            facts.update(device=paddle.get_device(), unknown_targets=self.unknown)
            self._part = PartWriter(directory / f"{stem}{self._suffix}.json", facts)
        return self._writer, self._part

    def _record(self, api: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """The inputs are copied first: the call may overwrite them, or fail."""
        if not paddle.in_dynamic_mode():
            return None
        tensors: list[Any] = []
        call: dict[str, Any] = {"api": api, "args": [], "kwargs": {}, "gradients": {}}
        try:
            encoded = [values.encode(value, tensors) for value in args]
            named = {name: values.encode(value, tensors) for name, value in kwargs.items()}
            if not any(isinstance(tensor, paddle.Tensor) for tensor in tensors):
                return None
            copies = [values.snapshot(tensor) for tensor in tensors]
            call.update(args=encoded, kwargs=named)
        except Exception as error:  # whatever cannot be recorded, the script must go on
            call["skipped"], copies = str(error).strip()[:200] or type(error).__name__, []
        call["source"] = _source()
        stopped = [not paddle.is_grad_enabled() or getattr(t, "stop_gradient", True) for t in tensors]
        writer, part = self._open_part()
        writer.add_call(part, call, copies, stopped)
        return None if "skipped" in call else call

    def _await_gradients(self, call: dict[str, Any], outputs: list[Any]) -> None:
        writer, part = self._open_part()

        def keep(number: int, gradient: Any) -> None:
            if part.open:
                with contextlib.suppress(Exception):  # replay then draws this gradient at random
                    writer.add_gradient(part, call, number, values.snapshot(gradient))

        for number, output in enumerate(outputs):
            if not output.stop_gradient and paddle.is_grad_enabled():
                hook = output.register_hook(functools.partial(keep, number))
                if output.is_leaf:  # the call gave back a parameter, which outlives the step
                    self._lasting_hooks.append(hook)
