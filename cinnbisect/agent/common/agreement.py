"""When two elements agree, and how each dtype holds its numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import summary

Array = NDArray[Any]
Copy = tuple[Array, str]  # a tensor's elements on the host, and its true dtype, which NumPy may lack

DEFAULT_RTOL = {
    # A reordered float32 sum of thousands of terms moves by about 1e-5, and real miscompiles
    # start near 1e-2. This lies between them.
    "float32": 1e-3,
    "complex64": 1e-3,
    # Far above float64 rounding, and below float32's 6e-8, so a kernel that narrows is caught.
    "float64": 1e-8,
    "complex128": 1e-8,
    # Ten steps of 2**-10: a fused kernel rounds once where the ops round after each.
    "float16": 1e-2,
    # Four steps of 2**-7; ten would hide an error of several percent.
    "bfloat16": 3.2e-2,
    # One step each, of 2**-3 and 2**-2: a value near a tie may round either way.
    "float8_e4m3fn": 0.125,
    "float8_e5m2": 0.25,
}
NARROW_EPSILON = {"bfloat16": 2.0**-7, "float8_e4m3fn": 2.0**-3, "float8_e5m2": 2.0**-2}  # NumPy lacks these
HALF_PRECISION = 1e-4  # a rounding step above this is that of a 16-bit type, or a narrower one

# Attention masks are -1e4, -1e9 or the lowest float. They would lift the RMS, and with it `atol`, above
# any error in the other elements. So elements of at least this size are left out of a tensor's scale,
# if they all have one sign and stand apart: each is larger than any other element by the factor below.
MASK_SIZE, MASK_FACTOR = 1e3, 10
MASKED_RMS = 10  # below this, no mask has lifted the RMS enough to matter


def is_inexact(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def type_name(dtype: str, shape: Iterable[int]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"


def machine_epsilon(dtype: str) -> float:
    """Return the gap between 1 and the next number of a dtype; 0 for integers and booleans."""
    return NARROW_EPSILON.get(dtype) or (float(np.finfo(dtype).eps) if is_inexact(dtype) else 0.0)


def rounding_step(dtypes: Iterable[str]) -> float:
    """Return the machine epsilon of the coarsest of some dtypes, leaving out float8, which only stores."""
    return max(map(machine_epsilon, {name for name in dtypes if "float8" not in name}), default=0.0)


def as_numbers(array: Array, dtype: str) -> Array:
    """Paddle hands NumPy bfloat16 as the upper halves of float32s, and float8 as bytes."""
    if dtype == "bfloat16":
        return np.asarray(array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if "float8" in dtype:
        return np.asarray(_float8_values(3 if "m3" in dtype else 2)[array.view(np.uint8)])
    return array.astype(np.float32) if dtype == "float16" else array


def numbers(copy: Copy) -> Array:
    return as_numbers(*copy)


def _float8_values(digits: int) -> Array:
    """Return the number behind each byte. Its NaNs and infinities count as the largest numbers."""
    codes = np.arange(256)
    exponents, fractions = (codes & 127) >> digits, (codes & (2**digits - 1)) / 2**digits
    sizes = (fractions + (exponents > 0)) * 2.0 ** (np.maximum(exponents, 1) - 2 ** (6 - digits) + 1)
    return np.asarray(np.where(codes > 127, -sizes, sizes), np.float32)


def as_stored(values: Array, like: Array, dtype: str) -> Array:
    """Undo ``as_numbers``, for any dtype but float8."""
    if dtype == "bfloat16":
        return np.asarray((values.astype(np.float32).view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
    with np.errstate(over="ignore"):
        return values.astype(like.dtype)


def widen(array: Array) -> Array:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)


def unmasked_rms(chunks: Callable[[], Iterable[Array]], rms: float) -> float:
    """Return the scale of a tensor whose RMS is known: that RMS, unless a mask has lifted it."""
    if rms < MASKED_RMS:
        return rms
    low = high = 0.0
    for chunk in chunks():
        if chunk.dtype.kind == "c":
            return rms
        ends = _finite_range(chunk)
        low, high = min(low, ends[0]), max(high, ends[1])
    smaller, larger = sorted((-low, high))
    if not smaller < MASK_SIZE <= larger:
        return rms
    norms, largest_rest, smallest_masked = [], 0.0, larger
    for sizes in (np.abs(widen(chunk)) for chunk in chunks()):
        rest = sizes[sizes < MASK_SIZE]
        norms.append(summary.norm(rest))
        largest_rest = max(largest_rest, float(rest.max(initial=0)))
        smallest_masked = float(sizes[sizes >= MASK_SIZE].min(initial=smallest_masked))
        if largest_rest * MASK_FACTOR > smallest_masked:
            return rms
    # The rest may be all zeros, as in the mask itself. Scores of size one are what gets added to them.
    return max(summary.rms(norms), 1.0) if any(count for _, count in norms) else rms


def _finite_range(chunk: Array) -> tuple[float, float]:
    with np.errstate(invalid="ignore"):
        low, high = float(chunk.min(initial=0)), float(chunk.max(initial=0))
    # Picking out the finite elements takes many times as long as the rest, so it is done only if needed.
    return (
        (low, high)
        if math.isfinite(low) and math.isfinite(high)
        else _finite_range(chunk[np.isfinite(chunk)])
    )


def rms_of(array: Array) -> float:
    """Return the root mean square of the finite elements, or for integers whether any is not zero."""
    return summary.rms([summary.norm(array.reshape(-1))]) if array.dtype.kind in "fc" else float(array.any())


def scale_of(array: Array) -> float:
    return unmasked_rms(lambda: [array.reshape(-1)], rms_of(array)) if array.dtype.kind in "fc" else 0.0


def limits(dtype: str, scale: float, rtol: float | None, atol: float | None) -> tuple[float, float]:
    """Fill in the default ``rtol`` and ``atol`` for a tensor."""
    if not is_inexact(dtype):
        return 0.0, 0.0
    rtol = DEFAULT_RTOL[dtype] if rtol is None else rtol
    return rtol, rtol * scale if atol is None else atol


def off_elements(base: Array, other: Array, rtol: float, atol: float | Array) -> Array:
    """Return where two arrays disagree. NaN agrees with NaN, and an infinity with the same one."""
    if not is_inexact(base.dtype.name):
        return np.asarray(base != other)
    base, other = widen(base), widen(other)
    with np.errstate(all="ignore"):
        near = np.isfinite(base) & np.isfinite(other) & (np.abs(other - base) <= atol + rtol * np.abs(base))
    return np.asarray(~(near | (base == other) | (np.isnan(base) & np.isnan(other))))


def relative_errors(base: Array, other: Array, scale: float) -> Array:
    """Return the ``rtol`` that each element needs under the default ``atol``. A wrong integer counts as 1."""
    if base.dtype.kind not in "fc":
        return np.asarray(base != other, np.float64)
    base, other = widen(base), widen(other)
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(other - base) / (scale + np.abs(base)), nan=math.inf, posinf=math.inf)
    return np.where((base == other) | (np.isnan(base) & np.isnan(other)), 0.0, errors)


def nudged(array: Array, step: float, salt: int = 0) -> Array:
    """Move each element by up to ``step`` of its size, as rounding might.

    The direction depends on the element's value, so equal ones stay equal: gradients find a maximum
    again with ``==``. Another ``salt`` gives other directions.
    """
    wide = widen(array)
    bits = np.abs(wide).reshape(-1).view(np.uint64)
    mixed = (bits ^ (bits >> np.uint64(29))) * np.uint64((0x9E3779B97F4A7C15 * (2 * salt + 1)) % 2**64)
    draws = (mixed >> np.uint64(40)).reshape(wide.shape) / 2.0**23 - 1
    with np.errstate(all="ignore"):
        return np.asarray(wide * (1 + step * draws))
