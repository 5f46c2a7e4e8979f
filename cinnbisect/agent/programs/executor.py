"""Capture the programs of static-graph scripts, which call ``paddle.static.Executor`` themselves."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle.base import executor

from ..common.labels import EXECUTOR_PROGRAM, PARAM
from ..pir import ir
from ..pir.graph import GraphBuilder
from ..pir.origins import TracedProgram
from ..pir.patching import required, wrap
from ..pir.taps import Taps
from ..recording.captured import Captured
from ..recording.recorder import OpenCall, Recorder
from ..watch.given import Given
from ..watch.program import WatchedProgram
from ..watch.watcher import Watcher
from .capture import Capture, Labels
from .executor_copies import (
    OPTIMIZER,
    ExecutorLoader,
    gradient_points,
    labelled_outputs,
    new_executor,
    tensors_in,
)
from .handover import Handover
from .switches import Switches


class _ExecutorProgram:
    """A compiled program, and the copies of it that run outside the recorded steps."""

    def __init__(
        self, captured: Captured, place: Any, scope: Any, ends_step: bool, undecomposed: Any
    ) -> None:
        self.captured, self.place, self._scope, self.given = captured, place, scope, Given(captured)
        self.ends_step, self.undecomposed = ends_step, undecomposed
        self.watches = False
        self.result_taps: Taps[str] | None = None  # of the tapped program, which is the script's own

    def tap_results(self, program: Any, on_gradients: bool) -> Taps[str] | None:
        if not self.watches:
            return None
        points = self.given.points(program, "forward") | (gradient_points(program) if on_gradients else {})
        return Taps(program, points, self.place)

    def _copy(self, on_gradients: bool) -> tuple[Any, Taps[str] | None]:
        program = self.captured.compiled["forward"].clone()
        taps = self.tap_results(program, on_gradients)
        return new_executor(program, self.place, self._scope), taps

    @functools.cached_property
    def plain(self) -> tuple[Any, Taps[str] | None]:
        return self._copy(on_gradients=False)

    @functools.cached_property
    def with_gradient_taps(self) -> tuple[Any, Taps[str] | None]:
        return self._copy(on_gradients=True) if self.ends_step else self.plain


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
    def __init__(self, recorder: Recorder, handover: Handover, watcher: Watcher, switches: Switches) -> None:
        self._recorder, self._handover, self._watcher, self._switches = recorder, handover, watcher, switches
        self._building: contextlib.ExitStack | None = None
        self._place: Any = None  # of the Executor that is building
        self._pending: tuple[Capture, Any, Any] | None = None

    def install(self) -> None:
        wrap(required(executor, "_ExecutorCache"), "_get_pir_program_and_executor", self._build)
        wrap(paddle.autograd.ir_backward, "calc_gradient_helper", self._differentiate)
        wrap(executor, "_add_pir_fetch_ops", self._add_fetch_ops)
        wrap(required(executor, "_StandaloneExecutor"), "__init__", self._new_executor)
        wrap(executor._StandaloneExecutor, "run", self._run)

    def _differentiate(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """A static-graph script builds its gradients long before it runs them."""
        if not self._recorder.in_function and not self._recorder.is_apart:
            self._switches.restore()
        return original(*args, **kwargs)

    def _build(self, original: Any, cache: Any, request: Any) -> Any:
        self._switches.restore()
        self._place = request.place
        if request.plan is not None:
            self._recorder.leave_out("an Executor that runs a plan of several jobs was not recorded")
            self._recorder.counts["due_calls"] += 1  # which nothing will cover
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
        self._recorder.enter_process()
        with self._recorder.status.own_work():
            trace = TracedProgram(program, "executor")
        undecomposed = program.clone() if self._recorder.settings.watch == "undecomposed" else None
        if undecomposed is not None:
            trace.take_origins(undecomposed)
        if self._recorder.settings.prim:
            with ir.editing(program):
                paddle.decomposition.decompose(program, [])
        with self._recorder.status.own_work():
            self._pending = Capture(trace, EXECUTOR_PROGRAM, {"forward": program}), program, undecomposed
        self._building.enter_context(self._handover.watching(self._pending[0], self._place))

    def _new_executor(self, original: Any, new: Any, place: Any, plan: Any, scope: Any) -> None:
        if self._pending is not None:
            (capture, program, undecomposed), self._pending = self._pending, None
            names = [op.name() for op in program.global_block().ops]
            ends_step = any(map(OPTIMIZER.match, names))
            training = ends_step or any(name.endswith("_grad") for name in names)
            with self._watcher.compiling(EXECUTOR_PROGRAM, ""):
                is_wanted = self._handover.compile(capture, [program], training)
            if is_wanted:
                with self._recorder.status.own_work():
                    captured = capture.finish(_labels, self._handover.compiles, place)
                    compiled = new.cinnbisect = _ExecutorProgram(
                        captured, place, scope, ends_step, undecomposed
                    )
                    compiled.watches = self._watcher.will_compare(captured)
                    compiled.result_taps = compiled.tap_results(program, on_gradients=True)
        original(new, place, plan, scope)

    def _run(self, original: Any, running: Any, feed_names: list[str], *args: Any, **kwargs: Any) -> Any:
        compiled: _ExecutorProgram | None = getattr(running, "cinnbisect", None)
        if compiled is None:
            return original(running, feed_names, *args, **kwargs)
        recorder, watcher, captured = self._recorder, self._watcher, compiled.captured
        recorder.enter_process()
        recorder.stop_if_done()
        loader = ExecutorLoader(compiled.place, list(feed_names), compiled.undecomposed)
        with recorder.status.own_work():
            program = watcher.known_program(captured) or watcher.add_program(captured, loader, compiled.given)
        with watcher.drawing(program):
            result = self._watch(
                compiled, program, running, lambda chosen: original(chosen, feed_names, *args, **kwargs)
            )
        if compiled.ends_step or not recorder.has_optimizer:
            with recorder.status.own_work(), ir.eager_mode():
                recorder.end_step()
        return result

    def _watch(self, compiled: _ExecutorProgram, program: WatchedProgram, running: Any, run: Any) -> Any:
        recorder, watcher, captured, scope = self._recorder, self._watcher, compiled.captured, running._scope
        read, labels = functools.partial(_read_parameter, scope), list(captured.ops["inputs"])
        with recorder.status.own_work(), ir.eager_mode():
            call = watcher.begin(program, tensors_in(scope, labels) if compiled.watches else None, False)
            writer = recorder.begin(captured, read)
            if writer is not None:
                writer.note(watched=watcher.is_accounted_for(captured, call))
            if recorder.tapping:
                chosen, taps = running, compiled.result_taps
            else:
                chosen, taps = (
                    compiled.with_gradient_taps if call is not None and call.chosen else compiled.plain
                )
        with watcher.running(call, "running the Executor program"):
            result = run(chosen)
        with recorder.status.own_work(), ir.eager_mode():
            recorder.forward_done(OpenCall(captured, scope, writer, chosen is running), read)
            others = taps.read(scope) if taps else {}
            if call is not None:
                call.writer = writer
                call.inputs |= tensors_in(scope, [label for label in labels if label.startswith(PARAM)]) or {}
                watcher.forward_done(call, labelled_outputs(result), others, {})
        return result
