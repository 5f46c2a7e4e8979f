"""A healthy script."""

import paddle
from paddle import nn

net = paddle.jit.to_static(nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)), full_graph=True)
with paddle.no_grad():
    print(net(paddle.randn([8, 16])).sum())
