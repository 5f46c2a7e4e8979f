"""A static-graph script that would never end by itself."""

import numpy as np
import paddle

paddle.enable_static()
doubled = paddle.static.data("x", [2], "float32") * 2
executor = paddle.static.Executor()
while True:
    executor.run(feed={"x": np.ones(2, "float32")}, fetch_list=[doubled])
