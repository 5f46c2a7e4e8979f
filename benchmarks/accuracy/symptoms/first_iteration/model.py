import paddle

paddle.seed(0)
net = paddle.nn.Linear(8, 8)


@paddle.jit.to_static(full_graph=True)
def f(x, n):
    y = net(x)
    h = y.detach()
    i = paddle.zeros([], "int64")
    while i < n:
        h = h + paddle.tanh(h) * 0.1
        i += 1
    return ((y - h.detach()) ** 2).mean()


opt = paddle.optimizer.SGD(0.05, parameters=net.parameters())
out = []
for _ in range(6):
    loss = f(paddle.rand([4, 8]), paddle.full([], 4, "int64"))
    loss.backward()
    opt.step()
    opt.clear_grad()
    out.append(round(float(loss), 3))
print("loss", out)
