"""Under onednn the sine overwrites the angle, which the cosine still reads."""
import paddle


@paddle.jit.to_static(full_graph=True)
def waves(x):
    angle = x * 3.0
    odd = paddle.sin(angle)
    even = paddle.cos(angle)
    return paddle.tanh(x), odd - even


with paddle.no_grad():
    for step in range(2):
        waves(paddle.randn([256, 256]))
