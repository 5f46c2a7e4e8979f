"""Call APIs of many kinds, with and without a Tracer, and require the same results."""

import sys
import threading

import numpy as np
import paddle
import paddle.nn.functional as F

from cinnbisect.model.errors import InputError
from cinnbisect.ops import Tracer


def step():
    paddle.seed(0)
    random = np.random.RandomState(0)

    def new(*shape):
        return paddle.to_tensor(random.standard_normal(shape).astype("float32"), stop_gradient=False)

    x, image, index = new(8, 16), new(2, 3, 8, 8), paddle.to_tensor([3, 1, 1])
    changed = x * 1
    changed.add_(x)
    changed[index, 2:] = 0.0
    centred = x - x.mean(axis=0)
    results = [
        *(changed, centred.sum(axis=0), paddle.floor(x), x.max(axis=1), paddle.topk(x, 3)[0], x.cumsum(1)),
        *(x[x > 0], x[None, ..., ::2], x[np.array([0, 2])], paddle.gather(x, index), *paddle.split(x, 2)),
        *(paddle.concat([x, x]), paddle.where(x > 0, x, 2 / x), x.clip(float("-inf"), 0.5), x @ x.T),
        *(
            paddle.einsum("ab,cb->ac", x, x),
            paddle.fft.fft(x).abs(),
            paddle.linalg.norm(x),
            x.astype("float64"),
        ),
        *(F.conv2d(image, new(4, 3, 3, 3)), F.max_pool2d(image, 2), F.interpolate(image, scale_factor=2)),
        *(paddle.nn.BatchNorm2D(3)(image), F.dropout(x), F.gelu(x * 10), F.softmax(x * 500), x[:0] + 1),
        *(x.reshape(paddle.to_tensor([16, 8])), x + paddle.rand_like(x)),
    ]
    sum(result.sum().astype("float32") for result in results).backward()
    odd = paddle.to_tensor([np.nan, np.inf, -2.0, 4.0])
    results += [
        x.grad,
        image.grad,
        paddle.tanh(odd),
        paddle.exp(odd * np.nan),
        odd.astype("bfloat16").astype("float32"),
    ]
    results.append(x.detach().to_sparse_coo(2).to_dense())
    return [result.numpy() for result in results]


expected, before = step(), (paddle.matmul, paddle.Tensor.__add__, paddle._C_ops.relu)
tracer = Tracer(out=sys.argv[1], steps=[1])
for _ in range(3):
    with tracer:
        worker = threading.Thread(target=lambda: paddle.sinh(paddle.ones([2])))
        worker.start()
        worker.join()
        for wanted, found in zip(expected, step(), strict=True):
            np.testing.assert_array_equal(found, wanted)
assert (paddle.matmul, paddle.Tensor.__add__, paddle._C_ops.relu) == before
try:
    Tracer(out=sys.argv[1])
except InputError as error:
    print(error)
