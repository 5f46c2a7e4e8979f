"""The executor draws the noise before the dropout's mask, because the noise waits for no input."""

import paddle
import paddle.nn.functional as F


@paddle.jit.to_static(full_graph=True)
def branches(x):
    kept = F.dropout(x.sin().exp(), 0.5)
    return kept + paddle.randn([64])


print(branches(paddle.randn([64])))
