"""Find the group on which CINN failed. It compiles groups on many threads, and names none in its error."""

from __future__ import annotations

from cinnbisect.analysis.verdict import has_crashed
from cinnbisect.formats import run_files
from cinnbisect.model.run import RunInfo
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.runner.launch import Launch, record
from cinnbisect.runner.options import NO_WATCH
from cinnbisect.runner.profiles import Profile

# CINN's accuracy check throws on an op that it cannot turn back into Paddle's. The dump has the bodies.
_WITHOUT_CHECK = {"FLAGS_enable_cinn_accuracy_check": "0"}


def explain_cinn_crash(launch: Launch, out: OutDir) -> Profile | None:
    """If CINN failed in a launch, repeat that, and write the group that it failed on into the run.

    Asking CINN to describe its kernels takes part in compiling. If only that fails, return a profile that
    asks for less.
    """
    stored = run_files.read(launch.directory / "launch.json", launch.directory, run_files.LaunchFile)
    info, profile = stored.info, launch.profile
    if not (has_crashed(info) and info.failed_in_cinn) or info.ending == "timeout":  # too slow to repeat
        return None

    def again(profile: Profile, logs_groups: bool = False) -> RunInfo:
        launch.progress("compiling again, to see where CINN fails")
        limit = NO_WATCH if info.late_step is None else launch.watch_limit
        changes = {"directory": out.renew("again"), "budget": 0, "logs_groups": logs_groups}
        try:
            return record(launch.replace(profile=profile, watch_limit=limit, **changes)).info
        finally:
            out.remove(out.path / "again")

    silent, unchecked = profile.replace(skip_dump=True), profile.with_env(_WITHOUT_CHECK)
    if (logged := again(silent, logs_groups=True)).failed_in_cinn:
        info.failed_group, info.failed_group_sources = logged.failed_group, logged.failed_group_sources
    elif not profile.skip_dump and again(profile).failed_in_cinn:  # so the first failure was no accident
        return silent if again(unchecked).failed_in_cinn else unchecked
    else:
        info.notices.append("CINN did not fail again when it compiled one group at a time, so none is named")
    run_files.write(launch.directory / "launch.json", stored)
    return None
