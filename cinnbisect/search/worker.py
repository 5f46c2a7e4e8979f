"""The command's side of ``agent/workers/trial.py``, which builds cuts and runs them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from cinnbisect.model.run import RunInfo
from cinnbisect.runner.entry_points import Entry
from cinnbisect.runner.environment import Interpreter, environment, script_variables
from cinnbisect.runner.profiles import switches_a_stage
from cinnbisect.runner.worker import START_SECONDS, Reply, Worker

_CARDS = "CUDA_VISIBLE_DEVICES"


class TrialWorker:
    def __init__(self, python: str) -> None:
        self.python, self._env = python, plain_environment()
        self._worker = Worker(python, Entry.TRIALS, self._env)

    def __enter__(self) -> TrialWorker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._worker.close()

    def ask(
        self, task: str, request: dict[str, Any], env: Mapping[str, str], timeout: float = START_SECONDS
    ) -> Reply:
        if (wanted := plain_environment() | dict(env)) != self._env:  # Paddle reads its flags as it loads
            self.close()
            self._env, self._worker = wanted, Worker(self.python, Entry.TRIALS, wanted)
        return self._worker.ask({"task": task, "request": request}, None, timeout)


def on_the_runs_card(python: str, info: RunInfo) -> str:
    """A script may choose its own card. Use that one again, unless the user has chosen another."""
    cards = info.flags.get(_CARDS, "")
    if _CARDS in os.environ or script_variables(python) or not re.fullmatch(r"[\w,-]+", cards):
        return python
    return Interpreter(python, {_CARDS: cards})


def plain_environment() -> dict[str, str]:
    """Return the ambient variables, but none that would compile or decompose unasked."""
    env = environment()
    return {name: value for name, value in env.items() if not switches_a_stage(name)} | {
        "FLAGS_use_cinn": "0",
        "PYTHONDONTWRITEBYTECODE": "1",
    }
