"""``Env`` launches one script under two profiles."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.formats.run_files import MARKER
from cinnbisect.model.run import RunInfo
from cinnbisect.runner.launch import CinnUnavailable, Launch, Progress, Recording, record
from cinnbisect.runner.named_layer import check_class_name
from cinnbisect.runner.options import DEFAULT_STEPS, NO_WATCH, Steps, WatchLimit
from cinnbisect.runner.profiles import Profile, load_profile
from cinnbisect.runner.script import command_for, find_python

T = TypeVar("T")

MAX_DEFAULT_BUDGET = 10 * 10**9
# Without --budget, `run` keeps a program whole only if each recording of it takes less than this.
WHOLE_BYTES = 250 * 10**6
# Graphs, logs and reports take some megabytes each, and a few suspects' tensors some hundreds.
_RESERVED_SHARE, _MAX_RESERVED_BYTES = 0.2, 500e6
_SPARE_SHARE = 0.05  # of the budget, which even the suspects leave for the reports
# The compiled run may take ten times as long as the base, and ten minutes more to compile.
SLOWDOWN, COMPILE_SECONDS = 10, 600


def default_budget(directory: Path) -> int:
    return min(MAX_DEFAULT_BUDGET, shutil.disk_usage(directory).free // 2)


def recordings_share(budget: int) -> float:
    """Return what the recordings may use together. The rest is for graphs, logs and the suspects' tensors."""
    return budget - min(_RESERVED_SHARE * budget, _MAX_RESERVED_BYTES)


def watch_reference(profile: Profile, base: Profile) -> str:
    """Say what each call is checked against: the program as the base runs it, if the agent can build that."""
    if base.kind.compiles:
        return ""
    if (profile.prim or profile.cinn_backend) and not (base.prim or base.cinn_backend):
        return "undecomposed"
    return "uncompiled" if profile.kind.compiles else ""


