"""Judge a kernel that draws its own random numbers, by their distribution.

Its output cannot equal that of the ops, which draw other numbers. So the ops are replayed several times
on the kernel's inputs, and its output must look like one more of those samples.
"""

from __future__ import annotations

import math

import numpy as np

from cinnbisect.analysis.align.by_structure import Unit
from cinnbisect.analysis.align.subgraphs import Cut
from cinnbisect.analysis.walk.judge import Ruling
from cinnbisect.analysis.walk.walk import Fault, Walk
from cinnbisect.model.reasons import Code
from cinnbisect.model.result import Pair
from cinnbisect.model.tensor import Array, Tensor
from cinnbisect.numerics.compare import limits, widen

SAMPLES = 6
FALSE_ALARMS = 1e-9  # the chance that independent draws from the right distribution pass the limit
# Where elements share a draw or depend on each other, that chance does not hold. So the kernel must also
# be this many times further from the samples than any of them is from the rest.
MARGIN = 3


def wrong_draws(walk: Walk, unit: Unit, cut: Cut, pair: Pair) -> Fault | None:
    value_map, wanted = walk.value_map, pair.base_value
    tensor = value_map.tensors[pair.value]
    nodes = [walk.alignment.ops.nodes[index] for index in cut.ops]
    draws = [node for node in nodes if node.kind == "random"]
    if unit.survivor or wanted is None or cut.obstacle is None or cut.obstacle.code is not Code.RANDOM:
        return None
    # A decomposition is the same in every call, so one test is enough for it. A kernel may change.
    if not unit.opaque and pair.value in value_map.draws_tested:
        return None
    if not tensor.stored or any(node.kind == "collective" or "empty" in node.name for node in nodes):
        return None
    value_map.draws_tested.add(pair.value)
    drawn = [node.outputs[-1] for node in draws]
    replays = [walk.judge.replay(Cut(cut.ops, cut.feeds), [wanted, *drawn]) or {} for _ in range(SAMPLES)]
    if not all(wanted in found and found[wanted].shape == tensor.shape for found in replays):
        return None
    samples, own = [_elements(found[wanted]) for found in replays], _elements(tensor)
    count = min(own.size, *(replays[0][value].size for value in drawn if value in replays[0]))
    slack = limits(replays[0][wanted], walk.judge.tolerance)
    usual = max(_distance(samples[n], samples[:n] + samples[n + 1 :], slack) for n in range(SAMPLES))
    distance = _distance(own, samples, slack)
    if not count or distance <= max(_limit(count), MARGIN * usual):
        return None
    evidence = (
        f"its output has {_statistics(own)}, and the ops' {_statistics(np.concatenate(samples))}. "
        f"The Kolmogorov-Smirnov distance is {distance:.2g}, where chance gave at most {usual:.2g}"
    )
    note = "its random numbers have another distribution"
    return Fault([unit], Ruling("wrong", confirmed=True), cut, pair, note, "distribution", evidence)


def _elements(tensor: Tensor) -> Array:
    """The first chunk is sample enough."""
    return np.asarray(np.nan_to_num(widen(next(tensor.chunks(), np.empty(0))).real))


def _statistics(sample: Array) -> str:
    zeros = f", {np.mean(sample == 0):.0%} zeros" if (sample == 0).any() else ""
    return f"mean {sample.mean():.3g}, deviation {sample.std():.3g}{zeros}"


def _limit(count: int) -> float:
    return math.sqrt(-math.log(FALSE_ALARMS / 2) / 2 * (1 + 1 / SAMPLES) / count)


def _distance(sample: Array, others: list[Array], slack: tuple[float, float]) -> float:
    """Return the largest gap between two distribution functions, with each element free to round."""
    ours, theirs = np.sort(sample), np.sort(np.concatenate(others))
    rtol, atol = slack

    def lead(first: Array, second: Array) -> float:
        below = np.searchsorted(second, first + atol + rtol * np.abs(first), "right") / max(second.size, 1)
        return float((np.arange(1, first.size + 1) / max(first.size, 1) - below).max(initial=0.0))

    return max(lead(ours, theirs), lead(theirs, ours))
