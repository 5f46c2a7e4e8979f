import paddle
from paddle import nn


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, x, y):
        logits = self.fc(x)
        loss = nn.functional.cross_entropy(logits.reshape([-1, 3]), y)
        return loss, logits


paddle.seed(0)
net = paddle.jit.to_static(Net(), full_graph=True)
opt = paddle.optimizer.SGD(0.1, parameters=net.parameters())
for _ in range(3):
    x = paddle.rand([2, 4])
    want = net.fc(x).numpy()
    loss, logits = net(x, paddle.to_tensor([0, 1]))
    print("logits gap", abs(logits.numpy() - want).max(), "row sums", logits.numpy().sum(1))
    loss.backward()
    opt.step()
    opt.clear_grad()
