"""A compiled program, with what it takes to run it and its uncompiled form apart from the script."""

from __future__ import annotations

import contextlib
import copy
import functools
import re
from collections.abc import Iterator
from typing import Any

from ..common.compare import Tolerance
from ..common.error_text import error_line, is_device_fault
from ..common.labels import GRAD, INPUT, PARAM, STATE
from ..common.rounding import Experiments, Nudge
from ..pir import generators, ir
from ..pir.graph import GraphBuilder, Json
from ..pir.taps import Taps, worth_recording
from ..recording.captured import Captured
from .execution import (
    CannotRun,
    CopyLoader,
    Halves,
    Results,
    Snapshot,
    Tensors,
    Variant,
    copied,
    feed,
    read_all,
)
from .given import Given
from .inner_noise import InnerNoise

# The large parameters are moved only in the experiments on whole numbers, and up to this many elements. A
# fresh language model has nothing else to move: token ids, large matrices, and weights of one or zero.
MOVED_LARGE_ELEMENTS = 1 << 24
_FLAT_SOMEWHERE = re.compile(
    r"tanh|sigmoid|erf|gelu|[.cs]elu|softmax|exp(?!and)|silu|swi|mish|softplus|cos|rnn|attn|attention"
)


def cloned(halves: Halves) -> Halves:
    return {half: program.clone() for half, program in halves.items()}


@contextlib.contextmanager
def _paddle_may_refuse() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Paddle raises nearly every kind
        if is_device_fault(str(error)):  # the card is lost to the script too
            raise
        raise CannotRun(error_line(f"{type(error).__name__}: {error}")) from error


def _in_own_buffers(inputs: Tensors, variant: Variant) -> Tensors:
    """A script's parameters never move, and some kernels rely on it: oneDNN's keep a weight's address."""
    for label, tensor in inputs.items():
        if label.startswith(PARAM) and tensor._is_initialized():
            if label in variant.parameters:
                variant.parameters[label].copy_(tensor.detach(), True)
            else:
                variant.parameters[label] = tensor.detach()
            inputs[label] = variant.parameters[label].detach()
            inputs[label].stop_gradient = tensor.stop_gradient
    return inputs


class EditableCopy:
    """A copy of a program, addressed by the nodes and values of its recorded graph."""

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

    def tap(self, wanted: set[int]) -> dict[str, Taps[Any]]:
        points = [(number, point) for number, point in self.builder.points.items() if number in wanted]
        return {
            half: Taps(program, {n: point for n, point in points if point.half == half}, ir.current_place())
            for half, program in self.halves.items()
        }


class Rerun:
    """One execution apart from the script. It writes to none of the script's tensors or generators."""

    def __init__(self, program: WatchedProgram, variant: Variant, snapshot: Snapshot) -> None:
        self._program, self._variant, self._snapshot = program, variant, snapshot
        self._scope: Any = None
        self.tapped: dict[Any, ir.Copy] = {}  # the inner values
        self.results: Results = {}
        self.error = ""  # what it raised, where the caller has allowed for that

    def forward(self, inputs: Tensors) -> Rerun:
        snapshot = self._snapshot
        with self._running("forward", snapshot.generators):
            self._execution = self._program.loader.execute(
                self._variant, inputs, snapshot.with_gradients, self._prepare
            )
        self.results = self._read() | self._variant.read_results("forward", self._scope)
        return self

    def backward(self) -> Results:
        """Return the gradients of the inputs."""
        execution, snapshot = self._execution, self._snapshot
        written = execution.outputs | {STATE + label: tensor for label, tensor in execution.inputs.items()}
        for label, (array, _) in snapshot.later.items():
            tensor = written[
                label
            ]  # its own methods would count this as a write, and then refuse the gradient
            tensor.get_tensor().set(
                array, ir.core.CPUPlace() if tensor.place.is_cpu_place() else ir.current_place()
            )
        self._prepare(self._scope)
        with self._running("backward", []):
            gradients = execution.backward(snapshot.gradients or {})
        return gradients | self._variant.read_results("backward", self._scope)

    def finish(self) -> Results:
        """Return all results, after the backward call if the script has made that."""
        if self._snapshot.gradients is not None:
            gradients = self.backward()
            self.results |= self._read() | gradients  # a backward kernel may have overwritten some
        return self.results

    def _prepare(self, scope: Any) -> None:
        self._scope = scope
        feed(scope, self._snapshot.fed)

    def _read(self) -> Results:
        return read_all(self._execution.outputs) | read_all(self._execution.inputs, STATE)

    @contextlib.contextmanager
    def _running(self, half: str, states: generators.States) -> Iterator[None]:
        program, variant = self._program, self._variant
        drawing = generators.at(states) if program.given.redraws else contextlib.nullcontext()
        try:
            with _paddle_may_refuse(), drawing, program.ordering(variant.sequential):
                yield
        finally:
            if half in variant.taps and self._scope is not None:
                self.tapped.update(variant.taps[half].read(self._scope))


def _detached_inputs(ops: Json) -> set[str]:
    detached = {node["inputs"][0] for node in ops["nodes"] if node["name"].startswith("pd_op.share_data")}
    return {label for label, value in ops["inputs"].items() if value in detached}


