"""Capture the programs that ``to_static`` builds, in AST and SOT mode alike."""

from __future__ import annotations

import copy
import functools
from typing import Any

import paddle
from paddle.jit.dy2static import pir_partial_program

from ..common.frames import path_in_package
from ..common.labels import GRAD, INPUT, OUTPUT, SAVED
from ..pir import ir
from ..pir.graph import GraphBuilder
from ..pir.origins import TracedProgram, source_of
from ..pir.patching import required, wrap
from ..pir.taps import Taps
from ..recording.captured import Captured
from ..recording.recorder import OpenCall, Read, Recorder
from ..recording.writer import CallWriter, HeldCall
from ..watch.call import WatchedCall
from ..watch.execution import Halves, Tensors, Variant, read_all
from ..watch.given import Given
from ..watch.program import WatchedProgram, cloned
from ..watch.watcher import Watcher
from .capture import Capture, Labels, is_empty
from .handover import Handover
from .to_static_copies import (
    LayerLoader,
    Names,
    Returned,
    copy_of_runnable,
    gradient_points,
    input_labels,
    labelled_outputs,
)


def _labels(names: Names, builder: GraphBuilder) -> Labels:
    labels = input_labels(names)
    results = [f"{OUTPUT}{i}" for i in range(len(names["fo"]))]
    inputs = dict(zip(labels, names["fx"] + names["fp"]))
    inputs.update({GRAD + label: name for label, name in zip(results, names["bo_g"])})
    outputs = dict(zip(results, names["fo"]))
    outputs.update({GRAD + label: name for label, name in zip(labels, names["bx_g"] + names["bp_g"])})
    taken = set(outputs.values())
    outputs.update({SAVED + name: name for name in builder.output_names if name not in taken})
    return inputs, outputs


def _name_of(program: Any, training: bool) -> str:
    sources = (source_of(op) for op in program.global_block().ops if op.num_operands())
    source = next(filter(None, sources), None)
    where = f"{path_in_package(source['file'])}:{source['line']}" if source else "program"
    return f"{where} ({'train' if training else 'eval'})"


def _read_parameter(tensors: dict[str, Any], name: str) -> ir.Copy | None:
    return ir.read_eager(tensors[name]) if name in tensors else None


def _is_here(tensor: Any) -> bool:
    return bool(tensor.place._equals(ir.current_place()))


class _StaticProgram:
    """A compiled program, and the copies of it that the script's calls run.

    The tapped one is Paddle's own. Outside the recorded steps, a call runs a copy with no taps but those that
    the watch needs: on the ops that are given to the reference and, if the call is watched, on its gradients.
    """

    def __init__(self, runnable: Any, captured: Captured, watches: bool) -> None:
        self.captured, self.names = captured, copy.deepcopy(runnable.program_name_attr)
        self.labels, self.given, self._watches = input_labels(self.names), Given(captured), watches
        self.template = copy_of_runnable(runnable, captured.compiled)
        graph = captured.kernels or captured.ops
        labelled = {**graph["inputs"], **graph["outputs"]}.items()
        self.gradients = {label: value for label, value in labelled if label.startswith(GRAD)}
        # The recording's taps usually copy every gradient already. A second copy is as large as the model.
        copied = set(captured.taps["backward"].keys) if "backward" in captured.taps else set()
        halves = {half: getattr(runnable, f"{half}_program") for half in captured.compiled}
        self.tapped = self._with_taps(Variant(runnable, halves), not set(self.gradients.values()) <= copied)

    def _with_taps(self, variant: Variant, on_gradients: bool) -> Variant:
        for half, program in variant.halves.items() if self._watches else ():
            points = self.given.points(program, half)
            if half == "backward" and on_gradients:
                points |= gradient_points(program, self.names)
            if points:
                variant.result_taps.append((half, Taps(program, points, ir.current_place())))
        return variant

    def _copy(self, halves: Halves) -> Variant:
        halves = cloned(halves)
        return Variant(copy_of_runnable(self.template, halves), halves)

    @functools.cached_property
    def plain(self) -> Variant:
        return self._with_taps(self._copy(self.captured.compiled), on_gradients=False)

    @functools.cached_property
    def with_gradient_taps(self) -> Variant:
        if "backward" not in self.captured.compiled:
            return self.plain
        return self._with_taps(self._copy(self.captured.compiled), on_gradients=True)

    @functools.cached_property
    def uncompiled(self) -> Variant:
        return self._copy(self.captured.uncompiled)


