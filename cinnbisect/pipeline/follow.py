"""Launch the script again where the first two recordings show that something is wrong, but not what."""

from __future__ import annotations

import math
import shutil

from cinnbisect.agent.common.settings import CURE_FILE
from cinnbisect.analysis.verdict import Assessment
from cinnbisect.formats import run_files
from cinnbisect.formats.run_dir import StoredRun, open_run
from cinnbisect.model.watch import CureTrials, Symptom
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.runner.env import Env
from cinnbisect.runner.launch import record
from cinnbisect.runner.options import NO_WATCH, with_step


def settle_late_failure(env: Env, out: OutDir, step: int) -> None:
    """The compiled run failed where the base run may never have got to. Take the base up to ``step`` too."""
    env.progress(f"the compiled run failed; running the base up to step {step}\n")
    launch = env.launch(env.base_launch().profile, out.own(f"{env.base_path.name}.late"))
    launch.steps, launch.budget, launch.timeout = ((step, step),), 0, env.time_limit_to_repeat()
    launch.whole_bytes = math.inf  # or a large model's base run would again stop at its first call
    base = record(launch).info
    out.remove(launch.directory)
    path = env.other_path / "launch.json"
    stored = run_files.read(path, env.other_path, run_files.LaunchFile)
    info = stored.info
    if base.ending in ("finished", "stopped"):
        info.excuse = ""
    elif base.detail == info.detail and info.late_step is not None:
        info.notices.append(f"the script fails without the compiler too: {info.detail}")
        info.ending, info.detail, info.excuse, info.log_tail, info.late_step = "stopped", "", "", "", None
    else:
        info.excuse = f"the base run fails too: {base.detail}"
    run_files.write(path, stored)


def record_symptom(env: Env, out: OutDir, symptom: Symptom) -> bool:
    """Record the call of a symptom that did not repeat when the agent ran that call again.

    Some faults depend on what ran before, so here the script itself makes the call, with taps. The base
    run is not needed: replay takes its place. Return whether the new recording shows a symptom.
    """
    env.progress(f"recording step {symptom.step}, in which a result is wrong\n")
    launch = env.other_launch()
    launch.directory, launch.watch_limit = out.own(f"{env.other_path.name}.symptom"), NO_WATCH
    launch.steps, launch.focus = with_step(env.steps, symptom.step), [(symptom.step, symptom.turn)]
    launch.timeout = env.time_limit_to_repeat()
    record(launch)
    if not any(found.call is not None for found in open_run(launch.directory).symptoms):
        out.remove(launch.directory)
        return False
    out.remove(env.other_path)
    launch.directory.rename(env.other_path)
    env.steps, env.focus, env.watch = launch.steps, list(launch.focus), NO_WATCH
    return True


def try_cure(env: Env, out: OutDir, seen: Assessment, run: StoredRun) -> CureTrials | None:
    """Run the script up to the failing call, have the agent replace kernels there, and keep its trials."""
    if seen.cure is None or seen.symptom is None or seen.symptom.call is None:
        return None
    env.progress("running the failing call again, with kernels replaced by their ops\n")
    launch = env.other_launch()
    launch.directory, launch.watch_limit = out.own(f"{env.other_path.name}.cure"), NO_WATCH
    launch.steps, launch.cure = ((seen.symptom.step, seen.symptom.step),), seen.cure
    launch.timeout = env.time_limit_to_repeat()
    try:
        record(launch)
        found = next(launch.directory.glob(f"processes/*/{CURE_FILE}"), None)
        if found is None:
            seen.notices.append("no cure was tried: the symptom did not show again in a second launch")
            return None
        process = run.call_names[seen.symptom.call].partition("/")[0]
        shutil.copy(found, env.other_path / "processes" / process)
        return run_files.read(found, launch.directory, CureTrials)
    finally:
        out.remove(launch.directory)
