"""The kernel for the gradient of the first tanh dies at step 1."""
import paddle

net = paddle.nn.Linear(8, 8)
opt = paddle.optimizer.SGD(0.1, parameters=net.parameters())


@paddle.jit.to_static(full_graph=True)
def f(x):
    y = paddle.tanh(net(x))
    y = paddle.tanh(y * 0.5)
    return y.mean()


for step in range(3):
    f(paddle.ones([8, 8])).backward()
    opt.step()
    opt.clear_grad()
