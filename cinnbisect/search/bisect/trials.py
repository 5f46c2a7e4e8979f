"""The two ways to ask whether a result's first fault shows under another profile.

A search runs on the saved call, which takes seconds. Only its winner is tried on the script, which may take
minutes to start, unless the saved call does not show the fault.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from cinnbisect.agent.common.minimize import clean_calls_needed
from cinnbisect.analysis.verdict import conclude
from cinnbisect.formats.run_dir import open_run
from cinnbisect.model.errors import ReplayError
from cinnbisect.model.result import Finding, Group, Result
from cinnbisect.pipeline.investigate import investigate
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.runner.env import Env
from cinnbisect.runner.launch import Recording
from cinnbisect.runner.options import WatchLimit
from cinnbisect.runner.profiles import Profile
from cinnbisect.search.journal import Journal, TrialOutcome, crash_cause
from cinnbisect.search.replay_trials import Candidate, ReplayTrials
from cinnbisect.search.worker import TrialWorker

REPEAT_RUNS = 3  # a fault that shows in fewer launches than one in this many would take too many to search


@dataclass
class SavedCall:
    """A part of the failing call that shows the fault in a worker. Each trial compiles it afresh."""

    trials: ReplayTrials
    failing: Candidate

    @property
    def profile(self) -> Profile:
        return self.failing.profile

    def run(self, profile: Profile, label: str) -> TrialOutcome:
        return self.trials.run(self.failing.replace(profile=profile), label)


@contextlib.contextmanager
def saved_call(
    result: Result, profile: Profile, python: str, journal: Journal, timeout: float | None
) -> Iterator[SavedCall]:
    """Raise ``ReplayError`` if no part shows the fault. The worker holds the card until the block ends."""
    with TrialWorker(python) as worker, tempfile.TemporaryDirectory(prefix="cinnbisect-") as scratch:
        if result.base.settings.get("eager"):
            raise ReplayError("an eager run holds no program")
        trials = ReplayTrials(result, worker, journal, Path(scratch), timeout)
        yield SavedCall(trials, trials.reproduce(profile))


class Script:
    """Launches the script as far as the fault, against the base run that ``result`` has already."""

    def __init__(self, result: Result, env: Env, out: OutDir, python: str, journal: Journal) -> None:
        self.result, self.env, self.out, self.python, self.journal = result, env, out, python, journal
        # A report hides secrets, so the profiles come from the runs.
        self.base_run, other = (open_run(Path(info.path)) for info in (result.base, result.other))
        self.base = msgspec.convert(self.base_run.info.settings, Profile)
        self.profile = msgspec.convert(other.info.settings, Profile)
        self.has_repeated = False  # the fault was seen again, after another compilation
        self.launches = 1  # that must be good, for a fault that only some compilations have

    @property
    def clean_calls(self) -> int:
        """Return how often a flaky call must come out right to count as cured, or 0 if it is not flaky."""
        symptom = self.result.symptom
        is_flaky = symptom is not None and symptom.wrong_calls < symptom.calls
        return clean_calls_needed(symptom.wrong_calls, symptom.calls) if symptom and is_flaky else 0

    def run(self, profile: Profile, label: str) -> TrialOutcome:
        def trial() -> TrialOutcome:
            return judge_trial(self.result, self._launch(profile), self.clean_calls)

        for _ in range(self.launches):
            outcome = self.journal.run("script", msgspec.json.encode(profile).decode(), label, trial)
            if outcome.answer != "good":
                break
        self.has_repeated |= outcome.answer == "bad"
        return outcome

    def repeats(self) -> bool:
        """Say whether the fault comes back with nothing changed. If not, no trial can prove a cure."""
        again = (self.run(self.profile, f"{self.profile.name} again") for _ in range(REPEAT_RUNS))
        return self.has_repeated or any(outcome.answer == "bad" for outcome in again)

    def _launch(self, profile: Profile) -> Result:
        result, symptom, steps = self.result, self.result.symptom, tuple(self.result.base.steps)
        launch = self.env.launch(profile.replace(name="trial"), self.out.renew("trial"), self.base).replace(
            steps=steps,
            watch_limit=WatchLimit(steps=max(_step_of_fault(result) - steps[-1][1], 0)),
            bounded=True,
            every_stage=False,
            eager_watch=self.base.eager and self.env.watches,
            focus=[(symptom.step, symptom.turn)] if symptom else [],
            repeats=self.clean_calls,
            timeout=self.env.time_limit(result.other.seconds),
            sibling=Path(result.base.path),
            base_wait=result.base.longest_wait,
            progress=lambda _: None,
        )
        if result.base.ended_early:  # it holds no tensors, so a trial is judged in memory too
            launch = launch.replace(whole_bytes=0)
        base = Recording(result.base, self.python, True, self.env.launch(self.base, Path(result.base.path)))
        try:
            return conclude(investigate(base, launch, self.out, follow=False))
        finally:
            self.out.remove(launch.directory)


def _step_of_fault(result: Result) -> int:
    return max(result.symptom.step if result.symptom else 0, result.other.late_step or 0)


def judge_trial(sought: Result, found: Result, clean_calls: int = 0) -> TrialOutcome:
    """Say whether ``found`` shows the first fault of ``sought``. Both have the same base run."""
    if _shows_fault(sought, found):
        return TrialOutcome("bad", text=found.reason)
    if doubt := _doubt(sought, found, clean_calls):
        return TrialOutcome("cannot tell", text=doubt)
    moved = any(
        not any(_same_place(sought, earlier, found, finding) for earlier in sought.findings)
        for finding in found.findings
    )
    return TrialOutcome("good", text="another group is wrong" if found.findings else "", moved=moved)


def _shows_fault(sought: Result, found: Result) -> bool:
    if sought.verdict == "crash":
        return (
            crash_cause(found.other.detail) == crash_cause(sought.other.detail) and found.verdict != "match"
        )
    first = sought.findings[0] if sought.findings else None
    if first and any(_same_place(sought, first, found, finding) for finding in found.findings):
        return True
    # A trial tries no cure, so it may show the symptom without naming the group that a cure had found.
    ours, theirs = sought.symptom, found.symptom
    same = ours and theirs and (ours.key, ours.result) == (theirs.key, theirs.result)
    return bool(same) and (not (first and found.findings) or first.kind == "cure")


def _doubt(sought: Result, found: Result, clean_calls: int) -> str:
    """Say why the fault may still be there, although a trial did not show it."""
    if found.verdict in ("crash", "inconclusive"):
        return f"it fails in another way: {found.reason}" if found.verdict == "crash" else found.reason
    if (clean := found.watch.repeated if found.watch else 0) < clean_calls:
        return f"the call came out right {clean} times, and its rate of faults asks for {clean_calls}"
    if found.verdict == "match":
        return ""
    if not found.findings or (sought.verdict == "mismatch" and not sought.findings):
        return "another result is wrong"
    if found.symptom and found.symptom.step < _step_of_fault(sought):
        return "another fault ends the trial first"
    for first in sought.findings[:1]:
        for group in found.groups:
            if group.reason and _same_place(sought, first, found, group):
                return f"the suspect ops were not checked: {group.reason}"
    return ""


def _same_place(sought: Result, first: Finding, found: Result, other: Finding | Group) -> bool:
    """Other passes make other groups, so two faults are the same if they share an op of the base program."""
    group = other if isinstance(other, Group) else found.groups[other.group]
    own = sought.groups[first.group]
    # A call that was recorded for its symptom has no base call, and counts by its program's name.
    calls = {check.base_call for check in own.checks}
    if other.phase != first.phase or calls.isdisjoint(check.base_call for check in group.checks):
        return False
    if calls == {None} and own.program != group.program:
        return False
    if not (own.op_nodes and group.op_nodes):
        return (other.ops, other.sources) == (first.ops, first.sources)
    ours = {index for number in first.groups or [first.group] for index in sought.groups[number].op_nodes}
    members = [found.groups[number] for number in other.groups] if isinstance(other, Finding) else []
    return any(index in ours for member in (group, *members) for index in member.op_nodes)
