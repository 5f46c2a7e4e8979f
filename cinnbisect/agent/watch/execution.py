"""Run a copy of a program apart from the script, on the inputs of one of the script's calls."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import paddle

from ..common.agreement import Copy
from ..common.labels import PARAM
from ..pir import generators, ir
from ..pir.taps import Taps

Halves = dict[str, Any]  # the forward program and, if there is one, the backward program
Tensors = dict[str, Any]  # eager tensors, by label
Results = dict[str, Copy]  # by label: `output:0`, `state:param:w`, `grad:input:1`

GOT = "got:"  # labels what an op gave the script's call, and is fed to the copies; see `given.py`
# Parameters are copied for each call, the smallest first, up to this many elements. Copying the rest would
# hold the model in memory twice, so a checksum shows whether the call wrote to one of them.
COPIED_ELEMENTS = 1 << 22
_FED = "cinnbisect_fed_"


class CannotRun(Exception):
    """Paddle could not build or run a copy of the program. That is no failure of the script."""


@dataclass(eq=False)
class Variant:
    """One copy of a program, with an executor of its own."""

    handle: Any
    halves: Halves = field(default_factory=dict)  # these may be edited until it first runs
    # With its half, each set of taps on results that the script is not handed as they are, such as gradients.
    result_taps: list[tuple[str, Taps[str]]] = field(default_factory=list)
    taps: dict[str, Taps[Any]] = field(default_factory=dict)  # by half: taps on inner values
    parameters: Tensors = field(default_factory=dict)  # the buffers that all of its runs use
    sequential: bool = False  # Paddle runs independent ops on several threads, unless it is told not to

    def read_results(self, half: str, scope: Any, keep: bool = True) -> Results:
        found = (taps.read(scope, keep) for where, taps in self.result_taps if where == half)
        return {label: copy for copies in found for label, copy in copies.items()}


@dataclass
class Execution:
    """A forward call that has run, and whose backward call may follow."""

    outputs: Tensors
    inputs: Tensors  # as the call left them
    backward: Callable[[Results], Results]  # from the gradients of the outputs to those of the inputs


class CopyLoader(Protocol):
    """What differs between a ``to_static`` function and an Executor's program."""

    def load(self, halves: Halves) -> Variant:
        """Make programs runnable apart from the script. They belong to the variant from then on."""

    def load_undecomposed(self) -> Variant:
        """Likewise for the program as it would be with decomposition off."""

    def execute(
        self, variant: Variant, inputs: Tensors, with_gradients: bool, prepare: Callable[[Any], None]
    ) -> Execution:
        """``prepare`` gets the scope before the program runs in it."""

    def freed_after_forward(self) -> list[str]:
        """Name the values of which the backward program gets the shape alone."""


def fed_value(label: str, shape: list[int], dtype: Any) -> Any:
    """Add an input to the program being edited. Paddle does not know of it, so ``feed`` must fill it."""
    return paddle._pir_ops.data(_FED + label, shape, dtype, ir.core.Place())


def feed(scope: Any, values: Results) -> None:
    for label, (array, _) in values.items():
        scope.var(_FED + label).get_tensor().set(np.asarray(array, order="C"), ir.current_place())


def copied(tensors: Tensors, share: Callable[[str], bool] = lambda _: False) -> Tensors:
    """Copy tensors, without their history. One that is given twice stays one, since it may be written."""
    copies: dict[object, Any] = {}
    found = {}
    for label, tensor in tensors.items():
        keep = share(label) or not tensor._is_initialized()
        place = label if keep else (tensor.data_ptr(), tensor.dtype, *tensor.shape, *tensor.strides)
        if place not in copies:
            # A parameter's own method also copies its Python attributes, which takes ten times as long.
            copies[place] = tensor if keep else ir.core.eager.Tensor._copy_to(tensor, tensor.place, True)
        found[label] = copies[place].detach()
        found[label].stop_gradient = tensor.stop_gradient
    return found


def read_all(tensors: Tensors, prefix: str = "") -> Results:
    return {prefix + label: found for label, tensor in tensors.items() if (found := ir.read_eager(tensor))}


def checksum(tensor: Any) -> int:
    found = ir.read_eager(tensor)
    raw = np.ascontiguousarray(found[0] if found else []).reshape(-1).view(np.uint8)
    whole = raw.size - raw.size % 8
    # A plain sum is several times as fast as a CRC, and a stray write is no adversary.
    return int(raw[:whole].view(np.uint64).sum()) + int(raw[whole:].sum())


def _too_many_to_copy(inputs: Tensors) -> set[str]:
    sizes = sorted((tensor._numel(), label) for label, tensor in inputs.items() if label.startswith(PARAM))
    totals = itertools.accumulate(size for size, _ in sizes)
    return {label for (_, label), total in zip(sizes, totals) if total > COPIED_ELEMENTS}


class Snapshot:
    """All that goes into a call, taken before the call runs."""

    def __init__(self, inputs: Tensors, written: set[str], with_gradients: bool, thorough: bool) -> None:
        """Unless ``thorough``, only what the program is meant to write is copied, which costs little."""
        self.shared = (_too_many_to_copy(inputs) if thorough else set(inputs)) - written
        self.inputs = copied(inputs, self.shared.__contains__)
        self.generators = generators.states()
        self.with_gradients, self.thorough = with_gradients, thorough
        self.is_large = thorough and bool(self.shared)
        self.fed: Results = {}  # what the ops that cannot run twice gave
        self.gradients: Results | None = None  # of the outputs, once the script's backward pass has run
        self.later: Results = {}  # what the script wrote into inputs and outputs before its backward pass
        self._is_own = False

    def outlive_the_step(self) -> None:
        """Copy the parameters that are still the script's, before its optimizer changes them."""
        if not self._is_own:
            self.inputs, self._is_own = copied(self.inputs, lambda label: label not in self.shared), True
