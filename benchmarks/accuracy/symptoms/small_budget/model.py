import paddle

paddle.seed(0)
w = paddle.create_parameter([8], "float32", default_initializer=paddle.nn.initializer.Constant(1))
net = paddle.nn.Sequential(*[m for _ in range(3) for m in (paddle.nn.Linear(8, 8), paddle.nn.Sigmoid())])


@paddle.jit.to_static(full_graph=True)
def f(x):
    h = paddle.tanh(x * w).mean(0, keepdim=True)  # x is 8 MB
    return (net(h * 5) ** 2).mean() + h.sum()


opt = paddle.optimizer.SGD(0.1, parameters=[w, *net.parameters()])
out = []
for _ in range(4):
    loss = f(paddle.rand([1 << 18, 8]))
    loss.backward()
    opt.step()
    opt.clear_grad()
    out.append(round(float(loss), 3))
print("loss", out)
