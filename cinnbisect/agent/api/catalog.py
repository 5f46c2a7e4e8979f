"""The Paddle APIs that are traced, and the only ones that are replayed.

A trace names what to call, and may come from anywhere. So a name is looked up here and never
resolved: all of these compute on tensors, and none opens a file or runs Python from its arguments.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

import paddle

_NAMESPACES = (
    *("paddle.nn.functional", "paddle.incubate.nn.functional"),
    *("paddle.linalg", "paddle.fft", "paddle.signal"),
)
# `paddle` itself also holds `load`, `save` and the like, so its functions are taken by their homes.
_HOMES = (
    *(f"paddle.tensor.{name}" for name in ("math", "manipulation", "logic", "linalg", "ops", "search")),
    *(f"paddle.tensor.{name}" for name in ("stat", "einsum", "random", "compat_softmax")),
    *("paddle.nn.functional.", "paddle.base.dygraph.generated_tensor_methods_patch"),
)
_FUNCTIONS = """
    assign clone complex polar real imag diag diagflat diag_embed meshgrid tril tril_ triu triu_
    full_like ones_like zeros_like matmul sum abs tanh
"""
_OPERATORS = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_METHODS = """
    __neg__ __abs__ __invert__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __getitem__ __setitem__
    astype clone fill_ zero_ fill_diagonal_ fill_diagonal_tensor fill_diagonal_tensor_
"""
# Kernels without a public namesake, which layers reach when they have imported a function by name.
_KERNELS = """
    pool2d pool3d max_pool2d_with_index max_pool3d_with_index depthwise_conv2d depthwise_conv2d_transpose
    cross_entropy_with_softmax sigmoid_cross_entropy_with_logits bce_loss huber_loss kldiv_loss
    flash_attn flash_attn_unpadded memory_efficient_attention rms_norm swiglu fused_gemm_epilogue
    linear_v2 elementwise_pow p_norm frobenius_norm squared_l2_norm clip_by_norm pad3d split_with_num
    bilinear_interp bicubic_interp nearest_interp linear_interp trilinear_interp
"""
# These compute nothing, or give a tensor raw memory.
_LEFT_OUT = """
    tolist is_tensor is_empty numel rank shape is_complex is_integer is_floating_point broadcast_shape
    create_tensor create_parameter set_ resize_ as_strided empty_like
"""


def _public_functions() -> list[str]:
    homes = {name: str(getattr(getattr(paddle, name, None), "__module__", "")) for name in paddle.__all__}
    return [name for name, home in homes.items() if home.startswith(_HOMES)] + _FUNCTIONS.split()


@functools.cache
def catalog() -> dict[str, tuple[Any, str]]:
    """Map each API's dotted name to its owner and attribute."""
    operators = [f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r")]
    owners: dict[str, tuple[Any, list[str]]] = {
        "paddle": (paddle, _public_functions()),
        "paddle.Tensor": (paddle.Tensor, [*paddle.tensor.tensor_method_func, *operators, *_METHODS.split()]),
    }
    for name in _NAMESPACES:
        module = importlib.import_module(name)
        owners[name] = module, list(module.__all__)
    public = {name for _, names in owners.values() for name in names if not name.startswith("_")}
    owners["paddle._C_ops"] = paddle._C_ops, sorted(public.union(_KERNELS.split()))
    left_out = set(_LEFT_OUT.split())
    return {
        f"{prefix}.{name}": (owner, name)
        for prefix, (owner, names) in owners.items()
        for name in names
        if name not in left_out
        and callable(found := getattr(owner, name, None))
        and not isinstance(found, type)
    }
