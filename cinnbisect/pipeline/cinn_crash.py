"""Find the group on which CINN failed. It compiles groups on many threads, and names none in its error."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from cinnbisect.analysis.verdict import has_crashed
from cinnbisect.formats import run_files
from cinnbisect.model.run import RunInfo
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.runner.launch import Launch, record
from cinnbisect.runner.options import NO_WATCH

_DIRECTORY = "again"
_DUMPS_FAULT = (
    "it fails only with the dump and the accuracy check that cinnbisect asks CINN for. "
    "Set `skip_dump: true` in a profile that extends this one"
)


def explain_cinn_crash(run: Path, describe: Callable[[], Launch], out: OutDir) -> bool:
    """If CINN failed in a run, launch the script again, and write into that run what this shows.

    Return whether the failure comes from asking CINN to describe its kernels, which takes part in compiling.
    """
    stored = run_files.read(run / "launch.json", run, run_files.LaunchFile)
    info = stored.info
    if not (has_crashed(info) and info.failed_in_cinn) or info.ending == "timeout":  # too slow to repeat
        return False

    def again(skip_dump: bool, logs_groups: bool = False) -> RunInfo:
        launch = describe()
        launch.directory, launch.budget, launch.logs_groups = out.renew(_DIRECTORY), 0, logs_groups
        launch.profile = launch.profile.replace(skip_dump=skip_dump)
        launch.progress("compiling again, to see where CINN fails")
        if info.late_step is None:
            launch.watch_limit = NO_WATCH
        try:
            return record(launch).info
        finally:
            out.remove(launch.directory)

    logged, dumped = again(skip_dump=True, logs_groups=True), not info.settings.get("skip_dump")
    if logged.failed_in_cinn:
        info.failed_group, info.failed_group_sources = logged.failed_group, logged.failed_group_sources
    elif dumped and not again(skip_dump=True).failed_in_cinn and again(skip_dump=False).failed_in_cinn:
        info.excuse = _DUMPS_FAULT
    else:
        info.notices.append("CINN did not fail again when it compiled one group at a time, so none is named")
    run_files.write(run / "launch.json", stored)
    return bool(info.excuse)
