"""Training scripts in each form that Paddle compiles. The first argument picks one.

A comment such as ``# at sot`` marks the line on which a test plants its fault.
"""

import os
import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.autograd import PyLayer
from paddle.static import InputSpec

paddle.seed(1)
rng = np.random.default_rng(1)


def data(*shape):
    return paddle.to_tensor(rng.standard_normal(shape or (4, 8)).astype("float32"))


class Net(nn.Layer):
    def __init__(self, middle):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(8, 8), nn.Linear(8, 8), middle

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


def train(net, loss=None, steps=3, full_graph=True, **options):
    net = paddle.jit.to_static(net, full_graph=full_graph, **options)
    optimizer = paddle.optimizer.Adam(1e-2, parameters=net.parameters())
    for step in range(steps):
        value = loss(net, step) if loss else net(data()).square().mean()
        value.backward()
        optimizer.step()
        optimizer.clear_grad()
        print("loss", float(value).hex())
    print("parameters", [float(p.astype("float64").sum()).hex() for p in net.parameters()])


def plain(x):
    return paddle.sin(x) * F.relu(x)  # at plain


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        for _ in range(3):
            x = self.norm(x + F.relu(self.linear(x)))
        return paddle.sin(x)  # at sot


class Broken(nn.Layer):
    def __init__(self):
        super().__init__()
        self.before, self.after = Block(), nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)))

    def forward(self, x):
        x = self.before(x)
        if float(x.abs().mean()) > 0:  # a graph break
            x = self.after(x)
        print("another break")
        return x * 2


def sot():
    train(Broken(), full_graph=False)


def repeat_in_sot(x):
    count = paddle.zeros([])
    while count < 3:
        x = paddle.sin(x) + x  # at sot_loop
        count = count + 1
    return x


def sot_loop():
    os.environ["MIN_GRAPH_SIZE"] = "0"  # or SOT would leave the small loop body eager
    train(Net(repeat_in_sot), full_graph=False)


