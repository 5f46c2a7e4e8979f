"""Convolutions with as many channels as rows and columns, and a fake of the pass that makes them NHWC.

The real pass acts only on float16 convolutions, which the CPU wheel cannot run.
"""

import paddle
from paddle import nn
from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer

SIZE = 8


def channels_last(op, value):
    if op.name() == "pd_op.relu":
        return nn.functional.relu(value)
    return nn.functional.conv2d(value, op.operand_source(1), padding=1, data_format="NHWC")


def change_layout(program):
    block = program.global_block()
    chain = [op for op in block.ops if op.name() in ("pd_op.conv2d", "pd_op.relu")]
    with paddle.static.program_guard(program):
        paddle.pir.set_insertion_point(chain[-1])
        value = paddle.transpose(chain[0].operand_source(0), [0, 2, 3, 1])
        for op in chain:
            value = channels_last(op, value)
            value.get_defining_op().chunk_id = op.chunk_id  # the real pass keeps each op's origin
        chain[-1].result(0).replace_all_uses_with(paddle.transpose(value, [0, 3, 1, 2]))
    for op in reversed(chain):
        block.remove_op(op)


def append_backward(self, runnable, original=PartialProgramLayer._append_backward):
    if self._backend.is_cinn():
        change_layout(runnable.program)
    return original(self, runnable)


PartialProgramLayer._append_backward = append_backward
layers = [
    layer for _ in range(3) for layer in (nn.Conv2D(SIZE, SIZE, 3, padding=1, bias_attr=False), nn.ReLU())
]
model = paddle.jit.to_static(nn.Sequential(*layers, nn.AdaptiveAvgPool2D(1)), full_graph=True)
model(paddle.randn([2, SIZE, SIZE, SIZE])).square().mean().backward()
