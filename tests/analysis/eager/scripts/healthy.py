"""Many ways to use to_static that all behave as eager mode does. Each prints its exact results."""

import hashlib
from dataclasses import dataclass

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.jit import to_static

paddle.seed(0)


def data(*shape):
    x = paddle.randn(shape)
    x.stop_gradient = False
    return x


def show(name, loss, *leaves):
    loss.backward()
    gradients = b"".join(leaf.grad.numpy().tobytes() for leaf in leaves if leaf.grad is not None)
    print("result", name, float(loss).hex(), hashlib.sha256(gradients).hexdigest())


class Cube(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensor()
        return dy * 3 * x * x


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1D(4, 4, 3, padding=1), nn.BatchNorm1D(4)
        self.layers = nn.LayerList([nn.Linear(6, 6) for _ in range(3)])
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        h = self.norm(self.conv(x))  # the bias has a gradient of zero, and so holds only noise
        for layer in self.layers:
            h = h + F.dropout(paddle.tanh(layer(h)), 0.2)
        if h.mean() > -100:
            h = Cube.apply(h * 0.1)
        for layer in self.layers:
            h = F.gelu(layer(h)) * paddle.full([6], 0.5) - h.detach()
        return h


for name, full_graph in (("layer", True), ("sot", False)):
    net, x = to_static(Block(), full_graph=full_graph), data(2, 4, 6)
    show(name, net(x).square().mean(), x, *net.parameters())

shared = nn.Linear(4, 4)


@to_static(full_graph=True)
def twice(x):
    hidden = paddle.tanh(shared(x))
    return {"hidden": hidden, "sum": (hidden * hidden).sum(), "rank": 2, "nothing": None}


x = data(3, 4)
first = twice(x)
show("twice", twice(first["hidden"])["sum"] + first["sum"] + shared.weight.sum(), x, shared.weight)


@to_static(full_graph=True)
def loop(x, count):
    done = paddle.zeros([], "int64")
    while done < count:
        x = paddle.sin(x) * 2
        done += 1
    return x + 1


print("result loop", loop(paddle.randn([5]), paddle.to_tensor(4)).numpy().tobytes().hex())


@to_static(full_graph=True, input_spec=[paddle.static.InputSpec([None, 4])])
def dynamic(x):
    return F.softmax(shared(x)).reshape([x.shape[0], 2, 2]), x.shape[0]


for rows in (2, 5):
    x = data(rows, 4)
    show("dynamic", dynamic(x)[0].square().sum(), x)


@dataclass
class Options:
    scale: float


@to_static
def outer(x, options):
    for _ in range(4):
        x = paddle.cos(twice(x)["hidden"]) * options.scale + x
    print("a graph break", x.numpy().shape)
    x = x.clone()
    x[0] = 0.5
    return x * x


x = data(3, 4)
show("nested", outer(x, Options(0.5)).sum(), x, shared.weight)


x = data(3, 4)
(gradient,) = paddle.grad(twice(x)["sum"], x)
print("result grad", gradient.numpy().tobytes().hex())

ready = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.ReLU())
ready = to_static(ready, full_graph=True)
for _ in range(2):
    show("ready-made", ready(paddle.to_tensor([1, 3, 3])).sum(), *ready.parameters())

table = nn.Embedding(9, 4, sparse=True)


@to_static
def small(ids, x):  # SOT leaves this to eager mode, where the table's gradient is sparse
    return table(ids) * x * x


x = data(3, 4)
(slope,) = paddle.grad(small(paddle.to_tensor([1, 3, 3]), x).sum(), x, create_graph=True)
show("second order", slope.square().sum() + small(paddle.to_tensor([2, 2, 5]), x).sum(), x)


@to_static(full_graph=True)
def passing(x, nothing):
    with paddle.no_grad():
        scale = x.abs().max()
    return x, paddle.concat([x / scale, nothing]).astype("bfloat16"), [x > 0]


x = data(3, 4)
same, half, _ = passing(x, paddle.zeros([0, 4]))
show("passed on", twice(same)["sum"] + half.astype("float32").sum() + x.sum(), x)
