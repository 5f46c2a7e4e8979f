"""``cinnbisect run``"""

from __future__ import annotations

import argparse

from cinnbisect.cli import output
from cinnbisect.cli.request import Request
from cinnbisect.pipeline.out_dir import claim
from cinnbisect.pipeline.run import record_and_diff
from cinnbisect.probe.reproducer import has_fault
from cinnbisect.probe.script_models import check_script
from cinnbisect.search.journal import Journal


def run(args: argparse.Namespace) -> int:
    request = Request.of(args)
    env = request.env()
    with claim(request.out, request.force, request.input_files()) as out:
        env.out = out.path
        result = record_and_diff(env, out, request.tolerance)
        python = env.base_recording.python if env.base_recording else None
        if checked := check_script(result, env.base_path, python, env, Journal(env.progress), out):
            checked.result.next_commands = [request.reduce_line(checked.result, out.path)] * has_fault(
                out.path
            )
            return output.finish(checked.result, out, checked.runs, checked.rows)
        result.next_commands = request.next_commands(result, out.path, env.profile.reference)
        return output.finish(result, out)
