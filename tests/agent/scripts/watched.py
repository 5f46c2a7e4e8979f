"""Scripts for the watch. The first argument picks one."""

import sys

import numpy as np
import paddle
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)


class Stateful(nn.Layer):
    """It draws random numbers, keeps running statistics, and writes to its argument."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 8), nn.BatchNorm1D(8), nn.Linear(8, 1)

    def forward(self, x):
        x[:, 0] = x[:, 0] + 1
        hidden = nn.functional.dropout(self.norm(self.first(x)), 0.3)
        return self.last(paddle.tanh(hidden)).square().mean()


def stateful():
    net = paddle.jit.to_static(Stateful(), full_graph=True)
    optimizer = paddle.optimizer.Adam(0.05, parameters=net.parameters())
    for _ in range(8):
        x = paddle.randn([6, 8])
        loss = net(x) + net(x)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        print("loss", float(loss).hex(), float(x.sum()).hex())
    print("parameters", [float(value.sum()).hex() for value in net.state_dict().values()])


class Shared(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, x, same):
        x[:, 0] = 0.5
        return self.last(paddle.tanh(self.first(x + same))).square().mean()


def frozen_and_shared():
    """A layer is frozen after tracing, and one tensor is given twice and written."""
    net = paddle.jit.to_static(Shared(), full_graph=True)
    optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
    for step in range(5):
        net.first.weight.stop_gradient = step > 2
        x = paddle.randn([6, 8])
        net(x, x).backward()
        optimizer.step()
        optimizer.clear_grad()


def returned_and_used():
    @paddle.jit.to_static(full_graph=True)
    def function(x):
        scaled = x * 3.0
        return scaled, paddle.sin(scaled)  # the writer

    with paddle.no_grad():
        function(paddle.randn([4, 8]))


def fails_late():
    """Its own code fails at step 5, in a compiled call, with or without the compiler."""
    net = paddle.jit.to_static(nn.Sequential(nn.Embedding(4, 2), nn.Tanh()), full_graph=True)
    optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
    for step in range(8):
        net(paddle.to_tensor([9 if step == 5 else 1])).backward()
        optimizer.step()


def overflowing():
    """The loss scaler starts so high that it skips the first steps."""
    net = paddle.jit.to_static(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)), full_graph=True)
    optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
    for step in range(12):
        loss = net(paddle.ones([2, 4])).mean()
        (loss * (np.inf if step < 4 else 1.0)).backward()
        for parameter in net.parameters() if step < 4 else ():
            parameter.clear_grad()
        optimizer.step()
        optimizer.clear_grad()


def repeating():
    @paddle.jit.to_static(full_graph=True)
    def function(x):
        for _ in range(5):
            x = paddle.sin(x) + 0.3
        return x

    function(paddle.randn([4, 8]))


def ranking():
    """The scores of a constant input tie. A correct kernel breaks the ties by its rounding."""

    @paddle.jit.to_static(full_graph=True)
    def function(x, boxes):
        best = paddle.topk(paddle.tanh(x), 8)[1]
        return best, paddle.gather(boxes, best)

    function(paddle.full([64], 0.3), paddle.randn([64, 4]))


def threshold():
    """A gate keeps the scores that reach the second best, so in each row one is compared with itself."""

    @paddle.jit.to_static(full_graph=True)
    def function(x):
        kept = x * (x >= paddle.topk(x, 2)[0][:, 1:]).astype("float32")
        return kept.sum() + paddle.exp(x.mean())

    function(paddle.randn([32, 3]))


def mixed_precision():
    """Its second layer's input passes through bfloat16, as under AMP."""
    first, last = nn.Linear(32, 32), nn.Linear(32, 4)
    optimizer = paddle.optimizer.SGD(0.1, parameters=first.parameters() + last.parameters())

    @paddle.jit.to_static(full_graph=True)
    def function(x):
        return last(paddle.tanh(first(x)).astype("bfloat16").astype("float32")).square().mean()

    for _ in range(30):
        function(paddle.randn([16, 32])).backward()
        optimizer.step()
        optimizer.clear_grad()


def long_sum():
    @paddle.jit.to_static(full_graph=True)
    def function(x):
        return paddle.sum(x * x)

    with paddle.no_grad():
        function(paddle.rand([8, 8400, 4]))


def indices():
    @paddle.jit.to_static(full_graph=True)
    def function(x):
        return paddle.nonzero(x > 0).squeeze(1), paddle.full([], 3, "int64")

    with paddle.no_grad():
        for _ in range(8):
            function(paddle.randn([64]))


def detached():
    @paddle.jit.to_static(full_graph=True)
    def function(x):
        clipped = x.detach().clip(0, 1)
        return paddle.log(clipped.clip(1e-3, 1) / (1 - clipped).clip(1e-3, 1))

    with paddle.no_grad():
        function(paddle.rand([9, 4]))


def statistics_as_arguments():
    """This op's name has no underscore, and yet it updates the running statistics in place."""

    @paddle.jit.to_static(full_graph=True)
    def function(x, mean, variance):
        return paddle._C_ops.batch_norm(
            x, mean, variance, None, None, False, 0.9, 1e-5, "NCHW", False, False
        )[0]

    with paddle.no_grad():
        function(paddle.randn([2, 4, 3, 3]) + 1, paddle.zeros([4]), paddle.ones([4]))


def saturated():
    """Most of its gradient comes in where the tanh is flat."""
    layer = nn.Linear(8, 8)

    @paddle.jit.to_static(full_graph=True)
    def function(x):
        h = layer(x) * 12
        return (paddle.tanh(h) * (1 + 1e4 * (h.abs() > 7).astype("float32"))).sum()

    function(paddle.randn([16, 8])).backward()


def one_tanh():
    @paddle.jit.to_static(full_graph=True)
    def function(x):
        return paddle.tanh(x) * 2

    function(paddle.randn([8, 8]))


def folded_batch_norms():
    layers = [layer for _ in range(4) for layer in (nn.Conv2D(4, 4, 1), nn.BatchNorm2D(4), nn.ReLU())]
    net = nn.Sequential(*layers)
    net.training = False  # the batch norms stay in training mode
    with paddle.no_grad():
        paddle.jit.to_static(net, full_graph=True)(paddle.randn([2, 4, 8, 8]))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
