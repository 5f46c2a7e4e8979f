"""Take the user's data out of a reproducer: generate its inputs, and make them small.

Each function is given ``shows``, which says whether the fault shows on some inputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cinnbisect.agent.common.minimize import Choice, Oracle, smallest_subset
from cinnbisect.model.tensor import DTYPES, Array, ArrayTensor, Tensor

Draw = tuple[
    str, float, float
]  # a method of NumPy's `RandomState`, whose streams never change, and its limits
Axes = frozenset[tuple[str, int]]  # each is an input's name and a position in its shape

# Generated inputs stop shrinking early, so that several elements are left to show the fault. No axis gets
# the size 1: it would be broadcast, which is another operation with faults of its own.
_SMALL_GENERATED, _SMALL_RECORDED = 4, 2


@dataclass(frozen=True)
class Input:
    recorded: Tensor
    shape: tuple[int, ...]
    fixed: Collection[int] = ()  # the axes whose sizes are written into a saved program
    draw: Draw | None = None  # None while it has the recorded values

    def array(self, seed: int) -> Array:
        """Return it as Paddle takes it, which for bfloat16 is as 16-bit integers."""
        if self.draw is None:
            array = self.recorded.array()
            return array.view(np.uint16) if self.recorded.dtype == "bfloat16" else array
        drawn: Array = getattr(np.random.RandomState(seed), self.draw[0])(*self.draw[1:], self.shape)
        if self.recorded.dtype == "bfloat16":
            return np.array(drawn.astype("float32").view("uint32") >> 16, "uint16")
        return drawn.astype(DTYPES[self.recorded.dtype])

    def as_python(self, seed: int) -> str:
        assert self.draw is not None
        drawn = "np.random.RandomState({}).{}({}, {}, {})".format(seed, *self.draw, list(self.shape))
        if self.recorded.dtype == "bfloat16":
            return f'np.array({drawn}.astype("float32").view("uint32") >> 16, "uint16")'
        return f'{drawn}.astype("{self.recorded.dtype}")'


Inputs = Mapping[str, Input]


def of_calls(
    calls: Sequence[Mapping[str, Tensor]], declared: Mapping[str, Sequence[int]] | None = None
) -> dict[str, Input]:
    """Return the last call's inputs, and those of earlier calls that differ from them.

    What was the same in two calls so stays the same when it is generated, as a cache of weights may expect.
    With ``declared`` shapes, only the sizes that those leave open may change.
    """
    found = {}
    for number, call in reversed(list(enumerate(calls))):
        for name, tensor in call.items():
            fixed = [axis for axis, size in enumerate(declared[name] if declared else ()) if size >= 0]
            last = calls[-1][name]
            if name not in found:
                found[name] = Input(tensor, tensor.shape, fixed)
            elif tensor is not last and not np.array_equal(tensor.array(), last.array()):
                found[f"{name} in call {number}"] = Input(tensor, tensor.shape, fixed)
    return found


def _draws(tensor: Tensor) -> list[Draw]:
    """Return three ways to stand in for a tensor. They take only its sign and its order of magnitude.

    The first is plain. The second is for a fault that needs large, tiny or offset numbers, or large indices.
    The third gives zeros and ties.
    """
    numbers = tensor.array().reshape(-1)
    numbers = (numbers.real if numbers.dtype.kind == "c" else numbers).astype(np.float64)
    numbers = numbers[np.abs(numbers) < 1e30] if numbers.size else numbers  # no NaN, infinity or lowest float
    signed = bool(numbers.min(initial=0) < 0)
    few: Draw = ("randint", -2 if signed else 0, 3)
    if tensor.dtype == "bool" or "int" in tensor.dtype:  # 0 and 1 are safe as indices and as masks
        return [("randint", 0, 2), ("randint", 0, 2 ** int(math.log2(numbers.max(initial=1) + 1))), few]
    mean, spread = (float(numbers.mean()), float(numbers.std())) if numbers.size else (0, 0)
    centre = math.copysign(_power_of_ten(mean), mean) if abs(mean) > spread else 0
    plain: Draw = ("normal", 0, 1) if signed else ("uniform", 0.1, 1)
    return [plain, ("normal", centre, _power_of_ten(spread or mean / 10)), few]


def _power_of_ten(number: float) -> float:
    return float(f"1e{round(math.log10(abs(number) or 1))}")


def fewest_kept(count: int, shows: Callable[[Choice], bool]) -> Choice:
    """Return which of ``count`` recorded things must stay, where the fault shows with all of them."""
    if not count or shows(()):
        return ()
    return smallest_subset(tuple(range(count)), Oracle(lambda kept: "bad" if shows(kept) else "good"))


def generated(inputs: Inputs, shows: Callable[[Inputs], bool]) -> Inputs:
    """Generate all inputs in one way if that shows the fault, and otherwise as many as can be in any way."""
    draws = {name: _draws(x.recorded) for name, x in inputs.items() if "float8" not in x.recorded.dtype}

    def drawing(names: Collection[str], way: int) -> Inputs:
        return {n: replace(x, draw=draws[n][way]) if n in names else x for n, x in inputs.items()}

    for way in range(3):
        if shows(drawing(draws, way)):
            return drawing(draws, way)
    for way in range(3):
        left = [name for name in draws if inputs[name].draw is None]

        def keeping(kept: Choice, left: list[str] = left, way: int = way) -> Inputs:
            return drawing({name for number, name in enumerate(left) if number not in kept}, way)

        inputs = keeping(fewest_kept(len(left), lambda kept: shows(keeping(kept))))
    return inputs


def smaller(inputs: Inputs, shows: Callable[[Inputs], bool]) -> Inputs:
    """Halve sizes while the fault shows. Of recorded values, either half may be the one that is needed."""
    stuck: set[Axes] = set()
    while axes := next((axes for axes in _halvable(inputs) if axes not in stuck), None):
        ends = (False, True) if any(inputs[name].draw is None for name, _ in axes) else (False,)
        found = next(filter(shows, (_halved(inputs, axes, from_end) for from_end in ends)), None)
        if found is None:
            stuck.add(axes)
        inputs = found or inputs
    return inputs


def _halvable(inputs: Inputs) -> Iterator[Axes]:
    """Axes of one size are likely to be tied, as those of a matmul are. So they go together before alone."""
    sizes = {
        (name, axis): size
        for name, x in inputs.items()
        for axis, size in enumerate(x.shape)
        if axis not in x.fixed
    }
    large = [
        (name, axis)
        for (name, axis), size in sizes.items()
        if size > (_SMALL_GENERATED if inputs[name].draw else _SMALL_RECORDED)
    ]
    for size in sorted({sizes[axis] for axis in large}, reverse=True):
        yield frozenset(axis for axis in sizes if sizes[axis] == size)
    yield from (frozenset([axis]) for axis in large)


def _halved(inputs: Inputs, axes: Axes, from_end: bool) -> Inputs:
    found = dict(inputs)
    for name in {name for name, _ in axes}:
        x = inputs[name]
        shape = tuple((size + 1) // 2 if (name, axis) in axes else size for axis, size in enumerate(x.shape))
        part = tuple(slice(-size, None) if from_end else slice(size) for size in shape)
        recorded = x.recorded if x.draw else ArrayTensor(x.recorded.array()[part].copy())
        found[name] = replace(x, recorded=recorded, shape=shape)
    return found
