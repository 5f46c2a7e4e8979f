"""What the commands print: progress on stderr, and the answer on stdout."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cinnbisect.model.errors import InputError
from cinnbisect.report.wording import printable

if TYPE_CHECKING:
    from cinnbisect.model.result import Result
    from cinnbisect.model.run import Run
    from cinnbisect.pipeline.out_dir import OutDir

_last_progress = -math.inf


def tell(text: str) -> None:
    """Write to stderr. If that is full or closed, the work goes on, and the exit status still holds."""
    with contextlib.suppress(OSError):
        print(text, end="", file=sys.stderr, flush=True)


def progress(text: str) -> None:
    """Show a passing state on stderr. Text that ends in a newline stays."""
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


def finish(
    result: Result, out: OutDir, runs: tuple[Run, Run] | None = None, rows: Sequence[tuple[str, str]] = ()
) -> int:
    """Write the reports, print the answer, and return the exit status."""
    from cinnbisect.pipeline.publish import publish
    from cinnbisect.report.terminal import print_result

    page = out.path / "report.html"
    try:
        publish(result, out, runs, rows)
        whereabouts = f"The report is {page}"
    except Exception as error:  # the verdict took long to reach, and does not depend on its files
        cause = error.strerror if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
        whereabouts = f"Could not write {page}: {cause}"
        # Programs read report.json, and must not take its absence for this verdict's exit status.
        if not (out.path / "report.json").exists():
            print_result(result, rows=rows)
            raise
    end_progress()
    try:
        print_result(result, rows=rows)
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:  # or it would pass for a fault of --out
        raise InputError(f"cannot print the answer: {error.strerror}. {whereabouts}.") from error
    progress(f"{whereabouts}\n")
    return result.exit_code
