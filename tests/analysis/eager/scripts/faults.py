"""Functions that to_static really gets wrong. The comment on a guilty line names the fault and its phase."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.jit import to_static

first, second = nn.Linear(8, 8), nn.Linear(8, 8)


def call(function, times=1):
    paddle.seed(1)
    for _ in range(times):
        x = paddle.randn([4, 8])
        x.stop_gradient = False
        result = function(x)
        paddle.utils.flatten(result)[0].square().sum().backward()


class Counting(nn.Layer):
    calls = 0

    def forward(self, x):
        self.calls += 1
        h = paddle.tanh(first(x))
        h = h * self.calls  # frozen counter, forward
        return second(h)


call(to_static(Counting(), full_graph=True), times=2)


@to_static(full_graph=True)
def numpy_noise(x):
    h = paddle.tanh(first(x))
    noise = paddle.to_tensor(np.random.rand(8).astype("float32"))  # frozen noise, forward
    return second(h + noise)


call(numpy_noise, times=2)


@to_static(full_graph=True)
def write_through_view(x):
    h = first(x)
    row = h[1]
    row[2:] = 0.0  # view, forward
    h = paddle.tanh(h)
    return second(h)


call(write_through_view)


@to_static(full_graph=True)
def lost_write(x):
    mask = paddle.full([x.shape[0], 8], 0.5)
    h = first(x) * mask
    h.scale_(  # long statement, forward
        3.0,
    )
    return second(h)


call(lost_write)


@to_static(full_graph=True)
def same_draw(x):
    logits = first(x)
    samples = []
    for _ in range(2):
        samples.append(F.gumbel_softmax(logits))  # merged draws, forward
    return second(samples[0] - 2 * samples[1])


call(same_draw)


@to_static(full_graph=True)
def other_type(x):
    h = first(x)
    h = h.astype("float32" if paddle.in_dynamic_mode() else "float64")  # type, forward
    return paddle.tanh(h) * 2


call(other_type)


@to_static(full_graph=True)
def stopped(x):
    h = paddle.tanh(first(x))
    h = h * 2 if paddle.in_dynamic_mode() else h.detach() * 2  # lost gradient, backward
    return second(h)


call(stopped)


@to_static(full_graph=True)
def leaking(x):
    h = paddle.tanh(first(x))
    gate = h.detach() * 2 if paddle.in_dynamic_mode() else h * 2  # extra gradient, backward
    gate = F.sigmoid(gate)
    return second(gate * x)


call(leaking)


@to_static(full_graph=True)
def branch_write(x):
    h = first(x)
    if h.abs().mean() > 0:
        h[0] = 1.0  # write in a branch, backward
    return second(h * x)


call(branch_write)


class Tracking(nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", paddle.zeros([8]))

    def forward(self, x):
        h = first(x)
        self.total.add_(h.detach().mean(0))  # lost state, forward
        return second(h)


call(to_static(Tracking(), full_graph=True))


@to_static(full_graph=True)
def in_a_loop(x):
    h, done = x.detach(), paddle.zeros([], "int64")
    while done < 3:
        h = paddle.sin(h)
        h.scale_(2.0)  # loop, forward
        done += 1
    return second(h)


call(in_a_loop)

norm = nn.BatchNorm1D(8)


@to_static(full_graph=True)
def before_a_norm(x):
    h = first(x).detach()
    h.scale_(3.0)  # seen only in running statistics, forward
    return second(norm(h))


call(before_a_norm)
