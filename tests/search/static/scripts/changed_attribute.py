"""The program that to_static built at the first call does not see the later value of an attribute."""

import paddle


class Net(paddle.nn.Layer):
    gain = 1.0

    def forward(self, x):
        h = paddle.tanh(x)
        h = h * self.gain
        return h + 1


net = paddle.jit.to_static(Net(), full_graph=True)
net(paddle.randn([4]))
net.gain = 3.0
net(paddle.randn([4]))
