"""Why a group could not be judged, or why two runs are no match although nothing was found wrong.

Code decides by a reason's ``code``. Its text is for people alone, so rewording it changes no verdict.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class Code(Enum):
    # Why some ops cannot be replayed.
    NO_REPLAY = auto()  # there is no Paddle, or this source of runs has no ops
    REPLAY_FAILED = auto()
    RANDOM = auto()
    OVER_BUDGET = auto()
    NOT_RECORDED = auto()

    # Why a group was neither cleared nor blamed.
    ROUNDING = auto()
    INPUTS_DIFFER = auto()
    NO_COUNTERPART = auto()
    UNEXPLAINED = auto()  # a real difference was seen, and it could not be judged
    READS_WRONG_VALUE = auto()  # with no finding, nothing accounts for that value

    # Why the runs as a whole are no match.
    NOT_COMPARED = auto()
    PARTLY_COMPARED = auto()  # the report mentions this even where something else decides the verdict
    IN_DOUBT = auto()


_NEXT_STEPS = {
    Code.NO_REPLAY: "Give --python with a Paddle that can run its ops again, or use `run`",
    Code.OVER_BUDGET: "Give a larger --budget",
    Code.RANDOM: "Switch the random ops off, as model.eval() does, or use `run`",
    Code.ROUNDING: "Give --rtol to accept such a difference",
}


@dataclass(frozen=True)
class Reason:
    code: Code
    text: str
    cause: Reason | None = None  # why replay could not settle it

    @property
    def blocks_match(self) -> bool:
        """Say whether one group that is unchecked for this reason rules a match out."""
        return self.code in (Code.UNEXPLAINED, Code.READS_WRONG_VALUE)

    def involves(self, code: Code) -> bool:
        return self.code is code or (self.cause is not None and self.cause.involves(code))

    @property
    def next_step(self) -> str:
        """Say what the user can do about a group that is unchecked for this reason."""
        known = (step for code, step in _NEXT_STEPS.items() if self.involves(code))
        return next(known, "Look at its tensors with `cinnbisect show OUT GROUP`")

    def __str__(self) -> str:
        return self.text if self.cause is None else f"{self.text}, and {self.cause}"
