"""``cinnbisect ops``"""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
from pathlib import Path
from typing import Any

from cinnbisect.cli import shared

ORDER = 80

_TRACE = "cinnbisect ops trace train.py --out trace"
_REPLAY = "cinnbisect ops replay trace --dtype float64,float32 --out replay"


def register(subparsers: Any) -> None:
    summary = "trace API calls, and replay them at other precisions or on other devices"
    example = f"{_TRACE}\n{_REPLAY}\ncinnbisect diff replay/float64 replay/float32"
    jobs = shared.add_command(subparsers, "ops", summary, example, trace).add_subparsers(
        metavar="JOB", required=True
    )
    _add_trace(shared.add_command(jobs, "trace", "record the Paddle API calls of a script", _TRACE, trace))
    _add_replay(
        shared.add_command(jobs, "replay", "rerun traced calls, forward and backward", _REPLAY, replay)
    )


def _add_trace(parser: shared.Parser) -> None:
    parser.add_argument(
        "script",
        type=Path,
        metavar="SCRIPT",
        help="a shell script, .py file or executable; its own arguments follow --",
    )
    parser.add_argument(
        "--steps", help="the steps to trace, counted from 0, as in 500 or 0-2,100 (default: 0)"
    )
    parser.add_argument(
        "--config", type=Path, help="a YAML file with PaddleAPEX's keys (default: $APEX_CONFIG_PATH)"
    )
    parser.add_argument(
        "--statistics", action="store_true", help="keep each tensor's statistics, not its data"
    )
    parser.add_argument(
        "--keep-duplicates", action="store_true", help="keep calls that repeat an earlier one"
    )
    shared.add_limits(parser)
    shared.add_python(parser)
    shared.add_out(parser)


def _count(text: str) -> int:
    if not (text.isascii() and text.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of zero or more")
    return int(text)


def _add_replay(parser: shared.Parser) -> None:
    parser.add_argument("trace", type=Path, metavar="TRACE", help="a trace of cinnbisect's or PaddleAPEX's")
    parser.add_argument("--device", default="cpu", help="as in cpu, gpu:1 or npu (default: cpu)")
    parser.add_argument(
        "--dtype",
        default="recorded",
        help="any of float64, float32, float16, bfloat16, with commas (default: as recorded)",
    )
    parser.add_argument(
        "--op", action="append", default=[], help="only this API or call, as in softmax or 'paddle.add*3'"
    )
    parser.add_argument(
        "--round-to", metavar="DTYPE", help="first round the inputs to this dtype, to test it on equal terms"
    )
    parser.add_argument(
        "--statistics", action="store_true", help="draw the floating inputs even where there is real data"
    )
    parser.add_argument(
        "--real", type=Path, metavar="DIR", help="where PaddleAPEX put the real data, if elsewhere"
    )
    parser.add_argument(
        "--repeat", type=_count, default=10, metavar="N", help="timed runs of each call (default: 10)"
    )
    parser.add_argument(
        "--timeout",
        type=shared.non_negative,
        default=300,
        metavar="SECONDS",
        help="the time limit of each call (default: 300)",
    )
    shared.add_python(parser)
    shared.add_out(parser)


def trace(args: argparse.Namespace) -> int:
    from cinnbisect.ops import tracing
    from cinnbisect.ops.config import load_options, steps_of
    from cinnbisect.pipeline.out_dir import claim
    from cinnbisect.report.terminal import Screen
    from cinnbisect.runner.env import default_budget
    from cinnbisect.runner.options import parse_size
    from cinnbisect.runner.script import command_for, find_python

    command, options = command_for(args.script, args.script_args, args.python), load_options(args.config)
    options.steps = options.steps if args.steps is None else steps_of(args.steps)
    options.real_data &= not args.statistics
    options.unique &= not args.keep_duplicates
    budget = None if args.budget is None else parse_size(args.budget)
    path_first = os.path.dirname(find_python(args.python)) if args.python else None
    with claim(args.out or (Path(options.out) if options.out else None), args.force) as out:
        options.budget = budget or default_budget(out.path)
        info, found = tracing.trace_script(
            command, options, out, args.timeout or None, path_first, shared.progress
        )
    shared.end_progress()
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
    from cinnbisect.model.errors import InputError
    from cinnbisect.ops import replay as replaying
    from cinnbisect.ops.worker import Worker
    from cinnbisect.pipeline.out_dir import claim
    from cinnbisect.report.terminal import Screen
    from cinnbisect.runner.script import find_python

    dtypes = replaying.parse_dtypes(args.dtype)
    round_to, *more = replaying.parse_dtypes(args.round_to) if args.round_to else [None]
    if more or round_to == replaying.RECORDED:
        raise InputError("--round-to takes one dtype, as in --round-to bfloat16.")
    found = replaying.open_trace(args.trace, args.real, args.statistics)
    calls, screen, done = replaying.choose(found, args.op), Screen(), []
    worker = Worker(find_python(args.python), args.device, min(args.timeout or 1e9, 1e9))
    with claim(args.out, args.force, [args.trace]) as out, contextlib.closing(worker):
        for dtype in dtypes:
            content = replaying.replay(
                found, calls, dtype, out, worker, round_to, args.repeat, shared.progress
            )
            shared.end_progress()
            screen.labelled(f"{out.path / dtype}: ", replaying.summary(content), "bold")
            screen.rows(replaying.failures(content))
            done.append(content)
            replaying.write_table(out, done)
    if len(dtypes) > 1:
        from cinnbisect.ops.draw_inputs import epsilon

        paths = [str(out.path / dtype) for dtype in sorted(dtypes, key=lambda name: epsilon(name) or 1)]
        screen.line(f"Next: {shlex.join(['cinnbisect', 'diff', *paths[:2]])}")
    return 0 if any(map(replaying.ran, done)) else 125
