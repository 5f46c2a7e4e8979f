import paddle

paddle.seed(0)
net = paddle.nn.Linear(16, 16)
mask = paddle.triu(paddle.full([16, 16], -1e9), 1)


@paddle.jit.to_static(full_graph=True)
def logits(x, mask):
    return net(x) + mask


opt = paddle.optimizer.SGD(0.1, parameters=net.parameters())
out = []
for _ in range(3):
    loss = paddle.nn.functional.cross_entropy(
        logits(paddle.rand([16, 16]), mask), paddle.arange(16)
    )  # eager loss
    loss.backward()
    opt.step()
    opt.clear_grad()
    out.append(round(float(loss), 3))
print("loss", out)
