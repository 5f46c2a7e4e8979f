"""Tell a fault from rounding, by how far rounding alone moves the same ops on the same inputs."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from cinnbisect.agent.common import agreement
from cinnbisect.model.comparison import Tolerance
from cinnbisect.model.result import Proof
from cinnbisect.model.tensor import DTYPES, Array, ArrayTensor, Tensor, is_inexact
from cinnbisect.numerics.compare import limits, off_elements, rms_of, scale_of, widen

# In healthy float32 training, a kernel's distance from float64 reached 9 times that of the unfused
# ops, on gradients that should be zero. Planted faults started at 17,000 times.
NOISE_FACTOR = 100
# Half precision rounds by 0.1% to 0.4%, so the same factor would excuse errors of 10% and more.
HALF_NOISE_FACTOR = 8
NUDGE_STEPS = 2  # how far inputs are moved, in steps of the group's coarsest precision
# Fewer wrong elements than this share, on the base's side alone, are ties that fell the other way.
BASE_FAULT_SHARE = 0.01
USUAL_QUANTILE = 0.9


def epsilon(dtypes: Iterable[str]) -> float:
    """Return the coarsest precision among some dtypes."""
    return max(map(agreement.machine_epsilon, dtypes), default=0.0)


def cosine(product: float, left_squares: float, right_squares: float) -> float | None:
    """Return the cosine of two vectors from their three dot products; None if one is zero or overflows."""
    if not (0 < left_squares < math.inf and 0 < right_squares < math.inf):
        return None
    return max(-1.0, min(product / math.sqrt(left_squares) / math.sqrt(right_squares), 1.0))


def nudged(tensor: Tensor, step: float, wide: bool) -> Tensor:
    """Move each element as rounding might. Equal ones stay equal, since `==` finds a maximum again."""
    if not is_inexact(tensor.dtype):
        return tensor
    moved = agreement.nudged(tensor.array(), NUDGE_STEPS * step)
    with np.errstate(all="ignore"):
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


def _allowance(spreads: list[Array], factor: float, masked: Array | None) -> Array:
    """Return how far rounding may move each element, given how far it moved them in some replays."""
    spread = np.maximum.reduce(spreads)
    usual = spread if masked is None else spread[~masked]
    # One element may by luck not move at all, so each is allowed at least what is usual for the others.
    # The maximum would be too much, since it is huge wherever a threshold flips.
    return np.asarray(factor * np.maximum(spread, np.quantile(usual, USUAL_QUANTILE)))


def _mask_entries(tensor: Tensor) -> Array | None:
    """An attention mask's entries round by hundreds, which says nothing about the other elements."""
    if is_inexact(tensor.dtype) and scale_of(tensor) < rms_of(tensor):
        return np.asarray(~(np.abs(widen(tensor.array())) < agreement.MASK_SIZE))
    return None


def weigh(replays: Replays, tolerance: Tolerance) -> Proof | None:
    """Return the proof of a fault, or None if rounding explains why the kernel and the ops differ."""
    kernel, native = replays.kernel.array(), replays.native.array()
    exact = native if replays.exact is None else replays.exact.array()
    others = [tensor.array() for tensor in replays.nudged]
    rtol, atol = limits(replays.native, tolerance)
    factor = NOISE_FACTOR if replays.epsilon < agreement.HALF_PRECISION else HALF_NOISE_FACTOR
    if not is_inexact(replays.kernel.dtype):
        factor = 0  # an integer is right only if some replay gives exactly that
    sensitivity = [np.zeros(kernel.shape), *(_distance(other, exact) for other in others)]
    masked = _mask_entries(replays.native)
    allowance = _allowance([*sensitivity, _distance(native, exact)], factor, masked)
    kernel_off = off_elements(exact, kernel, rtol, atol + allowance)
    for reference in (native, *others):
        kernel_off &= off_elements(reference, kernel, rtol, atol)
    if replays.unsteady is not None:
        sensitivity.append(_distance(replays.unsteady.array(), native))
    native_off = off_elements(exact, native, rtol, atol + _allowance(sensitivity, NOISE_FACTOR, masked))
    base_is_wrong = (native_off & off_elements(native, kernel, rtol, atol)).mean() > BASE_FAULT_SHARE
    if not kernel_off.any() and not base_is_wrong:
        return None
    if replays.exact is None:
        return Proof(None, None, "neither")
    ops_error, kernel_error = _largest_error(exact, native), _largest_error(exact, kernel)
    # Float64 runs the same logic as the ops, so it may share their NaN. That is no point in their favour.
    if not base_is_wrong:
        return Proof(ops_error, kernel_error, "neither" if _has_more_nan(native, kernel) else "base")
    kernel_is_wrong = off_elements(exact, kernel, rtol, atol).any() or _has_more_nan(kernel, native)
    return Proof(ops_error, kernel_error, "neither" if kernel_is_wrong else "compiled")


def _has_more_nan(side: Array, other: Array) -> bool:
    return bool((np.isnan(widen(side)) & ~np.isnan(widen(other))).any())


def _largest_error(exact: Array, found: Array) -> float | None:
    if (np.isfinite(widen(exact)) & ~np.isfinite(widen(found))).any():
        return None
    return float(_distance(exact, found).max(initial=0.0))
