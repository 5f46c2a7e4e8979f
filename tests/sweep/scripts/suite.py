"""Tests in the manner of pytest: two with faults of their own, one after a healthy test that trains."""

import paddle
import paddle.nn.functional as F
import pytest

linear = paddle.nn.Linear(8, 8)


def two_scales(x):
    return linear(x) * 0.25 * 1.5


def softplus(x):
    return F.softplus(x, beta=1, threshold=1)


def compiled(function):
    with paddle.no_grad():
        return paddle.jit.to_static(function, full_graph=True)(paddle.linspace(-3, 3, 32).reshape([4, 8]))


def test_unchecked_scales():
    compiled(two_scales)


def test_training():
    net = paddle.jit.to_static(paddle.nn.Linear(8, 2), full_graph=True)
    optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
    for _ in range(6):
        net(paddle.ones([4, 8])).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()


@pytest.mark.skip
def test_skipped():
    raise AssertionError


def test_softplus():
    assert float(compiled(softplus).max()) == 3
