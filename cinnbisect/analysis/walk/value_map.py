"""Which base value each compiled value of a call stands for, as far as the walk has got."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from cinnbisect.analysis.align.by_structure import Alignment, Unit
from cinnbisect.analysis.align.by_values import Learned, Match, Meaning, best_matches
from cinnbisect.analysis.align.subgraphs import Cut, Cutter
from cinnbisect.analysis.walk.judge import Judge
from cinnbisect.model.tensor import Tensor, View
from cinnbisect.numerics.compare import compare

Reading = dict[int, Tensor]  # the base values that one compiled value stands for
Guess = Mapping[int, Reading]  # other readings of some compiled values, to be tried

# The most kernels that are checked as one, because the values between them match nothing. The limit keeps
# the walk linear.
MAX_CHAIN = 64


@dataclass
class Attempt:
    """A unit's outputs, held against what its ops give on its inputs."""

    unit: Unit
    chain: list[Unit]  # the producers of its unmatched inputs, recursively, which are checked with it
    own: Reading
    inside: dict[int, None]  # the base values that it can have computed, in order
    matches: dict[int, list[Match]] = field(default_factory=dict)
    failed: list[int] = field(default_factory=list)


class ValueMap:
    def __init__(
        self,
        alignment: Alignment,
        cutter: Cutter,
        tensors: Mapping[int, Tensor],
        judge: Judge,
        learned: Learned,
    ) -> None:
        self.alignment, self.cutter, self.tensors, self.judge = alignment, cutter, tensors, judge
        self.learned, self.invented, self._cleared = learned.meanings, learned.invented, learned.cleared
        self.draws_tested = learned.draws_tested
        self.frugal = False  # pair values by the base run's numbers alone, and replay only what then differs
        self.has_symptom = False  # the watch has shown that the call's results are wrong
        self.guessed_elements = 0  # the size of all the outputs that were replayed to test a guess
        self.readings: dict[int, Reading] = {}
        self.known: Reading = {}
        self.unpaired: dict[int, Unit] = {}  # values that match nothing, with their producers
        self.writers: dict[int, Unit] = {}  # of the values that only numbers have paired
        self.negated: set[int] = set()  # of those, the ones that match only with the other sign
        # The parameters behind each unanchored value that depends on nothing else. While weights are
        # still zeros and ones such a value matches by chance, which must not hide the others from its reader.
        self._parameters: dict[int, Reading] = {
            value: {alignment.inputs[value]: tensors[value]}
            for label, value in alignment.kernels.inputs.items()
            if label.startswith("param:") and value in tensors and value in alignment.inputs
        }
        self._learned_at = learned.weights
        digests = [tensors[value].digest for value in self._parameters]
        self._weights = None if None in digests else hash(tuple(digests))
        for value, base_value in alignment.inputs.items():
            if value in tensors:
                self.settle(value, {base_value: tensors[value]})

    def settle(self, value: int, reading: Reading) -> None:
        self.unpaired.pop(value, None)
        self.readings[value] = self.readings.get(value, {}) | reading
        self.known.update(reading)

    def learn(self, value: int, found: set[Meaning]) -> None:
        """Keep the meanings that fit in every call. If none does, this call may be wrong, so keep the old."""
        earlier = self.learned.get(value, found)
        self.learned[value] = earlier & found or earlier
        if self._weights is not None:
            self._learned_at[value] = self._weights

    def untrained_since_learned(self, value: int) -> bool:
        return self._weights is not None and self._learned_at.get(value) == self._weights

    def note_parameters(self, unit: Unit, value: int) -> bool:
        """Return whether an output is computed from parameters alone."""
        given = [source for source in unit.inputs if source in self.tensors]
        if not unit.opaque or not all(source in self._parameters for source in given):
            return False
        self._parameters[value] = {k: t for source in given for k, t in self._parameters[source].items()}
        return bool(self._parameters[value])

    def _digests(self, value: int) -> list[str | None]:
        return [self.tensors[v].digest for v in (value, *self.writers[value].inputs) if v in self.tensors]

    def note_cleared(self, value: int) -> None:
        self._cleared[value] = self._digests(value)

    def is_unchanged(self, value: int) -> bool:
        """Say whether an unpaired value and its inputs are, bit for bit, those cleared in an earlier call."""
        digests = self._digests(value)
        return None not in digests and self._cleared.get(value) == digests

    @contextlib.contextmanager
    def corrected(self, right: Mapping[int, Tensor]) -> Iterator[None]:
        """Within this block, pair some wrong values by what they should have been."""
        recorded, self.tensors = self.tensors, {**self.tensors, **right}
        try:
            yield
        finally:
            self.tensors = recorded
        for value in right:  # their readers were given the wrong ones, and must be replayed on those
            for base_value, seen in list(self.readings.get(value, {}).items()):
                wrong = recorded[value]
                if wrong.size == seen.size and wrong.dtype == seen.dtype:
                    wrong = View(wrong, seen.shape, isinstance(seen, View) and seen.negated)
                self.settle(value, {base_value: wrong})

    def recorded(self, unit: Unit) -> list[int]:
        return [value for value in unit.outputs if value in self.tensors]

    def chain(self, unit: Unit, guess: Guess, limit: float = math.inf) -> list[Unit]:
        """Return the writers of a unit's unpaired inputs, recursively, in order."""
        found: dict[Unit, None] = {}
        stack = [unit]
        while stack and len(found) < limit:
            for value in stack.pop().inputs:
                if value in self.unpaired and value not in guess and self.unpaired[value] not in found:
                    found[self.unpaired[value]] = None
                    stack.append(self.unpaired[value])
        return sorted(found, key=self.alignment.position)

    def prepare(self, unit: Unit, guess: Guess | None = None) -> Attempt:
        guess = guess or {}
        chain = self.chain(unit, guess, MAX_CHAIN)
        own: Reading = {}
        for member in (*chain, unit):
            for value in member.inputs:
                own.update(guess.get(value) or self.readings.get(value, {}) | self._parameters.get(value, {}))
        nodes = self.alignment.ops.nodes
        inside = [
            value for member in (*chain, unit) for index in member.ops for value in nodes[index].outputs
        ]
        if unit.survivor and nodes[unit.ops[0]].kind == "random":  # the mask is drawn, so it is an input
            own.update({unit.anchors[value][0]: self.tensors[value] for value in self.recorded(unit)[1:]})
        for block in dict.fromkeys(member.block for member in (*chain, unit) if member.opaque):
            inside += self.cutter.reach({*own, *inside}, block)
        return Attempt(unit, chain, own, dict.fromkeys(inside))

    def cut(self, attempt: Attempt, wanted: Iterable[int]) -> Cut:
        return self.cutter.cut(wanted, attempt.own, attempt.inside, self.known)

    def candidates(self, attempt: Attempt, value: int) -> list[int]:
        tensor = self.tensors[value]
        pool = [*attempt.inside]
        if attempt.unit.opaque:
            pool += [*attempt.own, *self.cutter.constants_like(tensor, max(attempt.own, default=0))]
        return [candidate for candidate in dict.fromkeys(pool) if self.cutter.could_be(candidate, tensor)]

    def expected(self, attempt: Attempt, wanted: list[int]) -> Reading | None:
        return self.judge.expected(self.cut(attempt, wanted), wanted)

    def attempt(self, unit: Unit, guess: Guess | None = None) -> Attempt:
        """Try to account for each of a unit's outputs. A guess is tested by replay alone."""
        attempt = self.prepare(unit, guess)
        remaining = [value for value in self.recorded(unit) if value not in self.alignment.kernels.scratch]
        if not guess:
            remaining = [value for value in remaining if not self._agrees_with_base(attempt, value)]
        usual = {v: unit.anchors.get(v) or [m.value for m in self.learned.get(v, ())] for v in remaining}
        self._match(attempt, {value: list(wanted) for value, wanted in usual.items() if wanted}, bool(guess))
        open_values = [
            value for value in remaining if value not in attempt.matches and value not in unit.anchors
        ]
        candidates = {value: self.candidates(attempt, value) for value in open_values}
        self._match(attempt, candidates, bool(guess), by_replay=bool(guess) or not self.frugal)
        attempt.failed = [value for value in remaining if value not in attempt.matches]
        return attempt

    def _agrees_with_base(self, attempt: Attempt, value: int) -> bool:
        """The usual case, which needs no replay: the value is paired, and both runs have it alike."""
        tensor, base = self.tensors[value], self.judge.base
        if value in attempt.unit.anchors:
            compared = (
                (anchor, self.judge.against_base(anchor, tensor)) for anchor in attempt.unit.anchors[value]
            )
            matches = [
                Match(Meaning(anchor), tensor, seen.error)
                for anchor, seen in compared
                if seen and seen.agrees
            ]
        else:
            learned = [meaning.value for meaning in self.learned.get(value, ())]
            # If the value could stand for several base values that differ, only replay is precise enough
            # to choose, because the two runs have drifted apart.
            if (
                not all(known in base for known in learned)
                or len({base[known].digest for known in learned}) != 1
            ):
                return False
            matches = best_matches(tensor, {known: base[known] for known in learned}, self.judge.tolerance)
        if matches:
            attempt.matches[value] = matches
        return bool(matches)

    def _match(
        self, attempt: Attempt, wanted: dict[int, list[int]], guessing: bool, by_replay: bool = True
    ) -> None:
        everything = list(
            dict.fromkeys(candidate for candidates in wanted.values() for candidate in candidates)
        )
        expected = self.expected(attempt, everything) if everything and by_replay else None
        if expected is None:
            expected = {} if guessing else self.judge.base  # type: ignore[assignment]
        assert expected is not None
        for value, candidates in wanted.items():
            tensor, pool = self.tensors[value], {c: expected[c] for c in candidates if c in expected}
            if value in attempt.unit.anchors:
                compared = ((c, compare(found, tensor, self.judge.tolerance)) for c, found in pool.items())
                matches = [Match(Meaning(c), tensor, seen.error) for c, seen in compared if seen.agrees]
            else:
                matches = best_matches(tensor, pool, self.judge.tolerance)
            if matches:
                attempt.matches[value] = matches
