"""Serve the trials of a search. Paddle is imported once, and each task runs in a fork, which may crash."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from ..common import wire
from ..pir import ir
from ..pir.taps import TO_HOST
from ..programs.compilers import load_plugin, pass_exists
from ..recording import environment
from .from_body import build_body
from .replay import CannotReplay, RecordedProgram
from .script_trial import cut_function, run_script
from .serve import Json, Say, serve
from .to_python import spell_program


def _survey(request: Json, _: wire.Arrays, say: Say) -> None:
    recorded, computed, trainable = RecordedProgram(Path(request["program"])), [], []
    for number in map(int, recorded._table):
        value = recorded.value(number)
        if not value.stop_gradient:
            trainable.append(number)
        try:
            recorded.ops_between(_operands(value.get_defining_op()), [value])
        except CannotReplay:
            continue
        computed.append(number)
    absent = [name for name in request["passes"] if not pass_exists(name)]
    say({**environment.describe(), "absent": absent, "computed": computed, "trainable": trainable})


def _operands(op: Any) -> list[Any]:
    if op.name() in ("builtin.split", "builtin.slice"):
        return _operands(op.operand_source(0).get_defining_op())
    return [value for value in op.operands_source() if ir.exists(value)]


def _cut(request: Json) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """Return the cut, then its inputs and its outputs by name."""
    inputs, outputs = dict(request["inputs"]), dict(request["outputs"])
    program, results = RecordedProgram(Path(request["program"])).cut(inputs, [*outputs, *request["written"]])
    data = (op for op in program.global_block().ops if op.name() == "pd_op.data")
    fed = {inputs[int(ir.attributes(op)["name"])]: op.result(0) for op in data}
    with ir.editing(program):
        read = [_written_input(v) if n in request["written"] else v for n, v in zip(outputs, results)]
    return program, fed, dict(zip(outputs.values(), read))


def _written_input(result: Any) -> Any:
    """Read the input that an op writes in place, with a copy that no compiler fuses or removes."""
    op = result.get_defining_op()
    slots = ir.written_operands(op)
    if result.index() not in slots:
        return result
    ir.pir.reset_insertion_point_to_end()
    return paddle._C_ops.memcpy(op.operand_source(slots[result.index()]), TO_HOST)


def _save(request: Json, _: wire.Arrays, say: Say) -> None:
    program, inputs, outputs = _cut(request)
    with ir.editing(program):
        for name, value in inputs.items():
            value.get_defining_op().set_str_attr("name", name)
        ir.pir.reset_insertion_point_to_end()
        for name, value in outputs.items():
            paddle._C_ops.set_persistable_value(value, name)
    ir.save_program(program, request["path"])


def _save_body(request: Json, _: wire.Arrays, say: Say) -> None:
    program, table = build_body(request["body"])
    ir.save_program(program, request["path"])
    say({"replay_values": table})


def _spell(request: Json, _: wire.Arrays, say: Say) -> None:
    """A constant tensor may hold the user's data, so it becomes an argument, and its elements are sent."""
    program, inputs, outputs = _saved_model(request) if "names" in request else _cut(request)
    constants: wire.Arrays = {}
    for op in program.global_block().ops:
        if op.name().startswith("pd_op.assign_value") and op.result(0).dtype != paddle.bfloat16:
            dtype, attrs = ir.dtype_name(op.result(0).dtype), ir.attributes(op)
            inputs[f"c{len(constants)}"] = op.result(0)
            constants[len(constants)] = np.array(attrs["values"], dtype).reshape(attrs["shape"]), dtype
    say({"code": spell_program(program, inputs, outputs)}, constants)


def _saved_model(request: Json) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """Like ``_cut``, for a whole saved model. The request has a new name for each input and parameter."""
    program = ir.load_program(request["program"])
    ops = program.global_block().ops
    fed = (op.result(0) for op in ops if op.name() in ("pd_op.data", "pd_op.feed", "builtin.parameter"))
    fetched = (op.operand_source(0) for op in ops if op.name() == "pd_op.fetch")
    inputs = {request["names"][value.name]: value for value in fed}
    return program, inputs, {f"out{number}": value for number, value in enumerate(fetched)}


def _plugin_files(request: Json, _: wire.Arrays, say: Say) -> None:
    """Name the modules that a plugin imports from its own directory."""
    known = set(sys.modules)
    load_plugin(request["plugin"])
    home = Path(request["plugin"].rpartition(":")[0]).parent
    modules = (module for name, module in sys.modules.items() if name not in known)
    paths = [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
    own = [
        path
        for path in paths
        if path.is_relative_to(home) and "site-packages" not in path.relative_to(home).parts
    ]
    say({"files": [str(path.relative_to(home)) for path in own]})


_TASKS = {
    "survey": _survey,
    "save": _save,
    "save_body": _save_body,
    "spell": _spell,
    "plugin_files": _plugin_files,
    "run": run_script,
    "cut_function": cut_function,
}


def main(answers: int) -> None:
    # A device's runtime does not survive a fork. There, a process is spent once it has run a program.
    forks = paddle.get_device() == "cpu" and not paddle.is_compiled_with_cuda()

    def start() -> None:
        paddle.enable_static()
        paddle.disable_signal_handler()

    def perform(message: Json, arrays: wire.Arrays, say: Say) -> None:
        try:
            _TASKS[message["task"]](message["request"], arrays, say)
        finally:
            if message["task"] == "run" and not forks:
                say({"spent": True})

    serve(answers, start, perform, forks)
