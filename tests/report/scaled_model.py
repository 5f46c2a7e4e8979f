"""oneDNN folds both scales into the fc, and keeps only one."""

import numpy as np
import paddle
from paddle import nn


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(12, 16), nn.Linear(16, 16), nn.Linear(16, 5)

    def forward(self, x):
        h = paddle.tanh(self.first(x))
        h = self.second(h) * 0.25 * 1.5  # <b>the fault</b>
        return self.last(paddle.sin(h))


paddle.seed(7)
net = Net()
net.eval()
net = paddle.jit.to_static(net, full_graph=True)
with paddle.no_grad():
    for seed in range(2):
        net(paddle.to_tensor(np.random.default_rng(seed).standard_normal((8, 12)).astype("float32")))
