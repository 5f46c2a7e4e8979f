"""A model written as those of a zoo are. Its fault shows only with most of these features copied right."""

import dataclasses
import enum
from math import sqrt

import paddle
from paddle import nn

from . import utils


class Mode(enum.Enum):
    PLAIN, CLIPPED = 1, 2


class Config:
    eps = 1e-3

    def __init__(self, path):
        self.file, self.width, self.act, self.mode = open(path), 8, "gelu", Mode.CLIPPED  # noqa: SIM115

    @property
    def gain(self) -> float:
        return sqrt(self.width)


@dataclasses.dataclass
class Output:
    hidden: paddle.Tensor
    loss: float = 0.0


class Double(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Pretrained(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def save(self):
        raise NotImplementedError("nothing uses this, so no reproducer holds it")

    def forward(self, x):
        return x + self.config.eps


class Block(Pretrained):
    def __init__(self, config):
        super().__init__(config)
        self.mix = nn.Sequential(nn.utils.weight_norm(nn.Linear(8, 8)), nn.LayerNorm(8), nn.Dropout(0.5))
        self.half, self.third = utils.scaler(0.5), utils.scaler(1 / 3)

    @utils.checked
    def squash(self, h, limit=0.25):
        h = self.half(h) + self.third(h)
        if self.config.mode is Mode.CLIPPED:
            h.clip_(-limit, limit)
        return h

    def forward(self, x: paddle.Tensor):
        h = utils.ACTIVATIONS[self.config.act](self.mix(super().forward(x)))
        return self.squash(h * self.config.gain)


class Model(Pretrained):
    def __init__(self, config):
        super().__init__(config)
        self.table = nn.Embedding(10, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16)
        self.blocks = nn.LayerList([Block(config) for _ in range(2)])

    def forward(self, batch):
        utils.logger.debug("forward")
        h = Double.apply(self.encoder(self.table(batch["ids"])))
        for block in self.blocks:
            h = block(h)
        return Output(utils.ACTIVATIONS["soft"](paddle.matmul(h, self.table.weight, transpose_y=True))).hidden
