"""What ``bisect`` adds to a result, as data and in words."""

from __future__ import annotations

from collections import Counter
from typing import Any

import msgspec
from msgspec import Struct

from cinnbisect.report.wording import listed
from cinnbisect.search.journal import Trial

_STAGES = {"static": "static: to_static itself", "prim": "prim: decomposition", "compiler": "compiler"}


class Rung(Struct):
    name: str
    base: str
    verdict: str
    reason: str


class Bisection(Struct):
    ladder: list[Rung] = []
    untried: list[str] = []  # the rungs above the first that fails
    part: str = ""  # of CINN
    passes: list[str] = []
    op_types: list[str] = []  # the fewest that were found to avoid the fault, if denied to CINN
    culprit: str = ""  # the pass that introduces the fault
    unsure: list[str] = []  # leaving one of these out gave no answer
    flaky: bool = False
    without_replay: str = ""  # why every trial reran the script
    last_good: str = ""
    first_bad: str = ""
    avoid: str = ""
    avoid_profile: str = ""
    trials: list[Trial] = []

    def as_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self)
        for trial in fields["trials"]:
            del trial["key"]
        return fields

    def rows(self, stage: str | None) -> list[tuple[str, str]]:
        rungs = [f"{rung.name} {rung.verdict}" for rung in self.ladder]
        rungs += [f"{name} not tried" for name in self.untried]
        rows = [
            ("ladder", " → ".join([self.ladder[0].base, *rungs])),
            ("stage", ", ".join(filter(None, [_STAGES.get(stage or ""), self.part]))),
            ("passes", listed(self.passes)),
            ("op types", listed(self.op_types)),
            ("culprit", self.culprit if len(self.passes) > 1 else ""),
            ("unsure", self.unsure and f"without {listed(self.unsure)} the trials could not tell"),
            ("flaky", self.flaky and "the fault does not show in every run"),
            ("trials", self._count()),
            ("last good", self.last_good),
            ("first bad", self.first_bad),
            ("avoid", self.avoid and f"{self.avoid}: --profile {self.avoid_profile}"),
        ]
        return [(f"{label:<9}", text) for label, text in rows if isinstance(text, str) and text]

    def _count(self) -> str:
        if not self.trials:
            return ""
        ways, seconds = Counter(trial.way for trial in self.trials), sum(t.seconds for t in self.trials)
        text = (
            f"{len(self.trials)} in {seconds:.0f} s: {ways['replay']} by replay, {ways['script']} by script"
        )
        return "; ".join(filter(None, [text, self.without_replay]))
