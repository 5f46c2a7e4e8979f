"""A compiler plugin that spoils the result of one op.

``PLANT=OP[:N],...`` names the N-th such op of each program that has one, or ``all``;
without it nothing changes.
``PLANT_KIND`` is ``scale`` (the default), ``nan`` or ``zero``. ``PLANT_RANK`` limits it to one rank.
``PLANT_STATISTICS`` loses the updates of a batch norm's statistics.
"""

import os

import paddle


def all_ops(block):
    for op in block.ops:
        for inner in op.blocks() if op.num_regions() else ():
            yield from all_ops(inner)
        yield op


def spoil(value):
    kind = os.environ.get("PLANT_KIND", "scale")
    if value.dtype == paddle.bool:
        return paddle._C_ops.logical_not(value)
    if value.dtype in (paddle.float16, paddle.bfloat16):  # the CPU has no half-precision arithmetic
        return paddle._C_ops.cast(spoil(paddle._C_ops.cast(value, paddle.float32)), value.dtype)
    factor, bias = {"scale": (2.0, 0.0), "nan": (1.0, float("nan")), "zero": (0.0, 0.0)}[kind]
    return paddle._C_ops.scale(value, factor, bias, True)


def lose_statistics(program):
    """Each batch norm updates copies of its running statistics."""
    for op in (op for op in program.global_block().ops if op.name() == "pd_op.batch_norm"):
        paddle.pir.set_insertion_point(op)
        for position in (1, 2):
            op.operand(position).set_source(paddle._C_ops.assign(op.operand_source(position)))


def compile_program(program):
    if "PLANT_STATISTICS" in os.environ:
        lose_statistics(program)
    if os.environ.get("PLANT_RANK", "") in ("", os.environ.get("PADDLE_TRAINER_ID")):
        for request in os.environ.get("PLANT", "").split(","):
            plant(program, *request.split(":"))


def plant(program, name, number=0):
    ops = [op for op in all_ops(program.global_block()) if op.name() == f"pd_op.{name}"]
    for op in ops if number == "all" else ops[int(number) :][:1]:
        value = next(result for result in op.results() if not result.use_empty())
        readers = value.all_used_ops()
        paddle.pir.set_insertion_point_after(op)
        spoiled = spoil(value)
        for reader in readers:
            for operand in reader.operands():
                if operand.source().is_same(value):
                    operand.set_source(spoiled)


def lose_writes(program):
    """Another compiler, which drops the updates of running statistics."""
    for op in [op for op in program.global_block().ops if op.name() == "pd_op.assign_out_"]:
        program.global_block().remove_op(op)


def meddle(program):
    """Another compiler, with three faults that hide from a plain comparison of kernels' outputs."""
    block = program.global_block()
    for op in list(block.ops):
        if op.name() == "pd_op.assign_out_":
            op.result(0).replace_all_uses_with(op.operand_source(0))
            block.remove_op(op)
        elif op.name() in ("pd_op.exp", "pd_op.add"):
            paddle.pir.set_insertion_point(op)
            first = op.operand_source(0)
            is_exp = op.name() == "pd_op.exp"
            new = paddle._C_ops.exp_(first) if is_exp else paddle._C_ops.add(first * 2, op.operand_source(1))
            op.result(0).replace_all_uses_with(new)
            block.remove_op(op)
