"""A compiled program, with what it takes to run it and its uncompiled form apart from the script."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from ..common import agreement
from ..pir import ir
from ..pir.graph import GraphBuilder, Json
from ..pir.taps import Taps, worth_recording
from ..recording.captured import Captured
from . import side_effects
from .execution import (
    CannotRun,
    CopyLoader,
    Execution,
    Halves,
    Results,
    Snapshot,
    Tensors,
    Variant,
    copied,
    generators_at,
    read_all,
)


def cloned(halves: Halves) -> Halves:
    return {half: program.clone() for half, program in halves.items()}


@contextlib.contextmanager
def _paddle_may_refuse() -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, OSError, MemoryError, IndexError, TypeError) as error:
        raise CannotRun(str(error)) from error


def _in_own_buffers(inputs: Tensors, variant: Variant) -> Tensors:
    """A script's parameters never move, and some kernels rely on it: oneDNN's keep a weight's address."""
    for label, tensor in inputs.items():
        if label.startswith("param:") and tensor._is_initialized():
            if label in variant.parameters:
                variant.parameters[label].copy_(tensor.detach(), True)
            else:
                variant.parameters[label] = tensor.detach()
            inputs[label] = variant.parameters[label].detach()
            inputs[label].stop_gradient = tensor.stop_gradient
    return inputs


class EditableCopy:
    """A copy of the compiled program, addressed by the nodes and values of its recorded graph."""

    def __init__(self, halves: Halves) -> None:
        self.halves, self.builder = cloned(halves), GraphBuilder({})
        self.values: dict[str, dict[int, Any]] = {}  # by half
        self.ops: dict[int, Any] = {}
        for half, program in self.halves.items():
            self.builder.add(program, half)
            block = program.global_block()
            ops = list(ir.all_ops(block))
            values = [*block.kwargs().values(), *(value for op in ops for value in op.results())]
            values += [value for op in ops for inner in ir.blocks_of(op) for value in inner.args()]
            dense = (value for value in values if ir.exists(value) and ir.is_dense(value))
            self.values[half] = {number: value for value in dense for number in self.builder.ids(value)}
            positions = self.builder.positions
            self.ops.update({positions[op.id()]: op for op in ops if op.id() in positions})


class Rerun:
    """One execution apart from the script. It writes to none of the script's tensors or generators."""

    def __init__(
        self, program: WatchedProgram, variant: Variant, snapshot: Snapshot, inputs: Tensors
    ) -> None:
        self._program, self._variant = program, variant
        with _paddle_may_refuse(), generators_at(snapshot.generators), program.ordering(variant):
            self._execution: Execution = program.loader.execute(variant, inputs, snapshot.with_gradients)
        self.tapped: dict[Any, ir.Copy] = {}  # the inner values
        self.results = self._read("forward")

    def _read(self, half: str) -> Results:
        execution, variant = self._execution, self._variant
        if half in variant.taps:
            self.tapped.update(variant.taps[half].read(execution.scope))
        gradients = variant.result_taps[half].read(execution.scope) if half in variant.result_taps else {}
        return read_all(execution.outputs) | gradients | read_all(execution.inputs, "state:")

    def backward(self, incoming: Results) -> Results:
        """Return the gradients of the inputs."""
        with _paddle_may_refuse(), generators_at([]), self._program.ordering(self._variant):
            gradients = self._execution.backward(incoming)
        if "backward" in self._variant.taps:
            self.tapped.update(self._variant.taps["backward"].read(self._execution.scope))
        return gradients

    def finish(self, incoming: Results | None) -> Results:
        """Return all results, after the backward call if there are gradients for it."""
        if incoming is not None:
            gradients = self.backward(incoming)
            self.results = self._read("backward") | gradients  # a backward kernel may have overwritten some
        return self.results


