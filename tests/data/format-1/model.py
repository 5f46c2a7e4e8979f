import paddle

linear = paddle.nn.Linear(8, 8)


@paddle.jit.to_static(full_graph=True)
def forward(x):
    return paddle.sin(linear(paddle.tanh(x)) * 0.25 * 1.5)


with paddle.no_grad():
    linear.weight.stop_gradient = linear.bias.stop_gradient = True
    forward(paddle.randn([8, 8]))
