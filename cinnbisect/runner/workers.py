"""Run a function of the agent in the interpreter that has Paddle."""

from __future__ import annotations

import json

from cinnbisect.runner.recording import BOOT


def agent_command(python: str, module: str, function: str, *args: object) -> list[str]:
    """Return the command that calls ``agent.MODULE.FUNCTION(*args)``. The arguments travel as JSON."""
    return [python, str(BOOT / "enter.py"), module, function, *map(json.dumps, args)]
