"""The options that several commands share, and what they build from them."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cinnbisect.model.errors import InputError

if TYPE_CHECKING:
    from cinnbisect.model.result import Result, Tolerance
    from cinnbisect.pipeline.out_dir import OutDir
    from cinnbisect.runner.env import Env

Parser = argparse.ArgumentParser


def add_command(subparsers: Any, name: str, summary: str, example: str, run: Callable[[Any], int]) -> Parser:
    parser: Parser = subparsers.add_parser(
        name,
        help=summary,
        description=summary[0].upper() + summary[1:] + ".",
        epilog="example:\n" + "\n".join(f"  {line}" for line in example.splitlines()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=run)
    return parser


def non_negative(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of zero or more")
    return number


def add_out(parser: Parser) -> None:
    parser.add_argument(
        "--out", type=Path, help="where to write (default: a new directory under cinnbisect-runs/)"
    )
    parser.add_argument("--force", action="store_true", help="replace an earlier result in --out")


def add_tolerance(parser: Parser) -> None:
    parser.add_argument(
        "--rtol", type=non_negative, help="relative tolerance (default by dtype: 1e-3 for float32)"
    )
    parser.add_argument(
        "--atol", type=non_negative, help="absolute tolerance (default: rtol times the base's RMS)"
    )


def add_python(parser: Parser) -> None:
    parser.add_argument("--python", help="the interpreter that has Paddle (default: the one on PATH)")


def add_profiles(parser: Parser, base: bool = True) -> None:
    parser.add_argument(
        "--profile",
        help="cinn, cinn-unfused, onednn, prim, static, eager or a YAML file "
        "(default: cinn if it can run, else onednn)",
    )
    if base:
        parser.add_argument(
            "--base", help="the reference's profile (default: what --profile names as its base)"
        )


def add_limits(parser: Parser) -> None:
    parser.add_argument(
        "--timeout", type=non_negative, metavar="SECONDS", help="the time limit of each launch"
    )
    parser.add_argument(
        "--budget", metavar="SIZE", help="disk to use, as in 300MB (default: 10GB, or half of what is free)"
    )


def add_script(parser: Parser, base: bool = True) -> None:
    parser.add_argument(
        "script",
        type=Path,
        metavar="SCRIPT",
        help="a shell script, .py file or executable; its own arguments follow --",
    )
    add_profiles(parser, base)
    parser.add_argument(
        "--steps", help="the steps to record, counted from 0, as in 500 or 0-2,100 (default: 0-2)"
    )
    add_limits(parser)
    add_python(parser)
    add_out(parser)


def tolerance_of(args: argparse.Namespace) -> Tolerance:
    from cinnbisect.model.result import Tolerance

    return Tolerance(args.rtol, args.atol)


def env_of(args: argparse.Namespace) -> Env:
    """Check the script and the profiles before any directory is made. The caller then sets ``out``."""
    from cinnbisect.runner.env import Env
    from cinnbisect.runner.options import DEFAULT_STEPS, parse_size, parse_steps
    from cinnbisect.runner.profiles import load_profile

    env = Env(
        args.script,
        Path(),
        args.script_args,
        profile=load_profile(args.profile) if args.profile else None,
        base=load_profile(args.base) if getattr(args, "base", None) else None,
        steps=DEFAULT_STEPS if args.steps is None else parse_steps(args.steps),
        python=args.python,
        timeout=args.timeout or None,
        budget=None if args.budget is None else parse_size(args.budget),
        progress=progress,
    )
    _ = env.base_profile
    return env


_last_progress = -math.inf


def tell(text: str) -> None:
    """Write to stderr. If that is full or closed, the work goes on, and the exit status still holds."""
    with contextlib.suppress(OSError):
        print(text, end="", file=sys.stderr, flush=True)


def progress(text: str) -> None:
    """Show a passing state on stderr. Text that ends in a newline stays."""
    from cinnbisect.report.wording import printable

    global _last_progress
    if _can_redraw():
        shown = (
            printable(text)
            if text.endswith("\n")
            else printable(text)[: shutil.get_terminal_size().columns - 1]
        )
        tell(f"\r\x1b[K{shown}")
    elif text.endswith("\n") or time.monotonic() - _last_progress > 5:
        _last_progress = time.monotonic()
        tell(printable(text).rstrip("\n") + "\n")


def _can_redraw() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def end_progress() -> None:
    if _can_redraw():
        tell("\r\x1b[K")


def finish(result: Result, out: OutDir, runs: Any = None, rows: Any = ()) -> int:
    """Write the reports, print the answer, and return the exit status."""
    from cinnbisect.pipeline.publish import publish
    from cinnbisect.report.terminal import print_result

    publish(result, out, runs)
    end_progress()
    page = out.path / "report.html"
    try:
        print_result(result, rows=rows)
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:  # or it would pass for a fault of --out
        raise InputError(f"cannot print the answer: {error.strerror}. It is in {page}.") from error
    progress(f"The report is {page}\n")
    return result.exit_code
