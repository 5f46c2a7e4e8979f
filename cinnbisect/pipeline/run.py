"""Record a script's base run, and investigate its compiled run. They take turns on the GPU."""

from __future__ import annotations

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.analysis.verdict import Assessment, conclude, not_compared, why_unusable
from cinnbisect.model.result import Result
from cinnbisect.model.run import RunInfo
from cinnbisect.pipeline.investigate import investigate
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.pipeline.stages import name_stage, record_base
from cinnbisect.runner.env import Env


def record_and_diff(env: Env, out: OutDir, tolerance: Tolerance) -> Result:
    return conclude(record_and_assess(env, out, tolerance))


def record_and_assess(env: Env, out: OutDir, tolerance: Tolerance) -> Assessment:
    base = record_base(env, out)
    base.info.path = str(env.base_path.absolute())
    if not base.recorded or base.info.ending not in ("finished", "stopped"):
        compiler = env.profile.describe() if base.info.paddle else ""
        unrun = RunInfo(env.profile.name, compiler=compiler, ending="incomplete")
        seen = not_compared(base.info, unrun, why_unusable(base.info) or base.info.detail)
    else:
        out.own(env.other_path.name)
        seen = env.attempt(
            lambda: env.other_launch().replace(tolerance=tolerance),
            lambda launch: investigate(base, launch, out),
        )
        env.profile = env.profile.replace(skip_dump=bool(seen.other.settings.get("skip_dump")))
    return name_stage(env, out, seen)
