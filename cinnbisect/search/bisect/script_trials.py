"""Trials that rerun the script, and look in the result for the fault that is sought."""

from __future__ import annotations

import msgspec

from cinnbisect.runner.profiles import Profile
from cinnbisect.search.bisect.same_fault import judge_trial
from cinnbisect.search.bisect.stages import Ladder, RungResult
from cinnbisect.search.journal import Journal, TrialOutcome

REPEAT_RUNS = 3  # a fault that shows less often than this would take too many trials to search


class ScriptTrials:
    def __init__(self, ladder: Ladder, step: RungResult, journal: Journal) -> None:
        self._ladder, self._step, self._journal = ladder, step, journal

    def run(self, profile: Profile, label: str) -> TrialOutcome:
        def trial() -> TrialOutcome:
            return judge_trial(self._step.result, self._ladder.attempt(self._step, profile))

        return self._journal.run("script", msgspec.json.encode(profile).decode(), label, trial)

    def repeats(self) -> bool:
        """Say whether the fault comes back with nothing changed. If not, no trial can prove a cure."""
        profile = self._step.profile
        return any(self.run(profile, f"{profile.name} again").answer == "bad" for _ in range(REPEAT_RUNS))
