"""One test of a script that runs ``unittest`` or ``pytest``, in one launch."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from cinnbisect.model.graph import Source


class UnitTest(Struct, omit_defaults=True):
    name: str
    outcome: Literal["green", "red", "skipped", "running"]  # the last if the process ended inside it
    first_step: int
    end_step: int | None = None  # the first step that is not its own
    process: str = ""  # the directory in which its process recorded
    error: str = ""
    asserted: bool = False  # the error is a failed assertion
    source: Source | None = None
    # Of a failed `assert_allclose`: the largest difference, the largest expected value, and what would pass.
    gap: float | None = None
    scale: float = 0.0
    needed_atol: float = 0.0

    note: str = ""  # why it is red only when compiled, where no finding says that
    rounded_by: list[str] = []  # if that is rounding, the ops of the first group that differs

    def has_step(self, step: int) -> bool:
        return self.first_step <= step and (self.end_step is None or step < self.end_step)
