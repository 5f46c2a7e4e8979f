"""The one rule for rounding: decide by experiment whether it explains a difference in some results.

The reference runs again, on inputs that are moved by a few rounding steps. However far that moves an
element of a result, a correct compiler may move it too. Each experiment is a pair of runs, with the inputs
moved in opposite directions, because rounding acts in two ways:

- Smooth noise shows in both runs of a pair. It may be amplified a great deal, as by a long loop.
- A value that lies next to a threshold, such as a ReLU's zero, crosses it in one run of the pair, and
  some elements jump. Such a jump excuses those elements alone.

Whole numbers may be labels, masks or counts, which a program tests for equality. Moving them would change
what it computes, and that would excuse any fault. So they get experiments of their own: both runs move them
upwards, by different amounts, and only the difference between those two runs counts as noise.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from . import agreement
from .agreement import Array, Copy, numbers
from .compare import Comparison, Tolerance, compare_arrays, identical, pieces, same_type
from .labels import GRAD, variance_beside

Results = Mapping[str, Copy]

# How far an input moves, in rounding steps. The short way measures smooth noise. The long way is to be sure
# to cross any threshold that the compiled run has crossed. In half precision one step is up to 0.8%.
SHORT, LONG = 16, 128
HALF_PRECISION_SHORT, HALF_PRECISION_LONG = 1, 2
# A kernel rounds at each of its ops, and in another order. In healthy training its noise reached nine
# times that of the unfused ops, on gradients that should be zero.
NOISE_FACTOR, HALF_PRECISION_NOISE_FACTOR = 16, 8
JUMP_FACTOR = 2  # the same threshold gives the same jump, and others may add to it
# Where runs are dear, the experiments are repeated only if the first of each kind leave no more than this
# share of the differing elements unexplained. A fault leaves most of them, and bad luck only a few.
NEARLY_EXPLAINED = 0.1
# A gradient this small beside the call's largest may be what is left when terms cancel exactly.
RESIDUE_SHARE = 1e-4
# A row or a column is held to its own scale if it is this many times smaller than the rest of its tensor.
SMALL_ROW = 100
# A result that is within this share of one of the inputs is an update of it, such as a weight's new value.
UPDATE_SHARE = 1e-2
UPDATE_STEPS = 4  # adding the change to the old value rounds once, and a kernel may do it in several parts
SHOWN_MARGIN = 4  # a difference that rounding explained vouches for later ones up to this many times its size
_EXACT_FRACTIONS = 256  # 0.5 and 0.25 are as exact as whole numbers are
_SAMPLE = 4096  # elements


@dataclass(frozen=True)
class Nudge:
    """Moves the inputs of one run. Equal elements stay equal: a gradient finds its maximum with ``==``."""

    steps: int  # negative for the opposite direction
    salt: int  # another one gives other distances
    whole: bool = False  # move the whole numbers, and no others

    def share(self, epsilon: float) -> float:
        """Return the furthest that an element moves, as a share of its size."""
        steps = abs(self.steps)
        if epsilon > agreement.HALF_PRECISION:
            steps = HALF_PRECISION_SHORT if steps <= SHORT else HALF_PRECISION_LONG
        return math.copysign(steps * epsilon, self.steps)

    def __call__(self, copy: Copy, epsilon: float = 0.0) -> Copy:
        """``epsilon`` is for a tensor that will be rounded more coarsely than its own dtype does."""
        array, dtype = copy
        if not agreement.is_inexact(dtype) or "float8" in dtype or not array.size:
            return copy
        share = self.share(max(epsilon, agreement.machine_epsilon(dtype)))
        # In half precision most values above one have few digits, so only whole numbers count as exact.
        fractions = _EXACT_FRACTIONS if array.itemsize > 2 else 1
        moved = [self._move(numbers((piece, dtype)), share, fractions) for piece in pieces(array)]
        return agreement.as_stored(np.concatenate(moved), array, dtype).reshape(array.shape), dtype

    def _move(self, values: Array, share: float, fractions: int) -> Array:
        sizes = np.abs(values)
        bits, width = sizes.view(f"u{sizes.itemsize}"), 8 * sizes.itemsize
        odd = bits.dtype.type(0x9E3779B97F4A7C15 * (2 * self.salt + 1) % 2**width)
        draws = (((bits ^ (bits >> (width // 2 - 3))) * odd) >> (width - 24)).astype(sizes.dtype) / 2**24
        with np.errstate(all="ignore"):
            exact = values * fractions == np.round(values * fractions)
            moved = values + values * (share * (0.25 + draws if self.whole else 2 * draws - 1))
        return np.where((exact == self.whole) & np.isfinite(moved), moved, values)


class _Experiment(NamedTuple):
    first: Nudge
    second: Nudge


def _opposite(steps: int, salt: int) -> _Experiment:
    return _Experiment(Nudge(steps, salt), Nudge(-steps, salt))


def _on_whole_numbers(salt: int) -> _Experiment:
    return _Experiment(Nudge(SHORT, salt, whole=True), Nudge(SHORT, salt + 1, whole=True))


_FIRST = (_opposite(SHORT, 0), _opposite(LONG, 1), _on_whole_numbers(2))
_REPEATED = (_opposite(SHORT, 4), _opposite(LONG, 5), _on_whole_numbers(6), _on_whole_numbers(8))


def gaps(expected: Array, found: Array) -> Array:
    """Return each element's distance: infinite where only one side is finite, and 1 between integers."""
    if expected.dtype.kind not in "fc":
        return np.asarray(expected != found, np.float32)
    with np.errstate(all="ignore"):
        gap = np.asarray(np.abs(found - expected))
        if math.isfinite(gap.max(initial=0)):
            return gap
        alike = (expected == found) | (np.isnan(expected) & np.isnan(found))
        return np.where(alike, 0, np.nan_to_num(gap, nan=math.inf, posinf=math.inf))


