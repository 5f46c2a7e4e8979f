"""A process that has Paddle and answers requests. Its side is ``agent/workers/serve.py``.

When a request kills it or hangs, that costs one answer: the next request gets a new process.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import subprocess
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO, Any

from cinnbisect.agent.common import wire
from cinnbisect.model.errors import InputError
from cinnbisect.runner.entry_points import Entry, agent_command
from cinnbisect.runner.environment import script_variables
from cinnbisect.runner.processes import ProcessTree

START_SECONDS = 300
PIPE_BYTES = 1 << 20  # at the default 64 KB, the processes take turns a hundred times per tensor


@dataclass
class Reply:
    """All that a task said before it ended: later messages update the fields of earlier ones."""

    fields: dict[str, Any] = field(default_factory=dict)
    arrays: wire.Arrays = field(default_factory=dict)
    status: int = 0  # of the process that ran the task; minus the signal's number, if one ended it
    timed_out: bool = False

    @property
    def done(self) -> bool:
        return bool(self.fields.get("done"))

    @property
    def error(self) -> str:
        """What the task raised. With neither this nor ``done``, its process died or hung."""
        return str(self.fields.get("error", ""))

    @property
    def refused(self) -> bool:
        """The error is the agent's own, in words for the user."""
        return bool(self.fields.get("refused"))

    @property
    def death(self) -> str:
        if -self.status in set(signal.Signals):
            return f"killed by {signal.Signals(-self.status).name}"
        return f"exit status {self.status}"


class NoPaddle(InputError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}. Give --python an interpreter that has Paddle 3.")
        self.reason = reason


class Worker:
    """Starts Paddle at the first request, so a job that needs none pays nothing."""

    def __init__(self, python: str, entry: Entry, env: Mapping[str, str], *args: object) -> None:
        self._python, self._entry, self._args = python, entry, args
        self._env = {**env, **script_variables(python)}
        self._running: tuple[ProcessTree, IO[bytes], IO[bytes]] | None = None
        self.greeting = Reply()  # has `paddle` and `device`, and the error of a start that failed

    def close(self) -> None:
        if self._running is not None:
            (tree, *pipes), self._running = self._running, None
            _kill(tree)
            tree.stop()
            for pipe in pipes:
                with contextlib.suppress(OSError):
                    pipe.close()

    def start(self) -> Reply:
        """Return the greeting. Raise ``NoPaddle`` if there is none."""
        if self._running is None:
            self._running = self._spawn()
            self.greeting = self._exchange(None, None, START_SECONDS)
        if "paddle" not in self.greeting.fields:
            killed = self.greeting.status < 0 and not self.greeting.timed_out
            why = "was killed while importing Paddle" if killed else "cannot import Paddle 3"
            raise NoPaddle(f"{self._python} {why}")
        return self.greeting

    def ask(self, request: dict[str, Any], arrays: wire.Arrays | None, timeout: float) -> Reply:
        greeting = self.start()
        return self._exchange(request, arrays, timeout) if greeting.done else greeting

    def _spawn(self) -> tuple[ProcessTree, IO[bytes], IO[bytes]]:
        ours, theirs = os.pipe()
        answers = os.fdopen(ours, "rb")
        command = agent_command(self._python, self._entry, theirs, *self._args)
        silent: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with open(theirs, "wb"):
            tree = ProcessTree(command, self._env, stdin=subprocess.PIPE, pass_fds=[theirs], **silent)
        assert tree.root.stdin is not None
        for pipe in (tree.root.stdin, answers):
            with contextlib.suppress(OSError):  # the system may allow less
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        return tree, tree.root.stdin, answers

    def _exchange(self, request: dict[str, Any] | None, arrays: wire.Arrays | None, timeout: float) -> Reply:
        assert self._running is not None
        (tree, requests, answers), reply = self._running, Reply()

        def give_up() -> None:
            reply.timed_out = True
            _kill(tree)  # this closes its pipes, which ends the wait below

        timer = threading.Timer(min(timeout, threading.TIMEOUT_MAX), give_up)
        timer.daemon = True
        timer.start()
        try:
            if request is not None:
                wire.send(requests, request, arrays)
            while "status" not in reply.fields:
                fields, found = wire.receive(answers)
                reply.fields |= fields
                reply.arrays |= found
            reply.status = reply.fields["status"]
        except (EOFError, BrokenPipeError):
            reply.status = tree.root.wait() or 1
        finally:
            timer.cancel()
        if "status" not in reply.fields or reply.fields.get("spent") or reply.timed_out:
            self.close()
        return reply


def _kill(tree: ProcessTree) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(tree.root.pid, signal.SIGKILL)