class Swish(PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return paddle.sin(x) * 2  # at pylayer forward

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensor()
        return grad * paddle.cos(x) * 2  # at pylayer backward


class Keywords(PyLayer):
    @staticmethod
    def forward(ctx, x, y, function, label, frozen):
        ctx.function = function
        ctx.save_for_backward(x, y)
        return function(x) * y + frozen, None, 3, label, x + y

    @staticmethod
    def backward(ctx, grad, other):
        x, y = ctx.saved_tensor()
        return grad * y * (1 - ctx.function(x) ** 2) + other, grad * ctx.function(x) + other, None


class Double(PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Nested(PyLayer):
    @staticmethod
    def forward(ctx, x):
        return Double.apply(x) + 1

    @staticmethod
    def backward(ctx, grad):
        return Double.apply(grad)


class Lists(PyLayer):
    @staticmethod
    def forward(ctx, pair):
        return [pair[0] + pair[1], pair[0] - pair[1]]

    @staticmethod
    def backward(ctx, plus, minus):
        return [plus + minus, plus - minus]


def custom_gradients(x):
    x = Swish.apply(x)
    frozen = paddle.ones([8])
    x, _, _, _, total = Keywords.apply(x, y=x * 0.5, function=paddle.tanh, label="text", frozen=frozen)
    plus, minus = Lists.apply([Nested.apply(x), total])
    return plus * minus


def pylayer():
    train(Net(custom_gradients))


def choose(x):
    if x.abs().mean() > 0:
        y = paddle.sin(x) * x  # at branch
    else:
        y = paddle.exp(x)
    return y + 1


def branch():
    train(Net(choose))


def repeat(x):
    count = paddle.zeros([])
    while count < 3:
        x = paddle.sin(x) + x  # at loop
        count = count + 1
    for _ in range(20):
        x = F.relu(x) - 0.01
    return x


def loop():
    net = paddle.jit.to_static(Net(repeat), full_graph=True)
    net.eval()
    with paddle.no_grad():
        print(net(data()).mean())


def dynamic():
    def loss(net, step):
        return net(data(2 + step, 8)).square().mean()

    train(
        Net(lambda x: plain(x).reshape([x.shape[0], 2, 4]).flatten(1)),
        loss,
        input_spec=[InputSpec([None, 8])],
    )


def score(y):
    return paddle.exp(-y.square()).mean()


def mixed():
    """Two functions, one called twice before a backward; accumulation; evaluation in turn."""
    head = paddle.jit.to_static(score, full_graph=True)

    def loss(net, _):
        net.eval()
        with paddle.no_grad():
            net(data())
        net.train()
        head(net(data())).backward()
        return head(net(data()) + net(data()))

    train(Net(plain), loss)


class Samples(paddle.io.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return np.random.standard_normal(8).astype("float32"), np.array([index % 8])


def fit():
    net = paddle.jit.to_static(Net(plain), full_graph=True)
    model = paddle.Model(net, [InputSpec([None, 8], name="x")], [InputSpec([None, 1], "int64", "label")])
    model.prepare(paddle.optimizer.SGD(0.1, parameters=net.parameters()), nn.CrossEntropyLoss())
    model.fit(Samples(), batch_size=4, epochs=100, num_workers=2, verbose=0)


def executor(steps=5, batch=-1):
    paddle.enable_static()
    x = paddle.static.data("x", [int(batch), 8])
    loss = Net(plain)(x).square().mean()
    paddle.optimizer.Adam(1e-2).minimize(loss)
    runner = paddle.static.Executor()
    runner.run(paddle.static.default_startup_program())
    for _ in range(int(steps)):
        (value,) = runner.run(feed={"x": rng.standard_normal((4, 8)).astype("float32")}, fetch_list=[loss])
        print("loss", float(value).hex())


def dtypes():
    @paddle.jit.to_static(full_graph=True)
    def function(x, empty):
        half = paddle.transpose(x.astype("float16"), [1, 0])  # at float16
        brain = paddle.concat([x.astype("bfloat16")] * 2)  # at bfloat16
        double = paddle.cos(x.astype("float64"))  # at float64
        complex_ = paddle.conj(paddle.complex(x, x * 2))  # at complex
        integer = paddle.argmax(x, axis=1) + 1  # at integer
        boolean = paddle.logical_and(x > 0, x < 1)  # at boolean
        scalar = paddle.max(x)  # at 0-d
        return (
            half.astype("float32"),
            brain.astype("float32"),
            double,
            complex_,
            integer,
            boolean,
            scalar,
            empty + 1,
        )

    for _ in range(2):
        function(data(), data(0, 3))


def dropout():
    train(Net(lambda x: F.dropout(plain(F.dropout(x, 0.3)), 0.5) + paddle.rand([8])))


def unseeded():
    """Each launch draws other data."""
    global rng
    rng = np.random.default_rng(list(os.urandom(8)))
    dropout()


def long(steps=100000):
    train(Net(plain), steps=int(steps))


def norms():
    train(Net(nn.Sequential(nn.BatchNorm1D(8), nn.GELU(), nn.Dropout(0.2), nn.LayerNorm(8), nn.Softmax())))


def conv():
    """On 3.3.1 its fused convolutions are right at first, and return garbage from a later call on."""
    net = nn.Sequential(nn.Conv2D(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2D(16, 32, 3), nn.ReLU())
    net = paddle.jit.to_static(net, full_graph=True)
    net.eval()
    with paddle.no_grad():
        for _ in range(20):
            net(data(2, 3, 8, 8))


def hidden():
    weight = paddle.create_parameter([8], "float32")
    mask, cache = paddle.to_tensor([0.0] * 6 + [-1e9] * 2), paddle.zeros([4, 8])

    @paddle.jit.to_static(full_graph=True)
    def function(x, mask, cache):
        paddle.assign(paddle.tanh(x), cache)  # at input write
        scores = paddle.sin(x) + mask  # at mask
        return F.softmax(scores), paddle.exp(weight)  # at stray write

    with paddle.no_grad():
        function(data(), mask, cache)


def uninitialized(x):
    out = paddle.empty([2, 400, 8])
    out[0], out[1] = x.tile([100, 1]), -x.tile([100, 1])
    return out.abs().sum([0, 1]) * x


def backward_inside():
    """SOT sees the backward pass and the optimizer too."""
    net = Broken()
    optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())

    @paddle.jit.to_static
    def step(x):
        uninitialized(net(x)).mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    for _ in range(50):
        step(data())


def unstepped():
    net = paddle.jit.to_static(Net(plain), full_graph=True)
    paddle.optimizer.SGD(0.1, parameters=net.parameters())
    while True:
        net(data())


def parallel():
    paddle.distributed.init_parallel_env()
    global rng
    rng = np.random.default_rng(paddle.distributed.get_rank())
    net = paddle.DataParallel(paddle.jit.to_static(Net(plain), full_graph=True))
    optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
    for _ in range(1000):
        net(data()).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
