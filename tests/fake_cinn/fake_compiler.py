"""The fake's ``apply_cinn_pass``: rewrite, plan the kernels, dump the plan, and build it of Python ops."""

import fnmatch
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import fake_faults
import fake_recorded
import fake_rewrites
import fake_rules
import numpy as np
import paddle
from fake_dump import FakeDump
from fake_kernels import evaluate, unfold

_NUMBERS = itertools.count()
_CHECK = "FLAGS_enable_cinn_accuracy_check"
_CALLBACKS = []  # the ops refer to these by address


def _is_on(flag, default):
    return os.environ.get(flag, default).lower() in ("1", "true")


@paddle.base.dygraph.base.switch_to_static_graph
def compile_program(program):
    phase = "backward" if program.global_block().kwargs() else "forward"
    faults, faulty = fake_faults.requested(phase), {}
    # Real CINN reads freed memory as it compiles, and crashes if that has been overwritten.
    assert not fake_faults.fresh_memory(np.zeros(1)).any(), "malloc fills memory while CINN compiles"
    swap = any(fault.kind == "swap" for fault in faults)
    with paddle.static.program_guard(program):
        _infer_shapes(program)
        ops, dump = _plan(program, phase, swap)
        _write_dump(ops, dump, program)
        if not _is_on("FLAGS_enable_fusion_fallback", "0"):
            for fault in (fault for fault in faults if fault.kind != "swap"):
                faulty |= dict.fromkeys(
                    fault.kernels([op for op in ops if op.body and op not in faulty]), fault
                )
            _lower([op for op in ops if op.body], faulty)
            faulty = _build(program, ops, faulty)
    if log := os.environ.get("FAKE_CINN_LOG"):
        # What Python itself writes is taken for the script's output, and put back after the launch.
        line = json.dumps({"phase": phase, "faulty": faulty})
        subprocess.run(["sh", "-c", 'printf "%s\\n" "$1" >> "$0"', log, line], check=True)


def _infer_shapes(program):
    manager = paddle.pir.PassManager()
    paddle.base.libpaddle.pir.infer_symbolic_shape_pass(manager, program)
    manager.run(program)


def _plan(program, phase, swap):
    """Return the plan, and the dump of it if real CINN wrote one."""
    if run := os.environ.get("FAKE_CINN_RECORDED"):
        dump = Path(run, "processes", "rank-0.0", f"program-0.{phase}.cinn.txt").read_text()
        dump = fake_recorded.with_swapped_slices(dump) if swap and phase == "forward" else dump
        return fake_recorded.plan(program, dump), dump
    if _is_on("FLAGS_enable_fuse_parallel_matmul_pass", "1"):
        fake_rewrites.merge_parallel_matmuls(program, swap)
    return fake_rules.plan(program, _is_denied), None


def _is_denied(name):
    """A list of allowed ops overrides the list of denied ones."""
    allowed, denied = (os.environ.get(f"FLAGS_{verb}_cinn_ops") for verb in ("allow", "deny"))
    return name not in allowed.split(";") if allowed else name in (denied or "").split(";")


def _write_dump(ops, dump, program):
    (directory,) = paddle.get_flags("FLAGS_logging_pir_py_code_dir").values()
    spoiled = os.environ.get("FAKE_CINN_DUMP")
    if not directory or spoiled == "missing":
        return
    if spoiled == "fatal":
        raise ValueError("(InvalidArgument) Fail to GetShapeOrDataForValue")
    if spoiled == "short":
        ops, dump = ops[: max(n for n, op in enumerate(ops) if op.body)], None
    dump = dump or FakeDump(program.global_block().kwargs()).text(ops)
    Path(directory, "fusion_op_programs.py").write_text(dump)


def _log(level, place, text):
    print(f"{level}0101 12:00:00.000000 {os.getpid()} {place}] {text}", file=sys.stderr, flush=True)


