"""Only rank 1 has the faulty kernel, which goes wrong from step 1."""
import paddle

net = paddle.nn.Linear(8, 4)


@paddle.jit.to_static(full_graph=True)
def f(x):
    return paddle.tanh(net(x)).mean()


with paddle.no_grad():
    for step in range(3):
        f(paddle.full([8, 8], 0.1 + step))
