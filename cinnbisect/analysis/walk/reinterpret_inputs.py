"""Clear a kernel by finding what it took its inputs for.

A wrong value matches nothing, or matches the wrong thing. So guess which base value it was meant
to be, feed it in there, and replay the reader's ops. If that reproduces the reader's outputs, the
reader is innocent and the guess was right.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

from cinnbisect.analysis.align.by_structure import Unit
from cinnbisect.analysis.align.by_values import Likeness, Meaning, is_blank, likeness, readings
from cinnbisect.analysis.walk.value_map import Attempt, ValueMap
from cinnbisect.model.tensor import Tensor

MAX_GUESSES = 160  # replays for one kernel: about a second
# In a large model each guess is slow. Once the guesses of a call have computed this many elements, each
# further kernel gets only its likeliest ones.
GUESSED_ELEMENTS, LIKELIEST = 1 << 24, 3
MAX_MISSHAPEN = 4  # a kernel's outputs are among its last values, so only these are tried in another shape
INTACT = 0.25  # with this share of equal elements, a tensor is a damaged copy of another


@dataclass
class Option:
    """One way to read a compiled value."""

    value: int
    meaning: Meaning
    tensor: Tensor
    likeness: Likeness
    learned: bool  # it was read this way in an earlier call

    @property
    def evident(self) -> bool:
        """Say whether more than the reader's replay supports this guess.

        Replay alone can mislead: the reader's ops may fit just as well with the other sign, or at another
        place where the same ops recur.
        """
        return self.learned or self.likeness.equal_share >= INTACT


@dataclass
class Explanation:
    options: list[Option]
    attempt: Attempt


def options_for(value_map: ValueMap, value: int) -> list[Option]:
    """Return what a value's producer could have meant it to be, likeliest first."""
    if value in value_map.invented:
        return []
    attempt, tensor = value_map.prepare(value_map.writers[value]), value_map.tensors[value]
    # No kernel is built to hand on a parameter, and a reader that only reshapes would confirm any such guess.
    candidates = [
        known for known in value_map.candidates(attempt, value) if known in value_map.alignment.ops.producers
    ]
    expected = (value_map.expected(attempt, candidates) if tensor.stored else None) or {}
    learned, current = value_map.learned.get(value, set()), value_map.readings.get(value, {})
    options = [
        Option(value, meaning, view, likeness(found, view, value_map.judge.tolerance), meaning in learned)
        for candidate, found in expected.items()
        if found.size == tensor.size and found.stored
        for meaning, view in readings(tensor, candidate, found.shape)
    ]
    # Among equal values the earliest serves every reader. Zeros resemble nothing, and a kernel's
    # outputs tend to be its last values.
    direction = -1 if is_blank(tensor) else 1

    def rank(option: Option) -> tuple[object, ...]:
        known, negated = option.meaning
        return (
            not option.learned,
            round(option.likeness.distance, 6),
            known in attempt.own,
            negated,
            direction * known,
        )

    options.sort(key=rank)
    return [
        option
        for option in options
        if not (option.meaning.value in current and option.likeness.equal_share == 1)
    ]


def misshapen(value_map: ValueMap, value: int) -> list[Option]:
    """Return the readings under which a value's shape is the fault, and its reader took it as it came."""
    attempt, tensor, graph = (
        value_map.prepare(value_map.writers[value]),
        value_map.tensors[value],
        value_map.alignment.ops,
    )
    declared = ((known, graph.values[known]) for known in reversed(attempt.inside))
    return [
        Option(value, Meaning(known), tensor, Likeness(0.0, 0.0), learned=False)
        for known, kind in declared
        if kind.dtype == tensor.dtype and len(kind.shape) == len(tensor.shape) and kind.shape != tensor.shape
    ][:MAX_MISSHAPEN]


def _combinations(lists: list[list[Option | None]]) -> Iterator[list[Option]]:
    """Yield one choice from each list, by the sum of their ranks."""
    start = (0,) * len(lists)
    queue, seen = [(0, start)], {start}
    while queue:
        total, ranks = heapq.heappop(queue)
        yield [option for options, rank in zip(lists, ranks) if (option := options[rank]) is not None]
        for at, options in enumerate(lists):
            following = (*ranks[:at], ranks[at] + 1, *ranks[at + 1 :])
            if following[at] < len(options) and following not in seen:
                seen.add(following)
                heapq.heappush(queue, (total + 1, following))


def _guesses(value_map: ValueMap, unit: Unit) -> Iterator[list[Option]]:
    doubtful = [
        value for value in unit.inputs if value in value_map.writers and value_map.writers[value].opaque
    ]
    unpaired = [
        options
        for value in doubtful
        if value in value_map.unpaired and (options := options_for(value_map, value))
    ]
    # None leaves a value alone, for it may have no counterpart at all.
    joint = _combinations([[*options[:3], None, *options[3:]] for options in unpaired])
    yield from (guess for guess, _ in zip(joint, range(MAX_GUESSES // 2)))
    yield from (
        [option]
        for value in doubtful
        if value not in value_map.invented
        for option in misshapen(value_map, value)
    )
    # An op dropped at a kernel's end leaves an output that matches an earlier value.
    matched = [options_for(value_map, value) for value in doubtful if value not in value_map.unpaired]
    ranked = sorted((rank, at) for at, options in enumerate(matched) for rank in range(len(options)))
    # What passed for the compiler's choice of sign may be the fault.
    unsigned = [
        option
        for options in matched
        for option in options
        if option.value in value_map.negated and option.meaning.value in value_map.readings[option.value]
    ]
    yield from ([option] for option in unsigned)
    yield unsigned if len(unsigned) > 1 else []
    for rank, at in ranked:
        yield [matched[at][rank]]
        if unpaired:
            yield [matched[at][rank], *(options[0] for options in unpaired)]
    yield from joint


def try_options(value_map: ValueMap, unit: Unit, options: list[Option]) -> Attempt:
    return value_map.attempt(
        unit, {option.value: {option.meaning.value: option.tensor} for option in options}
    )


def _only_moves(value_map: ValueMap, unit: Unit, output: int) -> bool:
    """An unanchored copy of an input agrees with whatever that input is taken for."""
    digests = {value_map.tensors[value].digest for value in unit.inputs if value in value_map.tensors} - {
        None
    }
    tensor = value_map.tensors[output]
    return output not in unit.anchors and tensor.digest in digests and not is_blank(tensor)


def explain(value_map: ValueMap, unit: Unit, failed: list[int]) -> Explanation | None:
    """Find the reading of a unit's inputs that accounts for most of its ``failed`` outputs."""
    best, fewest = None, len(failed)
    for number, options in zip(range(MAX_GUESSES), filter(None, _guesses(value_map, unit))):
        if number >= LIKELIEST and value_map.guessed_elements > GUESSED_ELEMENTS:
            break
        value_map.guessed_elements += sum(value_map.tensors[value].size for value in failed)
        attempt = try_options(value_map, unit, options)
        if len(attempt.failed) < fewest and set(attempt.failed) <= set(failed):
            cured = [match.meaning.value for value in failed for match in attempt.matches.get(value, ())]
            feeds = value_map.cut(attempt, cured).feeds
            used = [option for option in options if option.meaning.value in feeds]
            if all(_only_moves(value_map, unit, value) for value in failed if value in attempt.matches):
                continue
            if used:
                best, fewest = Explanation(used, attempt), len(attempt.failed)
            if not fewest:
                break
    return best