class Dy2Static:
    def __init__(self, recorder: Recorder, handover: Handover, watcher: Watcher) -> None:
        self._recorder, self._handover, self._watcher = recorder, handover, watcher
        self._building: list[tuple[TracedProgram, str, bool] | None] = []

    def install(self) -> None:
        layer = required(pir_partial_program, "PartialProgramLayer")
        wrap(layer, "_create_program", self._create_program)
        wrap(required(pir_partial_program, "RunnableProgram"), "apply_pir_program_pass", self._apply_pass)
        wrap(layer, "_get_scope", _get_scope)
        for name in ("__call__", "sot_call"):
            wrap(layer, name, functools.partial(self._call, name == "sot_call"))
        for name in ("restore", "quick_restore"):
            wrap(required(pir_partial_program, "NestSequence"), name, _restore)
        _allow_variants(layer)

    def _create_program(self, original: Any, layer: Any, is_infer_mode: bool = False) -> Any:
        traced, training, trace = layer._origin_main_program, not is_infer_mode, None
        if not hasattr(layer, "cinnbisect_unhooked"):
            with self._recorder.status.own_work():
                trace = TracedProgram(traced, "train" if training else "eval")
        self._building.append((trace, _name_of(traced, training), training) if trace else None)
        try:
            return original(layer, is_infer_mode)
        finally:
            self._building.pop()
            if trace is not None:
                trace.take_origins(traced)

    def _apply_pass(self, original: Any, runnable: Any, pass_fn: Any) -> None:
        building = self._building[-1] if self._building else None
        if building is None:
            original(runnable, pass_fn)
            return
        (trace, name, training), captured = building, []

        def compile_and_tap(forward: Any, backward: Any, names: Names) -> tuple[Any, Any]:
            with self._recorder.status.own_work():
                capture = Capture(trace, name, {"forward": forward, "backward": backward})
            with self._watcher.compiling(name, trace.key):
                with self._handover.watching(capture):
                    forward, backward = pass_fn(forward, backward, names)
                halves = [forward, backward] if training and not is_empty(backward) else [forward]
                is_wanted = self._handover.compile(capture, halves, training=len(halves) > 1)
            if is_wanted:
                with self._recorder.status.own_work():
                    labels = functools.partial(_labels, names)
                    captured.append(
                        capture.finish(
                            labels, self._handover.compiles, ir.current_place(), self._watcher.covers_reuse
                        )
                    )
            return forward, backward

        original(runnable, compile_and_tap)
        for found in captured:
            with self._recorder.status.own_work():
                runnable.cinnbisect = _StaticProgram(runnable, found, self._watcher.will_compare(found))

    def _call(self, in_sot: bool, original: Any, layer: Any, inputs: Any) -> Any:
        recorder, layer.cinnbisect_variant = self._recorder, None
        compiled: _StaticProgram | None = getattr(layer.program, "cinnbisect", None)
        if compiled is None:
            return original(layer, inputs)
        if recorder.is_apart:  # the check against eager mode wants to know what `to_static` alone gives
            return _run(original, layer, compiled.uncompiled, inputs)[0]
        recorder.enter_process()
        with recorder.status.own_work():
            recorder.collect()
            program = self._watcher.known_program(compiled.captured) or self._watcher.add_program(
                compiled.captured, LayerLoader(compiled.template, layer, original), compiled.given
            )
        # Paddle runs on a copy of an array, or of a tensor on another device. It is that copy that it writes.
        given = list(inputs) if in_sot else layer._prepare_inputs(inputs)
        with self._watcher.drawing(program):
            return self._watch(
                compiled, program, functools.partial(_run, original, layer), layer, given, in_sot
            )

    def _watch(
        self,
        compiled: _StaticProgram,
        program: WatchedProgram,
        run: Any,
        layer: Any,
        given: list[Any],
        in_sot: bool,
    ) -> Any:
        recorder, watcher, names = self._recorder, self._watcher, compiled.names
        complete = len(given) == len(names["fx"])
        by_name = dict(zip(names["fp"], layer._params)) | dict(zip(names["fx"], given if complete else ()))
        if in_sot:  # the program itself copies a tensor from another device, so no write shows in that tensor
            by_name = {name: t for name, t in by_name.items() if name in names["fp"] or _is_here(t)}
        read = functools.partial(_read_parameter, by_name)
        with recorder.status.own_work():
            tensors = dict(zip(compiled.labels, [*given, *layer._params])) if complete else None
            large = watcher.judges_in_memory(program, tensors)
            call = watcher.begin(program, tensors, paddle.is_grad_enabled(), large)
            writer = self._begin_recording(compiled, call, large, read)
            if isinstance(writer, HeldCall) and call is None:
                _keep_arguments(writer, compiled.captured, tensors or {})
                recorder.end_early()
            variant = self._variant(compiled, call, large)
        with watcher.running(call, f"running {compiled.captured.name}"), ir.counting_kernels(False):
            result, outputs, scope = run(variant, given)
        with recorder.status.own_work():
            opened = OpenCall(compiled.captured, scope, writer, variant is compiled.tapped)
            if any(half == "backward" for half, _ in variant.result_taps) or (
                opened.tapped and call is not None
            ):
                opened.after_backward = functools.partial(
                    self._after_backward, compiled, call, variant, scope
                )
            as_written = recorder.forward_done(opened, read)
            others = variant.read_results("forward", scope, keep=call is not None)
            if call is not None:
                call.writer = writer
                watcher.forward_done(call, outputs, others, as_written)
        return result

    def _begin_recording(
        self, compiled: _StaticProgram, call: WatchedCall | None, large: bool, read: Read
    ) -> CallWriter | None:
        if large and self._handover.compiles and call is None:  # a symptom has been found and recorded
            self._recorder.skip()
            return None
        writer = self._recorder.begin(compiled.captured, read, held=large)
        if writer is not None:
            writer.note(watched=self._watcher.is_accounted_for(compiled.captured, call))
        return writer

    def _variant(self, compiled: _StaticProgram, call: WatchedCall | None, large: bool) -> Variant:
        # Of a large program the base run keeps no inner values: the compiled run works them out itself.
        if self._recorder.tapping and not (large and call is None):
            return compiled.tapped
        return compiled.with_gradient_taps if call is not None and call.chosen else compiled.plain

    def _after_backward(
        self,
        compiled: _StaticProgram,
        call: WatchedCall | None,
        variant: Variant,
        scope: Any,
        copies: dict[int, ir.Copy],
    ) -> None:
        results = {label: copies[value] for label, value in compiled.gradients.items() if value in copies}
        results |= variant.read_results("backward", scope, keep=call is not None)
        if call is not None:
            if call.inner is not None:
                copies.clear()  # the call's writer holds them, and will move them out of memory
            self._watcher.backward_done(call, results)


