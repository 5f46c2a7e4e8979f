"""Find the ends of steps in a script that knows nothing of them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle.jit.dy2static import program_translator

from ..common.frames import AGENT
from ..common.status import RUNNING_BACKWARD
from ..pir import ir
from ..pir.patching import untraced, wrap
from .recorder import Recorder


class Steps:
    def __init__(self, recorder: Recorder, before_function: Callable[[], None] = lambda: None) -> None:
        self._recorder, self._before_function = recorder, before_function
        self._inside: set[str] = set()  # "optimizer" and "function", each of which may call others
        self._watched: set[type] = set()

    def install(self) -> None:
        ir.core.eval_frame_skip_file_prefix((AGENT,))
        base = paddle.optimizer.Optimizer
        for kind in (base, *base.__subclasses__()):  # AdamW never calls its parent's
            if "__init__" in vars(kind):
                wrap(kind, "__init__", self._new_optimizer)
        wrap(program_translator.StaticFunction, "__call__", untraced(self._call_function))
        # Gradients leave memory here, before the optimizer allocates its own state.
        for name in ("run_backward", "run_partial_grad"):
            wrap(ir.core.eager, name, untraced(self._run_backward))

    @contextlib.contextmanager
    def _outermost(self, kind: str) -> Iterator[None]:
        self._recorder.stop_if_done()
        self._inside.add(kind)
        self._recorder.in_function = "function" in self._inside
        try:
            yield
        finally:
            self._inside.remove(kind)
            self._recorder.in_function = "function" in self._inside

    def _new_optimizer(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        recorder = self._recorder
        if recorder.step and not (recorder.has_optimizer or recorder.runs_to_its_end):
            recorder.notice(
                f"{recorder.step} calls came before the optimizer was made, and each counted as a step"
            )
        recorder.has_optimizer = True
        if type(optimizer) not in self._watched:
            self._watched.add(type(optimizer))
            for name in ("step", "minimize", "_apply_optimize"):  # Fleet's sharding calls only the last
                wrap(type(optimizer), name, untraced(self._step))
        original(optimizer, *args, **kwargs)

    def _step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if "optimizer" in self._inside or self._recorder.is_apart or not paddle.in_dynamic_mode():
            return original(*args, **kwargs)
        with self._outermost("optimizer"):
            result = original(*args, **kwargs)
        with self._recorder.status.own_work():
            self._recorder.end_step()
        return result

    def _run_backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._recorder.is_apart:
            return original(*args, **kwargs)
        recorder = self._recorder
        try:
            with recorder.allowance.running(), recorder.status.doing(RUNNING_BACKWARD):
                result = original(*args, **kwargs)
        except Exception as error:
            with recorder.status.own_work():
                recorder.backward_failed(error)
            raise
        with recorder.status.own_work():
            recorder.collect()
        return result

    def _call_function(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        if "function" in self._inside or recorder.is_apart or not paddle.in_dynamic_mode():
            return original(*args, **kwargs)
        recorder.enter_process()
        self._before_function()
        recorder.counts["function_calls"] += 1
        with self._outermost("function"), recorder.allowance.running(), self._counting_eager_kernels(args[0]):
            result = original(*args, **kwargs)
        if not recorder.has_optimizer:
            with recorder.status.own_work():
                recorder.end_step()
        return result

    @contextlib.contextmanager
    def _counting_eager_kernels(self, function: Any) -> Iterator[None]:
        """Measure what SOT leaves to eager mode, which no compiler sees."""
        before, is_sot = ir.kernels_counted(), isinstance(function, program_translator.SymbolicStaticFunction)
        with ir.counting_kernels(self._recorder.recording and is_sot):
            yield
        self._recorder.counts["eager_ops"] += max(ir.kernels_counted() - before, 0)
