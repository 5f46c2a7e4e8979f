"""Train a model that has matrix products, elementwise chains and reductions."""

import paddle
from paddle import nn

if __name__ == "__main__":
    layers = [nn.Linear(16, 32), nn.LayerNorm(32), nn.Tanh(), nn.Linear(32, 32), nn.GELU(), nn.Softmax()]
    model = nn.Sequential(*layers, nn.Linear(32, 4))
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    compiled = paddle.jit.to_static(model, full_graph=True)
    for _ in range(3):
        compiled(paddle.randn([8, 16])).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
