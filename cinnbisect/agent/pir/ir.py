"""Paddle's private interface to PIR, and the traps in it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import traceback
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

core = paddle.base.core
pir = paddle.base.libpaddle.pir

Copy = tuple[NDArray[Any], str]  # a tensor's elements on the host, and its true dtype, which NumPy may lack

OPAQUE = "opaque"  # the dtype of all that is not a dense tensor: arrays, sparse rows, stacks

# These say where an op came from, not what it computes.
_INCIDENTAL = frozenset(
    {"op_callstack", "struct_name", "chunk_id", "op_role", "comp_op_name", "stop_gradient", "persistable"}
    | {"origin_id", "sym_shape_str", "name", "place", "trainable"}
    | {"is_recompute_op", "is_recompute_bw_op", "source"}  # from auto-recompute, and from the layout pass
)
_C_LIBRARY = ctypes.CDLL("libm.so.6")
_SHARED_ELEMENTS = 1 << 15
_DTYPE_NAMES = {"fp16": "float16", "fp32": "float32", "fp64": "float64", "bf16": "bfloat16"}
_DTYPE_NAMES |= {"fp8_e4m3fn": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


def register_onednn() -> None:
    """Without its dialect the oneDNN passes build nameless ops. This call registers it in passing."""
    pir.translate_to_pir(core.ProgramDesc())


@contextlib.contextmanager
def editing(program: Any) -> Iterator[None]:
    """Build ops into a program, whatever mode the script is in, and without automatic casts."""
    with paddle.base.framework._dygraph_guard(None), paddle.static.program_guard(program):
        amp = core._get_amp_attrs()
        level, amp._amp_level = amp._amp_level, core.AmpLevel.O0
        # Paddle would note the whole call stack on each new op, which takes ten times as long as building it.
        format_stack, traceback.format_stack = traceback.format_stack, _short_stack
        try:
            yield
        finally:
            amp._amp_level, traceback.format_stack = level, format_stack


def _short_stack(f: Any = None, limit: int | None = None) -> list[str]:
    return [f'  File "{__file__}", line 1, in editing\n    ...\n']


def eager_mode() -> contextlib.AbstractContextManager[None]:
    """In a static-graph script, merely making an eager tensor outside this block is a segfault."""
    guard: contextlib.AbstractContextManager[None] = paddle.base.framework._dygraph_guard(_tracer())
    return guard


@functools.cache
def _tracer() -> Any:
    tracer = paddle.base.dygraph.tracer.Tracer()
    tracer._expected_place = current_place()
    return tracer


def blocks_of(op: Any) -> list[Any]:
    return list(op.blocks()) if op.num_regions() else []


def all_ops(block: Any) -> Iterator[Any]:
    for op in block.ops:
        for inner in blocks_of(op):
            yield from all_ops(inner)
        yield op


def exists(value: Any) -> bool:
    """Optional operands and results are present as null values."""
    return not pir.is_fake_value(value)


def is_dense(value: Any) -> bool:
    return bool(value.is_dense_tensor_type())


@functools.cache
def dtype_name(dtype: Any) -> str:
    name = str(dtype.name).lower()
    return _DTYPE_NAMES.get(name, name)


def type_of(value: Any) -> tuple[str, list[int]]:
    return (dtype_name(value.dtype), list(value.shape)) if is_dense(value) else (OPAQUE, [])


def attributes(op: Any) -> dict[str, Any]:
    """Return a Paddle op's attributes. Those of other dialects hold types that crash the reader."""
    if not op.name().startswith(("pd_op.", "builtin.")):
        return {}
    try:
        return dict(op.attrs())
    except (NotImplementedError, ValueError, RuntimeError):
        return {}


def attribute_text(op: Any) -> str:
    pairs = sorted((name, value) for name, value in attributes(op).items() if name not in _INCIDENTAL)
    text = ", ".join(f"{name}={value}" for name, value in pairs)
    return re.sub(r" at 0x[0-9a-f]+|backward_function_id=\d+", "", text)[:400]


def written_operands(op: Any) -> dict[int, int]:
    """Map each result that is written in place to the operand that it overwrites."""
    name = op.name()
    if name == "pd_op.batch_norm":  # Paddle declares its new statistics as views of the old ones
        return {1: 1, 2: 2}
    return dict(pir.get_op_inplace_info(op)) if name.startswith("pd_op.") and name.endswith("_") else {}


def clone(op: Any, mapping: Any) -> Any:
    """Append a copy of an op without regions to the program being edited."""
    pir.reset_insertion_point_to_end()
    return op.clone(mapping, pir.CloneOptions(False, True, True))


