"""The variables under which Paddle is started."""

from __future__ import annotations

import os
from collections.abc import Mapping

from cinnbisect.agent.common import file_journal
from cinnbisect.agent.common.settings import VARIABLE
from cinnbisect.agent.common.variables import CINN_OFF


class Interpreter(str):
    """The path of a Python, with the variables under which the script ran it."""

    environment: dict[str, str]

    def __new__(cls, path: str, environment: dict[str, str] | None = None) -> Interpreter:
        self = super().__new__(cls, path)
        self.environment = environment or {}
        return self


def script_variables(python: str) -> dict[str, str]:
    """Return what leads to the script's card and libraries, if this interpreter was seen to run it."""
    return python.environment if isinstance(python, Interpreter) else {}


def environment(settings: Mapping[str, str] | None = None, cinn_backend: bool = False) -> dict[str, str]:
    """Return the ambient variables with a profile's on top."""
    env = {"PYTHONHASHSEED": "0", **os.environ}
    # SOT stops building programs once it has spent 40 s on a function. Only the compiled run is that slow,
    # so it would run eagerly what the base run records.
    env["SOT_ENABLE_COMPILE_TIME_LIMIT"] = "0"
    if not cinn_backend:  # a CINN build would otherwise compile under every profile
        env.update(CINN_OFF)
    env.pop(VARIABLE, None)
    env.pop(file_journal.VARIABLE, None)
    return env | dict(settings or {})


def with_huge_pages(env: dict[str, str]) -> dict[str, str]:
    """Taps and replays fill gigabytes of fresh memory, which otherwise costs a page fault for every 4 KB."""
    # glibc takes the last of two values, so the user's own wins. Releases before 2.35 ignore this one.
    tunables = filter(None, ["glibc.malloc.hugetlb=1", env.get("GLIBC_TUNABLES")])
    return env | {"GLIBC_TUNABLES": ":".join(tunables)}
