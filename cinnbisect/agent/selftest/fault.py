"""Compilers that compute a sine where the program asks for ``tanh``."""

import inspect
import os
from typing import Any

import paddle


def plant(program: Any) -> None:
    block = program.global_block()
    for op in [op for op in block.ops if op.name() == "pd_op.tanh"]:
        paddle.pir.set_insertion_point(op)
        op.result(0).replace_all_uses_with(paddle.sin(op.operand_source(0)))
        block.remove_op(op)


def plant_then_cinn(program: Any) -> None:
    """The fault ends up inside a real kernel. Like one of CINN's own, it spares an op that is denied."""
    if "tanh" not in os.environ.get("FLAGS_deny_cinn_ops", "").split(";"):
        plant(program)
    inspect.unwrap(paddle.base.libpaddle.pir.apply_cinn_pass)(program)
