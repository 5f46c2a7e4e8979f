"""Fake CINN's C++ entry points, so that Paddle's real Python path for CINN runs on the CPU wheel.

``FAKE_CINN_DUMP`` is ``missing`` or ``short`` to spoil the dump. ``FAKE_CINN_LOG`` names a file that
gets a line for each compilation.
"""

import contextlib
import importlib.abc
import importlib.machinery
import os
import sys
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).resolve().parents[2] / "benchmarks" / "accuracy" / "standin"))


def fake_apply_cinn_pass(program):
    import fake_dump
    import fuser
    import paddle

    if log := os.environ.get("FAKE_CINN_LOG"):
        with open(log, "a") as file:
            file.write("compiled\n")
    if os.environ.get("FLAGS_enable_fusion_fallback") == "1":
        return
    kernels = fuser.compile_program(program)
    (directory,) = paddle.get_flags("FLAGS_logging_pir_py_code_dir").values()
    spoiled = os.environ.get("FAKE_CINN_DUMP")
    if directory and spoiled != "missing":
        text = fake_dump.FakeDump().text(kernels[:-1] if spoiled == "short" else kernels)
        Path(directory, "fusion_op_programs.py").write_text(text)
    if source := os.environ.get("FLAGS_cinn_source_code_save_path"):
        Path(source).write_text("// written by the fake\n")


def fake(paddle):
    pir, framework = paddle.base.libpaddle.pir, paddle.base.framework
    real_guard = framework.flag_guard
    framework.flag_guard = lambda name, value: (
        contextlib.nullcontext() if name == "FLAGS_use_cinn" else real_guard(name, value)
    )
    paddle.base.executor.in_cinn_mode = lambda: os.environ.get("FLAGS_use_cinn") == "1"
    paddle.jit.dy2static.utils.cinn_is_available = lambda: True
    pir.bind_symbolic_constraints = pir.reduce_as_sum_pass = lambda *_: None
    pir.get_shape_constraint_ir_analysis = lambda _: mock.Mock()
    pir.apply_cinn_pass = paddle.base.executor.apply_cinn_pass = fake_apply_cinn_pass


class FakeAfterImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "paddle" else None
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), fake(module))
        return spec


sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), FakeAfterImport())
