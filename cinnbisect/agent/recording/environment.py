"""What a run keeps of its surroundings: Paddle's flags and the device variables, and no more."""

from __future__ import annotations

import os
import sys
from typing import Any

import paddle

_DEVICE_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_NUM_THREADS",
    "ENABLE_CINN_IN_DY2ST",
)
_REPLAY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "PYTHONPATH", "LD_LIBRARY_PATH")
# The agent points these at scratch directories.
_SCRATCH_FLAGS = ("FLAGS_logging_pir_py_code_dir", "FLAGS_cinn_source_code_save_path")


def describe() -> dict[str, Any]:
    known = paddle.base.framework._global_flags()
    flags = {name: os.environ[name] for name in _DEVICE_VARIABLES if name in os.environ}
    flags.update({name: str(known[name]) for name in known.keys() if name not in _SCRATCH_FLAGS})  # noqa: SIM118
    version = paddle.__version__ if paddle.__version__ != "0.0.0" else f"develop {paddle.version.commit[:8]}"
    return {
        "paddle": version,
        "commit": paddle.version.commit,
        "device": paddle.get_device(),
        "python": sys.executable,
        "flags": flags,
    }


def for_replay() -> dict[str, str]:
    """Return how to reach this Paddle and this card again. It goes to the runner, not into the run."""
    return {name: os.environ[name] for name in _REPLAY_VARIABLES if name in os.environ}
