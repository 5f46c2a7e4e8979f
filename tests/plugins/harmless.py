"""A compiler plugin that changes the program and no bit of its results: it copies each tanh's input."""

import paddle


def compile_program(program):
    for op in [op for op in program.global_block().ops if op.name() == "pd_op.tanh"]:
        paddle.pir.set_insertion_point(op)
        op.operand(0).set_source(paddle._C_ops.assign(op.operand_source(0)))
