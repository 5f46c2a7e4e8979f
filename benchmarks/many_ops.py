"""Three SGD steps of a program of many small ops. Usage: python many_ops.py [OPS]"""

import resource
import sys

import paddle
from paddle import nn

OPS_PER_BLOCK = 5  # matmul, add, sin, divide and add


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)
        self.register_buffer("damping", paddle.full([16], 50.0))

    def forward(self, x):
        return x + paddle.sin(self.linear(x)) / self.damping


paddle.seed(0)
count = int(sys.argv[1]) if sys.argv[1:] else 2000
model = nn.Sequential(*(Block() for _ in range(count // OPS_PER_BLOCK)))
model = paddle.jit.to_static(model, full_graph=True)
optimizer = paddle.optimizer.SGD(1e-4, parameters=model.parameters())
for _ in range(3):
    model(paddle.randn([8, 16])).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
print("peak KB", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
