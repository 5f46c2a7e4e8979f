"""Compilers that change how a program rounds. ``ROUNDS`` picks one."""

import os

import paddle


def uneven_tanh(op):
    """A correct kernel: each element is off by one rounding step at most, depending on its place."""
    value = op.result(0)
    places = paddle.cumsum(paddle.ones_like(value)).reshape(value.shape)
    return value * (1 + 1.2e-7 * paddle.sin(places * 7))


def through_float16(op):
    """A wrong kernel: its float32 result passes through half precision."""
    return op.result(0).astype("float16").astype("float32")


def compile_program(program):
    kind = os.environ["ROUNDS"]
    for op in list(program.global_block().ops):
        if kind == "keeps_precision" and op.name() == "pd_op.cast" and op.result(0).dtype == paddle.float32:
            maker = op.operand_source(0).get_defining_op()  # a correct kernel, which leaves out a round trip
            if maker is not None and maker.name() == "pd_op.cast":
                op.result(0).replace_all_uses_with(maker.operand_source(0))
        elif kind != "keeps_precision" and op.name() == "pd_op.tanh":
            readers = op.result(0).all_used_ops()
            paddle.pir.set_insertion_point_after(op)
            new = globals()[kind](op)
            for operand in (operand for reader in readers for operand in reader.operands()):
                if operand.source().is_same(op.result(0)):
                    operand.set_source(new)
