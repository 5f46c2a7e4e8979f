"""What a run keeps of its surroundings: Paddle's flags and the device variables, and no more."""

from __future__ import annotations

import os
import sys
from typing import Any

import paddle

from ..pir import ir

_DEVICE_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_NUM_THREADS",
    "ENABLE_CINN_IN_DY2ST",
)
_REPLAY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "PYTHONPATH", "LD_LIBRARY_PATH")
# The agent points these at scratch directories.
_SCRATCH_FLAGS = ("FLAGS_logging_pir_py_code_dir", "FLAGS_cinn_source_code_save_path")
_TRUTH = {"1": "true", "0": "false", "on": "true", "off": "false"}


def describe() -> dict[str, Any]:
    known = paddle.base.framework._global_flags()
    flags = {name: os.environ[name] for name in _DEVICE_VARIABLES if name in os.environ}
    flags.update({name: str(known[name]) for name in known.keys() if name not in _SCRATCH_FLAGS})  # noqa: SIM118
    version = paddle.__version__ if paddle.__version__ != "0.0.0" else f"develop {paddle.version.commit[:8]}"
    return {"paddle": version, "device": paddle.get_device(), "python": sys.executable, "flags": flags}


def for_replay() -> dict[str, str]:
    """Return how to reach this Paddle and this card again. It goes to the runner, not into the run."""
    return {name: os.environ[name] for name in _REPLAY_VARIABLES if name in os.environ}


def _same(wanted: str, found: object) -> bool:
    left, right = (_TRUTH.get(text.lower(), text.lower()) for text in (wanted, str(found)))
    try:
        return left == right or float(wanted) == float(str(found))
    except ValueError:
        return False


def overridden(env: dict[str, str]) -> list[str]:
    """Return a warning for each of the profile's variables that the script has changed."""
    warnings = []
    for name, wanted in env.items():
        live = ir.flag(name) if name.startswith("FLAGS_") else None
        found = os.environ.get(name, "") if live is None else live
        if not _same(wanted, found):
            warnings.append(
                f"the script overrides {name}: the profile sets {wanted}, but it is {found or 'off'}"
            )
    return warnings
