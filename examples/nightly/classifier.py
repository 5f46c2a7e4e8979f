"""A case in the form of PaddleTest: a layer, and a function that makes its inputs."""

import paddle


class LayerCase(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = paddle.nn.Linear(16, 32), paddle.nn.Linear(32, 4)

    def forward(self, x):
        logits = self.head(paddle.tanh(self.hidden(x)))
        return logits * 32**-0.5 / 0.07


def create_tensor_inputs():
    return (paddle.randn([8, 16]),)
