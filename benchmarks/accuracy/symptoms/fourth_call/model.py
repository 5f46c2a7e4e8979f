import numpy as np
import paddle

paddle.seed(0)
rng = np.random.default_rng(0)
net = paddle.nn.Linear(8, 4)


@paddle.jit.to_static(full_graph=True, input_spec=[paddle.static.InputSpec([-1, 8])])
def f(x):
    return (paddle.tanh(net(x)) ** 2).mean()


opt = paddle.optimizer.SGD(0.1, parameters=net.parameters())
out = []
for _ in range(3):
    total = 0
    for rows in (8, 8, 8, 5):  # gradient accumulation; the last micro-batch is smaller
        loss = f(paddle.to_tensor(rng.normal(size=(rows, 8)).astype("float32")))
        loss.backward()
        total += float(loss)
    opt.step()
    opt.clear_grad()
    out.append(round(total, 4))
print("loss", out)
