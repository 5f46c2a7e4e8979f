"""``cinnbisect run``"""

from __future__ import annotations

import argparse

from cinnbisect.cli import output
from cinnbisect.cli.request import Request
from cinnbisect.pipeline.out_dir import claim
from cinnbisect.pipeline.run import record_and_diff


def run(args: argparse.Namespace) -> int:
    request = Request.of(args)
    env = request.env()
    with claim(request.out, request.force, request.input_files()) as out:
        env.out = out.path
        result = record_and_diff(env, out, request.tolerance)
        result.next_commands = request.next_commands(result, out.path, env.profile.reference)
        return output.finish(result, out)
