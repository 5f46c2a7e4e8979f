"""Record each call of a ``to_static`` function as a whole, so that eager and static can be compared.

Both runs record a call's inputs and results, gradients included. The eager run, in which ``to_static``
does nothing, also records the tensors that each statement makes. The static run needs no such thing,
since the values of its programs are recorded anyway.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from typing import Any

import paddle
from paddle.jit.dy2static import program_translator

from ..common.eager_format import FUNCTION_KEY, PARTLY_EAGER, SNAPSHOT_FILE, stamp_of
from ..common.labels import INPUT, PARAM, STATE
from ..common.sealed import write_sealed
from ..pir import ir
from ..pir.patching import wrap
from ..recording.recorder import Recorder
from ..recording.writer import Json
from . import snapshot
from .graph import FunctionGraph
from .lines import LineTracer, call_site, tracing
from .reachable import Reachable, copy_of, generator_state, leaves
from .speller import Mentions
from .static_functions import hide_wrappers, name_of, notice_inspection, wrap_calls
from .watch import EagerWatch


def _is_trained(tensor: Any) -> bool:
    return isinstance(tensor, paddle.base.framework.EagerParamBase) and not tensor.stop_gradient


class _FunctionCall:
    """Records one call: its inputs when constructed, and its results in ``finish``."""

    def __init__(self, function: Any, arguments: Any, recorder: Recorder) -> None:
        self._function, self._arguments, self._place = function, arguments, {"source": call_site()}
        self._traced = recorder.settings.eager
        reachable = Reachable(function, arguments)
        self._given = {label: t for label, t in reachable.tensors.items() if label.startswith(INPUT)}
        self.graph = FunctionGraph(recorder.status.own_work)
        self.tracer = LineTracer(self.graph, reachable.layers, self._place, recorder.status.own_work)
        if self._traced:
            self.graph.on_inner_gradient = self.tracer.add_read
        self.graph.add_input("generator", generator_state())
        self.snapshot: Json = {}
        self._input_values: dict[int, int] = {}  # by id(tensor)
        self._other_data: dict[str, ir.Copy] = {}  # what only the snapshot needs, such as NumPy arrays
        for label, tensor in reachable.tensors.items():
            copy = copy_of(tensor)
            if copy is not None:
                value = self._input_values[id(tensor)] = self.graph.add_input(label, copy)
                self.graph.hook_gradient(value, tensor)
                self.tracer.remember(tensor, value)

    def _made_by(self, thing: Any, name: str) -> tuple[list[int], Json]:
        """Return the value that a result or a state is, and the place of the line that made it."""
        values = self.tracer.values_of(thing, name) if self._traced else []
        makers = (node for node in reversed(self.graph.nodes) if node["outputs"] == values)
        maker = next(makers, self._place) if values else self._place
        return values, {key: maker[key] for key in ("source", "attrs", "layer") if key in maker}

    def take_snapshot(self, function: Any, mentions: Mentions) -> None:
        """Keep the call as Python, for `reduce`. Most of its tensors are among the inputs already."""
        args, kwargs = self._arguments
        self.snapshot, data = snapshot.of_static_call(function, args, kwargs, mentions)
        self.snapshot["data"] = values = {}
        for name, thing in data.items():
            if id(thing) in self._input_values:
                values[name] = self._input_values[id(thing)]
            elif (copy := snapshot.copy_of_data(thing)) is not None:
                self._other_data[name] = copy

    def finish(self, result: Any, partly_eager: bool) -> None:
        graph = self.graph
        graph.on_inner_gradient = None
        for number, leaf in enumerate(leaf for leaf in leaves(result) if leaf is not None):
            graph.add_result(number, leaf, *self._made_by(leaf, "result"))
        for label, tensor in (Reachable(self._function, self._arguments).tensors | self._given).items():
            copy = copy_of(tensor) if label in graph.inputs and not _is_trained(tensor) else None
            if copy is not None:
                name = f"new state of {label.removeprefix(PARAM).replace(':', ' ')}"
                graph.add_node(name, copy, *self._state_made_by(label, tensor, name), STATE + label)
        remark = {"attrs": PARTLY_EAGER} if partly_eager else {}
        graph.add_node("new state of the generator", generator_state(), (), remark, STATE + "generator")
        graph.add_gradients()
        for name, copy in self._other_data.items():  # these come last, so that they get no gradient nodes
            self.snapshot["data"][name] = graph.add_input(f"snapshot:{name}", copy)

    def _state_made_by(self, label: str, tensor: Any, name: str) -> tuple[list[int], Json]:
        """Like ``_made_by``, for the new contents of an argument or a buffer.

        Batch norm updates its running statistics without raising their ``inplace_version``, so no
        statement is seen to write them. The last statement that read the tensor is then taken to be the
        writer.
        """
        values, place = self._made_by(tensor, name)
        if values == [self.graph.inputs[label]]:
            readers = (node for node in reversed(self.graph.nodes) if values[0] in node["inputs"])
            reader = next(readers, place)
            # The new contents come from all that the statement read, so an error there may be the cause.
            values = reader.get("inputs", values)
            place = {key: reader[key] for key in ("source", "attrs", "layer") if key in reader}
        return values, place


class FunctionRecorder:
    """Wraps the call of every ``to_static`` function, and records the outermost calls."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._eager = recorder, recorder.settings.eager
        self._inside = False
        self._mentions = Mentions()
        self._turns: Counter[tuple[int, str]] = Counter()  # the calls that returned, by step and function
        self._programs: dict[str, int] = {}  # by content
        self._awaiting_backward: list[FunctionGraph] = []

    def install(self) -> None:
        wrap_calls(self._perform_call)
        for name in ("run_backward", "run_partial_grad"):
            wrap(ir.core.eager, name, self._run_backward)
        if self._eager:
            wrap(paddle.static.Executor, "run", self._run_executor)

    def _perform_call(self, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        is_eager = self._eager and recorder.step >= recorder.settings.eager_from
        perform = type(function)._call_dygraph_function if is_eager else original
        if self._inside or recorder.is_apart:
            return perform(function, *args, **kwargs)
        self._inside, moment = True, (recorder.step, name_of(function))
        try:
            if self._is_wanted(self._turns[moment]):
                result = self._record(perform, function, args, kwargs)
            else:
                result = perform(function, *args, **kwargs)
        finally:
            self._inside = False
        self._turns[moment] += recorder.recording
        return result

    def _is_wanted(self, turn: int) -> bool:
        """The calls of two runs are paired by their order, so none before a wanted one is left out."""
        recorder = self._recorder
        asked = [wanted for step, wanted in recorder.settings.focus if step == recorder.step]
        is_early = turn <= max([recorder.calls_per_step - 1, *asked])
        return recorder.recording and is_early and os.getpid() == recorder.status.pid

    def _record(self, perform: Any, function: Any, args: Any, kwargs: Any) -> Any:
        recorder = self._recorder
        with recorder.status.own_work():
            call = _FunctionCall(function.dygraph_function, (args, kwargs), recorder)
            if self._eager:
                call.take_snapshot(function, self._mentions)
        unrecorded = ir.kernels_counted(), recorder.counts["skipped_calls"]
        try:
            if self._eager:
                with tracing(call.tracer.on_call):
                    result = perform(function, *args, **kwargs)
            else:
                result = perform(function, *args, **kwargs)
        except BaseException:
            call.graph.close()
            raise
        with recorder.status.own_work():
            whole = unrecorded == (ir.kernels_counted(), recorder.counts["skipped_calls"])
            call.finish(result, not (whole or isinstance(function, program_translator.ASTStaticFunction)))
            self._write(name_of(function), call.graph, call.snapshot)
        return result

    def _write(self, name: str, graph: FunctionGraph, taken: Json) -> None:
        writer = self._recorder.writer
        program = {"key": FUNCTION_KEY + name, "name": name, "ops": graph.as_json()}
        content = json.dumps(program)
        if content not in self._programs:
            self._programs[content] = writer.add_program(program)
        call = writer.start_call(self._programs[content], self._recorder.step)
        if taken:
            path = writer.directory / SNAPSHOT_FILE.format(call.number)
            write_sealed(path, taken | {"stamp": stamp_of(writer.directory)})
        graph.write(call)
        self._awaiting_backward.append(graph)

    def _run_backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Finish the calls that a backward pass went through. Only a call's first pass is recorded."""
        result = original(*args, **kwargs)
        with self._recorder.status.own_work():
            for graph in [graph for graph in self._awaiting_backward if graph.saw_backward]:
                self._awaiting_backward.remove(graph)
                graph.close()
        return result

    def _run_executor(self, original: Any, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """Count the steps of a script that uses ``paddle.static.Executor``.

        It has no eager form to record, but counting lets the run stop after the steps that were asked
        for.
        """
        recorder = self._recorder
        if paddle.in_dynamic_mode() or not kwargs.get("feed", args[1] if len(args) > 1 else None):
            return original(executor, *args, **kwargs)
        recorder.leave_out(
            "a program run by paddle.static.Executor has no eager form, so it was not recorded"
        )
        recorder.stop_if_done()
        result = original(executor, *args, **kwargs)
        with recorder.status.own_work():
            recorder.end_step()
        return result


def install(recorder: Recorder) -> None:
    settings = recorder.settings
    if settings.eager or settings.base == "eager":
        FunctionRecorder(recorder).install()
    if settings.eager:
        hide_wrappers()
        return
    notice_inspection(recorder.status.reach_compiler)
    if settings.eager_watch:
        EagerWatch(recorder).install()
