"""``cinnbisect ops``"""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import shlex
from pathlib import Path

from cinnbisect.agent.common.agreement import machine_epsilon
from cinnbisect.cli import output
from cinnbisect.model.errors import InputError
from cinnbisect.ops import replay as replaying
from cinnbisect.ops import tracing
from cinnbisect.ops.replay_call import CallWorker, ReplaySetup
from cinnbisect.ops.tracing import load_options, steps_of
from cinnbisect.pipeline.out_dir import claim
from cinnbisect.report.terminal import Screen
from cinnbisect.runner.env import default_budget
from cinnbisect.runner.options import parse_size
from cinnbisect.runner.script import command_for, files_among, find_python


def trace(args: argparse.Namespace) -> int:
    command, options = command_for(args.script, args.script_args, args.python), load_options(args.config)
    options.steps = options.steps if args.steps is None else steps_of(args.steps)
    options.real_data &= not args.statistics
    options.unique &= not args.keep_duplicates
    budget = None if args.budget is None else parse_size(args.budget)
    path_first = os.path.dirname(find_python(args.python)) if args.python else None
    inputs = [args.script, *files_among(args.script_args), *filter(None, [args.config])]
    with claim(args.out or (Path(options.out) if options.out else None), args.force, inputs) as out:
        options.budget = budget or default_budget(out.path)
        info, found = tracing.trace_script(
            command, options, out, args.timeout or None, path_first, output.progress
        )
    output.end_progress()
    screen, failed = Screen(), info.ending not in ("finished", "stopped")
    if failed or found is None:
        screen.labelled("The script failed: " if failed else "Cannot trace: ", info.detail, "bold")
        for line in info.log_tail.splitlines():
            screen.line(f"  {line}")
    if found is not None:
        screen.line(f"Traced {tracing.summary(found)} into {out.path}")
        for notice in (*info.notices, *tracing.notices(found)):
            screen.labelled("Note: ", notice, "yellow")
        screen.line(f"Next: cinnbisect ops replay {shlex.quote(str(out.path))} --dtype float64,float32")
    return 125 if failed or found is None else 0


def replay(args: argparse.Namespace) -> int:
    dtypes = replaying.parse_dtypes(args.dtype)
    round_to, *more = replaying.parse_dtypes(args.round_to) if args.round_to else [None]
    if more or round_to == replaying.RECORDED:
        raise InputError("--round-to takes one dtype, as in --round-to bfloat16.")
    found = replaying.open_trace(args.trace, args.real, args.statistics)
    calls, screen, done = replaying.choose(found, args.op), Screen(), []
    worker = CallWorker(find_python(args.python), args.device, args.timeout or math.inf)
    with (
        claim(args.out, args.force, [args.trace, *filter(None, [args.real])]) as out,
        contextlib.closing(worker),
    ):
        for dtype in dtypes:
            setup = ReplaySetup(worker, None if dtype == replaying.RECORDED else dtype, round_to, args.repeat)
            content = replaying.replay(calls, setup, out, output.progress)
            output.end_progress()
            screen.labelled(f"{out.path / dtype}: ", replaying.summary(content), "bold")
            screen.rows(replaying.failures(content))
            done.append(content)
            replaying.write_table(out, done)
    if len(dtypes) > 1:
        finest = sorted(dtypes, key=lambda name: machine_epsilon(name) or 1)[:2]
        screen.line(f"Next: cinnbisect diff {shlex.join(str(out.path / dtype) for dtype in finest)}")
    return 0 if any(map(replaying.ran, done)) else 125
