"""Capture the programs of static-graph scripts, which call ``paddle.static.Executor`` themselves."""

from __future__ import annotations

import contextlib
import functools
import re
from dataclasses import dataclass
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle.base import executor

from ..pir import ir
from ..pir.graph import GraphBuilder
from ..pir.origins import Trace
from ..pir.patching import required, wrap
from ..recording.captured import Captured
from ..recording.recorder import OpenCall, Recorder
from .capture import Capture, Labels
from .handover import Handover

_OPTIMIZER = re.compile(
    r"pd_op\.(merged_)?(sgd|momentum|adam\w*|adagrad|adadelta|rmsprop|lamb|[nr]adam|asgd|rprop)_$"
)


@dataclass
class _Variants:
    captured: Captured
    untapped: Any  # an executor, or None where every step is tapped
    ends_step: bool


def _labels(builder: GraphBuilder) -> Labels:
    inputs = {
        f"{'param' if name in builder.parameters else 'input'}:{name}": name for name in builder.input_names
    }
    return inputs, {f"output:{i}": name for i, name in enumerate(builder.output_names)}


def _read_parameter(scope: Any, name: str) -> tuple[NDArray[Any], str] | None:
    variable = scope.find_var(name)
    return None if variable is None else ir.read_tensor(variable.get_tensor())


def _is_the_scripts_work(program: Any) -> bool:
    """Leave alone what initializes, loads or saves parameters: it reads no data, and computes no result."""
    names = {op.name() for op in program.global_block().ops}
    saves = any(name.startswith(("pd_op.save", "pd_op.load")) for name in names)
    computes = "pd_op.fetch" in names and bool(names - {"pd_op.fetch", "builtin.parameter"})
    return (
        (computes or bool(names & {"pd_op.data", "pd_op.feed"}))
        and "builtin.set_parameter" not in names
        and not saves
    )


class StaticExecutor:
    def __init__(self, recorder: Recorder, handover: Handover) -> None:
        self._recorder, self._handover = recorder, handover
        self._building: contextlib.ExitStack | None = None
        self._pending: tuple[Capture, Any] | None = None

    def install(self) -> None:
        wrap(required(executor, "_ExecutorCache"), "_get_pir_program_and_executor", self._build)
        wrap(executor, "_add_pir_fetch_ops", self._add_fetch_ops)
        wrap(required(executor, "_StandaloneExecutor"), "__init__", self._new_executor)
        wrap(executor._StandaloneExecutor, "run", self._run)

    def _build(self, original: Any, cache: Any, request: Any) -> Any:
        if request.plan is not None:
            self._recorder.leave_out("an Executor that runs a plan of several jobs was not recorded")
        with contextlib.ExitStack() as self._building:
            try:
                return original(cache, request)
            finally:
                self._building = self._pending = None

    def _add_fetch_ops(self, original: Any, program: Any, *args: Any, **kwargs: Any) -> None:
        """The Executor has just cloned the script's program, and CINN's turn is next."""
        original(program, *args, **kwargs)
        if self._building is None or not _is_the_scripts_work(program):
            return
        self._recorder.status.reach_compiler()
        with self._recorder.status.own_work():
            trace = Trace(program, "executor")
        if self._recorder.settings.prim:
            with ir.editing(program):
                paddle.decomposition.decompose(program, [])
        with self._recorder.status.own_work():
            self._pending = Capture(trace, "Executor program", {"forward": program}), program
        self._building.enter_context(self._handover.watching(self._pending[0]))

    def _new_executor(self, original: Any, new: Any, place: Any, plan: Any, scope: Any) -> None:
        if self._pending is not None:
            (capture, program), self._pending = self._pending, None
            names = [op.name() for op in program.global_block().ops]
            ends_step = any(map(_OPTIMIZER.match, names))
            training = ends_step or any(name.endswith("_grad") for name in names)
            if self._handover.compile(capture, [program], training):
                untapped = None
                if not self._recorder.always_tapping:
                    twin = ir.core.Plan([ir.core.Job("default")], {"default": program.clone()})
                    untapped = type(new)(place, twin, scope)
                with self._recorder.status.own_work():
                    captured = capture.finish(_labels, self._handover.compiles, place)
                new.cinnbisect = _Variants(captured, untapped, ends_step)
        original(new, place, plan, scope)

    def _run(self, original: Any, running: Any, *args: Any, **kwargs: Any) -> Any:
        variants: _Variants | None = getattr(running, "cinnbisect", None)
        if variants is None:
            return original(running, *args, **kwargs)
        recorder = self._recorder
        recorder.stop_if_done()
        if recorder.tapping or variants.untapped is None:
            read = functools.partial(_read_parameter, running._scope)
            with recorder.status.own_work():
                writer = recorder.begin(variants.captured, read)
            with recorder.status.doing("running the Executor program"):
                result = original(running, *args, **kwargs)
            with recorder.status.own_work():
                recorder.forward_done(OpenCall(variants.captured, running._scope, writer), read)
        else:
            result = original(variants.untapped, *args, **kwargs)
        if variants.ends_step or not recorder.has_optimizer:
            with recorder.status.own_work():
                recorder.end_step()
        return result
