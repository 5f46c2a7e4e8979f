"""Find the faults that a few huge elements hide.

``atol`` follows a tensor's RMS. Beside an attention mask of -1e4 it is about 5, so wrong scores
agree with the right ones, and the error shows only behind the softmax, whose replay clears it.
"""

from __future__ import annotations

from collections.abc import Iterator

from cinnbisect.analysis.align.by_structure import Unit
from cinnbisect.analysis.walk.walk import Fault, Walk
from cinnbisect.model.result import Comparison, Pair
from cinnbisect.model.tensor import Tensor

MAX_WRITERS = 6  # a decomposed softmax takes four ops to show the error
# Healthy groups amplify their inputs' error by up to about this much.
JUMP = 30


def _compared(walk: Walk, values: tuple[int, ...]) -> Iterator[tuple[Pair, Tensor, Comparison]]:
    for value in values:
        for base_value, tensor in list(walk.value_map.readings.get(value, {}).items())[:1]:
            seen = walk.judge.against_base(base_value, tensor)
            if seen is not None:
                yield Pair(value, base_value), tensor, seen


def hidden_faults(walk: Walk, unit: Unit) -> Iterator[Fault]:
    """Where a cleared group turns agreeing inputs into a wrong output, judge their writers more strictly."""
    error = walk.outcomes[unit].error
    if error == 0 or walk.judge.tolerance.atol is not None or not walk.judge.can_replay:
        return
    if all(seen.agrees for _, _, seen in _compared(walk, unit.outputs)):
        return
    queue = list(_compared(walk, unit.inputs))
    if not all(seen.agrees and (error is None or JUMP * seen.error < error) for _, _, seen in queue):
        return
    strict, asked = walk.judge.without_atol(), 0
    for pair, tensor, seen in queue:
        writer = walk.alignment.writer(pair.value)
        if writer is None or pair.base_value is None or not _is_hidden(seen) or asked == MAX_WRITERS:
            continue
        asked += 1
        cut = walk.value_map.cut(walk.value_map.prepare(writer), [pair.base_value])
        ruling = strict.rule(cut, pair.base_value, tensor)
        if ruling.confirmed and walk.outcomes[writer].status != "wrong":
            yield Fault(
                [writer], ruling, cut, pair, "the error is small beside the tensor's largest elements"
            )
            return
        queue += _compared(walk, writer.inputs)


def _is_hidden(seen: Comparison) -> bool:
    """Below an RMS of 10 the default ``atol`` is too small to hide an error that a softmax would feel."""
    return seen.agrees and seen.max_abs > 0 and seen.base_rms >= 10
