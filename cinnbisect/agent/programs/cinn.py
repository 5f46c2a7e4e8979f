"""The CINN adapter. It is written from Paddle's source, so it checks at run time all that it assumes."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import paddle
from paddle.jit.dy2static import utils

from ..common.settings import SOURCE_MARK
from ..pir import ir
from ..recording.recorder import Recorder
from .capture import Capture


def why_not_built() -> str | None:
    """Say why no process of this Paddle can run CINN."""
    if _paddle_says_available():
        return None
    for part, present in (("CINN", paddle.is_compiled_with_cinn), ("CUDA", paddle.is_compiled_with_cuda)):
        if not present():
            return f"Paddle {paddle.__version__} in this environment was built without {part}"
    return None if platform.system() == "Linux" else "CINN runs only on Linux"


def why_unavailable() -> str | None:
    """Say why ``to_static`` would not choose CINN just now. Paddle itself falls back in silence."""
    if _paddle_says_available():
        return None
    if reason := why_not_built():
        return reason
    if not isinstance(ir.current_place(), ir.core.CUDAPlace):
        return f"CINN needs a GPU, and Paddle's device is {paddle.get_device()}"
    return None if _paddle_says_available() is None else "Paddle's own test, cinn_is_available(), says no"


def _paddle_says_available() -> bool | None:
    """Release 3.0 has no such test."""
    return bool(utils.cinn_is_available()) if hasattr(utils, "cinn_is_available") else None


def infer_shapes(program: Any) -> None:
    """Do the one part of CINN's work that Paddle relies on, for a run in which CINN does not compile.

    Before the backward program is compiled, Paddle asks for the forward program's symbolic shapes. It
    works out missing ones on demand, but fails to do so behind a ``while``.
    """
    if any(op.name() == "pd_op.while" for op in ir.all_ops(program.global_block())):
        manager = paddle.pir.PassManager()
        ir.pir.infer_symbolic_shape_pass(manager, program)
        # If this fails, the compiled run will too, and that failure is the one to report.
        with contextlib.suppress(ValueError, RuntimeError, NotImplementedError):
            manager.run(program)


def mark_sources(program: Any, capture: Capture) -> None:
    """Write each op's source line into an attribute, which CINN then prints when it logs the op.

    This may keep equal kernels from sharing one compilation, so it is done only to explain a crash.
    """
    for op in ir.all_ops(program.global_block()):
        if source := capture.source_of(op):
            op.set_str_attr(SOURCE_MARK, quote(os.fsencode(f"{source['file']}:{source['line']}")))


@contextlib.contextmanager
def same_rounding(recorder: Recorder) -> Iterator[None]:
    """To print a very large float into its source, CINN switches the thread to rounding toward zero.

    It does not switch back. The agent asks for that source, and must not change the script's numbers.
    """
    libm = ctypes.CDLL("libm.so.6")
    before = libm.fegetround()
    yield
    if libm.fegetround() != before:
        libm.fesetround(before)
        recorder.notice("CINN changed the processor's rounding mode as it compiled, which was put back")


def warn_of_stranded_ops(program: Any, recorder: Recorder) -> None:
    """CINN tests its deny list both before and after it converts an op to its own dialect."""
    names = {op.name() for op in ir.all_ops(program.global_block())}
    if stranded := sorted(name for name in names if name.startswith("cinn_op.")):
        recorder.notice(
            f"CINN left {', '.join(stranded)} outside its kernels, where such ops cannot run. "
            "FLAGS_deny_cinn_ops does that if it names reshape, or one of CINN's own names such as broadcast"
        )
