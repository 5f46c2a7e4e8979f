"""Two of the rewrites that CINN makes outside its kernels."""

from collections import defaultdict

import paddle


def reduce_as_to_sum(program):
    block = program.global_block()
    with paddle.static.program_guard(program):
        for op in [op for op in block.ops if op.name() == "pd_op.reduce_as"]:
            value, shape = op.operand_source(0), op.result(0).shape
            if shape == [1] or min([0, *shape, *value.shape]) < 0:
                continue
            paddle.pir.set_insertion_point(op)
            op.result(0).replace_all_uses_with(value if value.shape == shape else _sum_to(value, shape))
            block.remove_op(op)


def _sum_to(value, shape):
    extra = len(value.shape) - len(shape)
    axes = [n for n, size in enumerate(value.shape) if n < extra or size != shape[n - extra]]
    keep = not extra or [size for n, size in enumerate(value.shape) if n not in axes] != shape
    total = paddle._C_ops.sum(value, axes, value.dtype, keep)
    return paddle._C_ops.squeeze(total, list(range(extra))) if keep and extra else total


def parallel_matmuls(program):
    by_input = defaultdict(list)
    for op in program.global_block().ops:
        if op.name() == "pd_op.matmul" and not (op.attrs()["transpose_x"] or op.attrs()["transpose_y"]):
            weight = op.operand_source(1)
            if len(weight.shape) == 2 and _is_an_input(weight) and min(op.result(0).shape) > 0:
                by_input[op.operand_source(0).hash()].append(op)
    return [ops for ops in by_input.values() if len(ops) > 1]


def merge_parallel_matmuls(program, swap):
    """Multiply once by the joined weights, and slice. With ``swap``, the first two slices change places."""
    for ops in parallel_matmuls(program):
        weights = [op.operand_source(1) for op in ops]
        paddle.pir.set_insertion_point(ops[0])
        product, start = paddle.matmul(ops[0].operand_source(0), paddle.concat(weights, 1)), 0
        if swap and weights[0].shape == weights[1].shape:
            ops[:2], swap = ops[1::-1], False
        for op, weight in zip(ops, weights):
            axis, end = len(product.shape) - 1, start + weight.shape[1]
            op.result(0).replace_all_uses_with(paddle.slice(product, [axis], [start], [end]))
            start = end
        for op in ops:
            program.global_block().remove_op(op)


def _is_an_input(value):
    producer = value.get_defining_op()
    return producer is None or producer.name() in ("builtin.parameter", "pd_op.data")
