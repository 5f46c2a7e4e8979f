"""Run a saved model through the static Executor, as a user's script would, so that the hooks record it."""

from __future__ import annotations

import io
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from ..common import wire
from ..common.error_text import error_line
from ..common.model_plan import DEVICE, FEEDS, NUMBERS, PROGRAM, Plan, read_arrays
from ..common.sealed import write_atomically
from ..common.settings import Settings
from ..common.status import Refusal, Status
from ..pir import ir
from ..pir.graph import GraphBuilder, Point
from ..pir.taps import Taps
from .serve import use_device


def place_of(device: str) -> Any:
    try:
        return use_device(device)
    except (ValueError, RuntimeError, OSError) as error:
        raise Refusal(
            f"this Paddle cannot use the device {device}: {gist(error)}. "
            "Name another in --devices, or give --python a build that has it."
        ) from error


def gist(error: Exception) -> str:
    return error_line(str(error)).rstrip(".") or type(error).__name__


def _choose_place(plan: Plan, settings: Settings) -> Any:
    # The base run tries both devices, so that a missing one is no crash of the other run.
    for device in plan.devices:
        place_of(device)
    for_cpu = any("onednn" in name for name in settings.passes)
    return place_of(os.environ.get(DEVICE) or ("cpu" if for_cpu else paddle.get_device()))


def _load(directory: Path, plan: Plan, place: Any) -> Any:
    try:
        program = ir.load_program(directory / PROGRAM)
        find = _Finder(program)
        for name, address in plan.ops.items():
            if not find(address).op.name():  # Paddle loads an op that it lacks as one without a name
                raise ValueError(f"it has no op {name}")
        scope = paddle.static.global_scope()
        for name in plan.scratch:
            scope.var(name).get_tensor()
        if plan.parameters:
            where = ir.core.Place()
            where.set_place(place)
            tensors = [scope.var(name).get_tensor() for name in plan.parameters]
            for tensor in tensors:  # the loader asks each where it lies
                tensor.set(np.zeros(1, np.float32), place)
            ir.core.load_combine_func(plan.parameter_file, plan.parameters, tensors, False, where)
    except Exception as error:
        raise Refusal(
            f"Paddle {paddle.__version__} cannot load {plan.origin}: {gist(error)}. "
            "Give --python the Paddle that exported it, or export it again."
        ) from error
    return program


class _Finder:
    """Finds a value by its route. Paddle builds a block's list of ops anew whenever it is asked."""

    def __init__(self, program: Any) -> None:
        top = program.global_block()
        self._blocks: dict[tuple[int, ...], tuple[Any, list[Any]]] = {(): (top, top.ops)}

    def _block(self, route: tuple[int, ...]) -> tuple[Any, list[Any]]:
        if route not in self._blocks:
            block = ir.blocks_of(self._block(route[:-2])[1][route[-2]])[route[-1]]
            self._blocks[route] = block, block.ops
        return self._blocks[route]

    def __call__(self, address: list[int]) -> Point:
        *route, index = address
        if len(route) % 2 == 0:
            block, _ = self._block(tuple(route))
            return Point(block.args()[index], None, block, "forward")
        block, ops = self._block(tuple(route[:-1]))
        return Point(ops[route[-1]].result(index), ops[route[-1]], block, "forward")


def _write_numbers(program: Any, points: dict[int, Point], path: Path) -> None:
    """Tell the command which value of the recorded graph each id of the file will be."""
    builder = GraphBuilder({})
    builder.add(program, "forward")
    numbers = {number: found for number, point in points.items() for found in builder.ids(point.value)}
    write_atomically(path, json.dumps(numbers).encode())


def _tensor_of(array: Any, place: Any) -> Any:
    tensor = ir.core.DenseTensor()
    tensor.set(array, place)
    return tensor


def drive(directory: str, request: str = "", target: str = "") -> None:
    """Call the model once a step. The ids that ``request`` lists have their last values put in ``target``."""
    home, settings = Path(directory), Settings.load()
    with Status(settings.status).own_work():
        plan = Plan.load(home)
        place = _choose_place(plan, settings)
        paddle.enable_static()
        program = _load(home, plan, place)
        find = _Finder(program)
        points = {int(number): find(address) for number, address in plan.values.items()}
        _write_numbers(program, points, home / NUMBERS)
        copied = json.loads(Path(request).read_bytes()) if request else []
        taps = Taps(program, {number: points[number] for number in copied}, place)
        feeds = read_arrays(home / FEEDS)
    executor, found = paddle.static.Executor(place), {}
    for _ in range(settings.last_step + 1):
        # New tensors each time, because an op may write its input in place.
        feed = {name: _tensor_of(feeds[number][0], place) for number, name in enumerate(plan.inputs)}
        executor.run(program, feed, return_numpy=False)
        found = taps.read(paddle.static.global_scope())
    if target:
        buffer = io.BytesIO()
        wire.send(buffer, {}, found)
        write_atomically(Path(target), buffer.getbuffer())
