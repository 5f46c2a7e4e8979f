"""The one owner of a search's answers. It asks no question twice, unless the answer is in doubt."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

Answer = Literal["good", "bad", "cannot tell"]
Choice = tuple[int, ...]  # what is kept, in rising order: positions in a pass list, or ops

# Once a fault has come and gone, "good" takes this many runs. A fault that shows every other time
# then slips through once in 256.
FLAKY_RUNS = 8
UNCLEAR_RUNS = 2  # a trial that cannot tell gets a second chance: memory may have run out


class Oracle:
    """One sighting makes a choice bad, since a trial is bad only when it shows the fault that is sought."""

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
