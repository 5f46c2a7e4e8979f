"""Train with a rounding error under to_static alone, which Adam and ReLU then blow up.

At step 4 the script changes an attribute that to_static has frozen.
"""

import paddle
import paddle.nn.functional as F
from paddle import nn


class Net(nn.Layer):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.convs = nn.LayerList([nn.Conv2D(8, 8, 3, padding=1) for _ in range(4)])
        self.norms = nn.LayerList([nn.BatchNorm2D(8) for _ in range(4)])
        self.head = nn.Linear(8, 5)

    def forward(self, h):
        h = h if paddle.in_dynamic_mode() else h * 3 / 3
        for conv, norm in zip(self.convs, self.norms):
            h = F.relu(norm(conv(h)))
        h = h * self.gain
        return self.head(h.mean([2, 3]))


paddle.seed(0)
net = paddle.jit.to_static(Net(), full_graph=True)
optimizer = paddle.optimizer.Adam(1e-2, parameters=net.parameters())
for step in range(6):
    net.gain = 1.0 if step < 4 else 1.25
    loss = F.cross_entropy(net(paddle.randn([8, 8, 32, 32])), paddle.randint(0, 5, [8]))
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    print("result", float(loss).hex())
