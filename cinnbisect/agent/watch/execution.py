"""Run a copy of a program apart from the script, on the inputs of one of the script's calls."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ..pir import ir
from ..pir.ir import Copy
from ..pir.taps import Taps

Halves = dict[str, Any]  # the forward program and, if there is one, the backward program
Tensors = dict[str, Any]  # eager tensors, by label
Results = dict[str, Copy]  # by label: `output:0`, `state:param:w`, `grad:input:1`

# Parameters are copied for each call, the smallest first, up to this many elements. Copying the rest would
# hold the model in memory twice, so a checksum shows whether the call wrote to one of them.
COPIED_ELEMENTS = 1 << 22


class CannotRun(Exception):
    """Paddle could not build or run a copy of the program. That is no failure of the script."""


@dataclass(eq=False)
class Variant:
    """One copy of a program, with an executor of its own."""

    handle: Any
    # By half: taps on the gradients, which the script is never handed as they are.
    result_taps: dict[str, Taps[str]] = field(default_factory=dict)
    taps: dict[str, Taps[Any]] = field(default_factory=dict)  # by half: taps on inner values
    parameters: Tensors = field(default_factory=dict)  # the buffers that all of its runs use


@dataclass
class Execution:
    """A forward call that has run, and whose backward call may follow."""

    outputs: Tensors
    inputs: Tensors  # as the call left them
    scope: Any  # holds what the taps copied
    backward: Callable[[Results], Results]  # from the gradients of the outputs to those of the inputs


class CopyLoader(Protocol):
    """What differs between a ``to_static`` function and an Executor's program."""

    def load(self, halves: Halves) -> Variant:
        """Make programs runnable apart from the script. They belong to the variant from then on."""

    def load_undecomposed(self) -> Variant:
        """Likewise for the program as it would be with decomposition off."""

    def execute(self, variant: Variant, inputs: Tensors, with_gradients: bool) -> Execution: ...

    def freed_after_forward(self) -> list[str]:
        """Name the values of which the backward program gets the shape alone."""


def _generators() -> list[Any]:
    place, found = ir.current_place(), [ir.core.default_cpu_generator()]
    if isinstance(place, ir.core.CUDAPlace):
        found.append(ir.core.default_cuda_generator(place.get_device_id()))
    return found


def generator_states() -> list[tuple[Any, Any]]:
    return [(generator, generator.get_state()) for generator in _generators()]


@contextlib.contextmanager
def generators_at(states: list[tuple[Any, Any]]) -> Iterator[None]:
    """Draw from earlier states, and leave the script's generators where they were."""
    current = generator_states()
    for generator, state in states:
        generator.set_state(state)
    try:
        yield
    finally:
        for generator, state in current:
            generator.set_state(state)


def copied(tensors: Tensors, share: Callable[[str, Any], bool] = lambda *_: False) -> Tensors:
    """Copy tensors, without their history. One that is given twice stays one, since it may be written."""
    copies: dict[object, Any] = {}
    found = {}
    for label, tensor in tensors.items():
        keep = share(label, tensor) or not tensor._is_initialized()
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
    sizes = sorted((tensor._numel(), label) for label, tensor in inputs.items() if label.startswith("param:"))
    totals = itertools.accumulate(size for size, _ in sizes)
    return {label for (_, label), total in zip(sizes, totals) if total > COPIED_ELEMENTS}


class Snapshot:
    """All that goes into a call, taken before the call runs."""

    def __init__(self, inputs: Tensors, written: set[str], with_gradients: bool, thorough: bool) -> None:
        """Unless ``thorough``, only what the program is meant to write is copied, which costs little."""
        self.shared = (_too_many_to_copy(inputs) if thorough else set(inputs)) - written
        self.inputs = copied(inputs, lambda label, _: label in self.shared)
        self.generators = generator_states()
        self.with_gradients, self.thorough = with_gradients, thorough
        self.gradients: Results | None = None  # of the outputs, once the script's backward pass has run
