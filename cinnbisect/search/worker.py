"""The command's side of ``agent/trial.py``, which builds cuts and runs them."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO, Any

from cinnbisect.agent.common import wire
from cinnbisect.model.errors import InputError
from cinnbisect.runner.entry_points import agent_command
from cinnbisect.runner.environment import environment
from cinnbisect.runner.processes import ProcessTree

START_SECONDS = 300


@dataclass
class Reply:
    """All that a task said before it ended: later messages update the fields of earlier ones."""

    fields: dict[str, Any] = field(default_factory=dict)
    arrays: wire.Arrays = field(default_factory=dict)
    status: int = 0  # minus the signal's number, if one ended it
    timed_out: bool = False


class Worker:
    def __init__(self, python: str) -> None:
        self.python = python
        self._env: Mapping[str, str] = {}
        self._tree: ProcessTree | None = None
        self._answers: IO[bytes] | None = None

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._tree is not None:
            self._tree.stop()
            for pipe in filter(None, (self._answers, self._tree.root.stdin)):
                with contextlib.suppress(OSError):
                    pipe.close()
        self._tree = self._answers = None

    def ask(
        self,
        task: str,
        request: dict[str, Any],
        env: Mapping[str, str],
        arrays: wire.Arrays | None = None,
        timeout: float = START_SECONDS,
    ) -> Reply:
        """Paddle reads its flags as it loads, so another ``env`` takes another process."""
        if self._tree is None or env != self._env:
            self._start(env)
        assert self._tree is not None and self._tree.root.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            wire.send(self._tree.root.stdin, {"task": task, "request": request}, arrays)
        return self._listen(timeout)

    def _start(self, env: Mapping[str, str]) -> None:
        self.close()
        ours, theirs = os.pipe()
        self._answers, self._env = os.fdopen(ours, "rb"), dict(env)
        silent: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        try:
            command = agent_command(self.python, "workers.trial", "serve", theirs)
            variables = plain_environment() | self._env
            self._tree = ProcessTree(command, variables, stdin=subprocess.PIPE, pass_fds=[theirs], **silent)
        finally:
            os.close(theirs)
        self._listen(START_SECONDS)
        if self._tree is None:
            raise InputError(f"{self.python} cannot import Paddle 3. Give --python, with one that can.")

    def _listen(self, timeout: float) -> Reply:
        assert self._tree is not None
        reply, root = Reply(), self._tree.root

        def give_up() -> None:
            reply.timed_out = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(root.pid, signal.SIGKILL)

        timer = threading.Timer(timeout, give_up)
        timer.daemon = True
        timer.start()
        try:
            while "status" not in reply.fields:
                fields, arrays = wire.receive(self._answers)
                reply.fields |= fields
                reply.arrays |= arrays
            reply.status = reply.fields["status"]
        except EOFError:
            reply.status = root.wait() or 1
        finally:
            timer.cancel()
        if "status" not in reply.fields or reply.fields.get("spent") or reply.timed_out:
            self.close()
        return reply


def plain_environment() -> dict[str, str]:
    """Return the ambient variables, but none that would compile or decompose unasked."""
    env = environment()
    return {name: value for name, value in env.items() if not switches_a_stage(name)} | {
        "FLAGS_use_cinn": "0",
        "PYTHONDONTWRITEBYTECODE": "1",
    }


def switches_a_stage(variable: str) -> bool:
    prim = ("FLAGS_prim_all", "FLAGS_prim_forward", "FLAGS_prim_backward")
    return variable in (*prim, "FLAGS_use_cinn", "ENABLE_CINN_IN_DY2ST")
