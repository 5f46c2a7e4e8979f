"""Run a function of the agent in the interpreter that has Paddle."""

from __future__ import annotations

import json
from enum import Enum
from pathlib import Path

from cinnbisect import agent

BOOT = Path(agent.__file__).parent / "boot"


class Entry(Enum):
    """Each function that the command starts, by its module in ``agent`` and its name."""

    REPLAY = "workers.replay", "main"
    REPLAY_CALLS = "workers.api_replay", "main"
    TRIALS = "workers.trial", "main"
    DESCRIBE = "workers.describe", "write"
    DRIVE_MODEL = "workers.saved_model", "drive"
    PREDICT = "workers.predictor", "main"


def agent_command(python: str, entry: Entry, *args: object) -> list[str]:
    """Return the command that calls an entry point. The arguments travel as JSON."""
    return [python, str(BOOT / "enter.py"), *entry.value, *map(json.dumps, args)]
