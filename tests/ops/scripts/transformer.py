"""Train a transformer layer for three steps, and print each loss."""

import numpy as np
import paddle

paddle.seed(0)
random = np.random.RandomState(0)
embedding = paddle.nn.Embedding(20, 16)
layer = paddle.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, activation="gelu")
net = paddle.jit.to_static(layer, full_graph=True)
optimizer = paddle.optimizer.AdamW(0.01, parameters=[*embedding.parameters(), *layer.parameters()])
for _ in range(3):
    tokens = paddle.to_tensor(random.randint(0, 16, (4, 6)))
    hidden = net(embedding(tokens), paddle.ones([6, 6]).tril().astype("bool"))
    hidden[:, 0] = 0.5
    loss = paddle.nn.functional.cross_entropy(hidden[..., 1:, :], tokens[:, 1:])
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    print("loss", float(loss))
