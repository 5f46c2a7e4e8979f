"""Unit tests, of which one is red only when compiled."""

import unittest

import numpy as np
import paddle

query = paddle.nn.Linear(16, 16)


def one_scale(x):
    return query(x) * 0.25


def two_scales(x):
    return paddle.nn.functional.softmax(query(x) * 0.25 * 1.44)


class TestQuery(unittest.TestCase):
    def check(self, function):
        x = paddle.randn([2, 6, 16])
        with paddle.no_grad():
            compiled = paddle.jit.to_static(function, full_graph=True)(x)
            np.testing.assert_allclose(compiled.numpy(), function(x).numpy(), atol=1e-5)

    def test_one_scale(self):
        self.check(one_scale)

    def test_two_scales(self):
        self.check(two_scales)
