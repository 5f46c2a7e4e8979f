# Train, then evaluate. Only the eval program meets the faulty oneDNN softplus.
import paddle
from paddle import nn

paddle.seed(0)


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.b(paddle.sin(nn.functional.softplus(paddle.sin(self.a(x)) * 3, threshold=1))).mean()


net = paddle.jit.to_static(Net(), full_graph=True)
opt = paddle.optimizer.SGD(0.1, parameters=net.parameters())
for _ in range(10):
    net(paddle.rand([3, 4])).backward()
    opt.step()
    opt.clear_grad()
net.eval()
with paddle.no_grad():
    print("eval", float(net(paddle.rand([3, 4]))))
