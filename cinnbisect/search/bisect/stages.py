"""The stages between eager mode and a profile, recorded from the bottom until one changes the result."""

from __future__ import annotations

import contextlib
import functools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from cinnbisect.analysis.verdict import (
    inconclusive,
    why_unusable,
)
from cinnbisect.formats.run_dir import open_run
from cinnbisect.model.comparison import Tolerance
from cinnbisect.model.errors import InputError
from cinnbisect.model.result import Result
from cinnbisect.model.run import RunInfo
from cinnbisect.pipeline.cinn_crash import explain_cinn_crash
from cinnbisect.pipeline.diff import compare_runs
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.runner.env import Env, recordings_share
from cinnbisect.runner.launch import Launch, record
from cinnbisect.runner.options import WatchLimit
from cinnbisect.runner.profiles import Profile
from cinnbisect.runner.script import find_python
from cinnbisect.search.bisect.same_fault import judge_trial
from cinnbisect.search.worker import switches_a_stage

Stage = Literal["static", "prim", "compiler"]
EAGER, STATIC, PRIM, REWRITES, COMPILED = range(5)
_NAMES = ("eager", "static", "prim", "cinn-unfused")
_TAKEN = (*_NAMES, "base", "trial", "again", "model", "repro")  # names that OUT has other uses for
_UNFUSED = "FLAGS_enable_fusion_fallback"
_PARTS = {
    "bad": "graph rewrites",
    "good": "generated kernels",
    "cannot tell": "",
}  # by the unfused rung's answer


def level_of(profile: Profile) -> int:
    if profile.compiler != "none":
        unfused = profile.compiler == "cinn" and profile.env.get(_UNFUSED, "0").lower() in ("1", "true")
        return REWRITES if unfused else COMPILED
    return EAGER if profile.eager else PRIM if profile.prim or profile.cinn_backend else STATIC


def stage_of(profile: Profile) -> Stage:
    level = level_of(profile)
    return "compiler" if level > PRIM else "prim" if level == PRIM else "static"


def rungs(profile: Profile, base: Profile | None, eager: bool) -> list[Profile]:
    """Return the profiles to climb. Each is named after its directory, and keeps the user's variables."""
    top = level_of(profile)
    if top == EAGER or (top == STATIC and not eager and base is None):
        raise InputError(
            f"nothing lies below the profile {profile.name}. Give one that compiles or decomposes."
        )
    plain = {name: value for name, value in profile.env.items() if not switches_a_stage(name)}
    static = profile.replace(compiler="none", prim=False, cinn_backend=False, env=plain)
    lower = {
        EAGER: static.replace(eager=True) if eager else None,
        STATIC: static,
        PRIM: profile.replace(compiler="none") if profile.prim or profile.cinn_backend else None,
        REWRITES: profile.replace(env=profile.env | {_UNFUSED: "1"}) if profile.compiler == "cinn" else None,
    }
    floor = -1 if base is None else level_of(base)
    found = [rung.replace(name=_NAMES[n]) for n, rung in lower.items() if rung and floor < n < top]
    clashes = profile.name in _TAKEN and profile.name != (*_NAMES, "")[top]
    found.append(profile.replace(name="compiled") if clashes else profile)
    found = found if base is None else [base.replace(name="base"), *found]
    # The rung above `eager` must name that as its base, or it would not record whole functions.
    after_eager = [False, *(rung.eager for rung in found)]
    return [rung.replace(base="eager" if after else None) for rung, after in zip(found, after_eager)]


@dataclass
class RungResult:
    """One rung, compared with one below it."""

    reference: Profile
    profile: Profile
    result: Result

    @property
    def fails(self) -> bool:
        return self.result.verdict in ("mismatch", "crash")

    @property
    def step_of_fault(self) -> int:
        """The training step that a trial must reach, where that may lie beyond the recorded ones."""
        return max(self.result.symptom.step if self.result.symptom else 0, self.result.other.late_step or 0)