def _largest_gap(expected: Copy, found: Copy) -> float:
    if not same_type(expected, found):
        return math.inf
    if identical(expected, found):
        return 0.0
    return max(float(gaps(*pair).max()) for pair in zip(pieces(numbers(expected)), pieces(numbers(found))))


def _finite(sizes: Array) -> Array:
    return sizes if math.isfinite(sizes.max(initial=0)) else np.nan_to_num(sizes, nan=0.0, posinf=0.0)


def _sample(array: Array) -> Array:
    return np.asarray(array.flat[:: array.size // _SAMPLE | 1])


def _usual(sizes: Array, counted: Array) -> float:
    """Return the size that nine elements in ten stay below. ``counted`` picks from a sample of them.

    The maximum would be too much, since it is huge wherever a threshold flips.
    """
    chosen = _sample(sizes)[counted]
    place = (chosen.size - 1) * 9 // 10
    return float(np.partition(chosen, place)[place]) if chosen.size else 0.0


def _within_rows(usual: float, sizes: Array, for_zeros: float) -> Array:
    """Lower a tensor's usual size in each row or column that is far smaller than the rest."""
    found, axes = np.asarray(usual, sizes.dtype), list(range(sizes.ndim))
    for axis in (axis for axis in axes if 1 < sizes.shape[axis] <= sizes.size // 4):
        with np.errstate(all="ignore"):
            squares = np.einsum(sizes, axes, sizes, axes, [axis]) * (sizes.shape[axis] / sizes.size)
        rows = np.where(squares > 0, SMALL_ROW * np.sqrt(squares), for_zeros)
        if rows.min() < usual:
            found = np.minimum(found, rows.reshape([-1 if other == axis else 1 for other in axes]))
    return found


class Noise:
    """How far rounding may move each element of one result."""

    def __init__(self, expected: Copy, factor: float) -> None:
        self._copy, self._expected, self._factor = expected, numbers(expected), factor
        self._allowed: Array = np.zeros((), np.float32)
        self._breaks: Array = np.zeros((), bool)  # where rounding decides whether an element is finite
        self._reshapes = False  # it decides the shape, as of the boxes that pass a threshold
        self.largest = 0.0

    def add_pair(self, first: Copy | None, second: Copy | None, smooth: bool) -> None:
        """Take two runs whose inputs were moved in opposite directions."""
        moves = [self._distance(self._copy, found) for found in (first, second)]
        self._allow(JUMP_FACTOR * np.maximum(*moves))
        if smooth:
            self._allow_smooth(np.minimum(*moves))

    def add_spread(self, first: Copy | None, second: Copy | None) -> None:
        """Take two runs that differ by smooth noise alone."""
        if first is not None and same_type(first, self._copy):
            self._allow_smooth(self._distance(first, second))

    def add_distance(self, exact: Array) -> None:
        """Take the result of a run at a higher precision."""
        self._allow_smooth(_finite(gaps(exact, self._expected)))

    def off(self, found: Copy, around: Array | None = None) -> Array:
        """Return the elements that rounding cannot carry so far from the expected ones, or ``around``."""
        if not same_type(found, self._copy):
            return np.asarray(not (self._reshapes and found[1] == self._copy[1]))
        gap = gaps(self._expected if around is None else around, numbers(found))
        return np.asarray((gap > self._allowed) & ~(self._breaks & np.isinf(gap)))

    def _distance(self, start: Copy, found: Copy | None) -> Array:
        if found is None or not same_type(found, start):
            self._reshapes |= found is not None
            return np.zeros(self._expected.shape, np.float32)
        gap = gaps(numbers(start), numbers(found))
        if (finite := _finite(gap)) is not gap:
            self._breaks = self._breaks | np.isinf(gap)
        return finite

    def _allow(self, allowed: Array) -> None:
        self._allowed = np.maximum(self._allowed, allowed)
        self.largest = max(self.largest, float(np.max(allowed, initial=0)))

    def _allow_smooth(self, noise: Array) -> None:
        """One element may by luck not move at all, so each is allowed at least what is usual around it."""
        noise = np.asarray(noise)
        if self._expected.dtype.kind in "fc":
            sizes, rest = _finite(np.asarray(np.abs(self._expected))), noise
            if agreement.scale_of(self._expected) < agreement.rms_of(self._expected):
                # An attention mask's entries round by hundreds, which says nothing about the others.
                sizes, rest = (np.where(sizes < agreement.MASK_SIZE, array, 0) for array in (sizes, noise))
            counted = (_sample(sizes) != 0) | (_sample(rest) != 0)
            usual, size = _usual(rest, counted), _usual(sizes, counted) or 1.0
            # A row gets less than is usual only if both its elements and their noise are small.
            by_size = _within_rows(size, sizes, for_zeros=size) * (usual / size)
            noise = np.maximum(noise, np.maximum(by_size, _within_rows(usual, rest, for_zeros=0.0)))
        with np.errstate(over="ignore"):
            self._allow(self._factor * noise)


@dataclass
class Difference:
    """A result that is further from the expected one than rounding plainly explains."""

    off: Array  # the elements in question
    gap: float  # the largest
    within_tolerance: bool
    old: Copy | None = None  # the input of which the result is an update
    excess: float = math.inf  # how many times as far as rounding explains; about right for ranking only


@dataclass
class Experiments:
    """The experiments on one call. They are kept, since a cure asks about the same call many times."""

    expected: Results
    run: Callable[[Nudge], Results]  # the reference, on inputs that the nudge has moved; a result may lack
    tolerance: Tolerance = field(default_factory=Tolerance)  # what the user gave rules
    inputs: Callable[[], Results] = dict  # those that `run` moves, to recognise an update of one
    half: bool = False  # some of the reference's values have half precision
    thrifty: bool = False  # runs are dear
    # The reference may hold an op that is flat somewhere. A saturated tanh is 1 for the ops and one step
    # less for a correct kernel. Its gradient is then 0 or 1e-7, and moving the inputs cannot show that.
    saturates: bool = True
    # By label, how large a difference earlier calls of the same program have shown to be rounding.
    shown: dict[str, float] = field(default_factory=dict)
    noise: dict[str, Noise] = field(default_factory=dict, init=False)  # of the results that were unexplained
    gaps: dict[str, float] = field(default_factory=dict, init=False)  # each result's largest, when last asked
    _scales: dict[str, float] = field(default_factory=dict, init=False)
    _made: int = field(default=0, init=False)

    def unexplained(self, actual: Results) -> dict[str, Difference]:
        """Return those of ``actual`` that differ by more than rounding explains. Each has an expected one."""
        return self.explain(actual, self.differences(actual))

    def differences(self, actual: Results) -> dict[str, Difference]:
        """Return the results that need an experiment."""
        found = {label: self._difference(label, copy) for label, copy in actual.items()}
        return {label: difference for label, difference in found.items() if difference is not None}

    def explain(self, actual: Results, differences: dict[str, Difference]) -> dict[str, Difference]:
        """Make experiments until rounding explains the differences. Return those that are left."""
        left = dict(differences)
        if not self.noise.keys() >= left.keys():
            factor = HALF_PRECISION_NOISE_FACTOR if self.half else NOISE_FACTOR
            self.noise = {label: Noise(self.expected[label], factor) for label in left}
            self._made = 0
        at_first, first_time = _count(left), not self._made
        for number, experiment in enumerate((*_FIRST, *_REPEATED)):
            hopeless = self.thrifty and number >= len(_FIRST) and _count(left) > NEARLY_EXPLAINED * at_first
            if not left or hopeless:
                break
            if number == self._made:
                self._make(experiment, left)
            for label in [label for label in left if self._is_explained(label, actual[label], left[label])]:
                del left[label]
                if first_time:  # for a large model, all of them together would fill the memory
                    del self.noise[label]
        return left

    def pass_from_now_on(self, differences: dict[str, Difference]) -> None:
        """Spare later calls the experiments on differences like these. This call's are still held to them."""
        known = dict(self.shown)
        for label, difference in differences.items():
            self._note_shown(label, difference.gap)
        self.shown = known

    def describe(self, label: str, found: Copy, difference: Difference) -> Comparison:
        """Say how a result differs. Within the tolerance, only the elements in question are counted."""
        expected = self.expected[label]
        if not difference.within_tolerance:
            return compare_arrays(expected, found, self.tolerance)
        only_off = np.where(difference.off, found[0], expected[0]), found[1]
        seen = compare_arrays(expected, only_off, Tolerance(0.0, 0.0))
        return replace(seen, needed_rtol=compare_arrays(expected, found, self.tolerance).needed_rtol)

    def largest_error(self) -> float:
        """Return the largest of ``gaps`` as a share of its result's scale, leaving out mere residues."""
        sizes = ((gap, self._scale(label), self._residue(label)) for label, gap in self.gaps.items() if gap)
        return max((gap / (scale or 1) for gap, scale, tiny in sizes if max(gap, scale) >= tiny), default=0.0)

    def _make(self, experiment: _Experiment, left: dict[str, Difference]) -> None:
        first, second = (self._sample(nudge, left) for nudge in experiment)
        for label, noise in self.noise.items():
            if experiment.first.whole:
                noise.add_spread(first.get(label), second.get(label))
            else:
                noise.add_pair(first.get(label), second.get(label), smooth=experiment.first.steps == SHORT)
        self._made += 1

    def _sample(self, nudge: Nudge, left: dict[str, Difference]) -> dict[str, Copy]:
        results = self.run(nudge)
        sample = {label: results[label] for label in self.noise if label in results}
        for label, (array, dtype) in sample.items():
            old = left[label].old if label in left else None
            if old is not None and same_type(old, sample[label]):
                # Moving the old value moves the new one just as far, which says nothing about the change.
                back = numbers(sample[label]) - (numbers(nudge(old)) - numbers(old))
                sample[label] = agreement.as_stored(np.asarray(back), array, dtype), dtype
        return sample

    def _is_explained(self, label: str, found: Copy, difference: Difference) -> bool:
        noise = self.noise[label]
        difference.off = difference.off & noise.off(found)
        if difference.off.any():
            difference.excess = difference.gap / noise.largest if noise.largest else math.inf
            return False
        self._note_shown(label, max(difference.gap, noise.largest / SHOWN_MARGIN))
        return True

    def _note_shown(self, label: str, gap: float) -> None:
        if math.isfinite(gap) and (scale := self._reference_scale(label)):
            self.shown[label] = max(self.shown.get(label, 0.0), SHOWN_MARGIN * gap / scale)

    def _difference(self, label: str, found: Copy) -> Difference | None:
        """Return None for a result that needs no experiment."""
        expected = self.expected[label]
        gap = self.gaps[label] = _largest_gap(expected, found)
        if not same_type(expected, found):
            return Difference(np.ones((), bool), gap, within_tolerance=False)
        if not gap or gap <= (floor := self._floor(label)):
            return None
        fine = agreement.machine_epsilon(found[1])
        if self.tolerance.is_default and 0 < fine < agreement.HALF_PRECISION:
            old = self._updated_input(expected)
            off = _beyond_plain_rounding(numbers(expected), numbers(found), old, fine, floor)
        else:
            old, scale = None, self._scale(label)
            limits = agreement.limits(found[1], scale, self.tolerance.rtol, self.tolerance.atol)
            off = agreement.off_elements(numbers(expected), numbers(found), *limits)
        if not off.any():
            return None
        within = compare_arrays(expected, found, self.tolerance).agrees
        was_shown = gap <= self.shown.get(label, 0.0) * self._reference_scale(label)
        return (
            None
            if was_shown and (within or gap < self._residue(label))
            else Difference(off, gap, within, old)
        )

    def _floor(self, label: str) -> float:
        """Return the gap below which no experiment could tell."""
        if not agreement.is_inexact(self.expected[label][1]):
            return 0.0
        if label.startswith(GRAD) and not self._scale(label):
            # Where the ops cancel exactly, they do so on any input, while a kernel may leave a trace.
            return self._residue(label)
        step = min(agreement.machine_epsilon(self.expected[label][1]), agreement.machine_epsilon("float32"))
        applies = self.saturates and (label.startswith(GRAD) or self.tolerance.is_default)
        return NOISE_FACTOR * step * max(self._reference_scale(label) * applies, self._spread(label))

    def _spread(self, label: str) -> float:
        """A batch norm's running mean can be zero but for the rounding of its terms, which are this large."""
        variance = variance_beside(label)
        return math.sqrt(self._scale(variance)) if variance in self.expected else 0.0

    def _updated_input(self, expected: Copy) -> Copy | None:
        new = _sample(numbers(expected))
        for old in (old for old in self._inputs.values() if same_type(old, expected)):
            with np.errstate(all="ignore"):
                if np.abs(new - _sample(numbers(old))).sum() < UPDATE_SHARE * np.abs(new).sum():
                    return old
        return None

    @functools.cached_property
    def _inputs(self) -> Results:
        return self.inputs()

    def _scale(self, label: str) -> float:
        if label not in self._scales:
            self._scales[label] = agreement.scale_of(numbers(self.expected[label]))
        return self._scales[label]

    @functools.cached_property
    def _largest_gradient(self) -> float:
        return max((self._scale(label) for label in self.expected if label.startswith(GRAD)), default=0.0)

    def _reference_scale(self, label: str) -> float:
        return self._largest_gradient if label.startswith(GRAD) else self._scale(label)

    def _residue(self, label: str) -> float:
        return RESIDUE_SHARE * self._largest_gradient if label.startswith(GRAD) else 0.0


def _count(differences: dict[str, Difference]) -> int:
    return sum(int(np.count_nonzero(difference.off)) for difference in differences.values())


def _beyond_plain_rounding(
    expected: Array, found: Array, old: Copy | None, epsilon: float, floor: float
) -> Array:
    """Return the elements that are off by more than the experiments would allow to a mere copy of an input.

    An update is measured by its change: to return the old weight is wrong, however small the step was.
    """
    with np.errstate(all="ignore"):
        sizes = _finite(np.asarray(np.abs(expected if old is None else expected - numbers(old))))
        most = agreement.MASK_FACTOR * agreement.scale_of(
            sizes
        )  # or an attention mask would be what is usual
        usual = min(_usual(sizes, _sample(sizes) != 0), most)
        allowed = (
            SHORT * NOISE_FACTOR * epsilon * (sizes + _within_rows(usual, sizes, for_zeros=usual)) + floor
        )
        if old is not None:
            allowed = allowed + UPDATE_STEPS * epsilon * _finite(np.asarray(np.abs(expected)))
        return np.asarray(gaps(expected, found) > allowed)
