"""The CINN adapter. It is written from Paddle's source, so it checks at run time all that it assumes."""

from __future__ import annotations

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


def why_unavailable() -> str | None:
    """Say why ``to_static`` would not choose CINN here. Paddle itself falls back in silence."""
    available = getattr(utils, "cinn_is_available", None)  # since 3.1
    if available is not None and available():
        return None
    if not paddle.is_compiled_with_cinn():
        return f"Paddle {paddle.__version__} in this environment was built without CINN"
    if not paddle.is_compiled_with_cuda():
        return f"Paddle {paddle.__version__} in this environment was built without CUDA"
    if not isinstance(ir.current_place(), ir.core.CUDAPlace):
        return f"CINN needs a GPU, and Paddle's device is {paddle.get_device()}"
    if platform.system() != "Linux":
        return "CINN runs only on Linux"
    return None if available is None else "Paddle's own test, cinn_is_available(), says no"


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
