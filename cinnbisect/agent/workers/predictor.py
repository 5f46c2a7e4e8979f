"""Run a saved model in Paddle Inference's Predictor, with the settings that each request gives."""

from __future__ import annotations

import os
from typing import Any

import paddle
from paddle import inference

from ..common import wire
from ..common.predictor_config import Setting
from ..pir import ir
from ..programs import cinn
from .serve import Json, Say, serve


def _call(predictor: Any, feeds: dict[str, ir.Copy], outputs: list[str], handles: bool) -> list[ir.Copy]:
    """An output hook would see oneDNN's own order of elements, so only the model's outputs are read."""
    if handles:
        for name, (array, _) in feeds.items():
            handle = predictor.get_input_handle(name)
            handle.reshape(list(array.shape))
            handle.copy_from_cpu(array)
        predictor.run()
        arrays = {name: predictor.get_output_handle(name).copy_to_cpu() for name in outputs}
    else:
        results = predictor.run([paddle.to_tensor(feeds[name][0]) for name in predictor.get_input_names()])
        arrays = {name: result.numpy() for name, result in zip(predictor.get_output_names(), results)}
    return [wire.with_dtype(arrays[name]) for name in outputs]


def _predict(request: Json, arrays: wire.Arrays, say: Say) -> None:
    """Each call's outputs are sent at once, so that the command knows how far a crash came."""
    with open(request["log"], "wb") as log:  # the only place where Paddle says which passes it runs
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    config = inference.Config(request["program"], request["parameters"])
    for setting in request["settings"]:
        Setting(**setting).apply(config)
    predictor = inference.create_predictor(config)
    say({"created": True})
    for call, numbers in enumerate(request["calls"]):
        paddle.seed(0)
        feeds = {name: arrays[number] for name, number in numbers.items()}
        outputs = _call(predictor, feeds, request["outputs"], request["handles"])
        say({"calls": call + 1}, dict(enumerate(outputs, call * len(outputs))))


def main(answers: int) -> None:
    # Each Predictor gets a process of its own, since a wrong one may damage memory. A device's runtime
    # does not survive a fork, so there the whole worker is replaced.
    forks = paddle.get_device() == "cpu" and not paddle.is_compiled_with_cuda()

    def perform(request: Json, arrays: wire.Arrays, say: Say) -> None:
        if request["task"] == "describe":
            say({"no_cinn": cinn.why_unavailable() or ""})
            return
        say({"spent": not forks})
        _predict(request, arrays, say)

    serve(answers, paddle.disable_signal_handler, perform, forks)
