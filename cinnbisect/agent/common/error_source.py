"""Find the line of the user's code that an exception is about.

Under ``to_static`` the traceback seldom shows it: the failing op is built or run long after the user's frame
has gone. Paddle then quotes the user's frames in the message. SOT quotes the line at which it compiles, which
is usually the ``return``, so its hook marks the exception with the line of the statement that failed.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import traceback
from typing import Any

from .frames import is_the_users, source_at

DECOMPOSING = "decomposing"  # starts an activity, which ends in the op's name if Paddle raised on one

_MARK = "cinnbisect_frames"
_QUOTED_FRAME = re.compile(r'^\s*File "(.+)", line (\d{1,9})', re.M)
_CONVERTED_CODE = "to_static_tmp"  # the directory in which Paddle keeps the functions that it has rewritten


def mark(error: BaseException, frames: list[str]) -> None:
    """Note the frames that an error is about, written as in a traceback."""
    with contextlib.suppress(AttributeError):
        setattr(error, _MARK, "\n".join(frames))


def _marked_frames(error: BaseException | None) -> str:
    """Paddle raises new exceptions on the way up, so the mark may be on any in the chain."""
    seen = set()
    while error is not None and id(error) not in seen:
        if hasattr(error, _MARK):
            return str(getattr(error, _MARK))
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return ""


def source_of_error(error: BaseException) -> dict[str, Any] | None:
    """Return the fields of ``cinnbisect.model.graph.Source``, for the innermost of the user's frames."""
    if "paddle" not in sys.modules or "numpy" not in sys.modules:
        return None
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    for text in (str(error), _marked_frames(error)):
        frames += [(file, int(line)) for file, line in _QUOTED_FRAME.findall(text)]
    for file, line in reversed(frames):
        if line and is_the_users(file) and _CONVERTED_CODE not in file and os.path.isfile(file):
            return source_at(file, line)
    return None
