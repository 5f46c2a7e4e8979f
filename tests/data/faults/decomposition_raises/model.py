"""Paddle 3.3.1 cannot decompose a stack of a dynamic and a static shape, and CINN has it try."""
import paddle


def pair(x):
    y = paddle.nn.functional.silu(x)
    z = paddle.stack([y, paddle.ones([2, 3])], -1)
    return z + 1


paddle.jit.to_static(pair, full_graph=True, input_spec=[paddle.static.InputSpec([None, None])])(paddle.ones([2, 3]))
