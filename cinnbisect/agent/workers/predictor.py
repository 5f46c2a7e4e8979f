"""Run a saved model in Paddle Inference's Predictor, without and then with its optimisations."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import paddle
from paddle import inference

from ..common import wire
from ..common.model_plan import FEEDS, PROGRAM, Plan, read_arrays
from .saved_model import gist


def _config(home: Path, plan: Plan, device: str, optimised: bool, cinn: bool) -> Any:
    config = inference.Config(str(home / PROGRAM), plan.parameter_file)
    kind, _, number = device.partition(":")
    if kind == "gpu":
        config.enable_use_gpu(100, int(number or 0))  # megabytes to start with
    elif kind != "cpu":
        raise ValueError(f"the check knows cpu and gpu, not {kind}")
    if not optimised:
        # `switch_ir_optim(False)` leaves the PIR passes on, and oneDNN is on by default.
        config.set_optimization_level(0)
        config.disable_mkldnn()
    elif cinn:
        config.enable_cinn()
    elif kind == "cpu":
        config.enable_mkldnn()
    return config


def _call(predictor: Any, plan: Plan, feeds: wire.Arrays) -> wire.Arrays:
    given = {name: feeds[number][0] for number, name in enumerate(plan.inputs)}
    if "bfloat16" in (*plan.outputs.values(), *(dtype for _, dtype in feeds.values())):
        # The handles take bfloat16 for integers, and give it back as a float32 array of garbage.
        results = predictor.run([paddle.to_tensor(given[name]) for name in predictor.get_input_names()])
        arrays = {name: result.numpy() for name, result in zip(predictor.get_output_names(), results)}
    else:
        for name, array in given.items():
            handle = predictor.get_input_handle(name)
            handle.reshape(list(array.shape))
            handle.copy_from_cpu(array)
        predictor.run()
        arrays = {}
    # The handles give plain layout. An output hook would see oneDNN's own order of elements.
    found = {}
    for number, (name, dtype) in enumerate(plan.outputs.items()):
        array = arrays[name] if dtype == "bfloat16" else predictor.get_output_handle(name).copy_to_cpu()
        found[number] = array, dtype if dtype == "bfloat16" else array.dtype.name
    return found


def predict(directory: str, devices: list[str], cinn: bool, calls: list[int], target: str) -> None:
    """Append the outputs of ``calls`` to ``target`` at once, so that it shows how far a crash came."""
    home = Path(directory)
    plan, feeds = Plan.load(home), read_arrays(home / FEEDS)
    with open(target, "wb") as stream:
        try:
            for optimised, device in zip((False, True), devices):
                predictor = inference.create_predictor(_config(home, plan, device, optimised, cinn))
                paddle.seed(0)
                for call in range(calls[-1] + 1):
                    outputs = _call(predictor, plan, feeds)
                    if call in calls:
                        wire.send(stream, {}, outputs)
        except Exception as error:
            wire.send(stream, {"error": gist(error)})
    sys.stdout.flush()
    os._exit(0)
