"""A fake CINN whose kernel for ``exp`` is wrong, and which honours the deny list and the fallback flag."""

import importlib.util
import os
from pathlib import Path

TESTS = Path(__file__).resolve().parents[2]


def load(path):
    spec = importlib.util.spec_from_file_location(f"loaded_{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def fake_apply_cinn_pass(program):
    import paddle

    denied, fallback = (
        os.environ.get(f"FLAGS_{name}", "") for name in ("deny_cinn_ops", "enable_fusion_fallback")
    )
    if fallback != "1" and "exp" not in denied.split(";"):
        with paddle.base.framework._dygraph_guard(None), paddle.static.program_guard(program):
            load(TESTS / "plugins" / "plant.py").plant(program, "exp")


load(TESTS / "fake_cinn" / "sitecustomize.py").fake_apply_cinn_pass = fake_apply_cinn_pass
