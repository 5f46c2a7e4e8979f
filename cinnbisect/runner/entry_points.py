"""Run a function of the agent in the interpreter that has Paddle."""

from __future__ import annotations

import json
from pathlib import Path

from cinnbisect import agent

BOOT = Path(agent.__file__).parent / "boot"


def agent_command(python: str, module: str, function: str, *args: object) -> list[str]:
    """Return the command that calls ``agent.MODULE.FUNCTION(*args)``. The arguments travel as JSON."""
    return [python, str(BOOT / "enter.py"), module, function, *map(json.dumps, args)]
