"""``cinnbisect run``"""

from __future__ import annotations

import argparse
import shlex

from cinnbisect.cli import output
from cinnbisect.cli.request import Request
from cinnbisect.cli.saved_request import save_request
from cinnbisect.model.result import Result
from cinnbisect.pipeline.out_dir import claim
from cinnbisect.pipeline.run import record_and_diff
from cinnbisect.probe.reproducer import has_fault
from cinnbisect.probe.script_models import check_script
from cinnbisect.search.bisect.denials import try_advice
from cinnbisect.search.bisect.stages import Ladder
from cinnbisect.search.journal import Journal


def run(args: argparse.Namespace) -> int:
    request = Request.of(args)
    env = request.env()
    with claim(request.out, request.force, request.input_files()) as out:
        env.out, env.judges_in_memory = out.path, True
        result = record_and_diff(env, out, request.tolerance)
        python = env.base_recording.python if env.base_recording else None
        if checked := check_script(result, env.base_path, python, env, Journal(env.progress), out):
            if has_fault(out.path):
                checked.result.next_commands = [request.reduce_line(checked.result, out.path)]
            return output.finish(checked.result, out, checked.runs, checked.rows)
        result.next_commands = request.next_commands(result, out.path, env.profile.reference)
        if result.verdict in ("mismatch", "crash"):
            save_request(request.replace(profile=request.profile or env.profile.reference), out)
            result.next_commands[0] = shlex.join(["cinnbisect", "bisect", str(out.path)])
            _advise(Ladder(env, out, result.tolerance, seen_python=python), result)
        return output.finish(result, out)


def _advise(ladder: Ladder, result: Result) -> None:
    try:
        try_advice(ladder, result)
    except KeyboardInterrupt:  # the trials take long, and the answer does not depend on them
        output.finish(result, ladder.out)
        raise
