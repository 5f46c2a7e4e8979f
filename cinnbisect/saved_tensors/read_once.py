"""Read large tensor files as few times as possible, and on two threads.

Paddle saves a variable once for the op that writes it, and again for each kind of op that reads it.
Most of those files hold the same numbers, and so do the two runs wherever no compiled kernel is involved.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from cinnbisect.analysis.walk.judge import THREADED_ELEMENTS
from cinnbisect.model.comparison import Comparison, Tolerance
from cinnbisect.model.tensor import Tensor
from cinnbisect.numerics.compare import compare
from cinnbisect.numerics.identical import identical_sets

T = TypeVar("T")
Tensors = TypeVar("Tensors", bound=tuple[Tensor, ...])


def representatives(candidates: Iterable[Sequence[Tensor]]) -> dict[Tensor, Tensor]:
    """Map each tensor to the first in its list that is identical to it. Comparing those two is then free."""
    found = _for_each(identical_sets, map(tuple, candidates))
    return {tensor: same[0] for sets in found.values() for same in sets for tensor in same}


def compare_pairs(
    pairs: Iterable[tuple[Tensor, Tensor]], tolerance: Tolerance
) -> dict[tuple[Tensor, Tensor], Comparison]:
    return _for_each(lambda pair: compare(pair[0], pair[1], tolerance), pairs)


def _for_each(job: Callable[[Tensors], T], items: Iterable[Tensors]) -> dict[Tensors, T]:
    # The largest go first, so that both threads end at about the same time.
    ordered = sorted(dict.fromkeys(items), key=lambda tensors: -tensors[0].size)
    large = [tensors for tensors in ordered if tensors[0].size >= THREADED_ELEMENTS]
    with ThreadPoolExecutor(2) as pool:
        found = dict(zip(large, pool.map(job, large)))
    return found | {tensors: job(tensors) for tensors in ordered[len(large) :]}
