"""The stages from eager mode to compiled code: ``to_static``, decomposition, and the compiler.

The launch under test is checked against eager mode as it runs, which covers the two lower stages at once.
Only if that shows a symptom is the script launched again, stage by stage, to name the stage and the line.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from cinnbisect.agent.common.eager_format import FUNCTION_KEY, IN_ORDER_FLAG
from cinnbisect.agent.common.labels import EXECUTOR_PROGRAM
from cinnbisect.agent.common.predictor_config import PREDICTORS
from cinnbisect.agent.common.watch import Symptom
from cinnbisect.analysis.verdict import Assessment, has_crashed
from cinnbisect.model.run import RunInfo
from cinnbisect.pipeline.fetch import disk_used
from cinnbisect.pipeline.investigate import investigate
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.runner.env import Env, recordings_share
from cinnbisect.runner.launch import Launch, Recording, record
from cinnbisect.runner.options import NO_WATCH, with_step
from cinnbisect.runner.profiles import Profile, load_profile, stage_of, stages_between

SLIGHT = 1e-2  # an error that the rounding of several stages together may reach
FAILED_BASE = "failed-base"  # the directory that keeps the default base's log


def _from_the_bottom(profile: Profile) -> list[Profile]:
    """Return eager mode, and then the profile with one stage more each time, up to the whole of it."""
    eager = load_profile("eager")
    between = [lower.replace(reference=lower.name, base=None) for lower in stages_between(eager, profile)]
    lowest = [*between, profile][max(len(between) - 1, 0)]
    return [eager.replace(env=lowest.env), *reversed(between), *([] if profile.eager else [profile])]


def _stages(profile: Profile) -> list[str]:
    return [stage_of(lower) for lower in _from_the_bottom(profile)[1:]]


def record_base(env: Env, out: OutDir) -> Recording:
    """Record the base run. If the default base cannot run, a lower one becomes ``env.given_base``.

    Some scripts need a later stage in order to run at all: a second derivative may exist only once its op is
    decomposed. Plain ``to_static`` then fails, while both eager mode and the profile under test work.
    """
    out.own(env.base_path.name)
    first = env.run_base()
    # A failure with an excuse came before any compiled code, or from the machine, so a lower base has it too.
    if env.given_base or first.info.ending != "failed" or first.info.excuse or env.base_profile.eager:
        return first
    if not first.recorded and (env.base_path / PREDICTORS).exists():  # no base changes what a Predictor does
        return first
    default, kept = env.base_profile, out.own(FAILED_BASE)
    env.base_path.rename(kept)
    lowest = default  # of the profiles that fail in the same way
    for lower in reversed(_from_the_bottom(default)[:-1]):
        env.progress(f"the base run failed, so {lower.name} is tried as the base\n")
        env.given_base = lower
        recording = env.run_base()
        if recording.recorded and recording.info.ending in ("finished", "stopped"):
            env.remark = "; ".join(filter(None, [env.remark, "the default base cannot run"]))
            first.info.path, env.failed_base = str(kept), (first.info, stage_of(lowest))
            return recording
        lowest = lower if recording.info.error == first.info.error else lowest
        out.remove(env.base_path)
    kept.rename(env.base_path)
    env.given_base, env.base_recording = None, first
    return first


def _base_notices(env: Env, other: RunInfo) -> list[str]:
    """Say why the base is not the default one."""
    if env.failed_base is None:
        return []
    failed = env.failed_base[0]
    what = f"{env.profile.name} with the compiler off" if failed.profile == "base" else failed.profile
    start = f"the base is {env.base_profile.name}, because the default base, {what}, fails"
    if failed.error and failed.error == other.error:
        return [f"{start} with the same error. So what {env.profile.name} adds to it is not the cause"]
    return [f"{start}: {failed.detail}. Its log is in {failed.path}"]


def name_stage(env: Env, out: OutDir, seen: Assessment) -> Assessment:
    """Say which stages were compared and which is at fault. The answer may come from further launches."""
    notices, remark, every = _base_notices(env, seen.other), seen.remark or env.remark, _stages(env.profile)
    tested = [stage for stage in every if stage not in _stages(env.base_profile)]
    compared = every if seen.eager_watch else tested
    has_executor = any(not seen.eager_watch or group.program == EXECUTOR_PROGRAM for group in seen.groups)
    if _differs_from_eager_mode(seen):
        seen = _Descent(env, out).follow(seen)
    elif _shows_a_fault(seen):
        seen.stage = _stage_at_fault(env, seen, tested)
    elif env.every_stage and has_executor and not seen.obstacles:
        # An Executor's programs have no eager form, but they can be left undecomposed.
        compared = every = every if seen.eager_watch else every[1:]
        seen = _Descent(env, out).check_decomposition(seen) if "prim" in set(every) - set(tested) else seen
    seen.stages, seen.stages_left_out = compared, [stage for stage in every if stage not in compared]
    seen.notices[:0], seen.remark = notices, remark
    return seen


def _differs_from_eager_mode(seen: Assessment) -> bool:
    symptom = seen.symptom
    if symptom is None or not symptom.key.startswith(FUNCTION_KEY):
        return False
    # The base run has got past a crash in the recorded steps, which says enough about its stage.
    return not (symptom.error and has_crashed(seen.other) and seen.other.late_step is None)


def _shows_a_fault(seen: Assessment) -> bool:
    return bool(seen.findings or seen.symptom or (has_crashed(seen.other) and not seen.base.has_failed))


def _stage_at_fault(env: Env, seen: Assessment, tested: list[str]) -> str | None:
    """Return None where the two runs differ by several stages, and nothing tells them apart."""
    symptom = seen.symptom
    if env.failed_base is not None and seen.other.error and seen.other.error == env.failed_base[0].error:
        return env.failed_base[1]
    if symptom is not None and not symptom.key.startswith(FUNCTION_KEY):
        tested = [stage for stage in tested if stage != "static"]  # its reference was a static program
    return tested[0] if len(tested) == 1 else None


class _Descent:
    """Launches the script without the compiler. The runs that showed the symptom stay where they are."""

    def __init__(self, env: Env, out: OutDir) -> None:
        self._env, self._out = env, out
        self._eager, self._static, *higher = _from_the_bottom(env.profile)
        self._prim = next((profile for profile in higher if stage_of(profile) == "prim"), None)

    def follow(self, seen: Assessment) -> Assessment:
        env, symptom = self._env, seen.symptom
        assert symptom is not None
        if env.failed_base is not None and env.base_profile.eager:  # plain to_static cannot run this script
            self._static, self._prim = env.profile, None
        is_recorded = env.base_profile.eager and self._static is env.profile
        is_done = is_recorded and (seen.findings or symptom.error)
        found = seen if is_done else self._find_the_line(symptom, is_recorded)
        if found.symptom is not None:
            answer = self._adopt(found, self._eager, self._static) if found.findings else seen
            answer.stage = "static" if stage_of(self._static) == "static" else None
            return answer
        if self._prim is not None:
            found = self._compare(*self._launches(self._static, self._prim, symptom))
            if _shows_a_fault(found):
                return self._adopt(found, self._static, self._prim)
        if symptom.error and not found.other.has_failed:
            seen.stage = stage_of(env.profile)
        elif symptom.output is not None and symptom.output.error < SLIGHT and not seen.findings:
            seen.symptom = None  # the watch against eager mode ended there, so this is no match either
            seen.rule_out_match(
                f"a result at step {symptom.step} differs slightly from eager mode's, yet each stage alone "
                "is within rounding. Give --profile to check one stage to the end, or a larger --rtol",
                first=True,
            )
        else:
            seen.notices.append("no stage is named: the difference did not show again without the compiler")
        return seen

    def check_decomposition(self, seen: Assessment) -> Assessment:
        assert self._prim is not None
        found = self._compare(*self._launches(self._static, self._prim))
        if _shows_a_fault(found):
            return self._adopt(found, self._static, self._prim)
        seen.obstacles += found.obstacles
        if found.base.has_failed and not seen.base.has_failed:
            seen.rule_out_match(
                f"decomposition was not checked: without it, {found.base.detail}. "
                "Give --profile to leave it out"
            )
        return seen

    def _find_the_line(self, symptom: Symptom, is_recorded: bool) -> Assessment:
        """``is_recorded`` says that the first two launches were eager and static already."""
        base, launch = self._launches(self._eager, self._static, symptom)
        if not (is_recorded and launch.steps == self._env.steps):
            found = self._compare(base, launch)
            if found.findings or found.symptom is None or found.symptom.error:
                return found
        # The runs have drifted apart, or have drawn their random numbers in different orders. So both run
        # under to_static and in order up to the failing step, and only there does one switch to eager mode.
        base, launch = (
            one.replace(
                profile=one.profile.replace(env=one.profile.env | {IN_ORDER_FLAG: "1"}),
                steps=((symptom.step, symptom.step),),
            )
            for one in self._launches(self._eager, self._static, symptom)
        )
        return self._compare(base.replace(eager_from=symptom.step), launch)

    def _launches(
        self, base: Profile, profile: Profile, symptom: Symptom | None = None
    ) -> tuple[Launch, Launch]:
        env, paths = self._env, [self._directory(base), self._directory(profile)]
        room = max(recordings_share(env.total_budget()) - disk_used(self._out.path), 0)
        first = env.launch(base.replace(base=None), paths[0])
        second = env.launch(profile.replace(base=base.reference), paths[1], base)
        shared: dict[str, Any] = {"budget": room / 2, "whole_bytes": math.inf, "every_stage": False}
        if symptom is not None:
            env.progress(
                f"{symptom.program} differs from eager mode; comparing {profile.name} with {base.name}\n"
            )
            shared |= {"steps": with_step(env.steps, symptom.step), "focus": [(symptom.step, symptom.turn)]}
            shared |= {"watch_limit": NO_WATCH, "bounded": True}
        return first.replace(**shared), second.replace(**shared, eager_watch=base.eager, sibling=paths[0])

    def _directory(self, profile: Profile) -> Path:
        is_taken = self._env.other_path.name == profile.name
        return self._out.renew(f"{profile.name}.again" if is_taken else profile.name)

    def _compare(self, base: Launch, launch: Launch) -> Assessment:
        return investigate(record(base), launch, self._out)

    def _adopt(self, found: Assessment, base: Profile, profile: Profile) -> Assessment:
        """The commands that the answer suggests are to repeat this comparison, and not the first."""
        found.stage = stage_of(profile)
        if profile is not self._env.profile:
            self._env.profile, self._env.given_base = profile.replace(base=base.reference), None
        return found