def _lower(kernels, faulty):
    """Log and fail as CINN does: the cause is a line in the log, and the exception says nothing."""
    verbose = fnmatch.fnmatch("compilation_task=5", os.environ.get("GLOG_vmodule", ""))
    for kernel in kernels:
        if verbose:
            lines = [
                f'(%0) = "{op.name}" () {json.dumps(op.attrs, default=str, separators=",:")}'
                for op in kernel.body
            ]
            text = "\n".join(["Begin to lowering group: Group id: 0, func_name: fn_fake", *lines])
            _log(
                "I", "compilation_task.cc:159", text.replace('":', ":").replace(',"', ",").replace('{"', "{")
            )
        if kernel in faulty and faulty[kernel].kind == "error":
            _log(
                "E",
                "multi_threading.cc:101",
                "(InvalidArgument) The fake cannot lower this group. (at fake.cc:1)",
            )
            raise SystemError("(Fatal) Parallel compile Paddle enforce error (at multi_threading.cc:103)")
    if verbose:
        _log("I", "pir_compiler.cc:94", f"Finished compiling {len(kernels)} Cinn Kernel info.")
    if source := os.environ.get("FLAGS_cinn_source_code_save_path"):
        Path(source).write_text(f"// written by the fake on rank {os.environ.get('PADDLE_TRAINER_ID', 0)}\n")


def _build(program, ops, faulty):
    """Rebuild the program behind its present ops, and drop those that are left. Return the faulty ops."""
    block, named = program.global_block(), {}
    dropped = {op.id(): op for op in block.ops}
    for op in ops:
        paddle.pir.set_insertion_point_to_block_end(block)
        operands = [None if value is None else value.live for value in op.inputs]
        if op.live is not None:
            for slot, operand in enumerate(operands):
                if operand is not None:
                    op.live.operand(slot).set_source(operand)
            block.move_op_to_block_end(dropped.pop(op.live.id()))
            results = op.live.results()
        elif op.body:
            results = _kernel(op, operands, faulty.get(op))
            _check_accuracy(op, operands, results)
            named |= {results[0].get_defining_op().name(): faulty[op].kind} if op in faulty else {}
        else:
            results = [_new_op(op, operands)]
        for value, result in zip(op.outputs, results):
            if value is not None:
                if op.body and value.live is not None:
                    value.live.replace_all_uses_with(result)  # for the readers inside other blocks
                value.live = result
    for op in reversed(dropped.values()):
        block.remove_op(op)
    return named


def _check_accuracy(kernel, operands, results):
    if not paddle.get_flags(_CHECK)[_CHECK]:
        return
    if os.environ.get("FAKE_CINN_DUMP") == "uncheckable":
        raise ValueError("(Unimplemented) No rule turns this op of CINN into one of Paddle")
    function = "fn_" + "".join(f"{op.short_name}_" for op in kernel.members)
    for result, reference in zip(results, unfold(kernel, operands)):
        paddle._C_ops.accuracy_check(result, reference, function, 1e-6, 1e-6, False)


def _new_op(op, operands):
    """Build one of the plain ops that real CINN adds to a program."""
    if op.short_name == "full":
        return paddle.full(op.attrs["shape"], op.attrs["value"], op.attrs["dtype"])
    return {"matmul": paddle.matmul, "share_data_": paddle._C_ops.share_data_}[op.short_name](*operands)


def _kernel(op, operands, fault):
    calls = itertools.count()

    def compute(*tensors):
        fake_faults.allocate()
        with np.errstate(all="ignore"):
            outputs = evaluate(op, [tensor.numpy() for tensor in tensors])
            if fault is not None and next(calls) % fault.every == 0:
                fault.spoil(outputs[fake_faults.victim(op)])
        # The raw constructor copies, and needs no switch to dynamic mode on the executor's threads.
        return tuple(paddle.base.core.eager.Tensor(array, paddle.CPUPlace()) for array in outputs)

    def describe(*_):
        return tuple(
            paddle.static.MetaTensor(shape=v.shape, dtype=getattr(paddle, v.dtype)) for v in op.outputs
        )

    _CALLBACKS.append({"fn_ptr": compute, "infer_meta_fn_ptr": describe})
    results = paddle._C_ops._run_python_op(
        *operands,
        name=f"jit_kernel_{next(_NUMBERS)}",
        input_names=[f"x{n}" for n in range(len(operands))],
        output_names=[f"y{n}" for n in range(len(op.outputs))],
        attrs=_CALLBACKS[-1],
        inplace_map={},
    )
    for name in ("op_callstack", "struct_name"):  # the builder adds these, and a real kernel has neither
        if results[0].get_defining_op().has_attr(name):
            results[0].get_defining_op().erase_attr(name)
    return results
