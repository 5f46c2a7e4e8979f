"""A gated layer. CINN merges its two matmuls, and slices their product inside the next kernel."""

import os

import paddle
from paddle import nn

os.environ["FAKE_CINN_DIRTY"] = "1"
paddle.seed(7)
gate, value = (nn.Linear(8, 8, bias_attr=False) for _ in range(2))


@paddle.jit.to_static(full_graph=True)
def layer(x):
    mixed = paddle.exp(gate(x)) * paddle.tanh(value(x))
    return mixed - mixed.sum(-1, keepdim=True)


with paddle.no_grad():
    layer(paddle.randn([4, 8]))
