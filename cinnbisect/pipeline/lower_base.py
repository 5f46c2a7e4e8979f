"""Record the base run, or a lower one where the default base cannot run.

Some scripts need a later stage in order to run at all: a second derivative may exist only once its op is
decomposed. Plain ``to_static`` then fails, while both eager mode and the profile under test work.
"""

from __future__ import annotations

from cinnbisect.agent.common.predictor_config import PREDICTORS
from cinnbisect.model.run import RunInfo
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.runner.env import Env
from cinnbisect.runner.launch import Recording
from cinnbisect.runner.profiles import Profile, load_profile

FAILED_BASE = "failed-base"  # the directory that keeps the default base's log


def _bases_below(base: Profile) -> list[Profile]:
    names = ["static"] * (base.prim or base.cinn_backend or base.kind.compiles) + ["eager"]
    return [] if base.eager else [load_profile(name).replace(env=base.env) for name in names]


def record_base(env: Env, out: OutDir) -> Recording:
    """If a lower base takes the default's place, it becomes ``env.given_base``."""
    out.own(env.base_path.name)
    first = env.run_base()
    # A failure with an excuse came before any compiled code, or from the machine, so a lower base has it too.
    if env.given_base or first.info.ending != "failed" or first.info.excuse or env.base_profile.eager:
        return first
    if not first.recorded and (env.base_path / PREDICTORS).exists():  # no base changes what a Predictor does
        return first
    default, kept = env.base_profile, out.own(FAILED_BASE)
    env.base_path.rename(kept)
    for lower in _bases_below(default):
        env.progress(f"the base run failed, so {lower.name} is tried as the base\n")
        env.given_base = lower
        recording = env.run_base()
        if recording.recorded and recording.info.ending in ("finished", "stopped"):
            env.remark = "; ".join(filter(None, [env.remark, "the default base cannot run"]))
            first.info.path, env.failed_base = str(kept), first.info
            return recording
        out.remove(env.base_path)
    kept.rename(env.base_path)
    env.given_base, env.base_recording = None, first
    return first


def base_notices(env: Env, other: RunInfo) -> list[str]:
    """Say why the base is not the default one."""
    failed = env.failed_base
    if failed is None:
        return []
    what = f"{env.profile.name} with the compiler off" if failed.profile == "base" else failed.profile
    start = f"the base is {env.base_profile.name}, because the default base, {what}, fails"
    if failed.error and failed.error == other.error:
        return [f"{start} with the same error. So what {env.profile.name} adds to it is not the cause"]
    return [f"{start}: {failed.detail}. Its log is in {failed.path}"]