def dropout_with_mask(dropout: Any, x: Any, mask: Any, rate: Any) -> Any:
    """Build what a dropout op computes from a known mask. ``rate`` is its last operand, since Paddle 3.1."""
    attrs, dtype = attributes(dropout), x.dtype
    is_half = dtype_name(dtype) in ("float16", "bfloat16")  # the CPU has few kernels for these
    x = x.astype("float32") if is_half else x
    if attrs["mode"] == "upscale_in_train" and "p" in attrs:
        x = x / max(1 - attrs["p"], 1e-4)
    elif attrs["mode"] == "upscale_in_train":
        x = x / (1 - rate.reshape([]).astype(x.dtype)).clip(min=1e-4)
    kept = paddle._C_ops.where(mask.astype("bool"), x, paddle.zeros_like(x))
    return kept.astype(dtype) if is_half else kept


def save_program(program: Any, path: os.PathLike[str]) -> None:
    """Paths go as bytes, because Paddle refuses a string whose path is not UTF-8."""
    core.serialize_pir_program(program, os.fsencode(path), pir_version=1)  # 3.0.0 has no default


def load_program(path: os.PathLike[str]) -> Any:
    program = paddle.static.Program()
    core.deserialize_pir_program(os.fsencode(path), program)
    return program


def read_tensor(tensor: Any) -> tuple[NDArray[Any], str] | None:
    """Return a ``DenseTensor``'s array, sharing its memory on the CPU, and true dtype; None if unwritten."""
    shape = tensor.shape()
    if tensor._is_initialized():
        return _array_of(tensor), dtype_name(tensor._dtype())
    return (np.empty(shape), dtype_name(tensor._dtype())) if 0 in shape and len(shape) > 1 else None


def read_eager(tensor: Any) -> Copy | None:
    """Like ``read_tensor``, for an eager tensor. A small one is copied, which is faster."""
    if not tensor._is_initialized() or not tensor.is_dense():
        return None
    dtype = dtype_name(tensor.dtype)
    if "float8" not in dtype and (tensor._numel() < _SHARED_ELEMENTS or not tensor.is_contiguous()):
        return tensor.numpy(), dtype
    return read_tensor((tensor if tensor.is_contiguous() else tensor.contiguous()).get_tensor())


def as_eager(dense: Any) -> Any:
    """Return an eager tensor that shares a ``DenseTensor``'s memory."""
    return core.eager.Tensor(dense, dense._place())


def eager_like(tensor: Any, array: NDArray[Any]) -> Any:
    new = core.eager.Tensor(np.asarray(array, order="C"), tensor.place)
    new.stop_gradient = tensor.stop_gradient
    return new


class _Exported:
    """A ``DenseTensor`` with the method that NumPy asks for. NumPy 1 looks for it on the type."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return self._tensor._to_dlpack()


def _array_of(tensor: Any) -> NDArray[Any]:
    """``np.asarray`` always copies, even when told not to. DLPack shares the memory, and keeps it alive."""
    if tensor._place().is_cpu_place():
        # NumPy has no bfloat16 or float8, and before 1.25 takes no booleans this way.
        with contextlib.suppress(RuntimeError, BufferError, AttributeError):
            return np.from_dlpack(_Exported(tensor))
    else:
        # Paddle would copy the whole buffer in which a tensor lies, and Fleet puts all parameters in one.
        tensor = tensor._copy(core.CPUPlace())
    array = np.asarray(tensor)
    if "float8" not in dtype_name(tensor._dtype()):
        return array
    # Paddle labels these bytes float32 and keeps their strides, so each item's first byte is the element.
    return array.view({"names": ["bits"], "formats": ["int8"], "itemsize": array.itemsize})["bits"]


def current_place() -> Any:
    return paddle.base.framework._current_expected_place_()


def flag(name: str) -> Any:
    """Return a flag's value, or None if this build lacks it."""
    try:
        return paddle.get_flags(name)[name]
    except ValueError:
        return None


@contextlib.contextmanager
def flag_set(name: str, value: Any) -> Iterator[None]:
    flags = core.globals()
    before, flags[name] = flags[name], value
    try:
        yield
    finally:
        flags[name] = before


@contextlib.contextmanager
def rounding_to_nearest() -> Iterator[None]:
    """CINN's printer of generated code switches the processor to rounding toward zero, and leaves it so."""
    before = _C_LIBRARY.fegetround()
    _C_LIBRARY.fesetround(0)
    try:
        yield
    finally:
        _C_LIBRARY.fesetround(before)


def counting_kernels(on: bool) -> contextlib.AbstractContextManager[None]:
    """Despite its name, this flag makes Paddle count every kernel that it runs."""
    return flag_set("FLAGS_low_precision_op_list", int(on))


@contextlib.contextmanager
def without_decomposition() -> Iterator[None]:
    forward, backward = core._is_fwd_prim_enabled(), core._is_bwd_prim_enabled()
    core._set_prim_all_enabled(False)
    try:
        yield
    finally:
        core._set_prim_forward_enabled(forward)
        core._set_prim_backward_enabled(backward)


def kernels_counted() -> int:
    counts = core.get_low_precision_op_list().values()
    return sum(int(number) for by_dtype in counts for number in by_dtype.split(","))
