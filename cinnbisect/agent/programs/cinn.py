"""The CINN adapter. It is written from Paddle's source, so it checks at run time all that it assumes."""

from __future__ import annotations

import contextlib
import platform
import tempfile
from pathlib import Path
from typing import Any

import paddle
from paddle.jit.dy2static import utils

from ..common import cinn_dump
from ..pir import ir
from ..pir.graph import Json
from ..recording.recorder import Recorder
from .capture import Capture

_DUMP_FLAG = "FLAGS_logging_pir_py_code_dir"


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


def warn_of_stranded_ops(program: Any, recorder: Recorder) -> None:
    """CINN tests its deny list both before and after it converts an op to its own dialect."""
    names = {op.name() for op in ir.all_ops(program.global_block())}
    if stranded := sorted(name for name in names if name.startswith("cinn_op.")):
        recorder.notice(
            f"CINN left {', '.join(stranded)} outside its kernels, where such ops cannot run. "
            "FLAGS_deny_cinn_ops does that if it names reshape, or one of CINN's own names such as broadcast"
        )


def _is_kernel(op: Any) -> bool:
    # The first word alone, so that a stand-in kernel, whose name ends in a number, also counts.
    return bool(op.name().partition(".")[2].startswith("jit_kernel"))


def compile_program(apply_cinn_pass: Any, program: Any, capture: Capture | None, recorder: Recorder) -> None:
    """Compile the real program: a clone would lack the symbolic constraints bound to this one."""
    before = ir.flag(_DUMP_FLAG)
    if capture is None or before is None:
        apply_cinn_pass(program)
        return
    with tempfile.TemporaryDirectory(dir=recorder.settings.status) as directory:
        paddle.set_flags({_DUMP_FLAG: directory})
        try:
            apply_cinn_pass(program)
        finally:
            paddle.set_flags({_DUMP_FLAG: before})
        kernels = [op for op in ir.all_ops(program.global_block()) if _is_kernel(op)]
        if not kernels:
            return
        try:
            capture.bodies.update(_bodies(kernels, Path(directory, "fusion_op_programs.py")))
        except cinn_dump.DumpError as error:
            recorder.notice(f"CINN's dump was not used ({error}), so kernels were aligned as black boxes")


def _bodies(kernels: list[Any], path: Path) -> dict[int, Json]:
    """Each fusion op becomes one kernel, in the same place. Refuse all pairs if any looks otherwise."""
    if not path.is_file():
        raise cinn_dump.DumpError(f"it wrote no {path.name}")
    programs = cinn_dump.read(path)
    fusions = programs[-1].fusions()
    if len(fusions) != len(kernels):
        raise cinn_dump.DumpError(f"it has {len(fusions)} fusion ops for {len(kernels)} kernels")
    bodies = {}
    for number, (fusion, kernel) in enumerate(zip(fusions, kernels)):
        for side, dumped, live in (
            ("operands", fusion.input_types, kernel.operands_source()),
            ("results", fusion.output_types, kernel.results()),
        ):
            if not _same_types(dumped, [ir.type_of(value) for value in live if ir.exists(value)]):
                raise cinn_dump.DumpError(f"the {side} of fusion op {number} are not its kernel's")
        bodies[kernel.id()] = {"members": fusion.members, "yields": fusion.yields}
    return bodies


def _same_types(dumped: list[tuple[str, list[int]]], live: list[tuple[str, list[int]]]) -> bool:
    """Lowering may settle a size that the dump left open."""
    return len(dumped) == len(live) and all(
        left == right
        and len(ours) == len(theirs)
        and all(a == b or min(a, b) < 0 for a, b in zip(ours, theirs))
        for (left, ours), (right, theirs) in zip(dumped, live)
    )
