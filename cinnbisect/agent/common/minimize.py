"""The searches: for the fewest steps that show a fault, and for the smallest setting that cures one.

They move only to choices that were seen to work. So a trial that cannot tell, or a fault that a later step
hides, costs trials but never leads to an answer that was not tried.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

Answer = Literal["good", "bad", "cannot tell"]
Choice = tuple[int, ...]  # what is kept, in rising order: positions in a pass list, or ops

# Once a fault has come and gone, "good" takes this many runs. A fault that shows every other time
# then slips through once in 256.
FLAKY_RUNS = 8
UNCLEAR_RUNS = 2  # a trial that cannot tell gets a second chance: memory may have run out
_LUCK = 0.01  # the accepted chance that a fault is still there, and only did not show

Item = TypeVar("Item", bound=Hashable)


class Oracle:
    """Keeps a search's answers, and asks no question twice unless the answer is in doubt.

    One sighting makes a choice bad, since a trial is bad only when it shows the fault that is sought.
    """

    def __init__(self, trial: Callable[[Choice], Answer]) -> None:
        self._trial = trial
        self.history: dict[Choice, list[Answer]] = {}
        self.flaky = False

    def __call__(self, choice: Choice) -> Answer:
        answers = self.history.setdefault(choice, [])
        while not self._is_settled(answers):
            self.note(choice, self._trial(choice))
        return "bad" if "bad" in answers else "good" if "good" in answers else "cannot tell"

    def again(self, choice: Choice) -> Answer:
        """Run one more trial, whatever is known."""
        self.note(choice, self._trial(choice))
        return self(choice)

    def note(self, choice: Choice, answer: Answer) -> None:
        answers = self.history.setdefault(choice, [])
        answers.append(answer)
        self.flaky |= "good" in answers and "bad" in answers

    def _is_settled(self, answers: list[Answer]) -> bool:
        return (
            "bad" in answers
            or answers.count("good") >= (FLAKY_RUNS if self.flaky else 1)
            or answers.count("cannot tell") >= UNCLEAR_RUNS
        )


@dataclass(frozen=True)
class Needed:
    steps: Choice  # the last one introduces the fault, and the others prepare the ground for it
    unsure: Choice  # those without which the trial could not tell


def needed_steps(count: int, oracle: Oracle) -> Needed:
    """Return a minimal set of a pipeline's steps. All of them must be bad, and none of them good.

    Each guilty step takes one bisection, which suits a long list with few culprits.
    """
    oracle.again(tuple(range(count)))
    while True:
        was_flaky = oracle.flaky
        steps = _by_prefixes(count, lambda choice: oracle(choice) == "bad")
        _double_check(steps, oracle)
        if oracle.flaky == was_flaky:
            unsure = (s for s in steps if len(steps) > 1 and oracle(_without(steps, s)) == "cannot tell")
            return Needed(steps, tuple(unsure))


def _by_prefixes(count: int, is_enough: Callable[[Choice], bool]) -> Choice:
    """Find the last needed item by bisecting on the length of the list, then the one before it, and so on.

    ``needed`` holds the items found so far. At all times, those together with the first ``count`` items
    are enough, and together with the first ``too_few`` items they are not.
    """
    needed: Choice = ()
    while count and not (needed and is_enough(needed)):
        too_few = 0
        while count - too_few > 1:
            middle = (too_few + count) // 2
            if is_enough((*range(middle), *needed)):
                count = middle
            else:
                too_few = middle
        count -= 1
        needed = (count, *needed)
    return _drop_chunks(needed, is_enough, size=1)


def _double_check(steps: Choice, oracle: Oracle) -> None:
    """Repeat the good trials on which the answer rests, in case the fault only shows now and then.

    Those are the choices that hold all of ``steps`` and yet were good, and ``steps`` less any one step.
    """
    supersets = [
        choice
        for choice, answers in oracle.history.items()
        if set(steps) < set(choice) and "bad" not in answers
    ]
    subsets = [_without(steps, step) for step in steps] if len(steps) > 1 else []
    for choice in supersets + subsets:
        if not oracle.flaky and oracle(choice) == "good":
            oracle.again(choice)


def smallest_subset(choice: Choice, oracle: Oracle) -> Choice:
    """Shrink a bad choice of which much may be needed, such as the ops of a reproducer."""
    return _drop_chunks(choice, lambda rest: oracle(rest) == "bad", size=max(len(choice) // 2, 1))


def _drop_chunks(choice: Choice, is_enough: Callable[[Choice], bool], size: int) -> Choice:
    """Drop ever smaller chunks, from the end, until no single item can go. At least one stays."""
    while True:
        before = choice
        for start in reversed(range(0, len(choice), size)):
            rest = choice[:start] + choice[start + size :]
            if rest and is_enough(rest):
                choice = rest
        if size == 1 and choice == before:
            return choice
        size = max(min(size, len(choice)) // 2, 1)


def _without(choice: Choice, item: int) -> Choice:
    return tuple(other for other in choice if other != item)


@dataclass(frozen=True)
class Cure(Generic[Item]):
    items: tuple[Item, ...] | None  # the smallest set that was seen to cure
    complete: bool  # otherwise the trials ran out, and a smaller set may do
    trials: dict[tuple[Item, ...], bool]  # each set that was tried, and whether it cures


class _OutOfTrials(Exception):
    pass


def smallest_cure(
    items: Sequence[Item],
    cures: Callable[[tuple[Item, ...]], bool],
    likely: Iterable[Iterable[Item]] = (),
    limit: float = math.inf,
) -> Cure[Item]:
    """Find a set of ``items`` that cures a fault, and of which none can be spared.

    An item is anything that can be switched: a kernel to replace, an op type to deny, a pass to delete.
    The ``likely`` sets are tried in turn, and then all items together. The first set that cures is shrunk,
    at one bisection for each item that stays, and earlier items are kept rather than later ones.
    ``cures`` gets its set in the order of ``items``, never empty and never twice, at most ``limit`` times.
    """
    trials: dict[tuple[Item, ...], bool] = {}

    def works(chosen: tuple[Item, ...]) -> bool:
        if chosen not in trials:
            if len(trials) >= limit:
                raise _OutOfTrials
            trials[chosen] = cures(chosen)
        return trials[chosen]

    with contextlib.suppress(_OutOfTrials):
        pools = (
            tuple(item for item in items if item in pool)
            for pool in map(set, itertools.chain(likely, [items]))
        )
        enough = next((pool for pool in pools if pool and works(pool)), ())
        needed = _by_prefixes(len(enough), lambda choice: works(tuple(enough[n] for n in choice)))
        return Cure(tuple(enough[n] for n in needed) or None, True, trials)
    return Cure(min((chosen for chosen in trials if trials[chosen]), key=len, default=None), False, trials)


def clean_calls_needed(wrong_calls: int, calls: int) -> int:
    """Say how many right calls in a row prove a cure, for a fault that showed in some of ``calls`` calls.

    Those give only an estimate of the fault's rate. Laplace's rule of succession allows for that:
    16 wrong calls of 16 ask for 2 clean ones, 1 of 1 for 13, and 3 of 16 for 34.
    """
    wrong_calls = max(wrong_calls, 1)
    calls, clean, chance = max(calls, wrong_calls), 0, 1.0
    while chance > _LUCK:
        chance *= (calls + clean - wrong_calls + 1) / (calls + clean + 2)
        clean += 1
    return clean
