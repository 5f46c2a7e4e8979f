"""Record a torch model and its Paddle port in separate processes, which may be on separate machines.

python examples/layers_record.py torch
python examples/layers_record.py paddle [EPSILON]
cinnbisect diff padiff_dump/torch padiff_dump/paddle
"""

import sys

import numpy as np

from cinnbisect.layers import assign_weight, create_model

BATCHES = np.random.default_rng(0).standard_normal((3, 8, 16), np.float32)


def record_torch():
    import torch
    from torch import nn

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 4))
    model, optimizer = create_model(net, "torch"), torch.optim.Adam(net.parameters())
    for batch in BATCHES:
        model.backward(model(torch.tensor(batch)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        model.try_dump()


def record_paddle(epsilon="1e-5"):
    import paddle
    from paddle import nn

    net = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32, float(epsilon)), nn.ReLU(), nn.Linear(32, 4))
    assert assign_weight("padiff_dump/torch", net)
    model = create_model(net, "paddle", follow="padiff_dump/torch")
    optimizer = paddle.optimizer.Adam(parameters=net.parameters())
    for batch in BATCHES:
        model.backward(model(paddle.to_tensor(batch)).square().mean())
        optimizer.step()
        optimizer.clear_grad()
        model.try_dump()


if __name__ == "__main__":
    {"torch": record_torch, "paddle": record_paddle}[sys.argv[1]](*sys.argv[2:])
