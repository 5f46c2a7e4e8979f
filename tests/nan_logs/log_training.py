"""Log three trainings under PIR: plain, with float16 casts and a loss scale, and with a fault as well."""

import sys

import numpy as np
import paddle


def train(name, cast, factor, loss_scale):
    paddle.base.core.set_nan_inf_debug_path(f"{sys.argv[1]}/{name}")
    paddle.seed(0)
    random, layer = np.random.RandomState(0), paddle.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0)
    optimizer = paddle.optimizer.SGD(0.01, parameters=layer.parameters())

    def forward(x):
        hidden = layer(x.astype("float16").astype("float32") if cast else x)
        return paddle.tanh(hidden * factor)

    compiled = paddle.jit.to_static(forward, full_graph=True)
    for _ in range(2):
        x = paddle.to_tensor(random.standard_normal((2, 5, 16)).astype("float32"))
        loss = (compiled(x) * x).mean()
        (loss * loss_scale if cast else loss).backward()
        with paddle.no_grad():
            for parameter in layer.parameters() if cast else ():
                parameter.grad.scale_(1 / loss_scale)
        optimizer.step()
        optimizer.clear_grad()


paddle.set_flags({"FLAGS_check_nan_inf": 1, "FLAGS_check_nan_inf_level": 3})
for case in (("plain", False, 1.5, 1), ("mixed", True, 1.5, 1024), ("wrong", True, 1.8, 1024)):
    with paddle.utils.unique_name.guard():
        train(*case)
