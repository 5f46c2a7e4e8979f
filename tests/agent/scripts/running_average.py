"""A kernel that both returns a value and updates a running statistic in place."""

import paddle

average = paddle.zeros([8])


@paddle.jit.to_static(full_graph=True)
def update(x, average):
    centred = x * 2 - average
    paddle.assign(average * 0.9 + centred * 0.1, average)
    return centred


with paddle.no_grad():
    for _ in range(3):
        update(paddle.randn([8]), average)
