"""Two ways to shrink a bad choice. Both move only to choices that were seen to be bad.

So a trial that cannot tell, or a fault that a later step hides, costs trials but never makes the
answer one that does not fail.
"""

from __future__ import annotations

from dataclasses import dataclass

from cinnbisect.search.oracle import Choice, Oracle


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
        steps = fewest_steps(count, oracle)
        _double_check(steps, oracle)
        if oracle.flaky == was_flaky:
            unsure = (s for s in steps if len(steps) > 1 and oracle(_without(steps, s)) == "cannot tell")
            return Needed(steps, tuple(unsure))


def fewest_steps(count: int, oracle: Oracle) -> Choice:
    """Like ``needed_steps``, for trials that are too slow to repeat. It trusts each answer."""
    return smallest_subset(_by_prefixes(count, oracle), oracle, whole_chunks=False)


def _by_prefixes(count: int, oracle: Oracle) -> Choice:
    """Find the last needed step by bisecting on the length of the list, then the one before it, and so on.

    ``needed`` holds the steps found so far. At all times, those together with the first ``count`` steps
    are bad, and together with the first ``harmless`` steps they are not.
    """
    needed: Choice = ()
    while count and not (needed and oracle(needed) == "bad"):
        harmless = 0
        while count - harmless > 1:
            middle = (harmless + count) // 2
            if oracle((*range(middle), *needed)) == "bad":
                count = middle
            else:
                harmless = middle
        count -= 1
        needed = (count, *needed)
    return needed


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


def smallest_subset(choice: Choice, oracle: Oracle, whole_chunks: bool = True) -> Choice:
    """Drop ever smaller chunks, from the end, until no single item can go. At least one stays."""
    size = max(len(choice) // 2, 1) if whole_chunks else 1
    while True:
        before = choice
        for start in reversed(range(0, len(choice), size)):
            rest = choice[:start] + choice[start + size :]
            if rest and oracle(rest) == "bad":
                choice = rest
        if size == 1 and choice == before:
            return choice
        size = max(min(size, len(choice)) // 2, 1)


def _without(choice: Choice, item: int) -> Choice:
    return tuple(other for other in choice if other != item)
