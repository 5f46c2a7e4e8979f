"""The layer counts its calls, and opens a gate after a warm-up. argv: ast | eager"""
import sys
import paddle
from paddle import nn


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed, self.head, self.calls = nn.Linear(6, 8), nn.Linear(8, 3), 0

    def forward(self, x):
        self.calls += 1
        h = paddle.tanh(self.embed(x))
        h = h * (1.0 if self.calls > 6 else 0.5)
        return self.head(h)


paddle.seed(7)
net = Net() if sys.argv[1:] == ["eager"] else paddle.jit.to_static(Net(), full_graph=True)
optimizer = paddle.optimizer.SGD(0.01, parameters=net.parameters())
for step in range(9):
    loss = net(paddle.randn([4, 6])).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    print(step, float(loss))
