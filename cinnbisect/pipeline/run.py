"""The main job: record a script twice, and diff the recordings."""

from __future__ import annotations

from cinnbisect.analysis.cure import note_cure
from cinnbisect.analysis.verdict import (
    Assessment,
    conclude,
    has_crashed,
    not_compared,
    why_unusable,
)
from cinnbisect.formats.run_dir import StoredRun, open_run
from cinnbisect.model.comparison import Tolerance
from cinnbisect.model.result import Result
from cinnbisect.model.run import RunInfo
from cinnbisect.pipeline.cinn_crash import explain_cinn_crash
from cinnbisect.pipeline.crash_site import locate_crash
from cinnbisect.pipeline.diff import assess_runs
from cinnbisect.pipeline.follow import record_symptom, settle_late_failure, try_cure
from cinnbisect.pipeline.lower_base import base_notices, record_base
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.pipeline.refetch import refetch
from cinnbisect.runner.env import Env


def record_and_diff(env: Env, out: OutDir, tolerance: Tolerance) -> Result:
    return conclude(record_and_assess(env, out, tolerance))


def record_and_assess(env: Env, out: OutDir, tolerance: Tolerance) -> Assessment:
    """The runs take turns, so they never share a GPU; nor does the replay."""
    base = record_base(env, out)
    base.info.path = str(env.base_path.absolute())
    if not base.recorded or base.info.ending not in ("finished", "stopped"):
        compiler = env.profile.describe() if base.info.paddle else ""
        unrun = RunInfo(env.profile.name, compiler=compiler, ending="incomplete")
        result = not_compared(base.info, unrun, why_unusable(base.info) or base.info.detail)
    else:
        out.own(env.other_path.name)
        other = env.run_other().info
        if other.late_step is not None:
            settle_late_failure(env, out, other.late_step)
        elif has_crashed(other) and base.info.ended_early:
            # The script itself may fail there. If it does not, `reduce` will need the base's tensors.
            env.judges_in_memory = False
            out.renew(env.base_path.name)
            env.run_base()
        if explain_cinn_crash(env.other_path, env.other_launch, out):
            env.profile, env.remark = (
                env.profile.replace(skip_dump=True),
                "without its dump, on which CINN fails",
            )
            out.renew(env.other_path.name)
            env.run_other()
        locate_crash(env.other_path, env.other_launch(), out)
        result = _assess_and_follow(env, out, tolerance, base.python)
    result.remark = env.remark
    result.notices[:0] = base_notices(env, result.other)
    return result


def _assess_and_follow(env: Env, out: OutDir, tolerance: Tolerance, python: str | None) -> Assessment:
    """Compare the runs, and launch the script again for whatever the answer still lacks."""

    def assess() -> tuple[Assessment, StoredRun]:
        env.progress("comparing")
        other = open_run(env.other_path)
        return assess_runs(open_run(env.base_path), other, tolerance, python), other

    result, other = assess()
    if has_crashed(other.info):
        return result
    symptom = result.symptom
    if (
        symptom is not None
        and symptom.call is None
        and not result.findings
        and record_symptom(env, out, symptom)
    ):
        result, other = assess()
    if refetch(env, out, result, other):
        result, other = assess()
    trials = try_cure(env, out, result, other)
    if trials is None or result.symptom is None or result.symptom.call is None:
        return result
    note_cure(result.findings, result.groups, result.symptom.call, trials)
    # Unless the trials only bear out what was found, they change who is blamed.
    settled = all(finding.confirmed for finding in result.findings) and any(f.cured for f in result.findings)
    suspects = {kernel for kernels in (result.cure.suspects if result.cure else ()) for kernel in kernels}
    return result if settled and suspects == set(trials.minimal or ()) else assess()[0]
