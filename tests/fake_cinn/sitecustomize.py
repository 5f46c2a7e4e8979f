"""Fake CINN's C++ entry points, so that Paddle's real Python path for CINN runs on the CPU wheel.

Decomposition, auto-recompute and the shape analysis are Paddle's own. The fake honours CINN's lists of ops,
its fusion fallback, its accuracy check and its dump flag, and these variables:

``FAKE_CINN_RECORDED``  A run recorded on real CINN. The fake makes exactly the kernels of its dumps.
                        Without this it fuses by simple rules, which suit any program.
``FAKE_CINN_FAULTS``    A JSON list of faults to plant; see ``fake_faults.Fault``.
``FAKE_CINN_LOG``       A file that gets a line of JSON for each compilation, with the faulty kernels.
``FAKE_CINN_DUMP``      ``missing`` or ``short`` spoils the dump, and ``fatal`` makes dumping crash.
                        ``uncheckable`` makes the accuracy check crash.
``FAKE_CINN_DIRTY``     Fresh memory holds what earlier work left there, as in a real job.
``FAKE_CINN_NO_GPU``    The build has CINN, but this process sees no card.
"""

import contextlib
import importlib.abc
import importlib.machinery
import os
import sys


def fake_apply_cinn_pass(program):
    import fake_compiler

    fake_compiler.compile_program(program)


def fake_reduce_as_sum_pass(_manager, program):
    import fake_rewrites

    fake_rewrites.reduce_as_to_sum(program)


def fake(paddle):
    pir, framework = paddle.base.libpaddle.pir, paddle.base.framework
    real_guard, forced = framework.flag_guard, []

    @contextlib.contextmanager
    def use_cinn(value):  # the CPU wheel lacks this flag
        forced.append(value)
        try:
            yield
        finally:
            forced.pop()

    framework.flag_guard = lambda name, value: (
        use_cinn(value) if name == "FLAGS_use_cinn" else real_guard(name, value)
    )
    framework.in_cinn_mode = paddle.base.executor.in_cinn_mode = lambda: (
        forced[-1] if forced else os.environ.get("FLAGS_use_cinn") == "1"
    )
    no_gpu = bool(os.environ.get("FAKE_CINN_NO_GPU"))
    if no_gpu:
        paddle.is_compiled_with_cinn = paddle.is_compiled_with_cuda = lambda: True
        paddle.base.core.get_cuda_device_count = lambda: 0
    paddle.jit.dy2static.utils.cinn_is_available = lambda: not no_gpu
    pir.bind_symbolic_constraints = lambda *_: None
    pir.reduce_as_sum_pass = fake_reduce_as_sum_pass
    pir.apply_cinn_pass = paddle.base.executor.apply_cinn_pass = fake_apply_cinn_pass


class FakeAfterImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "paddle" else None
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), fake(module))
        return spec


sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), FakeAfterImport())
