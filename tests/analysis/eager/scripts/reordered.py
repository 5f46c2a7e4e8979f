"""What the executor's racing threads do to two_branches.py on most runs, this does on every run."""

import paddle
import paddle.nn.functional as F


def drop(x):
    return F.dropout(x.sin().exp(), 0.5)


def draw():
    return paddle.randn([64])


@paddle.jit.to_static(full_graph=True)
def branches(x):
    if paddle.in_dynamic_mode():
        kept, noise = drop(x), draw()
    else:
        noise, kept = draw(), drop(x)
    return kept + noise


print(branches(paddle.randn([64])))
