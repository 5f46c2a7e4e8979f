"""The loop of every worker. The command's side is ``runner/worker.py``.

Requests come on standard input. Paddle prints, so answers have a pipe of their own. An answer is any
number of messages, and ends with one that has a ``status``. The first answer is to no request: it says
which Paddle this is.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

import paddle

from ..common import wire
from ..common.error_text import is_device_fault
from ..common.status import Refusal

Json = dict[str, Any]
Say = Callable[..., None]  # sends a message, and arrays if it is given some
Task = Callable[[Json, wire.Arrays, Say], None]

_ERROR_CHARACTERS = 4000  # from the end, where Paddle puts its summary


def use_device(device: str) -> Any:
    """Return the place of a device, or raise. A missing card shows only when it is used."""
    place = paddle.set_device(device)
    paddle.to_tensor([0.0], place=place)
    return place


def serve(answers: int, start: Callable[[], None], task: Task, forks: bool = False) -> None:
    """Answer requests until the input closes. With ``forks``, a task that crashes costs only its fork."""
    with os.fdopen(answers, "wb") as stream:

        def say(message: Json, arrays: wire.Arrays | None = None) -> None:
            wire.send(stream, message, arrays)

        ending = _attempt(start)
        say(
            {
                **ending,
                "paddle": paddle.__version__,
                "commit": paddle.version.commit,
                "device": paddle.get_device(),
                "status": 0,
            }
        )
        while not ending.get("spent"):
            try:
                request, arrays = wire.receive(sys.stdin.buffer)
            except EOFError:
                break
            ending = (_perform_in_fork if forks else _perform)(task, request, arrays, say)
            say({"status": 0, **ending})
    os._exit(0)  # Paddle is slow to shut down, and may crash in it


def _attempt(action: Callable[[], None]) -> Json:
    try:
        action()
    except Refusal as refusal:
        return {"error": str(refusal), "refused": True}
    except Exception as error:
        text = f"{type(error).__name__}: {str(error).strip()[-_ERROR_CHARACTERS:]}"
        # A spent worker exits, and the next request gets a new one.
        return {"error": text, "spent": True} if is_device_fault(text) else {"error": text}
    return {"done": True}


def _perform(task: Task, request: Json, arrays: wire.Arrays, say: Say) -> Json:
    return _attempt(lambda: task(request, arrays, say))


def _perform_in_fork(task: Task, request: Json, arrays: wire.Arrays, say: Say) -> Json:
    if child := os.fork():
        return {"status": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}
    try:
        say(_perform(task, request, arrays, say))
    finally:
        os._exit(0)
