"""Tensors that share a buffer through `detach`, which Paddle then reuses for the result of an op."""

import numpy as np
import paddle


def shared(x):
    results = []
    for factor in range(2, 14):
        h = x * factor
        results.append(h + h.detach()[0, 0])  # the sum is written over h, and so over the detached tensor
    return paddle.add_n(results)


compiled = paddle.jit.to_static(shared, full_graph=True)
x = paddle.to_tensor(np.random.default_rng(0).standard_normal((256, 256)).astype("float32"))
for _ in range(100):
    compiled(x)
