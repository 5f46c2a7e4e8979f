"""PaddleNLP's BERT, built from a config. ``docs/method.md`` says how to run it; CI does not."""

import sys

import paddle
from paddlenlp.transformers import BertConfig, BertForSequenceClassification

sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
model = BertForSequenceClassification(BertConfig(vocab_size=1000, num_labels=3, **sizes))
optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters())
model = paddle.jit.to_static(model, full_graph="--sot" not in sys.argv)
model.eval()
with paddle.no_grad():
    model(paddle.randint(0, 1000, [4, 16]))
model.train()
for _ in range(3):
    paddle.nn.functional.cross_entropy(
        model(paddle.randint(0, 1000, [4, 16])), paddle.randint(0, 3, [4])
    ).backward()
    optimizer.step()
    optimizer.clear_grad()
