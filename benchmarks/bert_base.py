"""Three AdamW steps of a BERT-base-sized model: batch 2, sequence 128."""

import resource

import numpy as np
import paddle
from paddle import nn

VOCAB, WIDTH, HEADS, LAYERS, LENGTH, BATCH = 30522, 768, 12, 12, 128, 2


class Bert(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embeddings = nn.LayerList([nn.Embedding(VOCAB, WIDTH), nn.Embedding(LENGTH, WIDTH)])
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.1, "gelu")
        self.body = nn.Sequential(nn.LayerNorm(WIDTH), nn.TransformerEncoder(layer, LAYERS))
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 2))

    def forward(self, ids):
        hidden = self.embeddings[0](ids) + self.embeddings[1](paddle.arange(LENGTH))
        return self.head(self.body(hidden)[:, 0])


paddle.seed(0)
rng = np.random.default_rng(0)
model = paddle.jit.to_static(Bert(), full_graph=True)
optimizer = paddle.optimizer.AdamW(1e-4, parameters=model.parameters())
for _ in range(3):
    logits = model(paddle.to_tensor(rng.integers(0, VOCAB, (BATCH, LENGTH))))
    nn.functional.cross_entropy(logits, paddle.to_tensor([0, 1])).backward()
    optimizer.step()
    optimizer.clear_grad()
print("peak KB", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
