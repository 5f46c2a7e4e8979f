"""Capture the programs that ``to_static`` builds, in AST and SOT mode alike."""

from __future__ import annotations

import copy
import functools
import os
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle.jit.dy2static import pir_partial_program

from ..pir import ir
from ..pir.graph import GraphBuilder
from ..pir.origins import Trace, source_of
from ..pir.patching import required, wrap
from ..recording.captured import Captured
from ..recording.recorder import OpenCall, Recorder
from .capture import Capture, Labels, is_empty
from .handover import Handover


def _labels(names: dict[str, list[str]], builder: GraphBuilder) -> Labels:
    """Name inputs and outputs by their place in the function, because Paddle's names vary by run."""
    given = [f"input:{i}" for i in range(len(names["fx"]))]
    parameters = [f"param:{name}" for name in names["fp"]]
    results = [f"output:{i}" for i in range(len(names["fo"]))]
    inputs = dict(zip(given + parameters, names["fx"] + names["fp"]))
    inputs.update({f"grad:{label}": name for label, name in zip(results, names["bo_g"])})
    outputs = dict(zip(results, names["fo"]))
    outputs.update({f"grad:{label}": name for label, name in zip(given, names["bx_g"])})
    outputs.update({f"grad:{label}": name for label, name in zip(parameters, names["bp_g"])})
    taken = set(outputs.values())
    outputs.update({f"saved:{name}": name for name in builder.output_names if name not in taken})
    return inputs, outputs


def _name_of(program: Any, training: bool) -> str:
    sources = (source_of(op) for op in program.global_block().ops if op.num_operands())
    source = next(filter(None, sources), None)
    where = f"{os.path.basename(source['file'])}:{source['line']}" if source else "program"
    return f"{where} ({'train' if training else 'eval'})"


def _read_parameter(tensors: dict[str, Any], name: str) -> tuple[NDArray[Any], str] | None:
    tensor = tensors.get(name)
    if tensor is None or not tensor._is_initialized():
        return None
    if tensor.is_dense() and tensor.is_contiguous():
        return ir.read_tensor(tensor.get_tensor())  # no copy
    return tensor.numpy(), ir.dtype_name(tensor.dtype)


class Dy2Static:
    def __init__(self, recorder: Recorder, handover: Handover) -> None:
        self._recorder, self._handover = recorder, handover
        self._building: list[tuple[Trace, str, bool]] = []
        self._scope: Any = None  # of the call that is running

    def install(self) -> None:
        layer = required(pir_partial_program, "PartialProgramLayer")
        wrap(layer, "_create_program", self._create_program)
        wrap(required(pir_partial_program, "RunnableProgram"), "apply_pir_program_pass", self._apply_pass)
        wrap(layer, "_get_scope", self._get_scope)
        wrap(layer, "__call__", self._call)
        wrap(layer, "sot_call", self._call)
        self._add_untapped_variant(layer)

    def _create_program(self, original: Any, layer: Any, is_infer_mode: bool = False) -> Any:
        traced, training = layer._origin_main_program, not is_infer_mode
        with self._recorder.status.own_work():
            trace = Trace(traced, "train" if training else "eval")
            self._building.append((trace, _name_of(traced, training), training))
        try:
            return original(layer, is_infer_mode)
        finally:
            self._building.pop()
            trace.take_origins(traced)

    def _apply_pass(self, original: Any, runnable: Any, pass_fn: Any) -> None:
        if not self._building:
            original(runnable, pass_fn)
            return
        trace, name, training = self._building[-1]

        def compile_and_tap(forward: Any, backward: Any, names: dict[str, list[str]]) -> tuple[Any, Any]:
            with self._recorder.status.own_work():
                capture = Capture(trace, name, {"forward": forward, "backward": backward})
            with self._handover.watching(capture):
                forward, backward = pass_fn(forward, backward, names)
            halves = [forward, backward] if training and not is_empty(backward) else [forward]
            if self._handover.compile(capture, halves, training=len(halves) > 1):
                with self._recorder.status.own_work():
                    if not self._recorder.always_tapping:
                        runnable.cinnbisect_untapped = _untapped(runnable, forward, backward)
                    labels = functools.partial(_labels, names)
                    runnable.cinnbisect = capture.finish(labels, self._handover.compiles, ir.current_place())
                    runnable.cinnbisect_names = list(names["fp"]), list(names["fx"])
            return forward, backward

        original(runnable, compile_and_tap)

    def _add_untapped_variant(self, layer_type: Any) -> None:
        """Between recorded steps a layer runs a copy without taps, under an executor of its own."""
        tapped, tapped_id = required(layer_type, "program").fget, required(layer_type, "program_id").fget

        def program(layer: Any) -> Any:
            runnable = tapped(layer)
            return runnable if self._recorder.tapping else getattr(runnable, "cinnbisect_untapped", runnable)

        layer_type.program = property(program)
        layer_type.program_id = property(
            lambda layer: tapped_id(layer) ^ (program(layer) is not tapped(layer))
        )

    def _call(self, original: Any, layer: Any, inputs: Any) -> Any:
        recorder = self._recorder
        runnable = layer.program
        captured: Captured | None = getattr(runnable, "cinnbisect", None)
        if captured is None or os.getpid() != recorder.status.pid:
            return original(layer, inputs)
        parameter_names, input_names = runnable.cinnbisect_names
        tensors = dict(zip(parameter_names, layer._params))
        given = [item for item in paddle.utils.flatten(inputs) if isinstance(item, ir.core.eager.Tensor)]
        tensors.update(zip(input_names, given) if len(given) == len(input_names) else ())
        read = functools.partial(_read_parameter, tensors)
        with recorder.status.own_work():
            recorder.collect()
            writer = recorder.begin(captured, read)
        with recorder.status.doing(f"running {captured.name}"), ir.counting_kernels(False):
            result = original(layer, inputs)
        with recorder.status.own_work():
            recorder.forward_done(OpenCall(captured, self._scope, writer), read)
        return result

    def _get_scope(self, original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        """Give each call in flight a root scope of its own, in which its taps collect."""
        if not hasattr(layer.program, "cinnbisect"):
            return original(layer, *args, **kwargs)
        key = repr((args, kwargs))  # Paddle's cache key, whose form varies by release
        pool = layer.__dict__.setdefault("cinnbisect_scopes", {}).setdefault(key, [])
        self._scope = next((scope for _, scope in pool if scope._can_reused), None)
        if self._scope is None:
            root = ir.core.Scope()
            self._scope = root.new_scope()
            pool.append((root, self._scope))
        return self._scope


def _untapped(runnable: Any, forward: Any, backward: Any) -> Any:
    twin = copy.copy(runnable)
    twin.forward_program, twin.backward_program = forward.clone(), backward.clone()
    twin.program_name_attr = copy.deepcopy(runnable.program_name_attr)
    return twin
