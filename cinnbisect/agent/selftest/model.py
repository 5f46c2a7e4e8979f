"""Train a model that has matrix products, elementwise chains and reductions. The argument says how."""

import sys

import paddle
from paddle import nn


def train(case: str) -> None:
    layers = [nn.Linear(16, 32), nn.LayerNorm(32), nn.Tanh(), nn.Linear(32, 32), nn.GELU(), nn.Softmax()]
    model = nn.Sequential(*layers, nn.Dropout(0.25 if case == "dropout" else 0), nn.Linear(32, 4))
    spec = [paddle.static.InputSpec([-1, 16])] if case == "dynamic" else None
    model = paddle.jit.to_static(model, spec, full_graph=True)
    if case == "ranks":
        paddle.distributed.init_parallel_env()
        model = paddle.DataParallel(model)
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    scaler = paddle.amp.GradScaler(enable=case == "amp", init_loss_scaling=1024)
    for step in range(3):
        with paddle.amp.auto_cast(enable=case == "amp"):
            loss = model(paddle.randn([8 + step if spec else 8, 16])).astype("float32").square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()


if __name__ == "__main__":
    if sys.argv[1] == "ranks":
        paddle.distributed.spawn(train, ["ranks"], nprocs=2)
    else:
        train(sys.argv[1])
