import paddle

paddle.seed(0)
net = paddle.nn.Linear(64, 64)


@paddle.jit.to_static(full_graph=True)
def f(x):
    return (paddle.nn.functional.dropout(net(x), 0.1) ** 2).mean()


opt = paddle.optimizer.SGD(0.01, parameters=net.parameters())
out = []
for _ in range(3):
    loss = f(paddle.ones([32, 64]))
    loss.backward()
    opt.step()
    opt.clear_grad()
    out.append(round(float(loss), 3))
print("loss", out)
