"""Tell a fault from rounding, by how far rounding alone moves the same ops on the same inputs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from cinnbisect.model.result import Proof, Tolerance
from cinnbisect.model.tensor import DTYPES, NARROW_EPSILON, Array, ArrayTensor, Tensor, is_inexact
from cinnbisect.numerics.compare import limits, off_elements, widen

# In healthy float32 training, a kernel's distance from float64 reached 9 times that of the unfused
# ops, on gradients that should be zero. Planted faults started at 17,000 times.
NOISE_FACTOR = 100
# Half precision rounds by 0.1% to 0.4%, so the same factor would excuse errors of 10% and more.
HALF_NOISE_FACTOR = 8
NUDGE_STEPS = 2  # how far inputs are moved, in steps of the group's coarsest precision
# Fewer wrong elements than this share, on the base's side alone, are ties that fell the other way.
BASE_FAULT_SHARE = 0.01


def epsilon(dtypes: Iterable[str]) -> float:
    """Return the coarsest precision among some dtypes."""
    steps = (NARROW_EPSILON.get(name) or float(np.finfo(name).eps) for name in dtypes if is_inexact(name))
    return max(steps, default=0.0)


def nudged(tensor: Tensor, step: float, wide: bool) -> Tensor:
    """Move each element as rounding might. Equal ones stay equal, since `==` finds a maximum again."""
    if not is_inexact(tensor.dtype):
        return tensor
    array = widen(tensor.array())
    bits = np.abs(array).reshape(-1).view(np.uint64)
    mixed = (bits ^ (bits >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15)
    draws = (mixed >> np.uint64(40)).reshape(array.shape) / 2.0**23 - 1
    with np.errstate(all="ignore"):
        moved = array * (1 + NUDGE_STEPS * step * draws)
        return ArrayTensor(moved if wide else moved.astype(DTYPES[tensor.dtype]))


def widened(tensor: Tensor) -> Tensor:
    return ArrayTensor(widen(tensor.array())) if is_inexact(tensor.dtype) else tensor


@dataclass
class Replays:
    """One output, several ways."""

    kernel: Tensor
    native: Tensor
    exact: Tensor | None  # float64, where the ops have such kernels
    nudged: list[Tensor]  # on inputs moved by rounding, in float64 if possible
    epsilon: float  # of the coarsest dtype in the group
    # Like `nudged`, in the ops' own precision. Terms that cancel inside an op show only here.
    unsteady: Tensor | None = None


def _distance(left: Array, right: Array) -> Array:
    """Zero where either is not finite: such elements are judged by equality alone."""
    with np.errstate(all="ignore"):
        gap: Array = np.abs(widen(left) - widen(right))
    return np.nan_to_num(gap, nan=0.0, posinf=0.0)


def _allowance(spreads: list[Array], factor: float) -> Array:
    # One element's noise is zero by luck at times, and the maximum is huge where a threshold
    # flips. The ninth decile has neither weakness.
    spread = np.maximum.reduce(spreads)
    return np.asarray(factor * np.maximum(spread, np.quantile(spread, 0.9)))


def weigh(replays: Replays, tolerance: Tolerance) -> Proof | None:
    """Return the proof of a fault, or None if rounding explains why the kernel and the ops differ."""
    kernel, native = replays.kernel.array(), replays.native.array()
    exact = native if replays.exact is None else replays.exact.array()
    others = [tensor.array() for tensor in replays.nudged]
    rtol, atol = limits(replays.native, tolerance)
    factor = NOISE_FACTOR if replays.epsilon < 1e-4 else HALF_NOISE_FACTOR
    if not is_inexact(replays.kernel.dtype):
        factor = 0  # an integer is right only if some replay gives exactly that
    sensitivity = [np.zeros(kernel.shape), *(_distance(other, exact) for other in others)]
    allowance = _allowance([*sensitivity, _distance(native, exact)], factor)
    kernel_off = off_elements(exact, kernel, rtol, atol + allowance)
    for reference in (native, *others):
        kernel_off &= off_elements(reference, kernel, rtol, atol)
    if replays.unsteady is not None:
        sensitivity.append(_distance(replays.unsteady.array(), native))
    native_off = off_elements(exact, native, rtol, atol + _allowance(sensitivity, NOISE_FACTOR))
    base_is_wrong = (native_off & off_elements(native, kernel, rtol, atol)).mean() > BASE_FAULT_SHARE
    if not kernel_off.any() and not base_is_wrong:
        return None
    if replays.exact is None:
        return Proof(None, None, "neither")
    ops_error, kernel_error = _largest_error(exact, native), _largest_error(exact, kernel)
    if not base_is_wrong:
        return Proof(ops_error, kernel_error, "base")
    return Proof(
        ops_error, kernel_error, "neither" if off_elements(exact, kernel, rtol, atol).any() else "compiled"
    )


def _largest_error(exact: Array, found: Array) -> float | None:
    if (np.isfinite(widen(exact)) & ~np.isfinite(widen(found))).any():
        return None
    return float(_distance(exact, found).max(initial=0.0))
