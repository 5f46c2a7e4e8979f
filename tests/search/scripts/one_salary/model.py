import numpy as np
import paddle

salaries = np.random.default_rng(0).integers(20_000, 70_000, (16, 4)).astype("float32")
salaries[11, 2] = 71234


@paddle.jit.to_static(full_graph=True)
def with_bonus(x):
    return x + paddle.to_tensor([13579.0, 200.0, 300.0, 400.0])


with_bonus(paddle.to_tensor(salaries))
