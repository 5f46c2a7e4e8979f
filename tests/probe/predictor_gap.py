"""``python predictor_gap.py CASE [LINE...]`` prints how far a Predictor is from a case's model in eager mode.

Each LINE sets up its ``config``. This shares no code with cinnbisect, so it can check the advice.
"""

import runpy
import sys

import numpy as np
import paddle
from paddle import inference

case, *lines = sys.argv[1:]
model = runpy.run_path(f"{case}/model.py")
expected = paddle.utils.flatten(model["net"](model["x"]))
config = inference.Config(f"{case}/model/inference.json", f"{case}/model/inference.pdiparams")
config.enable_mkldnn()
for line in lines:
    exec(line)
actual = inference.create_predictor(config).run([paddle.to_tensor(np.load(f"{case}/inputs.npz")["x"])])
print(max(np.nan_to_num(np.abs(a.numpy() - b.numpy()), nan=np.inf).max() for a, b in zip(expected, actual)))
