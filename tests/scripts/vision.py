"""``vision.py MODEL train`` makes three Adam steps, and ``vision.py MODEL N`` makes N eval calls."""

import sys

import paddle

name, mode = sys.argv[1:]
net = paddle.jit.to_static(getattr(paddle.vision.models, name)(num_classes=10), full_graph=True)
if mode == "train":
    optimizer = paddle.optimizer.Adam(1e-3, parameters=net.parameters())
    for _ in range(3):
        paddle.nn.functional.cross_entropy(net(paddle.randn([4, 3, 64, 64])), paddle.arange(4)).backward()
        optimizer.step()
        optimizer.clear_grad()
else:
    net.eval()
    with paddle.no_grad():
        for _ in range(int(mode)):
            net(paddle.randn([4, 3, 64, 64]))