def _run(original: Any, layer: Any, variant: Variant, inputs: Any) -> tuple[Any, Tensors, Any]:
    """Make the script's call with a copy of its program. Return the result, the outputs and the scope."""
    layer.cinnbisect_variant = variant.handle
    layer.cinnbisect_returned = layer._outputs.cinnbisect_returned = returned = Returned()
    try:
        return original(layer, inputs), labelled_outputs(returned.outputs), returned.scope
    finally:
        layer.cinnbisect_variant = returned.outputs = None


def _keep_arguments(writer: HeldCall, captured: Captured, tensors: Tensors) -> None:
    values = captured.ops["inputs"]
    wanted = {label: t for label, t in tensors.items() if label in values and label.startswith(INPUT)}
    writer.held.update({values[label]: found for label, found in read_all(wanted).items()})
    writer.keep(writer.held)
    writer.held.clear()


def _allow_variants(layer_type: Any) -> None:
    """Let a layer run a copy of its program. Paddle keeps one executor for each program id."""
    own, own_id = required(layer_type, "program").fget, required(layer_type, "program_id").fget

    def program(layer: Any) -> Any:
        return getattr(layer, "cinnbisect_variant", None) or own(layer)

    layer_type.program = property(program)
    layer_type.program_id = property(
        lambda layer: own_id(layer) ^ getattr(program(layer), "cinnbisect_serial", 0)
    )


def _get_scope(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Give each call in flight a root scope of its own, in which its taps collect."""
    if getattr(layer, "cinnbisect_variant", None) is None:
        return original(layer, *args, **kwargs)
    key = layer.program_id, repr((args, kwargs))  # Paddle's cache key, whose form varies by release
    pool = layer.__dict__.setdefault("cinnbisect_scopes", {}).setdefault(key, [])
    scope = next((scope for _, scope in pool if scope._can_reused), None)
    if scope is None:
        root = ir.core.Scope()
        scope = root.new_scope()
        pool.append((root, scope))
    layer.cinnbisect_returned.scope = scope
    layer.cinnbisect_returned.prepare(scope)
    return scope


def _restore(original: Any, nest: Any, outputs: list[Any]) -> Any:
    if (returned := nest.__dict__.pop("cinnbisect_returned", None)) is not None:
        returned.outputs = list(outputs)
    return original(nest, outputs)
