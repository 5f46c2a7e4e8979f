"""Decide by experiment whether rounding explains a difference in a call's results.

The uncompiled program runs again, on inputs that are moved by a few rounding steps. However far that
moves a result, a correct compiler may move it too. Each experiment is a pair of runs, with the inputs
moved in opposite directions, because rounding acts in two ways:

- Smooth noise shows in both runs of a pair. It may be amplified a great deal, as by a long loop.
- A value that lies next to a threshold, such as a ReLU's zero, crosses it in one run of the pair, and
  some elements jump. Such a jump excuses those elements alone.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..common import agreement
from ..pir import ir
from .differences import Difference, numbers, same_type
from .execution import Results, Snapshot
from .program import WatchedProgram

# How far the inputs move in each experiment, in rounding steps. The short ones measure smooth noise. The
# others move further, to be sure to cross any threshold that the compiled run has crossed.
STEPS = (16, 16, 128, 128)
HALF_PRECISION_STEPS = (1, 1, 2, 2)  # one step is already up to 0.8%
# A large model's runs cost much time and memory, so it gets one experiment of each length. It gets the
# others only if those leave no more than this share of the differing elements unexplained. That happens
# when an experiment crosses further thresholds, whose jumps cancel the compiled run's in a few elements.
NEARLY_EXPLAINED = 0.1
# A kernel rounds at each of its ops, and in another order. In healthy training its noise reached nine
# times that of the unfused ops, on gradients that should be zero.
NOISE_FACTOR, HALF_PRECISION_NOISE_FACTOR = 16, 8
JUMP_FACTOR = 2  # the same threshold gives the same jump, and others may add to it
# A gradient this small beside the call's largest may be what is left when terms cancel exactly.
RESIDUE_SHARE = 1e-4
# Values with so few digits are labels, masks and counts. A program may test them for equality.
_EXACT_FRACTIONS = 256


def _nudged(copy: ir.Copy, step: float, salt: int) -> ir.Copy:
    array, dtype = copy
    if not agreement.is_inexact(dtype) or "float8" in dtype:
        return copy
    values = numbers(copy)
    with np.errstate(all="ignore"):
        exact = values * _EXACT_FRACTIONS == np.round(values * _EXACT_FRACTIONS)
    # In half precision, most values above one have that few digits, so only whole numbers stay.
    exact = exact if array.itemsize > 2 else values == np.round(values)
    return agreement.as_stored(
        np.where(exact, values, agreement.nudged(values, step, salt)), array, dtype
    ), dtype


def _count(elements: dict[str, NDArray[np.bool_]]) -> int:
    return sum(int(np.count_nonzero(off)) for off in elements.values())


def _largest_gradient(results: Results) -> float:
    gradients = (numbers(copy) for label, copy in results.items() if label.startswith("grad:"))
    return max(map(agreement.scale_of, gradients), default=0.0)


class Rounding:
    """The experiments on one call. They are kept, since a cure asks about the same call many times."""

    def __init__(self, program: WatchedProgram, snapshot: Snapshot, expected: Results) -> None:
        self._program, self._snapshot, self._expected = program, snapshot, expected
        half = program.epsilon > agreement.HALF_PRECISION
        steps = HALF_PRECISION_STEPS if half else STEPS
        self._is_large = bool(snapshot.thorough and snapshot.shared)
        self._steps = steps[::2] + steps[1::2] if self._is_large else steps
        self._factor = HALF_PRECISION_NOISE_FACTOR if half else NOISE_FACTOR
        self._pairs: list[list[Results]] = []
        self._labels: set[str] = set()  # of the results that the pairs hold

    @functools.cached_property
    def _tiny(self) -> float:
        return RESIDUE_SHARE * _largest_gradient(self._expected)

    def sizable(self, differences: dict[str, Difference]) -> dict[str, Difference]:
        """Leave out the gradients that are so small on both sides that they may be nothing but noise."""
        return {k: found for k, found in differences.items() if not _is_tiny_gradient(k, found, self._tiny)}

    def _is_below_rounding(self, label: str, difference: Difference) -> bool:
        """Say whether a gradient is off by less than the call's largest gradient rounds by.

        Moving the inputs cannot show such noise where an op is flat. A saturated tanh is 1 for the ops, and
        one step less for a correct kernel, and its gradient is then 0 or 1e-7.
        """
        if not label.startswith("grad:") or difference.off is None:
            return False
        step = min(self._program.epsilon, float(np.finfo(np.float32).eps))
        gaps = np.abs(numbers(difference.actual) - numbers(difference.expected))
        return bool(gaps.max() <= NOISE_FACTOR * step * self._tiny / RESIDUE_SHARE)

    def unexplained(self, differences: dict[str, Difference]) -> dict[str, Difference]:
        differences = {k: found for k, found in differences.items() if not self._is_below_rounding(k, found)}
        tiny = differences.keys() - self.sizable(differences).keys()
        # The gradient of an attention key's bias is noise in every call. One experiment is enough to show it.
        left = {
            label: found for label, found in differences.items() if label not in tiny & self._program.residues
        }
        if not self._labels >= left.keys():
            self._pairs, self._labels = [], self._labels | left.keys()
        open_elements = {label: found.off for label, found in left.items() if found.off is not None}
        at_first = _count(open_elements)
        for number in range(len(self._steps)):
            is_extra = self._is_large and number >= len(self._steps) // 2
            if is_extra and _count(open_elements) > NEARLY_EXPLAINED * at_first:
                break
            for label, off in list(open_elements.items()):
                pair = [sample.get(label) for sample in self._pair(number)]
                errors = [left[label].errors(s) for s in pair if s and same_type(s, left[label].expected)]
                open_elements[label] = self._still_off(
                    left[label], off, errors, smooth=self._steps[number] == self._steps[0]
                )
                # Where the ops cancel exactly, they do so on any input, while a kernel may leave a trace.
                if not open_elements[label].any() or (label in tiny and not left[label].scale):
                    del open_elements[label], left[label]
                    self._program.residues.update({label} & tiny)
        return left

    def _still_off(
        self, difference: Difference, off: NDArray[np.bool_], noises: list[NDArray[Any]], smooth: bool
    ) -> NDArray[np.bool_]:
        errors = difference.errors(difference.actual)
        for noise in noises:
            off = off & ~(errors <= JUMP_FACTOR * noise)
        if smooth and len(noises) == 2:
            # The mean catches a fault in many elements, which the noise of a few would excuse.
            finite = [np.nan_to_num(noise, posinf=0.0) for noise in noises]
            rest = np.where(off, errors, 0.0)
            largest, mean = min(noise.max() for noise in finite), min(noise.mean() for noise in finite)
            if rest.max() <= self._factor * largest and rest.mean() <= self._factor * mean:
                return np.zeros_like(off)
        return off

    def _pair(self, number: int) -> list[Results]:
        if number == len(self._pairs):
            step = self._steps[number] * self._program.epsilon
            self._pairs.append([self._sample(sign * step, number) for sign in (1, -1)])
        return self._pairs[number]

    def _sample(self, step: float, salt: int) -> Results:
        snapshot, inputs = self._snapshot, {}
        for label, tensor in snapshot.inputs.items():
            is_large = label in snapshot.shared and snapshot.thorough  # moving the others is enough
            found = None if is_large else ir.read_eager(tensor)
            moved = found and _nudged(found, step, salt)
            inputs[label] = tensor if moved is None or moved is found else ir.eager_like(tensor, moved[0])
        incoming = snapshot.gradients and {k: _nudged(v, step, salt) for k, v in snapshot.gradients.items()}
        results = self._program.start_reference(snapshot, inputs).finish(incoming)
        return {label: results[label] for label in self._labels & results.keys()}


def _is_tiny_gradient(label: str, difference: Difference, limit: float) -> bool:
    sides = difference.expected, difference.actual
    return label.startswith("grad:") and all(np.abs(numbers(side)).max(initial=0) < limit for side in sides)