class WatchedProgram:
    def __init__(self, captured: Captured, loader: CopyLoader, undecomposed: bool, given: Given) -> None:
        """With ``undecomposed``, the reference lacks the decomposition as well as the compiler."""
        self.captured, self.loader, self.given, self._undecomposed = captured, loader, given, undecomposed
        self.graph: Json = captured.kernels or captured.ops
        self.written = {
            label.removeprefix(STATE) for label in captured.ops["outputs"] if label.startswith(STATE)
        }
        self.only_detached = _detached_inputs(captured.ops) - self.written
        self.why_incomparable = given.obstacle and f"{given.obstacle} in a loop or in a kernel"
        if undecomposed and given.decomposed_a_draw:
            self.why_incomparable = "the decomposed ops draw other random numbers than the whole ones"
        self.shown: dict[str, float] = {}  # see `Experiments`
        self._noise = InnerNoise(captured.ops, self.graph)
        self._saturates = any(_FLAT_SOMEWHERE.search(node["name"]) for node in captured.ops["nodes"])

    def with_own_draws(self) -> WatchedProgram:
        """For a call that raised before it had drawn all of its numbers."""
        return WatchedProgram(self.captured, self.loader, self._undecomposed, Given(self.captured, False))

    def _load_reference(self) -> Variant:
        with _paddle_may_refuse():
            if self._undecomposed:
                variant = self.loader.load_undecomposed()
            else:
                variant = self.loader.load(cloned(self.captured.uncompiled))
            self.given.feed_into(variant, compiled=False)
        return variant

    @functools.cached_property
    def _reference(self) -> Variant:
        return self._load_reference()

    @functools.cached_property
    def _noisy_reference(self) -> Variant:
        variant = self._load_reference()
        with _paddle_may_refuse():
            self._noise.add_to(variant.halves)
        return variant

    @functools.cached_property
    def _tapped_reference(self) -> Variant:
        """The gradients need no taps, which would be a second copy of something as large as the model."""
        own, ops = EditableCopy(self.captured.uncompiled), self.captured.ops
        gradients = {value for label, value in ops["outputs"].items() if label.startswith(GRAD)}
        parameters = {value for label, value in ops["inputs"].items() if label.startswith(PARAM)}
        return self.load(own.halves, own.tap(worth_recording(ops) - gradients - parameters), compiled=False)

    @functools.cached_property
    def untapped(self) -> Variant:
        return self.load(cloned(self.captured.compiled))

    def editable(self) -> EditableCopy:
        return EditableCopy(self.captured.compiled)

    def load(
        self,
        halves: Halves,
        taps: dict[str, Taps[Any]] | None = None,
        compiled: bool = True,
        sequential: bool = False,
    ) -> Variant:
        with _paddle_may_refuse():
            variant = self.loader.load(halves)
            self.given.feed_into(variant, compiled)
        variant.taps, variant.sequential = taps or {}, sequential
        return variant

    def smallest_open_size(self, inputs: Tensors) -> int:
        """Return the smallest of the sizes that the program leaves open, as one call's inputs have them."""
        ops = self.captured.ops
        declared = (
            (ops["values"][value][1], inputs[label].shape)
            for label, value in ops["inputs"].items()
            if label.startswith(INPUT) and label in inputs
        )
        return min((size for shapes in declared for fixed, size in zip(*shapes) if fixed < 0), default=1)

    def ordering(self, sequential: bool = False) -> contextlib.AbstractContextManager[None]:
        """Where the copies draw for themselves, every run must make its draws in the program's own order."""
        if sequential or self.given.redraws:
            return ir.flag_set("FLAGS_new_executor_sequential_run", True)
        return contextlib.nullcontext()

    def start_reference(self, snapshot: Snapshot, tapped: bool = False) -> Rerun:
        """The uncompiled program is trusted not to write the large parameters, so it shares them."""
        variant = self._tapped_reference if tapped else self._reference
        return Rerun(self, variant, snapshot).forward(copied(snapshot.inputs, snapshot.shared.__contains__))

    def rerun(self, variant: Variant, snapshot: Snapshot, may_raise: bool = False) -> Rerun:
        """Run a compiled variant as far as the script's own call has got."""
        rerun = Rerun(self, variant, snapshot)
        try:
            rerun.forward(_in_own_buffers(copied(snapshot.inputs), variant)).finish()
        except CannotRun as error:
            if not may_raise:
                raise
            rerun.error = str(error)
        return rerun

    def experiments(self, snapshot: Snapshot, expected: Results, tolerance: Tolerance) -> Experiments:
        def small_inputs() -> Results:
            large = snapshot.shared if snapshot.is_large else ()
            return read_all({label: t for label, t in snapshot.inputs.items() if label not in large})

        run = functools.partial(self._run_on_moved_inputs, snapshot)
        half, thrifty = self._noise.has_half, snapshot.is_large
        return Experiments(expected, run, tolerance, small_inputs, half, thrifty, self._saturates, self.shown)

    def _run_on_moved_inputs(self, snapshot: Snapshot, nudge: Nudge) -> Results:
        moved, inputs, room = copy.copy(snapshot), {}, MOVED_LARGE_ELEMENTS * nudge.whole
        for label, tensor in snapshot.inputs.items():
            is_large = snapshot.is_large and label in snapshot.shared
            found = None if is_large and room <= 0 else ir.read_eager(tensor)
            room -= tensor._numel() * is_large
            how = Nudge(nudge.steps, nudge.salt) if is_large else nudge
            inputs[label] = tensor if found is None else ir.eager_like(tensor, how(found)[0])
        moved.gradients = snapshot.gradients and {
            label: nudge(found) for label, found in snapshot.gradients.items()
        }
        moved.fed = {label: nudge(found) for label, found in snapshot.fed.items()}
        variant = self._reference
        if self._noise.is_needed(snapshot):
            variant, feeds = self._noisy_reference, self._noise.feeds(nudge)
            moved.fed |= {
                f"{half}:{label}": found for half in variant.halves for label, found in feeds.items()
            }
        own = copied(
            inputs, lambda label: label in snapshot.shared or inputs[label] is not snapshot.inputs[label]
        )
        return Rerun(self, variant, moved).forward(own).finish()
