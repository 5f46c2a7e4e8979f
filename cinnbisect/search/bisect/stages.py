"""The stages between eager mode and a profile, recorded from the bottom until one changes the result."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from cinnbisect.analysis.verdict import (
    inconclusive,
    why_unusable,
)
from cinnbisect.formats.run_dir import open_run
from cinnbisect.model.errors import InputError
from cinnbisect.model.result import Result, Tolerance
from cinnbisect.model.run import RunInfo
from cinnbisect.pipeline.cinn_crash import explain_cinn_crash
from cinnbisect.pipeline.diff import compare_directories
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.runner.env import Env, recordings_share
from cinnbisect.runner.launch import Launch, record
from cinnbisect.runner.options import WatchLimit
from cinnbisect.runner.profiles import Profile
from cinnbisect.runner.script import find_python
from cinnbisect.search.worker import switches_a_stage

Stage = Literal["static", "prim", "compiler"]
EAGER, STATIC, PRIM, REWRITES, COMPILED = range(5)
_NAMES = ("eager", "static", "prim", "cinn-unfused")
_TAKEN = (*_NAMES, "base", "trial", "again", "model", "repro")  # by other entries of OUT
_UNFUSED = "FLAGS_enable_fusion_fallback"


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
    # Only a run that knows that it follows an eager one records whole functions.
    after_eager = [False, *(rung.eager for rung in found)]
    return [rung.replace(base="eager" if after else None) for rung, after in zip(found, after_eager)]


@dataclass
class Step:
    """One rung, compared with one below it."""

    reference: Profile
    profile: Profile
    result: Result

    @property
    def fails(self) -> bool:
        return self.result.verdict in ("mismatch", "crash")


@dataclass
class Ladder:
    env: Env
    out: OutDir
    tolerance: Tolerance
    eager: bool = True  # a saved model has no eager form
    steps: list[Step] = field(default_factory=list)
    _seen_python: str | None = None
    _recorded: dict[str, RunInfo] = field(default_factory=dict)

    @property
    def rungs(self) -> list[Profile]:
        return rungs(self.env.profile, self.env.given_base, self.eager)

    @property
    def python(self) -> str:
        return self._seen_python or find_python(self.env.python)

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

    def climb(self) -> Step:
        """Return the first step that fails, or else the one that decides the verdict."""
        reference, *above = self.rungs
        for rung in above:
            self.steps.append(Step(reference, rung, self._compare(reference, rung)))
            if self.steps[-1].fails or (not reference.eager and why_unusable(self._record(reference))):
                return self.steps[-1]
            # Replay judges a compiled run best against ops that were not compiled.
            reference = rung if rung.compiler == "none" else reference
        unclear = (s for s in self.steps if s.result.verdict == "inconclusive" and not s.reference.eager)
        return next(unclear, self.steps[-1])

    def _compare(self, reference: Profile, rung: Profile) -> Result:
        base = self._record(reference)
        if reason := why_unusable(base):
            return inconclusive(
                base, RunInfo(rung.name, compiler=rung.describe(), ending="incomplete"), reason
            )
        self._record(rung, reference)
        self.env.progress(f"comparing {rung.name} with {reference.name}")
        result = self._diff(reference, rung.name)
        self.env.progress(f"{rung.name} against {reference.name}: {result.verdict}\n")
        return result

    def attempt(self, reference: Profile, profile: Profile) -> Result:
        """Run the script under a profile, and compare it with a rung. The recording is not kept."""
        launch = self._launch(profile.replace(name="trial"), "trial", reference)
        launch.progress = lambda _: None
        # A trial need go no further than the step at which the fault was seen.
        late = [step.result.symptom.step - launch.steps[-1][1] for step in self.steps if step.result.symptom]
        launch.watch_limit = WatchLimit(steps=max([0, *late]))
        try:
            record(launch)
            return self._diff(reference, "trial")
        finally:
            self.out.remove(launch.directory)

    def _diff(self, reference: Profile, name: str) -> Result:
        return compare_directories(
            self.out.path / reference.name, self.out.path / name, self.tolerance, self.python
        )

    def _record(self, rung: Profile, reference: Profile | None = None) -> RunInfo:
        if rung.name not in self._recorded:
            if (earlier := self._earlier(rung)) is not None:
                self._recorded[rung.name] = earlier
            else:
                recording = record(self._launch(rung, rung.name, reference))
                self._note(rung.name, recording.info, recording.python)
                again = functools.partial(self._launch, rung, "again", reference)
                explain_cinn_crash(self.out.path / rung.name, again, self.out)
        return self._recorded[rung.name]

    def _note(self, name: str, info: RunInfo, python: str | None) -> None:
        info.path = str((self.out.path / name).absolute())
        self._recorded[name], self._seen_python = info, python or self._seen_python

    def _earlier(self, rung: Profile) -> RunInfo | None:
        """Return what an interrupted search recorded. An interpreter that a file names is never trusted."""
        with contextlib.suppress(InputError):
            info = open_run(self.out.path / rung.name).info
            if info.ending != "incomplete" and not info.excuse and info.python in ("", self.python):
                return info
        return None

    def _launch(self, profile: Profile, name: str, reference: Profile | None) -> Launch:
        launch = self.env.launch(profile, self.out.renew(name), reference)
        launch.budget = recordings_share(self.env.total_budget()) / (len(self.rungs) + 1)
        if reference is not None:
            launch.sibling = Path(self._recorded[reference.name].path)
            launch.base_wait = self._recorded[reference.name].longest_wait
            launch.timeout = self.env.time_limit(self._recorded[reference.name].seconds, launch)
        return launch
