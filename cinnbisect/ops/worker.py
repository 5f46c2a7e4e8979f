"""The process in which calls are replayed. When one kills it or hangs, the next gets a new one."""

from __future__ import annotations

import contextlib
import os
import re
import select
import signal
import subprocess
from collections.abc import Mapping
from typing import IO, Any

from cinnbisect.agent.common import wire
from cinnbisect.formats.api_replay import State
from cinnbisect.model.errors import InputError, ReplayError
from cinnbisect.model.tensor import DTYPES, Array
from cinnbisect.runner.entry_points import agent_command
from cinnbisect.runner.environment import environment
from cinnbisect.runner.processes import ProcessTree

_START_SECONDS = 300
_NO_KERNEL = re.compile(
    r"kernel .* (is not|not been) registered|no kernel|not implemented for (data )?type", re.I
)


class CallError(ReplayError):
    def __init__(self, state: State, message: str) -> None:
        super().__init__(message)
        self.state = state


def _gist(error: str) -> str:
    lines = [line.strip() for line in error.splitlines() if line.strip()]
    told = next((line for line in lines if re.search(r"\(\w+\) \S|\wError: \S", line)), " ".join(lines))
    return told[:240]


def _failure(error: str) -> CallError:
    if found := re.search(r"key \((\w+), .*?, (\w+)\) of kernel `(\w+)` is not registered", error):
        return CallError("no kernel", f"Paddle has no {found[3]} for {found[2]} on {found[1]}")
    return CallError("no kernel" if _NO_KERNEL.search(error) else "failed", _gist(error))


class Worker:
    def __init__(self, python: str, device: str, timeout: float) -> None:
        self._python, self._timeout = python, timeout
        self.device, self.paddle = device, ""
        self._running: tuple[ProcessTree, IO[bytes]] | None = None

    def close(self) -> None:
        if self._running is not None:
            (tree, answers), self._running = self._running, None
            tree.root.kill()
            tree.stop()
            for pipe in filter(None, (answers, tree.root.stdin)):
                with contextlib.suppress(OSError):
                    pipe.close()

    def start(self) -> tuple[ProcessTree, IO[bytes]]:
        if self._running is not None:
            return self._running
        ours, theirs = os.pipe()
        answers = os.fdopen(ours, "rb")
        env = environment({"FLAGS_check_nan_inf": "0"})
        command = agent_command(self._python, "workers.api_replay", "serve", theirs, self.device)
        silent: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with open(theirs, "wb"):
            tree = ProcessTree(command, env, stdin=subprocess.PIPE, pass_fds=[theirs], **silent)
        self._running = tree, answers
        try:
            hello = _receive(answers, _START_SECONDS)[0]
        except (EOFError, TimeoutError) as error:
            raise InputError(
                f"{self._python} cannot import Paddle 3. Name a Python that can, with --python."
            ) from error
        if "error" in hello:
            raise InputError(
                f"Paddle cannot use the device {self.device!r}: "
                f"{_gist(hello['error'])} Choose another --device."
            )
        self.device, self.paddle = hello["device"], hello["paddle"]
        return self._running

    def ask(self, request: dict[str, Any], arrays: Mapping[int, Array]) -> tuple[dict[str, Any], list[Array]]:
        """Raise ``CallError`` unless the call runs."""
        tree, answers = self.start()
        try:
            assert tree.root.stdin is not None
            wire.send(tree.root.stdin, request, {n: (array, array.dtype.name) for n, array in arrays.items()})
            answer, found = _receive(answers, self._timeout)
        except (EOFError, BrokenPipeError, TimeoutError) as error:
            hung = isinstance(error, TimeoutError)
            cause = f"it was still running after {self._timeout:g} s" if hung else _death(tree)
            self.close()
            raise CallError("crashed", cause) from error
        if "refused" in answer:
            raise CallError("skipped", answer["refused"])
        if "error" in answer:
            raise _failure(answer["error"])
        return answer, [array.view(DTYPES[dtype]) for array, dtype in found.values()]


def _receive(answers: IO[bytes], seconds: float) -> tuple[dict[str, Any], wire.Arrays]:
    if not select.select([answers], [], [], seconds)[0]:
        raise TimeoutError
    return wire.receive(answers)


def _death(tree: ProcessTree) -> str:
    with contextlib.suppress(subprocess.TimeoutExpired, ValueError):
        code = tree.root.wait(5)
        return (
            f"Paddle was killed by {signal.Signals(-code).name}"
            if code < 0
            else f"Paddle exited with status {code}"
        )
    return "Paddle died"
