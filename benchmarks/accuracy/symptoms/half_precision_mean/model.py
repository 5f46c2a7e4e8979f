import numpy as np
import paddle

paddle.seed(0)
rng = np.random.default_rng(0)
net = paddle.nn.Linear(64, 1)


@paddle.jit.to_static(full_graph=True)
def f(x, y):
    m = x.mean(-1, keepdim=True)
    var = (x * x).mean(-1, keepdim=True) - m * m
    h = (x - m) * paddle.rsqrt(var.abs() + 1e-5)
    return ((net(h) - y) ** 2).mean()


opt = paddle.optimizer.SGD(0.01, parameters=net.parameters())
out = []
for _ in range(3):
    x = paddle.to_tensor((40 + rng.normal(size=(16, 64))).astype("float32"))
    loss = f(x, paddle.ones([16, 1]))
    loss.backward()
    opt.step()
    opt.clear_grad()
    out.append(round(float(loss), 4))
print("loss", out)
