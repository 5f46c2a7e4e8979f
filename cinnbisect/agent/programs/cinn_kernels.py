"""Compile a program with CINN, and have CINN say what each kernel is.

Its dump holds each kernel's body. Its accuracy check adds the generated function's name and the exact
constants. That check would also run each body and stop at the first difference, so it is erased again.
"""

from __future__ import annotations

import contextlib
import math
import os
import tempfile
from pathlib import Path
from typing import Any

import paddle

from ..common import cinn_dump, generated_source
from ..common.settings import SOURCE_FLAG
from ..pir import ir
from ..pir.graph import Json
from ..recording.recorder import Recorder
from .capture import Capture

_DUMP_FLAG, _CHECK_FLAG = "FLAGS_logging_pir_py_code_dir", "FLAGS_enable_cinn_accuracy_check"

_functions: dict[object, str] = {}  # the names in this process's generated source, by their kernels' bodies


def _is_kernel(op: Any) -> bool:
    # The first word alone, so that a stand-in kernel, whose name ends in a number, also counts.
    return bool(op.name().partition(".")[2].startswith("jit_kernel"))


def compile_program(apply_cinn_pass: Any, program: Any, capture: Capture | None, recorder: Recorder) -> None:
    """Compile the real program: a clone would lack the symbolic constraints bound to this one."""
    # Where kernels are unfolded, their checks could not be told from them, and so could not be erased.
    checks = not ir.flag("FLAGS_enable_fusion_fallback") and _CHECK_FLAG not in recorder.settings.env
    wanted = (_DUMP_FLAG, _CHECK_FLAG) if checks else (_DUMP_FLAG,)
    before = {name: found for name in wanted if (found := ir.flag(name)) is not None}
    if capture is None or _DUMP_FLAG not in before:
        apply_cinn_pass(program)
        return
    own = {op.id() for op in ir.all_ops(program.global_block())}
    with tempfile.TemporaryDirectory(dir=recorder.settings.status) as directory:
        paddle.set_flags({name: directory if name == _DUMP_FLAG else True for name in before})
        try:
            apply_cinn_pass(program)
        finally:
            paddle.set_flags(before)
        kernels = [op for op in ir.all_ops(program.global_block()) if _is_kernel(op)]
        erase = not ir.flag(_CHECK_FLAG)  # a user who asked for the checks keeps them
        told = {kernel.id(): _read_checks(kernel, own, erase) for kernel in kernels}
        try:
            path = Path(directory, "fusion_op_programs.py")
            fusions = _fusions_of(kernels, path) if kernels else []
        except cinn_dump.DumpError as error:
            recorder.notice(f"CINN's dump was not used ({error}), so kernels were aligned as black boxes")
            return
        if fusions:
            capture.keep_dump(path.read_bytes())
    for kernel, fusion in zip(kernels, fusions):
        capture.bodies[kernel.id()] = told[kernel.id()] | {"members": fusion.members, "yields": fusion.yields}
    _name_shared_functions([capture.bodies[kernel.id()] for kernel in kernels], fusions)


def _read_checks(kernel: Any, own: set[int], erase: bool) -> Json:
    """Each result has a check, whose second operand the body computes with ordinary ops."""
    readers = (op for value in kernel.results() if ir.exists(value) for op in value.all_used_ops())
    checks = {op.id(): op for op in readers if op.name() == "pd_op.accuracy_check" and op.id() not in own}
    if not checks:
        return {}
    name = ir.attributes(next(iter(checks.values())))["fn_name"]
    block = kernel.get_parent_block()
    added = _added_behind(kernel, list(checks.values()))
    numbers = {
        n for op in added for n in ir.attributes(op).values() if isinstance(n, float) and math.isfinite(n)
    }
    for op in added if erase else ():
        block.remove_op(op)
    return {"function": name, "numbers": sorted(numbers)}


def _added_behind(kernel: Any, checks: list[Any]) -> list[Any]:
    """Return the checks and the copy of the body that they read, each op before those that it reads from."""
    inputs = {value.hash() for value in kernel.operands_source()}
    found, stack = {op.id(): op for op in checks}, [op.operand_source(1) for op in checks]
    # The copy of the body lies between the kernel and its checks. No check reads its writes in place.
    ops = list(kernel.get_parent_block().ops)
    ids = [op.id() for op in ops]
    for op in ops[ids.index(kernel.id()) + 1 : max(map(ids.index, found))]:
        if op.name().endswith("_"):
            found[op.id()] = op
            stack += op.operands_source()
    while stack:
        value = stack.pop()
        op = value.get_defining_op() if ir.exists(value) and value.hash() not in inputs else None
        if op is not None and op.id() not in found and not _is_kernel(op):
            found[op.id()] = op
            stack += op.operands_source()
    added: dict[int, Any] = {}
    for op in reversed(ops):
        users = (user for value in op.results() if ir.exists(value) for user in value.all_used_ops())
        if op.id() in found and all(user.id() in added for user in users):
            added[op.id()] = op
    return list(added.values())


def _compiled_functions() -> set[str]:
    with contextlib.suppress(OSError):
        return generated_source.function_names(
            Path(os.environ.get(SOURCE_FLAG, "")).read_text(errors="replace")
        )
    return set()


def _name_shared_functions(kernels: list[Json], fusions: list[cinn_dump.Fusion]) -> None:
    """Kernels with the same body share one function, through CINN's cache, though each has its own name."""
    compiled = _compiled_functions()
    bodies = [tuple((op.name, op.attrs, str(op.input_types)) for op in f.op.blocks[0]) for f in fusions]
    for kernel, body in zip(kernels, bodies):
        if kernel.get("function") in compiled:
            _functions[body] = kernel["function"]
    for kernel, body in zip(kernels, bodies):
        if kernel.get("function") not in compiled and body in _functions:
            kernel["function"] = _functions[body]


def _fusions_of(kernels: list[Any], path: Path) -> list[cinn_dump.Fusion]:
    """Each fusion op becomes one kernel, in the same place. Refuse all pairs if any looks otherwise."""
    if not path.is_file():
        raise cinn_dump.DumpError(f"it wrote no {path.name}")
    fusions = cinn_dump.read(path)[-1].fusions()
    if len(fusions) != len(kernels):
        raise cinn_dump.DumpError(f"it has {len(fusions)} fusion ops for {len(kernels)} kernels")
    for number, (fusion, kernel) in enumerate(zip(fusions, kernels)):
        for side, dumped, live in (
            ("operands", fusion.input_types, kernel.operands_source()),
            ("results", fusion.output_types, kernel.results()),
        ):
            if not _same_types(dumped, [ir.type_of(value) for value in live if ir.exists(value)]):
                raise cinn_dump.DumpError(f"the {side} of fusion op {number} are not its kernel's")
    return fusions


def _same_types(dumped: list[tuple[str, list[int]]], live: list[tuple[str, list[int]]]) -> bool:
    """Lowering may settle a size that the dump left open."""
    return len(dumped) == len(live) and all(
        left == right
        and len(ours) == len(theirs)
        and all(a == b or min(a, b) < 0 for a, b in zip(ours, theirs))
        for (left, ours), (right, theirs) in zip(dumped, live)
    )