class WatchedProgram:
    def __init__(self, captured: Captured, loader: CopyLoader, undecomposed: bool) -> None:
        """With ``undecomposed``, the reference lacks the decomposition as well as the compiler."""
        self.captured, self.loader, self._undecomposed = captured, loader, undecomposed
        self.graph: Json = captured.kernels or captured.ops
        states = (label for label in captured.ops["outputs"] if label.startswith("state:"))
        self.written = {label.removeprefix("state:") for label in states}
        self.why_unsafe = side_effects.why_not_twice(captured.ops)
        self.why_incomparable = f"{self.why_unsafe}, which cannot be done twice" if self.why_unsafe else ""
        if undecomposed and side_effects.decomposes_a_draw(captured.ops, captured.traced):
            self.why_incomparable = "the decomposed ops draw other random numbers than the whole ones"
        self.draws_alike = side_effects.draws_alike(captured.ops, self.graph)
        self.draws_race = side_effects.draws_may_race(captured.ops)
        self.epsilon = agreement.rounding_step(dtype for dtype, _ in captured.ops["values"])
        self.residues: set[str] = set()  # the gradients that were shown to be nothing but rounding noise
        self._sequential: set[Variant] = set()

    @functools.cached_property
    def reference(self) -> Variant:
        if not self._undecomposed:
            return self.load(cloned(self.captured.uncompiled))
        with _paddle_may_refuse():
            return self.loader.load_undecomposed()

    @functools.cached_property
    def tapped_reference(self) -> Variant:
        """The gradients need no taps, which would be a second copy of something as large as the model."""
        copy, ops = EditableCopy(self.captured.uncompiled), self.captured.ops
        gradients = {value for label, value in ops["outputs"].items() if label.startswith("grad:")}
        parameters = {value for label, value in ops["inputs"].items() if label.startswith("param:")}
        wanted, taps = worth_recording(ops) - gradients - parameters, {}
        for half, program in copy.halves.items():
            points = {
                n: point for n, point in copy.builder.points.items() if n in wanted and point.half == half
            }
            taps[half] = Taps(program, points, ir.current_place())
        variant = self.load(copy.halves)
        variant.taps = dict(taps)
        return variant

    @functools.cached_property
    def untapped(self) -> Variant:
        return self.load(cloned(self.captured.compiled))

    def smallest_open_size(self, inputs: Tensors) -> int:
        """Return the smallest of the sizes that the program leaves open, as one call's inputs have them."""
        ops = self.captured.ops
        declared = (
            (ops["values"][value][1], inputs[label].shape)
            for label, value in ops["inputs"].items()
            if label.startswith("input:") and label in inputs
        )
        return min((size for shapes in declared for fixed, size in zip(*shapes) if fixed < 0), default=1)

    def editable(self) -> EditableCopy:
        return EditableCopy(self.captured.compiled)

    def load(self, halves: Halves, sequential: bool = False) -> Variant:
        with _paddle_may_refuse():
            variant = self.loader.load(halves)
        if sequential:
            self._sequential.add(variant)
        return variant

    def ordering(self, variant: Variant) -> contextlib.AbstractContextManager[None]:
        """Paddle runs independent ops on several threads. Some experiments need the program's own order."""
        if self.draws_race or variant in self._sequential:
            return ir.flag_set("FLAGS_new_executor_sequential_run", True)
        return contextlib.nullcontext()

    def start_reference(
        self, snapshot: Snapshot, inputs: Tensors | None = None, tapped: bool = False
    ) -> Rerun:
        """The uncompiled program is trusted not to write the large parameters, so it shares them."""
        own = copied(inputs or snapshot.inputs, lambda label, _: label in snapshot.shared)
        return Rerun(self, self.tapped_reference if tapped else self.reference, snapshot, own)

    def expected(self, snapshot: Snapshot) -> Results:
        return self.start_reference(snapshot).finish(snapshot.gradients)

    def rerun(self, variant: Variant, snapshot: Snapshot) -> Rerun:
        """Run a compiled variant as far as the script's own call has got."""
        rerun = Rerun(self, variant, snapshot, _in_own_buffers(copied(snapshot.inputs), variant))
        rerun.finish(snapshot.gradients)
        return rerun
