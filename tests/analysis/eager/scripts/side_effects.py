"""Healthy functions that do more than compute. Running one twice without care changes what is printed."""

import hashlib
import random
import threading
import time

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.jit import to_static

paddle.seed(0)
random.seed(0)
np.random.seed(0)
log, seen, rng = [], 0, np.random.default_rng(0)
hidden_norm = nn.BatchNorm1D(8)


def data():
    x = paddle.randn([4, 8])
    x.stop_gradient = False
    return x


def show(name, *things):
    def text(thing):
        return hashlib.sha256(thing.numpy().tobytes()).hexdigest()[:12] if paddle.is_tensor(thing) else thing

    print("result", name, *map(text, things))


def train(name, net, loss=lambda net: net(data()).square().mean(), steps=2):
    optimizer = paddle.optimizer.Adam(0.01, parameters=net.parameters())
    for _ in range(steps):
        loss(net).backward()
        optimizer.step()
        optimizer.clear_grad()
    show(name, *net.state_dict().values(), *optimizer.state_dict())


class Deep(nn.Layer):
    """Enough ops for SOT to compile them."""

    def __init__(self):
        super().__init__()
        self.linears = nn.LayerList([nn.Linear(8, 8) for _ in range(4)])

    def forward(self, x):
        for linear in self.linears:
            x = x + paddle.tanh(linear(x)) * 0.5
        return x


class Inner(Deep):
    def forward(self, x):
        global seen
        seen += 1
        return hidden_norm(super().forward(x))  # only this method names that layer


class Busy(nn.Layer):
    calls = 0

    def __init__(self):
        super().__init__()
        self.inner, self.counts = Inner(), np.zeros(2)

    def forward(self, x):
        h = self.inner(x)
        Busy.calls += 1
        self.counts[0] += 1
        log.append(len(log))
        print("result printed in forward")
        self.extra_loss = h.abs().mean()
        return F.dropout(h, 0.5) * (random.random() + float(np.random.rand()) + float(rng.random()))


busy = to_static(Busy())
train("busy", busy, lambda net: net(data()).square().mean() + net.extra_loss)
show("python", Busy.calls, seen, log, busy.counts, random.random(), np.random.rand(), rng.random())
show("hidden", hidden_norm._mean, hidden_norm.weight.grad)


class Cached(Deep):
    def __init__(self):
        super().__init__()
        self.table, self.calls = None, 0

    def forward(self, x):
        self.calls += 1  # to_static freezes this, and no result depends on it
        if self.table is None:
            self.table = paddle.arange(8, dtype="float32")
        return super().forward(x) * self.table


train("cached", to_static(Cached(), full_graph=True))


class Branches(Deep):
    """The executor draws these masks in an order of its own."""

    def forward(self, x):
        late = F.dropout(super().forward(x), 0.5)
        return late + paddle.randn([4, 8])


to_static(Branches(), full_graph=True)(data()).sum().backward()
paddle.seed(1)


def tied(net):
    x = data() * 2
    return (x + net(x)).mean() + (net(x) @ net.linears[0].weight).mean()


train("tied", to_static(Deep(), full_graph=True), tied)


def unrolled(cell):
    """More calls than keep their eager runs, each of which returns one tensor twice."""
    state, total = data(), 0
    for _ in range(18):
        output, state = cell(data(), state)
        total += output.mean()
    return total


train("unrolled", to_static(nn.GRUCell(8, 8), full_graph=True), unrolled, steps=1)


class Recomputed(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = Deep(), Deep()

    def forward(self, x):
        return recompute(self.second, self.first(x))


train("recomputed", to_static(Recomputed()))

inside = Deep()
inside_optimizer = paddle.optimizer.Adam(0.01, parameters=inside.parameters())


@to_static
def whole_step(x):
    inside(x).square().mean().backward()
    inside_optimizer.step()
    inside_optimizer.clear_grad()


for _ in range(2):
    whole_step(data())
show("whole step", *inside.parameters(), *inside_optimizer.state_dict())

evaluated = to_static(Deep(), full_graph=True)
evaluated.eval()
show("evaluated without no_grad", evaluated(np.ones([4, 8], "float32")), evaluated(data()).mean())

drawn = []


def load():
    for _ in range(150):
        drawn.append((float(paddle.rand([])), np.random.rand(), random.random()))
        time.sleep(0.001)


loaded, fixed, loader = to_static(Deep(), full_graph=True), data(), threading.Thread(target=load)
loaded(fixed)
loader.start()
train("beside a loader", loaded, lambda net: net(fixed).square().mean(), steps=20)
loader.join()
show("loader", hashlib.sha256(repr(drawn).encode()).hexdigest())

hooked, fired = to_static(Deep(), full_graph=True), []
hooked.linears[0].weight.register_hook(lambda gradient: fired.append(1) or gradient * 2)
train("hooked", hooked)
show("hooks", fired, nn.Linear(2, 2).weight.name)
