"""The entry point. It imports nothing heavy, so that ``--help`` is instant."""

from __future__ import annotations

import argparse
import errno
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from cinnbisect.cli.parsers import build_parser
from cinnbisect.model.errors import CinnbisectError, InconclusiveError
from cinnbisect.runner import memory
from cinnbisect.runner.guard import temporary_files

BAD_INPUT, INCONCLUSIVE = 2, 125


class _Terminated(KeyboardInterrupt):
    """SIGTERM unwinds as Ctrl-C does, so the same code cleans up after both."""


def _terminate(*_: object) -> NoReturn:
    raise _Terminated


def _complain(message: str) -> None:
    from cinnbisect.cli.output import end_progress, tell
    from cinnbisect.report.wording import printable

    end_progress()
    tell(f"cinnbisect: {printable(message)}\n")


def _drop_unwritable_output() -> None:
    """Python would try again as it exits, and replace the status with 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _report_unexpected(error: Exception) -> int:
    """Python's own status would be 1, which a caller would take for a mismatch."""
    import traceback

    from cinnbisect.cli.output import tell

    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        _complain(f"cannot write {error.filename or 'the output'}: {error.strerror}. Free some space.")
        return BAD_INPUT
    tell(traceback.format_exc())
    _complain("this is a bug in cinnbisect. Please report it, with the lines above.")
    return INCONCLUSIVE


def _dispatch(args: argparse.Namespace) -> int:
    module, function = args.handler.split(":")
    return int(getattr(importlib.import_module(f"cinnbisect.cli.commands.{module}"), function)(args))


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    split = words.index("--") if "--" in words else len(words)
    parser = build_parser()
    args = parser.parse_args(words[:split])
    if words[split + 1 :]:
        if not hasattr(args, "script_args"):
            parser.error("only a command that runs a script takes arguments after --")
        args.script_args = words[split + 1 :]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs deaf to it
    signal.signal(signal.SIGTERM, _terminate)
    signal.signal(
        signal.SIGHUP, _terminate if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL else signal.SIG_IGN
    )
    memory.tune()
    from cinnbisect.model import secrets  # it imports msgspec, which --help does not need

    secrets.learn(words)
    try:
        with temporary_files():
            status = _dispatch(args)
        print(end="", flush=True)  # an answer that cannot be written must fail here
        return status
    except CinnbisectError as error:
        _complain(str(error))
        return INCONCLUSIVE if isinstance(error, InconclusiveError) else BAD_INPUT
    except KeyboardInterrupt as interrupt:
        _complain("interrupted. The script was stopped, and every finished step is kept.")
        return 128 + (signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except Exception as error:
        return _report_unexpected(error)
    finally:
        _drop_unwritable_output()
