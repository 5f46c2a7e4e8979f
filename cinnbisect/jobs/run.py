"""``run``: launch a script without and with the compiler, and name the first wrong group."""

from __future__ import annotations

import shlex
from collections.abc import Callable

from cinnbisect.jobs.request import Request
from cinnbisect.jobs.saved_request import save_request
from cinnbisect.model.result import Result
from cinnbisect.model.run import Run
from cinnbisect.pipeline.out_dir import OutDir, claim
from cinnbisect.pipeline.publish import Rows, publish
from cinnbisect.pipeline.run import record_and_diff
from cinnbisect.probe.reproducer import has_fault
from cinnbisect.probe.script_models import check_script
from cinnbisect.runner.launch import Progress
from cinnbisect.search.bisect.remedies import advise
from cinnbisect.search.bisect.trials import Script
from cinnbisect.search.journal import Journal

# Writes a result's reports, with the runs and the rows of `publish`. The command line prints it too.
Finish = Callable[[Result, OutDir, tuple[Run, Run] | None, Rows], object]


def run(request: Request, progress: Progress = lambda _: None, finish: Finish = publish) -> Result:
    env = request.env(progress)
    with claim(request.out, request.force, request.input_files()) as out:
        env.out, env.judges_in_memory = out.path, True
        result = record_and_diff(env, out, request.tolerance)
        python = env.base_recording.python if env.base_recording else None
        if checked := check_script(result, env.base_path, python, env, Journal(progress), out):
            if has_fault(out.path) or checked.result.base.settings.get("eager"):
                checked.result.next_commands = [request.reduce_line(checked.result, out.path)]
            finish(checked.result, out, checked.runs, checked.rows)
            return checked.result
        result.next_commands = request.next_commands(result, out.path, env.profile.reference)
        save_request(request.replace(profile=request.profile or env.profile.reference), out)
        try:
            if result.verdict in ("mismatch", "crash"):
                result.next_commands[0] = shlex.join(["cinnbisect", "bisect", str(out.path)])
                if python and env.profile.runs_cinn:
                    advise(Script(result, env, out, python, Journal(progress)))
        finally:  # the trials take long, and the answer does not depend on them
            finish(result, out, None, ())
        return result