@dataclass
class Ladder:
    env: Env
    out: OutDir
    tolerance: Tolerance
    eager: bool = True  # a saved model has no eager form
    steps: list[RungResult] = field(default_factory=list)
    seen_python: str | None = None  # the interpreter that the script was seen to start
    _adopted: RungResult | None = None
    _recorded: dict[str, RunInfo] = field(default_factory=dict)

    @property
    def rungs(self) -> list[Profile]:
        return rungs(self.env.profile, self.env.given_base, self.eager)

    @property
    def python(self) -> str:
        return self.seen_python or find_python(self.env.python)

    def settle_profile(self) -> None:
        """Learn first whether CINN can run, since that decides which rungs there are."""

        def describe() -> Launch:
            rung = next((rung for rung in self.rungs if rung.cinn_backend), self.rungs[0])
            launches.append(self._launch(rung, rung.name, None))
            return launches[-1]

        launches: list[Launch] = []
        first = next((rung for rung in self.rungs if rung.cinn_backend), None)
        if first is not None and self._earlier(first) is None:
            recording = self.env.record(describe)
            self._note(launches[-1].profile.name, recording.info, recording.python)
            for refused in launches[:-1]:
                self.out.remove(refused.directory)

    def adopt(self, result: Result) -> RungResult:
        """Take the two runs of a result as the lowest and the highest rung, so that neither is run again."""
        env = self.env
        env.given_base, env.steps, env.focus = env.base_profile, tuple(result.base.steps), []
        env.profile = env.profile.replace(skip_dump=bool(result.other.settings.get("skip_dump")))
        base, *_, top = self.rungs
        self._recorded |= {base.name: result.base, top.name: result.other}
        self._adopted = RungResult(base, top, result)
        return self._adopted

    def climb(self) -> RungResult:
        """Return the first step that fails, or else the one that decides the verdict."""
        reference, *above = (rung for rung in self.rungs if rung != self._unfused)
        if self._adopted is not None:
            return self._climb_to(self._adopted, above[:-1])
        for rung in above:
            self.steps.append(RungResult(reference, rung, self._compare(reference, rung)))
            if self.steps[-1].fails or (not reference.eager and why_unusable(self._record(reference))):
                return self.steps[-1]
            # Replay judges a compiled run best against ops that were not compiled.
            reference = rung if rung.compiler == "none" else reference
        unclear = (s for s in self.steps if s.result.verdict == "inconclusive" and not s.reference.eager)
        return next(unclear, self.steps[-1])

    def _climb_to(self, known: RungResult, between: list[Profile]) -> RungResult:
        """A lower rung takes the blame only for the very fault that is known."""
        for rung in between:
            self.steps.append(RungResult(known.reference, rung, self._compare(known.reference, rung)))
            if judge_trial(known.result, self.steps[-1].result).answer == "bad":
                return self.steps[-1]
        self.steps.append(known)
        return known

    @property
    def _unfused(self) -> Profile | None:
        return next((rung for rung in self.rungs[1:-1] if level_of(rung) == REWRITES), None)

    def part_of_cinn(self, step: RungResult) -> str:
        """Say whether a fault of CINN stays when its kernels are unfolded into ordinary ops again.

        The unfolding has faults of its own, which no user meets. So that rung is run only once CINN
        itself has failed, and counts only if it shows the same fault.
        """
        rung = self._unfused
        if rung is None:
            return _PARTS["bad" if level_of(step.profile) == REWRITES else "good"]
        self.steps.insert(-1, RungResult(step.reference, rung, self._compare(step.reference, rung, step)))
        return _PARTS[judge_trial(step.result, self.steps[-2].result).answer]

    def _compare(self, reference: Profile, rung: Profile, sought: RungResult | None = None) -> Result:
        base = self._record(reference)
        if reason := why_unusable(base):
            return inconclusive(
                base, RunInfo(rung.name, compiler=rung.describe(), ending="incomplete"), reason
            )
        sought = sought or self._adopted
        self._record(rung, reference, sought)
        self.env.progress(f"comparing {rung.name} with {reference.name}")
        result = self._diff(reference, rung.name, sought)
        self.env.progress(f"{rung.name} against {reference.name}: {result.verdict}\n")
        return result

    def attempt(self, sought: RungResult, profile: Profile) -> Result:
        """Run the script under a profile, as far as a step's fault. The recording is not kept."""
        launch = self._launch(profile.replace(name="trial"), "trial", sought.reference, sought)
        launch.progress = lambda _: None
        try:
            record(launch)
            return self._diff(sought.reference, "trial", sought)
        finally:
            self.out.remove(launch.directory)

    def _diff(self, reference: Profile, name: str, sought: RungResult | None) -> Result:
        base, other = open_run(Path(self._recorded[reference.name].path)), open_run(self.out.path / name)
        late, known = other.info.late_step, sought.result.other.late_step if sought else None
        if late is not None and known is not None and late <= known:
            other.info.excuse = ""  # the base has been seen to get that far
        return compare_runs(base, other, self.tolerance, self.python)

    def _record(
        self, rung: Profile, reference: Profile | None = None, sought: RungResult | None = None
    ) -> RunInfo:
        if rung.name not in self._recorded:
            if (earlier := self._earlier(rung)) is not None:
                self._recorded[rung.name] = earlier
            else:
                recording = record(self._launch(rung, rung.name, reference, sought))
                self._note(rung.name, recording.info, recording.python)
                if sought is None:
                    again = functools.partial(self._launch, rung, "again", reference)
                    explain_cinn_crash(self.out.path / rung.name, again, self.out)
        return self._recorded[rung.name]

    def _note(self, name: str, info: RunInfo, python: str | None) -> None:
        info.path = str((self.out.path / name).absolute())
        self._recorded[name], self.seen_python = info, python or self.seen_python

    def _earlier(self, rung: Profile) -> RunInfo | None:
        """Return what an interrupted search recorded. An interpreter that a file names is never trusted."""
        with contextlib.suppress(InputError):
            info = open_run(self.out.path / rung.name).info
            if info.ending != "incomplete" and not info.excuse and info.python in ("", self.python):
                return info
        return None

    def _launch(
        self, profile: Profile, name: str, reference: Profile | None, sought: RungResult | None = None
    ) -> Launch:
        launch = self.env.launch(profile, self.out.renew(name), reference)
        launch.budget = recordings_share(self.env.total_budget()) / (len(self.rungs) + 1)
        if reference is not None:
            launch.sibling = Path(self._recorded[reference.name].path)
            launch.base_wait = self._recorded[reference.name].longest_wait
            base = self._recorded[reference.name]
            launch.timeout = self.env.time_limit(math.inf if base.ended_early else base.seconds, launch)
            if base.ended_early and launch.watch:  # it holds no tensors, so trials are judged in memory too
                launch.whole_bytes = 0
        if sought is not None:  # go no further than the step at which its fault was seen
            further = max(sought.step_of_fault - launch.steps[-1][1], 0)
            launch.watch_limit = WatchLimit(steps=further)
            launch.timeout = (
                self.env.time_limit(sought.result.other.seconds, launch) if further else launch.timeout
            )
        return launch
