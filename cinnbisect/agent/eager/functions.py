"""Record each call of a ``to_static`` function as a whole, so that eager and static can be compared.

Both runs record a call's inputs and results, gradients included. The eager run, in which ``to_static``
does nothing, also records the tensors that each statement makes. The static run needs no such thing,
since the values of its programs are recorded anyway.
"""

from __future__ import annotations

import inspect
import json
import os
import sys
from collections import Counter
from types import FrameType
from typing import Any

import paddle
from paddle.jit.dy2static import program_translator

from ..common.eager_format import FUNCTION_KEY, PARTLY_EAGER, SNAPSHOT_FILE, stamp_of
from ..common.frames import is_the_users
from ..common.sealed import write_sealed
from ..pir import ir
from ..pir.patching import required, wrap
from ..recording.recorder import Recorder
from ..recording.writer import Json
from . import snapshot
from .graph import FunctionGraph
from .lines import LineTracer, place_at
from .reachable import Reachable, copy_of, generator_state, leaves, tensors_in
from .speller import Mentions


def _call_site() -> Json:
    frame: FrameType | None = sys._getframe()
    while frame is not None and not is_the_users(frame.f_code.co_filename):
        frame = frame.f_back
    return {} if frame is None else place_at(frame.f_code.co_filename, frame.f_lineno, frame.f_lineno)


def _is_trained(tensor: Any) -> bool:
    return isinstance(tensor, paddle.base.framework.EagerParamBase) and not tensor.stop_gradient


class _FunctionCall:
    """Records one call: its inputs when constructed, and its results in ``finish``."""

    def __init__(self, function: Any, arguments: Any, recorder: Recorder) -> None:
        self._function, self._arguments, self._place = function, arguments, _call_site()
        self._traced = recorder.settings.eager
        reachable = Reachable(function, arguments)
        self._given = {f"input:{number}": tensor for number, tensor in enumerate(tensors_in(arguments))}
        self.graph = FunctionGraph(recorder.status.own_work)
        self.tracer = LineTracer(self.graph, reachable.layers, self._place, recorder.status.own_work)
        self.graph.add_input("generator", generator_state())
        self.snapshot: Json = {}
        self._input_values: dict[int, int] = {}  # by id(tensor)
        self._other_data: dict[str, ir.Copy] = {}  # what only the snapshot needs, such as NumPy arrays
        for label, tensor in self._labelled(reachable).items():
            copy = copy_of(tensor)
            if copy is not None:
                value = self._input_values[id(tensor)] = self.graph.add_input(label, copy)
                self.graph.hook_gradient(value, tensor)
                self.tracer.remember(tensor, value)

    def _labelled(self, reachable: Reachable) -> dict[str, Any]:
        return self._given | {f"param:{path}": tensor for path, tensor in reachable.tensors.items()}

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
        for number, leaf in enumerate(leaf for leaf in leaves(result) if leaf is not None):
            graph.add_result(number, leaf, *self._made_by(leaf, "result"))
        for label, tensor in self._labelled(Reachable(self._function, self._arguments)).items():
            copy = copy_of(tensor) if label in graph.inputs and not _is_trained(tensor) else None
            if copy is not None:
                name = f"new state of {label.removeprefix('param:').replace(':', ' ')}"
                graph.add_node(name, copy, *self._state_made_by(label, tensor, name), f"state:{label}")
        remark = {"attrs": PARTLY_EAGER} if partly_eager else {}
        graph.add_node("new state of the generator", generator_state(), (), remark, "state:generator")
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
        self._calls: Counter[tuple[int, Any]] = Counter()  # by step and function
        self._programs: dict[str, int] = {}  # by content
        self._awaiting_backward: list[FunctionGraph] = []

    def install(self) -> None:
        for name in ("ASTStaticFunction", "SymbolicStaticFunction"):
            wrap(required(program_translator, name), "_perform_call", self._perform_call)
        for name in ("run_backward", "run_partial_grad"):
            wrap(ir.core.eager, name, self._run_backward)
        if self._eager:
            wrap(paddle.static.Executor, "run", self._run_executor)

    def _perform_call(self, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        perform = type(function)._call_dygraph_function if self._eager else original
        if self._inside:
            return perform(function, *args, **kwargs)
        self._inside = True
        try:
            if self._is_wanted(function):
                return self._record(perform, function, args, kwargs)
            return perform(function, *args, **kwargs)
        finally:
            self._inside = False

    def _is_wanted(self, function: Any) -> bool:
        recorder = self._recorder
        if not recorder.recording or os.getpid() != recorder.status.pid:
            return False
        self._calls[recorder.step, function] += 1
        wanted = self._calls[recorder.step, function] <= recorder.calls_per_step
        if self._eager and not wanted:  # in the static run, the programs' recorder counts them
            recorder.counts["skipped_calls"] += 1
        return wanted

    def _record(self, perform: Any, function: Any, args: Any, kwargs: Any) -> Any:
        recorder = self._recorder
        with recorder.status.own_work():
            call = _FunctionCall(function.dygraph_function, (args, kwargs), recorder)
            if self._eager:
                call.take_snapshot(function, self._mentions)
        unrecorded = ir.kernels_counted(), recorder.counts["skipped_calls"]
        try:
            if self._eager:
                with call.tracer.tracing():
                    result = perform(function, *args, **kwargs)
            else:
                result = perform(function, *args, **kwargs)
        except BaseException:
            call.graph.close()
            raise
        with recorder.status.own_work():
            whole = unrecorded == (ir.kernels_counted(), recorder.counts["skipped_calls"])
            call.finish(result, not (whole or isinstance(function, program_translator.ASTStaticFunction)))
            self._write(function.dygraph_function, call.graph, call.snapshot)
        return result

    def _write(self, function: Any, graph: FunctionGraph, taken: Json) -> None:
        writer, plain = self._recorder.writer, inspect.unwrap(function)
        name = getattr(plain, "__qualname__", type(plain).__name__)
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
        """Finish the calls that a backward pass went through. Only the first such pass is recorded for a
        call.
        """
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
