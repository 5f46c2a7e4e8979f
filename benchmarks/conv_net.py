"""One call of a small detector's backbone: 16 blocks of two convolutions, on images of 224 x 224.

With `wrong`, its batch norms use the batch's own statistics, which oneDNN's kernel gets wrong.
With `kept`, a small head is called 1,000 times with gradients on, and the script keeps the outputs.
"""

import sys

import paddle
from paddle import nn


class Block(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.wide = nn.Sequential(nn.Conv2D(width, width, 3, padding=1, groups=width), nn.BatchNorm2D(width))
        self.deep = nn.Sequential(nn.Conv2D(width, width, 1), nn.BatchNorm2D(width))

    def forward(self, x):
        return nn.functional.relu(x + self.deep(nn.functional.relu(self.wide(x))))


def stage(before, width):
    return [nn.Conv2D(before, width, 3, stride=2, padding=1), *(Block(width) for _ in range(4))]


paddle.seed(0)
net = nn.Sequential(*stage(3, 24), *stage(24, 48), *stage(48, 96), *stage(96, 96))
if "kept" in sys.argv:
    head = nn.Sequential(nn.Linear(96, 384), nn.GELU(), nn.Linear(384, 96))
    head = paddle.jit.to_static(head, full_graph=True)
    outputs = [head(paddle.randn([49, 96])) for _ in range(1000)]
else:
    for layer in net.sublayers():
        layer.training = "wrong" in sys.argv
    net.training = False
    with paddle.no_grad():
        paddle.jit.to_static(net, full_graph=True)(paddle.randn([2, 3, 224, 224]))
