"""A training suite that compiles only its metric, and has a fault that to_static would bring out."""

import copy
import sys

import paddle
from paddle import nn


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        h = self.linear(x)
        h.clip_(-0.1, 0.1)
        return h * 2


class Unused(nn.Layer):
    pass


@paddle.jit.to_static(full_graph=True)
def metric(out):
    return out.square().mean()


paddle.jit.enable_to_static("--metric" in sys.argv)
model, unused = copy.deepcopy(Block()), Unused()
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
metric(model(paddle.randn([8, 4]))).backward()
optimizer.step()
