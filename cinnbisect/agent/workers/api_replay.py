"""Run single API calls for the command, which sends each with its inputs. A crash costs one call."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import paddle

from ..api import values
from ..api.catalog import catalog
from ..common import wire
from ..common.status import Refusal
from ..pir.ir import core, dtype_name
from .serve import Json, Say, serve, use_device


def _to_tensor(array: Any, dtype: str) -> Any:
    tensor = paddle.to_tensor(array)  # it takes uint16 for bfloat16
    if "float8" in dtype:
        tensor = tensor.view(values.paddle_dtype(dtype))
    if dtype_name(tensor.dtype) != dtype:
        raise Refusal(f"Paddle made a {dtype} input {dtype_name(tensor.dtype)}")
    return tensor


class ApiCall:
    def __init__(self, request: dict[str, Any], arrays: wire.Arrays) -> None:
        self._request, self._api = request, request["api"]
        if self._api not in catalog():
            raise Refusal("it is not among the computing APIs of this Paddle")
        self._function = getattr(*catalog()[self._api])
        # Inputs count from 0, and the outputs' gradients from -1 downwards.
        self._inputs = [_to_tensor(*arrays[number]) for number in range(len(request["stop_gradient"]))]
        self._gradients = {-1 - number: _to_tensor(*found) for number, found in arrays.items() if number < 0}
        for tensor, stopped in zip(self._inputs, request["stop_gradient"]):
            tensor.stop_gradient = stopped
        self.outputs: list[Any] = []

    def prepare(self) -> Callable[[], None]:
        """Any call may write in place, as `inplace=True` does, so each gets copies."""
        tensors = [tensor.clone() for tensor in self._inputs]
        args = [values.decode(value, tensors) for value in self._request["args"]]
        kwargs = {name: values.decode(value, tensors) for name, value in self._request["kwargs"].items()}
        self.outputs, self._copies = [], tensors
        paddle.seed(self._request["seed"])

        def forward() -> None:
            self.outputs = values.outputs_of(self._api, self._function(*args, **kwargs), args)

        return forward

    def backward(self) -> list[Any]:
        chosen = [(self.outputs[number], gradient) for number, gradient in sorted(self._gradients.items())]
        leaves = [tensor for tensor in self._inputs if not tensor.stop_gradient]
        found = paddle.grad([o for o, _ in chosen], leaves, [g for _, g in chosen], allow_unused=True)
        return [gradient for gradient in found if gradient is not None]

    def prepare_backward(self) -> Callable[[], Any]:
        self.prepare()()
        return self.backward


def _synchronize() -> None:
    if paddle.get_device() != "cpu":
        paddle.device.synchronize()


def _peak_bytes(run: Callable[[], Any]) -> int | None:
    """Return the most that Paddle's allocator held during a run, beyond what it held before."""
    kind, _, number = paddle.get_device().partition(":")
    prefix, stat = "host" if kind == "cpu" else "device", ("Allocated", int(number or 0))
    if not hasattr(core, f"{prefix}_memory_stat_reset_peak_value"):
        return None
    before = getattr(core, f"{prefix}_memory_stat_current_value")(*stat)
    getattr(core, f"{prefix}_memory_stat_reset_peak_value")(*stat)
    run()
    _synchronize()
    return max(int(getattr(core, f"{prefix}_memory_stat_peak_value")(*stat) - before), 0)


def _measure(prepare: Callable[[], Callable[[], Any]], repeat: int) -> dict[str, Any]:
    peak, seconds = _peak_bytes(prepare()), []  # this run also warms the kernel up
    for _ in range(repeat):
        run = prepare()
        _synchronize()
        started = time.perf_counter()
        run()
        _synchronize()
        seconds.append(time.perf_counter() - started)
    microseconds = round(statistics.median(seconds) * 1e6, 2) if seconds else None
    return {"peak_bytes": peak, "microseconds": microseconds}


def _task(request: Json, arrays: wire.Arrays, say: Say) -> None:
    call = ApiCall(request, arrays)
    prepare = call.prepare_backward if request["phase"] == "backward" else call.prepare
    results = prepare()()
    results = call.outputs if results is None else results
    answer: dict[str, Any] = {"differentiable": [not tensor.stop_gradient for tensor in results]}
    copies = {number: values.snapshot(tensor) for number, tensor in enumerate(results)}
    if request["repeat"] is not None:
        answer.update(_measure(prepare, request["repeat"]))
    say(answer, copies)


def main(answers: int, device: str) -> None:
    serve(answers, lambda: use_device(device), _task)
