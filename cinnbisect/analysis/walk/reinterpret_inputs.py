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
from cinnbisect.analysis.walk.value_map import Ledger, Trial
from cinnbisect.model.tensor import Tensor

MAX_GUESSES = 160  # replays for one kernel: about a second
MAX_MISSHAPEN = 4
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
        """Otherwise the reader's ops may fit just as well with the other sign, or where they are repeated."""
        return self.learned or self.likeness.equal_share >= INTACT


@dataclass
class Explanation:
    options: list[Option]
    trial: Trial


def options_for(ledger: Ledger, value: int) -> list[Option]:
    """Return what a value's producer could have meant it to be, likeliest first."""
    if value in ledger.invented:
        return []
    trial, tensor = ledger.prepare(ledger.writers[value]), ledger.tensors[value]
    # No kernel is built to hand on a parameter, and a reader that only reshapes would confirm any such guess.
    candidates = [
        known for known in ledger.candidates(trial, value) if known in ledger.alignment.ops.producers
    ]
    expected = (ledger.expected(trial, candidates) if tensor.stored else None) or {}
    learned, current = ledger.learned.get(value, set()), ledger.readings.get(value, {})
    options = [
        Option(value, meaning, view, likeness(found, view, ledger.judge.tolerance), meaning in learned)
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
            known in trial.own,
            negated,
            direction * known,
        )

    options.sort(key=rank)
    return [
        option
        for option in options
        if not (option.meaning.value in current and option.likeness.equal_share == 1)
    ]


def misshapen(ledger: Ledger, value: int) -> list[Option]:
    """Return the readings under which a value's shape is the fault, and its reader took it as it came."""
    trial, tensor, graph = ledger.prepare(ledger.writers[value]), ledger.tensors[value], ledger.alignment.ops
    declared = ((known, graph.values[known]) for known in reversed(trial.inside))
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


def _guesses(ledger: Ledger, unit: Unit) -> Iterator[list[Option]]:
    doubtful = [value for value in unit.inputs if value in ledger.writers and ledger.writers[value].opaque]
    loose = [
        options for value in doubtful if value in ledger.loose and (options := options_for(ledger, value))
    ]
    # None leaves a value alone, for it may have no counterpart at all.
    joint = _combinations([[*options[:3], None, *options[3:]] for options in loose])
    yield from (guess for guess, _ in zip(joint, range(MAX_GUESSES // 2)))
    yield from (
        [option] for value in doubtful if value not in ledger.invented for option in misshapen(ledger, value)
    )
    # An op dropped at a kernel's end leaves an output that matches an earlier value.
    matched = [options_for(ledger, value) for value in doubtful if value not in ledger.loose]
    ranked = sorted((rank, at) for at, options in enumerate(matched) for rank in range(len(options)))
    # What passed for the compiler's choice of sign may be the fault.
    unsigned = [
        option
        for options in matched
        for option in options
        if option.value in ledger.negated and option.meaning.value in ledger.readings[option.value]
    ]
    yield from ([option] for option in unsigned)
    yield unsigned if len(unsigned) > 1 else []
    for rank, at in ranked:
        yield [matched[at][rank]]
        if loose:
            yield [matched[at][rank], *(options[0] for options in loose)]
    yield from joint


def try_options(ledger: Ledger, unit: Unit, options: list[Option]) -> Trial:
    return ledger.attempt(unit, {option.value: {option.meaning.value: option.tensor} for option in options})


def _only_moves(ledger: Ledger, unit: Unit, output: int) -> bool:
    """An unanchored copy of an input agrees with whatever that input is taken for."""
    digests = {ledger.tensors[value].digest for value in unit.inputs if value in ledger.tensors} - {None}
    tensor = ledger.tensors[output]
    return output not in unit.anchors and tensor.digest in digests and not is_blank(tensor)


def explain(ledger: Ledger, unit: Unit, failed: list[int]) -> Explanation | None:
    """Find the reading of a unit's inputs that accounts for most of its ``failed`` outputs."""
    best, fewest = None, len(failed)
    for options, _ in zip(filter(None, _guesses(ledger, unit)), range(MAX_GUESSES)):
        trial = try_options(ledger, unit, options)
        if len(trial.failed) < fewest and set(trial.failed) <= set(failed):
            cured = [match.meaning.value for value in failed for match in trial.matches.get(value, ())]
            feeds = ledger.cut(trial, cured).feeds
            used = [option for option in options if option.meaning.value in feeds]
            if all(_only_moves(ledger, unit, value) for value in failed if value in trial.matches):
                continue
            if used:
                best, fewest = Explanation(used, trial), len(trial.failed)
            if not fewest:
                break
    return best
