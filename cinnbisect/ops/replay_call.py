"""Replay one call at one dtype, forward and then backward."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from cinnbisect.agent.common.agreement import machine_epsilon
from cinnbisect.agent.common.store import TensorStore
from cinnbisect.formats.api_replay import Outcome, ReplayedCall
from cinnbisect.formats.api_trace import Argument, TracedCall, TracedTensor, arguments
from cinnbisect.formats.foreign.apex_trace import dtype_named
from cinnbisect.formats.run_files import TensorEntry
from cinnbisect.model.errors import ReplayError
from cinnbisect.model.graph import Phase
from cinnbisect.model.tensor import Array, is_inexact
from cinnbisect.numerics.compare import widen
from cinnbisect.ops import draw_inputs
from cinnbisect.ops.worker import CallError, CallWorker

Feeds = dict[int, Array]  # inputs from 0 up, the outputs' gradients from -1 down

# To measure sensitivity, a call is rerun with its inputs moved by up to this many times epsilon.
_SMALL_NUDGE, _LARGE_NUDGE = 4, 32
# A smooth function's result moves eight times as far in the second rerun. At a jump, as of `floor` or a
# tie in `max`, it moves equally far in both, which must not excuse an error. This ratio lies between.
_SMOOTH_RATIO = 3
# The gradients of these compute 1 - y from the rounded result y. Where y is close to 1 that loses most
# digits, and moving the inputs does not show it. So their sensitivity has a lower bound.
_SATURATING = ("softmax", "sigmoid", "tanh")


@dataclass
class ReplaySetup:
    worker: CallWorker
    store: TensorStore
    dtype: str | None
    round_to: str | None
    repeat: int


class CallReplay:
    def __init__(
        self, call: TracedCall, data: Callable[[TracedTensor], Array | None], setup: ReplaySetup
    ) -> None:
        self._call, self._data, self._setup = call, data, setup
        self._arguments = msgspec.to_builtins({"args": call.args, "kwargs": call.kwargs})
        self._originals: Feeds = {}

    def run(self, result: ReplayedCall) -> None:
        phase: Phase = "forward"
        try:
            if self._call.skipped:
                raise ReplayError(self._call.skipped)
            feeds = {
                n: self._feed(n, tensor, self._setup.dtype) for n, tensor in enumerate(self._call.inputs)
            }
            result.dtype = draw_inputs.coarsest(array.dtype.name for array in feeds.values())
            answer, outputs = self._ask(phase, feeds, repeat=self._setup.repeat)
            self._check_cast(feeds, outputs)
            result.random = self._is_random(feeds, outputs)
            result.outcomes[phase] = self._outcome(phase, feeds, answer, outputs)
            if gradients := self._gradients(outputs, answer["differentiable"]):
                phase, feeds = "backward", feeds | gradients
                saturates = self._call.api.rstrip("_").rpartition(".")[2] in _SATURATING
                floor = _largest(outputs[0]) * max(map(_largest, gradients.values())) if saturates else 0.0
                answer, outputs = self._ask(phase, feeds, repeat=self._setup.repeat)
                self._check_cast(feeds, outputs)
                outcome = result.outcomes[phase] = self._outcome(phase, feeds, answer, outputs)
                outcome.sensitivity = [max(found, min(floor, 1e300)) for found in outcome.sensitivity]
        except ReplayError as error:
            result.outcomes[phase] = Outcome(
                error.state if isinstance(error, CallError) else "skipped", str(error)
            )

    def _feed(self, number: int, tensor: TracedTensor, dtype: str | None) -> Array:
        array = self._data(tensor)
        if array is None:
            array = draw_inputs.draw(tensor, draw_inputs.generator(self._call.name, number))
        self._originals[number] = array = draw_inputs.cast(
            draw_inputs.cast(array, self._setup.round_to), array.dtype.name
        )
        return draw_inputs.cast(array, dtype)

    def _gradients(self, outputs: list[Array], differentiable: list[bool]) -> Feeds:
        """Use the recorded gradients. If none fits, as in a step without a backward pass, draw them."""
        if all(tensor.stop_gradient for tensor in self._call.inputs):
            return {}
        wanted = {n: out for n, out in enumerate(outputs) if differentiable[n] and is_inexact(out.dtype.name)}
        tensors = {
            n: t for n, t in self._call.gradients.items() if n in wanted and t.shape == wanted[n].shape
        }
        tensors = tensors or {
            # bfloat16 holds these exactly, as does every wider dtype.
            n: TracedTensor("complex64" if out.dtype.kind == "c" else "bfloat16", out.shape, min=-1, max=1)
            for n, out in list(wanted.items())[: 1 if "_C_ops" in self._call.api else None]
        }
        with np.errstate(all="ignore"):
            return {
                -1 - n: widen(self._feed(-1 - n, t, None)).astype(wanted[n].dtype) for n, t in tensors.items()
            }

    def _ask(
        self, phase: Phase, feeds: Feeds, seed: int = 0, repeat: int | None = None
    ) -> tuple[dict[str, Any], list[Array]]:
        stopped = [tensor.stop_gradient or not is_inexact(tensor.dtype) for tensor in self._call.inputs]
        request = {
            "api": self._call.api,
            "phase": phase,
            "stop_gradient": stopped,
            "seed": seed,
            "repeat": repeat,
        }
        return self._setup.worker.ask(request | self._arguments, feeds)

    def _check_cast(self, feeds: Feeds, outputs: list[Array]) -> None:
        """Raise if Paddle computed in another dtype, since the requested one would then seem to be tested."""
        dtype, found = self._setup.dtype, {out.dtype.name for out in outputs} & set(draw_inputs.FLOATS)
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
        first = draw_inputs.digest(outputs)
        with contextlib.suppress(CallError):
            changed = any(
                draw_inputs.digest(self._ask("forward", feeds, seed)[1]) != first for seed in (1, 2)
            )
            return changed and draw_inputs.digest(self._ask("forward", feeds)[1]) == first
        return False

    def _outcome(self, phase: Phase, feeds: Feeds, answer: dict[str, Any], outputs: list[Array]) -> Outcome:
        store = self._setup.store
        return Outcome(
            "ran",
            outputs=[msgspec.convert(store.put(out, out.dtype.name), TensorEntry) for out in outputs],
            sensitivity=self._sensitivity(phase, feeds, outputs),
            inputs=draw_inputs.digest(self._originals.values(), msgspec.json.encode(self._arguments)),
            microseconds=answer["microseconds"],
            peak_bytes=answer["peak_bytes"],
        )

    def _sensitivity(self, phase: Phase, feeds: Feeds, outputs: list[Array]) -> list[float]:
        """Measure how much rounding can do to each output. A sum that cancels is far off in any precision."""
        step = machine_epsilon(draw_inputs.coarsest(array.dtype.name for array in feeds.values()))
        if not step or not any(is_inexact(out.dtype.name) for out in outputs):
            return []
        moves = []
        try:
            for size in (_SMALL_NUDGE, _LARGE_NUDGE):
                moved = {
                    n: draw_inputs.nudged(array, size * step, draw_inputs.generator(n))
                    for n, array in feeds.items()
                }
                moves.append([_largest_move(*pair) for pair in zip(outputs, self._ask(phase, moved)[1])])
        except CallError:  # a nudged input may be out of the API's domain
            return []
        return [
            min(large / (_LARGE_NUDGE * step), 1e300) if large >= _SMOOTH_RATIO * small else 0.0
            for small, large in zip(*moves)
        ]


def _largest_move(before: Array, after: Array) -> float:
    if before.shape != after.shape or not is_inexact(before.dtype.name):
        return 0.0
    with np.errstate(all="ignore"):
        return _largest(widen(after) - widen(before))


def _largest(array: Array) -> float:
    sizes = np.abs(widen(np.asarray(array)))
    return float(np.max(sizes, where=np.isfinite(sizes), initial=0.0))
