"""Have a worker run single API calls, and say in what way a call failed."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from cinnbisect.agent.common.error_text import error_line
from cinnbisect.formats.api_replay import State
from cinnbisect.model.errors import InputError, ReplayError
from cinnbisect.model.tensor import DTYPES, Array
from cinnbisect.runner.entry_points import Entry
from cinnbisect.runner.environment import environment
from cinnbisect.runner.worker import Worker

_NO_KERNEL = re.compile(
    r"kernel .* (is not|not been) registered|no kernel|not implemented for (data )?type", re.I
)


class CallError(ReplayError):
    def __init__(self, state: State, message: str) -> None:
        super().__init__(message)
        self.state = state


def _failure(error: str) -> CallError:
    if found := re.search(r"key \((\w+), .*?, (\w+)\) of kernel `(\w+)` is not registered", error):
        return CallError("no kernel", f"Paddle has no {found[3]} for {found[2]} on {found[1]}")
    return CallError("no kernel" if _NO_KERNEL.search(error) else "failed", error_line(error, 240))


class CallWorker:
    def __init__(self, python: str, device: str, timeout: float) -> None:
        self._worker = Worker(python, Entry.REPLAY_CALLS, environment({"FLAGS_check_nan_inf": "0"}), device)
        self._timeout = timeout
        self.device, self.paddle = device, ""

    def close(self) -> None:
        self._worker.close()

    def start(self) -> None:
        greeting = self._worker.start()
        if greeting.error:
            raise InputError(
                f"Paddle cannot use the device {self.device!r}: "
                f"{error_line(greeting.error)} Choose another --device."
            )
        self.device, self.paddle = greeting.fields["device"], greeting.fields["paddle"]

    def ask(self, request: dict[str, Any], arrays: Mapping[int, Array]) -> tuple[dict[str, Any], list[Array]]:
        """Raise ``CallError`` unless the call runs."""
        self.start()
        reply = self._worker.ask(request, {n: (a, a.dtype.name) for n, a in arrays.items()}, self._timeout)
        if reply.done:
            return reply.fields, [array.view(DTYPES[dtype]) for array, dtype in reply.arrays.values()]
        if reply.error:
            raise CallError("skipped", reply.error) if reply.refused else _failure(reply.error)
        if reply.timed_out:
            raise CallError("crashed", f"it was still running after {self._timeout:g} s")
        raise CallError("crashed", f"Paddle {'was' if reply.status < 0 else 'ended with'} {reply.death}")
