"""Apply the rule for rounding to one output of a kernel, and let float64 say which side is wrong."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from cinnbisect.agent.common import agreement
from cinnbisect.agent.common.agreement import Copy
from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.agent.common.rounding import UPDATE_STEPS, Experiments, Nudge, gaps
from cinnbisect.model.result import Proof
from cinnbisect.model.tensor import DTYPES, Array, ArrayTensor, Tensor, is_inexact
from cinnbisect.numerics.compare import limits, off_elements, widen

# Fewer wrong elements than this share, on the base's side alone, are ties that fell the other way.
BASE_FAULT_SHARE = 0.01
_OUTPUT = "output"

Feeds = Mapping[int, Tensor]
Replay = Callable[[Feeds, bool], Tensor | None]  # the ops on some inputs, in float64 if told so


def epsilon(dtypes: Iterable[str]) -> float:
    """Return the coarsest precision among some dtypes."""
    return max(map(agreement.machine_epsilon, dtypes), default=0.0)


def cosine(product: float, left_squares: float, right_squares: float) -> float | None:
    """Return the cosine of two vectors from their three dot products; None if one is zero or overflows."""
    if not (0 < left_squares < math.inf and 0 < right_squares < math.inf):
        return None
    return max(-1.0, min(product / math.sqrt(left_squares) / math.sqrt(right_squares), 1.0))


def _as_copy(tensor: Tensor) -> Copy:
    """The rule takes tensors as Paddle hands them over, with the bits alone of a dtype that NumPy lacks."""
    array = tensor.array()
    return array.view(
        f"u{array.itemsize}"
    ) if tensor.dtype in agreement.NARROW_EPSILON else array, tensor.dtype


def weigh(
    kernel: Tensor,
    ops: Tensor,
    feeds: Feeds,
    replay: Replay,
    step: float,
    tolerance: Tolerance | None,
    is_gradient: bool = False,
) -> Proof | None:
    """Return the proof of a fault, or None if rounding explains why a kernel and its ops differ.

    ``step`` is that of the coarsest dtype among the ops. Without a tolerance, only rounding excuses.
    """
    inputs, found, expected = (
        {str(n): _as_copy(feed) for n, feed in feeds.items()},
        _as_copy(kernel),
        _as_copy(ops),
    )

    def run(nudge: Nudge) -> dict[str, Copy]:
        moved = {
            int(n): ArrayTensor(nudge(copy, step)[0].view(DTYPES[copy[1]])) for n, copy in inputs.items()
        }
        return {_OUTPUT: _as_copy(result)} if (result := replay(moved, False)) else {}

    given = Tolerance() if tolerance is None else Tolerance(*limits(ops, tolerance))
    half = step > agreement.HALF_PRECISION
    experiments = Experiments(
        {_OUTPUT: expected}, run, given, lambda: inputs, half, thrifty=True, saturates=False
    )
    difference = experiments.unexplained({_OUTPUT: found}).get(_OUTPUT)
    if difference is None:
        return None
    wide = replay(
        {n: ArrayTensor(widen(t.array())) if is_inexact(t.dtype) else t for n, t in feeds.items()}, True
    )
    if wide is None or wide.shape != kernel.shape:
        return Proof(None, None, "neither")
    exact, native, own, noise = (
        wide.array(),
        agreement.numbers(expected),
        agreement.numbers(found),
        experiments.noise[_OUTPUT],
    )
    allowed = (UPDATE_STEPS * step, 0.0) if tolerance is None else limits(ops, tolerance)
    ops_off = noise.off(expected, exact) & off_elements(exact, native, *allowed)
    ops_are_wrong = (ops_off & difference.off).mean() > BASE_FAULT_SHARE
    kernel_off = noise.off(found, exact) & off_elements(exact, own, *allowed)
    if is_inexact(kernel.dtype):
        noise.add_distance(exact)  # how far the ops are from float64 is rounding too
    if not ops_are_wrong and not (difference.off & kernel_off & noise.off(found, exact)).any():
        return None
    errors = _largest_error(exact, native), _largest_error(exact, own)
    if (only_ops := np.isnan(widen(native)) & ~np.isnan(widen(own))).any():
        # Float64 runs the same logic as the ops, so it may share their NaN. log(-1) should be NaN,
        # but a gradient should not be where all values of the forward call are finite.
        finite = all(np.isfinite(agreement.numbers(copy)).all() for copy in inputs.values())
        if is_gradient and finite and not (difference.off & ~only_ops).any():
            return Proof(None, None, "compiled")
        return Proof(*errors, "compiled" if ops_are_wrong and not kernel_off.any() else "neither")
    return Proof(*errors, "base" if not ops_are_wrong else "neither" if kernel_off.any() else "compiled")


def _largest_error(exact: Array, found: Array) -> float | None:
    if (np.isfinite(widen(exact)) & ~np.isfinite(widen(found))).any():
        return None
    return float(np.nan_to_num(gaps(widen(exact), widen(found)), posinf=0.0).max(initial=0.0))
