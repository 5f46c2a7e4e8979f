"""Small models in both frameworks, and short ways to compare them."""

import numpy as np
import paddle
import torch

from cinnbisect.analysis.verdict import conclude
from cinnbisect.layers.auto_diff_models import compare_models

pn, tn = paddle.nn, torch.nn


def seed():
    paddle.seed(0)
    torch.manual_seed(0)


def data(*shape):
    return np.random.default_rng(1).standard_normal(shape).astype("float32")


def tensor_for(model, array):
    model = getattr(model, "model", model)
    return paddle.to_tensor(array) if isinstance(model, pn.Layer) else torch.tensor(array)


def inputs(base, other, *arrays):
    arrays = arrays or [data(3, 4)]
    return tuple([tensor_for(model, array) for array in arrays] for model in (base, other))


def compared(base, other, *arrays, **options):
    return conclude(compare_models(base, other, inputs(base, other, *arrays), **options))


def blamed(result):
    return [(finding.layer, finding.phase) for finding in result.findings]


def role(result):
    return result.details["layers"]["findings"][0]["role"]


class PaddleNet(pn.Layer):
    def __init__(self, middle=None, glue=None):
        super().__init__()
        self.first, self.middle, self.last = pn.Linear(4, 4), middle or pn.Tanh(), pn.Linear(4, 2)
        self.glue = glue or (lambda x: x)

    def forward(self, x):
        hidden = self.middle(self.first(x))  # the Paddle call
        return self.last(self.glue(hidden))


class TorchNet(tn.Module):
    def __init__(self, middle=None, glue=None):
        super().__init__()
        self.first, self.middle, self.last = tn.Linear(4, 4), middle or tn.Tanh(), tn.Linear(4, 2)
        self.glue = glue or (lambda x: x)

    def forward(self, x):
        hidden = self.middle(self.first(x))  # the torch call
        return self.last(self.glue(hidden))


class PaddleFunction(pn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class TorchFunction(tn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class BadTanh(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        y = paddle.tanh(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensor()
        return dy * (1 - y)


def sgd(base, other, rates=(0.1, 0.1)):
    return [
        paddle.optimizer.SGD(rate, parameters=model.parameters())
        if isinstance(model, pn.Layer)
        else torch.optim.SGD(model.parameters(), rate)
        for model, rate in zip((base, other), rates)
    ]
