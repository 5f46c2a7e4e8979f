"""A model with two reshapes in a row, and a fake of the CINN pass that merges them."""

import paddle


def compile_program(program):
    """The second reshape stays, and reads a kernel's output in place of the first reshape's."""
    block = program.global_block()
    (tanh,) = [op for op in block.ops if op.name() == "pd_op.tanh"]
    first, second = [op for op in block.ops if op.name() == "pd_op.reshape"]
    paddle.pir.set_insertion_point(tanh)
    second.operand(0).set_source(paddle.tanh(tanh.operand_source(0)))  # a new op, as a kernel is
    block.remove_op(first)
    block.remove_op(tanh)


@paddle.jit.to_static(full_graph=True)
def project(x, weight):
    return paddle.tanh(x).reshape([2, 12]).reshape([4, 6]) @ weight


if __name__ == "__main__":
    project(paddle.randn([3, 8]), paddle.randn([6, 3]))
