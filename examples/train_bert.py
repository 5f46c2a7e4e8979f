"""Train a small BERT classifier on synthetic sentences."""

import argparse

import numpy as np
import paddle
from paddle import nn

VOCAB, WIDTH, HEADS, LAYERS, LENGTH, BATCH, CLASSES = 1000, 64, 4, 2, 16, 8, 3


class Classifier(nn.Layer):
    def __init__(self, temperature):
        super().__init__()
        self.temperature = temperature
        self.token = nn.Embedding(VOCAB, WIDTH)
        self.position = nn.Embedding(LENGTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0.1, activation="gelu")
        self.encoder = nn.TransformerEncoder(layer, LAYERS)
        self.pooler = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, ids):
        hidden = self.norm(self.token(ids) + self.position(paddle.arange(LENGTH)))
        hidden = self.encoder(hidden)
        logits = self.head(paddle.tanh(self.pooler(hidden[:, 0])))
        if self.temperature is None:
            return logits * WIDTH**-0.5
        return logits * WIDTH**-0.5 / self.temperature


def batch(rng):
    ids = rng.integers(0, VOCAB, (BATCH, LENGTH))
    return paddle.to_tensor(ids), paddle.to_tensor(ids[:, 0] % CLASSES)


def evaluate(model, rng):
    model.eval()
    ids, labels = batch(rng)
    with paddle.no_grad():
        loss = nn.functional.cross_entropy(model(ids), labels)
    model.train()
    return float(loss)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--one-scale", action="store_true", help="leave out the temperature")
    args = parser.parse_args()

    paddle.seed(0)
    rng = np.random.default_rng(0)
    model = paddle.jit.to_static(Classifier(None if args.one_scale else 0.5), full_graph=True)
    optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters())
    print(f"validation loss {evaluate(model, rng):.6f}")
    for step in range(args.steps):
        ids, labels = batch(rng)
        loss = nn.functional.cross_entropy(model(ids), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        print(f"step {step} loss {float(loss):.6f}")
    print(f"validation loss {evaluate(model, rng):.6f}")


if __name__ == "__main__":
    main()