class Env:
    def __init__(
        self,
        script: Path,
        out: Path,
        args: Sequence[str] = (),
        *,
        profile: Profile | None = None,
        base: Profile | None = None,
        steps: Steps = DEFAULT_STEPS,
        watch: WatchLimit = NO_WATCH,
        tolerance: Tolerance | None = None,
        to_static: str = "",
        python: str | None = None,
        base_python: str | None = None,
        bounded: bool = True,
        timeout: float | None = None,
        budget: int | None = None,
        base_env: Mapping[str, str] | None = None,
        other_env: Mapping[str, str] | None = None,
        progress: Progress = lambda _: None,
    ) -> None:
        """Without a ``profile``, the first launch tries ``cinn`` and falls back to ``onednn``."""
        self.script, self.args, self.python, self.out = script, list(args), python, out
        self.command = command_for(script, args, python)
        self.steps, self.timeout, self.budget, self.progress = steps, timeout, budget, progress
        self.watch, self.tolerance = watch, tolerance or Tolerance()
        self.base_python, self.bounded = base_python, bounded  # the user has said how far to go
        self.every_stage = (
            profile is None and base is None and base_python is None
        )  # compare with eager mode too
        self.watches = True  # false for a saved model, whose results are checked in the Predictor
        self.judges_in_memory = False  # a large model, of which the base run then keeps next to nothing
        self._given_budget = budget
        self.focus: list[tuple[int, int]] = []  # more calls to record, by step and turn
        self.profile = profile or load_profile("cinn")
        self.to_static = to_static and check_class_name(to_static)
        self.remark = ""  # why the profiles were chosen, where the user did not choose them
        # The default base, if a lower one has taken its place, and the lowest stage that fails as it does.
        self.failed_base: tuple[RunInfo, str] | None = None
        self.given_base = base
        self.other_name: str | None = None  # for a directory that must be known before the profile is
        self.given_profile, self._open_choice = profile, profile is None
        self._base_env, self._other_env = dict(base_env or {}), dict(other_env or {})
        self.base_recording: Recording | None = None

    @property
    def base_profile(self) -> Profile:
        return self.given_base or self.profile.default_base()

    @property
    def base_path(self) -> Path:
        return self.out / "base"

    @property
    def other_path(self) -> Path:
        return self.out / (
            self.other_name or ("compiled" if self.profile.name == "base" else self.profile.name)
        )

    def total_budget(self) -> int:
        self.budget = self.budget or default_budget(self.out)
        return self.budget

    def launch(self, profile: Profile, directory: Path, base: Profile | None = None) -> Launch:
        """Describe a launch of this script under any profile. With its ``base``, the calls are watched."""
        self.out.mkdir(parents=True, exist_ok=True)
        python = self.base_python if base is None and self.base_python else self.python
        budget, watches = recordings_share(self.total_budget()) / 2, base is not None and self.watches
        whole_bytes = budget if self._given_budget else min(budget, WHOLE_BYTES)
        launch = Launch(
            self.command if python == self.python else command_for(self.script, self.args, python),
            profile,
            directory,
            self.steps,
            self.timeout,
            users_timeout=self.timeout is not None,
            budget=budget,
            whole_budget=self.total_budget() * (1 - _SPARE_SHARE),
            whole_bytes=whole_bytes if self._may_judge_in_memory() else math.inf,
            watch=watch_reference(profile, base) if watches and base is not None else "",
            watch_limit=self.watch,
            tolerance=self.tolerance,
            eager_watch=watches and base is not None and (base.eager or self.every_stage),
            bounded=self.bounded,
            every_stage=self.every_stage,
            under_test=base is not None,
            out=self.out,
            to_static=self.to_static,
            path_first=os.path.dirname(find_python(python)) if python else None,
            progress=self.progress,
        )
        if self.base_recording is None or directory == self.base_path:
            return launch
        first = self.base_recording.info  # one that ended early says nothing of how long a step takes
        limit = self.time_limit(math.inf if first.ended_early else first.seconds)
        return launch.replace(sibling=self.base_path, base_wait=first.longest_wait, timeout=limit)

    def _may_judge_in_memory(self) -> bool:
        """The uncompiled program in the compiled run must be all that the base run is."""
        plain_base = self.given_base is None and self.profile.base is None
        alike = plain_base and not (self._base_env or self._other_env or self.base_python)
        return (
            self.judges_in_memory
            and alike
            and watch_reference(self.profile, self.base_profile) == "uncompiled"
        )

    def time_limit(self, base_seconds: float) -> float | None:
        """Return the user's limit for a whole launch, or else one for each of its steps."""
        limit = SLOWDOWN * base_seconds + COMPILE_SECONDS
        return self.timeout or (round(limit) if math.isfinite(limit) else None)

    def other_launch(self) -> Launch:
        base = self.given_base.reference if self.given_base else self.profile.base
        return self.launch(
            self.profile.replace(env=self.profile.env | self._other_env, base=base),
            self.other_path,
            self.base_profile,
        )

    def base_launch(self) -> Launch:
        profile = self.base_profile.replace(env=self.base_profile.env | self._base_env, base=None)
        return self.launch(profile, self.base_path)

    def run_base(self) -> Recording:
        self.base_recording = self.record(self.base_launch)
        return self.base_recording

    def run_other(self) -> Recording:
        return self.record(self.other_launch)

    def record(self, describe: Callable[[], Launch]) -> Recording:
        recording = self.attempt(describe, record)
        if self._open_choice and recording.launch.profile.cinn_backend and recording.info.paddle:
            self._open_choice, self.remark = False, "chosen because this Paddle can run CINN"
        return recording

    def attempt(self, describe: Callable[[], Launch], make: Callable[[Launch], T]) -> T:
        """Make a launch, under another profile if need be. Only the script's Paddle knows if CINN can run."""
        launch = describe()
        try:
            return make(launch)
        except CinnUnavailable as refusal:
            _discard(launch)
            self.fall_back(refusal)
            return make(describe())

    def fall_back(self, refusal: CinnUnavailable) -> None:
        """Switch to another profile, unless the user asked for CINN."""
        if not self._open_choice:
            raise refusal
        self.profile, self.remark = load_profile(refusal.fallback), "chosen because CINN cannot run here"
        self.progress(f"using the {refusal.fallback} profile: {refusal.reason}\n")


def _discard(launch: Launch) -> None:
    """Remove what a launch wrote before it was refused. Other machines may share the directory."""
    for stem, suffix in (("launch", ".json"), ("log", ".txt")):
        launch.file(stem, suffix).unlink(missing_ok=True)
    if not launch.node and [path.name for path in launch.directory.iterdir()] == [MARKER]:
        (launch.directory / MARKER).unlink()
