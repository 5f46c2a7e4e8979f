"""Small models that Paddle 3.3.1 really miscompiles. The first argument names one."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.conv, self.tail = nn.Conv2D(3, 8, 3, padding=1), nn.Conv2D(8, 8, 3, padding=1)

    def threshold(self, x):
        """oneDNN's softplus ignores the threshold."""
        return self.second(paddle.sin(F.softplus(paddle.sin(self.first(x)) * 3, threshold=1)))

    def two_faults(self, x):
        """Behind the softplus, a fused transpose takes the unsorted axes of unsqueeze wrongly."""
        return paddle.sin(paddle.sin(self.threshold(x)).sum(0).transpose([0, 2, 1]).unsqueeze([2, 1]))

    def segfault(self, x):
        """A pass dies on a convolution with a bias and leaky_relu."""
        return self.tail(F.leaky_relu(self.conv(paddle.sin(x)), 0.1))

    def raises(self, x):
        """oneDNN's interpolation cannot read its scale."""
        return self.tail(F.interpolate(self.conv(x), scale_factor=2, mode="nearest"))

    def lerp(self, x):
        """Only the decomposition gives the weight a gradient."""
        return paddle.lerp(x, paddle.tanh(self.first(x)), F.sigmoid(self.second(x)))

    def soft_labels(self, x):
        """Only the decomposition adds the loss's own term to the gradient of its labels."""
        logits, labels = self.first(x), F.sigmoid(self.second(x))
        loss = paddle._C_ops.sigmoid_cross_entropy_with_logits(logits, labels, None, False, -100)
        return loss * labels + paddle.sin(labels)

    def overwritten(self, x):
        """The decomposed gelu overwrites a fused matmul's result in place."""
        return self.second(F.gelu(self.first(x)))

    def later_call(self, x):
        """A fused convolution goes wrong from its second call."""
        return F.relu(self.tail(F.relu(self.conv(x))))

    def lost_statement(self, x):
        """to_static runs an in-place method as its out-of-place twin."""
        h = self.first(x)
        h.clip_(-0.1, 0.1)
        return self.second(h)

    def table(self, x):
        """The sine overwrites the angles, which no input has a part in."""
        angles = paddle.arange(8, dtype="float32") * 0.3
        return x + paddle.sin(angles) - paddle.cos(angles)

    def healthy(self, x):
        return self.second(paddle.tanh(self.first(x)) * paddle.exp(x))


name, options = sys.argv[1], sys.argv[2:]
paddle.seed(7)
net = Net()
net.train() if "train" in options else net.eval()
function = paddle.jit.to_static(getattr(net, name), full_graph=True)
rng = np.random.default_rng(7)
for _ in range(3 if "thrice" in options else 1):
    x = paddle.to_tensor(rng.standard_normal((2, 3, 8, 8)).astype("float32"))
    with paddle.set_grad_enabled("train" in options):
        out = function(x)
        if "train" in options:
            out.square().mean().backward()
