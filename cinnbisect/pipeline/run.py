"""The main job: record a script twice, and diff the recordings."""

from __future__ import annotations

from cinnbisect.analysis.verdict import (
    Assessment,
    conclude,
    has_crashed,
    not_compared,
    why_unusable,
)
from cinnbisect.formats.run_dir import open_run
from cinnbisect.model.result import Result, Tolerance
from cinnbisect.model.run import RunInfo
from cinnbisect.pipeline.diff import assess_runs
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.pipeline.refetch import refetch
from cinnbisect.runner.env import Env


def record_and_diff(env: Env, out: OutDir, tolerance: Tolerance) -> Result:
    return conclude(record_and_assess(env, out, tolerance))


def record_and_assess(env: Env, out: OutDir, tolerance: Tolerance) -> Assessment:
    """The runs take turns, so they never share a GPU; nor does the replay."""
    out.own(env.base_path.name)
    base = env.run_base()
    base.info.path = str(env.base_path.absolute())
    if not base.recorded or base.info.ending not in ("finished", "stopped"):
        unrun = RunInfo(env.profile.name, compiler=env.profile.describe(), ending="incomplete")
        result = not_compared(base.info, unrun, why_unusable(base.info) or base.info.detail)
    else:
        out.own(env.other_path.name)
        env.run_other()
        env.progress("comparing")
        other = open_run(env.other_path)
        result = assess_runs(open_run(env.base_path), other, tolerance, base.python)
        if not has_crashed(other.info) and refetch(env, out, result, other):
            result = assess_runs(open_run(env.base_path), open_run(env.other_path), tolerance, base.python)
    result.remark = env.remark
    return result
