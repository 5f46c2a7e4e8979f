"""Apply the rule for rounding to one output of a kernel, and let float64 say which side is wrong."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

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
LESS_ACCURATE = 10  # times its ops' distance from float64, which healthy kernels have reached nine times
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


@dataclass
class Output:
    """One output of a kernel, with what it takes to compute it again by the kernel's ops."""

    kernel: Tensor
    ops: Tensor  # what they gave on `feeds`
    feeds: Feeds
    replay: Replay
    step: float  # of the coarsest dtype among the ops
    is_gradient: bool = False
    terms: int = 1  # how many the ops add up for each element

    def weigh(self, tolerance: Tolerance | None) -> Proof | None:
        """Return the proof of a fault, or None if rounding or the tolerance explains the difference."""
        expected, found = _as_copy(self.ops), _as_copy(self.kernel)
        # A kernel may add its terms one after the other, where the ops add them in pairs. Moving the inputs
        # cannot show that, and the error then grows with the root of their number.
        steps = UPDATE_STEPS * (math.sqrt(self.terms) if self.step < agreement.HALF_PRECISION else 1)
        allowed = (steps * self.step, 0.0) if tolerance is None else limits(self.ops, tolerance)
        experiments = Experiments(
            {_OUTPUT: expected},
            self._run_on_moved_inputs,
            Tolerance() if tolerance is None else Tolerance(*allowed),
            lambda: {str(number): _as_copy(feed) for number, feed in self.feeds.items()},
            half=self.step > agreement.HALF_PRECISION,
            thrifty=True,
            saturates=False,
        )
        if not (differences := experiments.unexplained({_OUTPUT: found})):
            return None
        if (exact := self._exact) is None:
            return Proof(None, None, "neither")
        off, noise = differences[_OUTPUT].off, experiments.noise[_OUTPUT]
        ops_off, kernel_off = (
            noise.off(side, exact) & off_elements(exact, agreement.numbers(side), *allowed)
            for side in (expected, found)
        )
        ops_are_wrong = (ops_off & off).mean() > BASE_FAULT_SHARE
        if is_inexact(self.kernel.dtype):
            noise.add_distance(exact)  # how far the ops are from float64 is rounding too
        if not ops_are_wrong and not (off & kernel_off & noise.off(found, exact)).any():
            return None
        ops_nan, kernel_nan = (np.isnan(widen(side.array())) for side in (self.ops, self.kernel))
        only_ops_are_nan, kernel_off = ops_nan & ~kernel_nan, kernel_off | (kernel_nan & ~ops_nan)
        if only_ops_are_nan.any() and not ops_are_wrong:
            return self._proof_where_float64_is_nan_too(
                exact, differs_elsewhere=bool((off & ~only_ops_are_nan).any())
            )
        return self._proof(
            exact, "base" if not ops_are_wrong else "neither" if kernel_off.any() else "compiled"
        )

    def less_accurate(self) -> Proof | None:
        """Say whether the kernel is far less accurate than its ops, even if rounding could be to blame."""
        if (exact := self._exact) is None or not is_inexact(self.kernel.dtype):
            return None
        ops, kernel = (_distances(exact, side.array()).mean() for side in (self.ops, self.kernel))
        plain = UPDATE_STEPS * self.step * _distances(exact, np.zeros_like(exact)).mean()
        return self._proof(exact, "base") if kernel > max(LESS_ACCURATE * ops, plain) else None

    def _run_on_moved_inputs(self, nudge: Nudge) -> dict[str, Copy]:
        moved = {
            n: nudge(_as_copy(feed), self.step)[0].view(DTYPES[feed.dtype]) for n, feed in self.feeds.items()
        }
        result = self.replay({number: ArrayTensor(array) for number, array in moved.items()}, False)
        return {_OUTPUT: _as_copy(result)} if result else {}

    @functools.cached_property
    def _exact(self) -> Array | None:
        wide = {n: ArrayTensor(widen(t.array())) if is_inexact(t.dtype) else t for n, t in self.feeds.items()}
        found = self.replay(wide, True)
        return found.array() if found is not None and found.shape == self.kernel.shape else None

    def _proof(self, exact: Array, favours: Literal["base", "compiled", "neither"]) -> Proof:
        return Proof(
            _largest_error(exact, self.ops.array()), _largest_error(exact, self.kernel.array()), favours
        )

    def _proof_where_float64_is_nan_too(self, exact: Array, differs_elsewhere: bool) -> Proof:
        """Float64 runs the same logic as the ops, so that it shares their NaN is no point in their favour.

        The logarithm of -1 should be NaN. A gradient should not be, where all that it is made from is finite.
        """
        finite = all(np.isfinite(widen(feed.array())).all() for feed in self.feeds.values())
        if self.is_gradient and finite and not differs_elsewhere:
            return Proof(None, None, "compiled")
        return self._proof(exact, "neither")


def _distances(exact: Array, found: Array) -> Array:
    """Zero where either is not finite."""
    return np.nan_to_num(gaps(widen(exact), widen(found)), posinf=0.0)


def _largest_error(exact: Array, found: Array) -> float | None:
    if (np.isfinite(widen(exact)) & ~np.isfinite(widen(found))).any():
        return None
    return float(_distances(exact, found).max(initial=0.0))
