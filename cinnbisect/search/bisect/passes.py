"""Find the passes of a list that bring a fault in, and the settings that may avoid a fault."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from cinnbisect.agent.common.minimize import Answer, Choice, Needed, Oracle, needed_steps
from cinnbisect.model.result import Result
from cinnbisect.runner.profiles import Profile
from cinnbisect.search.bisect.stages import stage_of
from cinnbisect.search.journal import Journal
from cinnbisect.search.replay_trials import ReplayTrials
from cinnbisect.search.worker import TrialWorker


@dataclass(frozen=True)
class PassList:
    profile: Profile

    @property
    def everything(self) -> Choice:
        return tuple(range(len(self.profile.passes)))

    def named(self, choice: Choice) -> list[str]:
        return [self.profile.passes[position] for position in choice]

    def keeping(self, choice: Choice) -> Profile:
        return self.profile.replace(passes=tuple(self.named(choice)), compiler="passes" if choice else "none")

    def without(self, names: Collection[str]) -> Profile:
        return self.keeping(tuple(n for n, name in enumerate(self.profile.passes) if name not in names))

    def label(self, choice: Choice) -> str:
        return f"{len(choice)} of {len(self.profile.passes)} passes"


def needed_by_replay(
    passes: PassList, result: Result, python: str, journal: Journal, timeout: float | None
) -> tuple[Needed, bool]:
    """Return the passes, and whether the fault is flaky. Raise ``ReplayError`` if no cut shows it."""
    with TrialWorker(python) as worker, tempfile.TemporaryDirectory(prefix="cinnbisect-") as scratch:
        trials = ReplayTrials(result, worker, journal, Path(scratch), timeout)
        start = trials.reproduce(passes.profile)

        def trial(choice: Choice) -> Answer:
            return trials.run(start.replace(profile=passes.keeping(choice)), passes.label(choice)).answer

        oracle = Oracle(trial)
        oracle.note(passes.everything, "bad")
        return needed_steps(len(passes.everything), oracle), oracle.flaky


@dataclass(frozen=True)
class Remedy:
    text: str
    profile: Profile


def remedies(profile: Profile, result: Result, guilty: list[str]) -> Iterator[Remedy]:
    """Yield what might avoid the fault, the smallest sacrifice first. ``guilty`` holds passes."""
    for names in dict.fromkeys([tuple(guilty[-1:]), tuple(dict.fromkeys(guilty))]) if guilty else ():
        yield Remedy(f"leave out {' and '.join(names)}", PassList(profile).without(names))
    for name, value in _flags(profile, result):
        yield Remedy(f"{name}='{value}'", profile.replace(env=profile.env | {name: value}))


def _flags(profile: Profile, result: Result) -> list[tuple[str, str]]:
    stage = stage_of(profile)
    if stage == "static":
        return [("FLAGS_enable_cse_in_dy2st", "0"), ("FLAGS_pir_apply_inplace_pass", "0")]
    if stage == "compiler" or not result.findings:
        return []
    finding = result.findings[0]
    forward = ";".join(dict.fromkeys(name.removesuffix("_grad") for name in finding.ops))
    flags = [("FLAGS_prim_forward_blacklist", forward)]
    if finding.phase == "backward":
        flags.append(("FLAGS_prim_backward_blacklist", ";".join(dict.fromkeys(finding.ops))))
    return flags
