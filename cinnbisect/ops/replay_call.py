"""Replay one call at one dtype, forward and then backward."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from cinnbisect.agent.common.agreement import machine_epsilon
from cinnbisect.agent.common.error_text import error_line
from cinnbisect.agent.common.rounding import Nudge
from cinnbisect.agent.common.store import TensorStore
from cinnbisect.formats.api_trace import (
    Argument,
    Outcome,
    ReplayedCall,
    State,
    TracedCall,
    TracedTensor,
    arguments,
)
from cinnbisect.formats.foreign.apex_trace import dtype_named
from cinnbisect.formats.run_files import TensorEntry
from cinnbisect.model.errors import InputError, ReplayError
from cinnbisect.model.graph import Phase
from cinnbisect.model.tensor import DTYPES, Array, is_inexact
from cinnbisect.numerics.compare import widen
from cinnbisect.ops.draw_inputs import FLOATS, cast, coarsest, digest, draw, generator
from cinnbisect.runner.entry_points import Entry
from cinnbisect.runner.environment import environment
from cinnbisect.runner.worker import Worker

Feeds = dict[int, Array]  # inputs from 0 up, the outputs' gradients from -1 down
TensorData = Callable[[TracedTensor], Array | None]  # gives a tensor's elements, if the trace kept them

# To measure sensitivity, a call is rerun with its inputs moved by up to this many times epsilon.
_SMALL_NUDGE, _LARGE_NUDGE = 4, 32
# A smooth function has the same slope in both reruns. A jump, as of `floor` or at a tie in `max`, looks
# eight times as steep in the first, and must not excuse an error. This ratio lies between.
_SMOOTH_RATIO = 3
# The gradients of these compute 1 - y from the rounded result y. Where y is close to 1 that loses most
# digits, and moving the inputs does not show it. So their sensitivity has a lower bound.
_SATURATING = ("softmax", "sigmoid", "tanh")
_NO_KERNEL = "(?i)kernel .* (is not|not been) registered|no kernel|not implemented for (data )?type"


class CallError(ReplayError):
    def __init__(self, state: State, message: str) -> None:
        super().__init__(message)
        self.state = state


def _failure(error: str) -> CallError:
    if found := re.search(r"key \((\w+), .*?, (\w+)\) of kernel `(\w+)` is not registered", error):
        return CallError("no kernel", f"Paddle has no {found[3]} for {found[2]} on {found[1]}")
    return CallError("no kernel" if re.search(_NO_KERNEL, error) else "failed", error_line(error, 240))


class CallWorker:
    def __init__(self, python: str, device: str, timeout: float) -> None:
        self._worker = Worker(python, Entry.REPLAY_CALLS, environment({"FLAGS_check_nan_inf": "0"}), device)
        self._timeout = timeout
        self.device, self.paddle = device, ""

    def close(self) -> None:
        self._worker.close()

    def start(self) -> None:
        greeting = self._worker.start()
        if greeting.error:
            cause = error_line(greeting.error)
            raise InputError(f"Paddle cannot use the device {self.device!r}: {cause} Try another --device.")
        self.device, self.paddle = greeting.fields["device"], greeting.fields["paddle"]

    def ask(self, request: dict[str, Any], arrays: Mapping[int, Array]) -> tuple[dict[str, Any], list[Array]]:
        """Raise ``CallError`` unless the call runs."""
        self.start()
        reply = self._worker.ask(request, {n: (a, a.dtype.name) for n, a in arrays.items()}, self._timeout)
        if reply.done:
            return reply.fields, [array.view(DTYPES[dtype]) for array, dtype in reply.arrays.values()]
        if reply.error:
            raise CallError("skipped", reply.error) if reply.refused else _failure(reply.error)
        if reply.timed_out:
            raise CallError("crashed", f"it was still running after {self._timeout:g} s")
        raise CallError("crashed", f"Paddle {'was' if reply.status < 0 else 'ended with'} {reply.death}")


@dataclass
class ReplaySetup:
    worker: CallWorker
    dtype: str | None  # None keeps the recorded ones
    round_to: str | None
    repeat: int


class CallReplay:
    def __init__(self, call: TracedCall, data: TensorData, setup: ReplaySetup, store: TensorStore) -> None:
        self._call, self._data, self._setup, self._store = call, data, setup, store
        self._arguments = msgspec.to_builtins({"args": call.args, "kwargs": call.kwargs})
        self._originals: Feeds = {}

    def run(self, result: ReplayedCall) -> None:
        phase: Phase = "forward"
        try:
            if self._call.skipped:
                raise ReplayError(self._call.skipped)
            feeds = {n: self._feed(n, found, self._setup.dtype) for n, found in enumerate(self._call.inputs)}
            result.dtype = coarsest(array.dtype.name for array in feeds.values())
            result.outcomes[phase], outputs, differentiable = self._measure(phase, feeds, 0.0)
            result.random = self._is_random(feeds, outputs)
            if gradients := self._gradients(outputs, differentiable):
                phase, saturates = "backward", self._call.api.rstrip("_").rpartition(".")[2] in _SATURATING
                floor = _largest(outputs[0]) * max(map(_largest, gradients.values())) if saturates else 0.0
                result.outcomes[phase] = self._measure(phase, feeds | gradients, floor)[0]
        except ReplayError as error:
            state = error.state if isinstance(error, CallError) else "skipped"
            result.outcomes[phase] = Outcome(state, str(error))

    def _measure(self, phase: Phase, feeds: Feeds, floor: float) -> tuple[Outcome, list[Array], list[bool]]:
        """Run one direction. Also return its outputs, and which of them have a gradient."""
        answer, outputs = self._ask(phase, feeds, repeat=self._setup.repeat)
        self._check_cast(feeds, outputs)
        stored = (self._store.put(out, out.dtype.name) for out in outputs)
        outcome = Outcome("ran", outputs=[msgspec.convert(entry, TensorEntry) for entry in stored])
        outcome.sensitivity = [min(max(s, floor), 1e300) for s in self._sensitivity(phase, feeds, outputs)]
        outcome.inputs = digest(self._originals.values(), msgspec.json.encode(self._arguments))
        outcome.microseconds, outcome.peak_bytes = answer["microseconds"], answer["peak_bytes"]
        return outcome, outputs, answer["differentiable"]

    def _feed(self, number: int, tensor: TracedTensor, dtype: str | None) -> Array:
        array = self._data(tensor)
        if array is None:
            array = draw(tensor, generator(self._call.name, number))
        self._originals[number] = array = cast(cast(array, self._setup.round_to), array.dtype.name)
        return cast(array, dtype)

    def _gradients(self, outputs: list[Array], differentiable: list[bool]) -> Feeds:
        """Use the recorded gradients. If none fits, as in a step without a backward pass, draw them."""
        if all(tensor.stop_gradient for tensor in self._call.inputs):
            return {}
        wanted = {n: out for n, out in enumerate(outputs) if differentiable[n] and is_inexact(out.dtype.name)}
        recorded = self._call.gradients.items()
        tensors = {n: found for n, found in recorded if n in wanted and found.shape == wanted[n].shape}
        tensors = tensors or {
            # bfloat16 holds these exactly, as does every wider dtype.
            n: TracedTensor("complex64" if out.dtype.kind == "c" else "bfloat16", out.shape, min=-1, max=1)
            for n, out in list(wanted.items())[: 1 if "_C_ops" in self._call.api else None]
        }
        with np.errstate(all="ignore"):
            feeds = {n: widen(self._feed(-1 - n, found, None)) for n, found in tensors.items()}
            return {-1 - n: array.astype(wanted[n].dtype) for n, array in feeds.items()}

    def _ask(
        self, phase: Phase, feeds: Feeds, seed: int = 0, repeat: int | None = None
    ) -> tuple[dict[str, Any], list[Array]]:
        stopped = [tensor.stop_gradient or not is_inexact(tensor.dtype) for tensor in self._call.inputs]
        request = {"api": self._call.api, "phase": phase, "stop_gradient": stopped} | self._arguments
        return self._setup.worker.ask(request | {"seed": seed, "repeat": repeat}, feeds)

    def _check_cast(self, feeds: Feeds, outputs: list[Array]) -> None:
        """Raise if Paddle computed in another dtype, since the requested one would then seem to be tested."""
        dtype, found = self._setup.dtype, {out.dtype.name for out in outputs} & set(FLOATS)
        if not found or dtype in found or not any(array.dtype.name == dtype for array in feeds.values()):
            return
        values = arguments([*self._call.args, *self._call.kwargs.values()])
        named = {dtype_named(v.text if isinstance(v, Argument) else str(v)) for v in values}
        if not found & named:  # else the call asks for that dtype, as `astype` does
            raise CallError("not cast", f"its {dtype} inputs gave {' and '.join(sorted(found))}")

    def _is_random(self, feeds: Feeds, outputs: list[Array]) -> bool:
        """A call is random if another seed changes its result and the same seed does not.

        The second test tells it from a kernel whose threads race.
        """
        first = digest(outputs)
        with contextlib.suppress(CallError):
            changed = any(digest(self._ask("forward", feeds, seed)[1]) != first for seed in (1, 2))
            return changed and digest(self._ask("forward", feeds)[1]) == first
        return False

    def _sensitivity(self, phase: Phase, feeds: Feeds, outputs: list[Array]) -> list[float]:
        """Measure how much rounding can do to each output. A sum that cancels is far off in any precision."""
        step = machine_epsilon(coarsest(array.dtype.name for array in feeds.values()))
        if not step or not any(is_inexact(out.dtype.name) for out in outputs):
            return []
        # With float64's own steps, the result would move mostly by the kernel's own noise. A kernel
        # with an unstable formula has much of that, and would so excuse its twin in float32.
        step, slopes = max(step, machine_epsilon("float32")), []
        try:
            for size in (_SMALL_NUDGE * step, _LARGE_NUDGE * step):
                moved = self._ask(phase, {n: _nudged(array, size) for n, array in feeds.items()})[1]
                slopes.append([_largest_move(*pair) / size for pair in zip(outputs, moved)])
        except CallError:  # a nudged input may be out of the API's domain
            return []
        return [min(small, large) if small <= _SMOOTH_RATIO * large else 0.0 for small, large in zip(*slopes)]


def _nudged(array: Array, share: float) -> Array:
    """Give each position a factor of its own, so that equal terms which cancel exactly no longer do."""
    if not is_inexact(array.dtype.name):
        return array
    places = np.arange(array.size).reshape(array.shape) + np.pi  # a nudge leaves whole numbers alone
    moved, _ = Nudge(round(share / machine_epsilon("float64")), 0)((np.asarray(places), "float64"))
    with np.errstate(all="ignore"):
        return np.asarray(widen(array) * (moved / places)).astype(array.dtype)


def _largest_move(before: Array, after: Array) -> float:
    if before.shape != after.shape or not is_inexact(before.dtype.name):
        return 0.0
    with np.errstate(all="ignore"):
        return _largest(widen(after) - widen(before))


def _largest(array: Array) -> float:
    sizes = np.abs(widen(np.asarray(array)))
    return float(np.max(sizes, where=np.isfinite(sizes), initial=0.0))
