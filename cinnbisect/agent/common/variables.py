"""Make the profile's variables win over those that a launcher sets, before Paddle reads them."""

from __future__ import annotations

import os

from .settings import Settings

CINN_OFF = {"ENABLE_CINN_IN_DY2ST": "0", "FLAGS_use_cinn": "0"}
_TRUTH = {"1": "true", "0": "false", "on": "true", "off": "false"}
# A script may add to these, and needs to.
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")


def wanted(settings: Settings) -> dict[str, str]:
    given = {name: value for name, value in settings.env.items() if name not in _SEARCH_PATHS}
    return ({} if settings.cinn_backend else CINN_OFF) | given


def same(value: str, found: object) -> bool:
    left, right = (_TRUTH.get(text.lower(), text.lower()) for text in (value, str(found)))
    try:
        return left == right or float(value) == float(str(found))
    except ValueError:
        return False


def overruled(name: str, value: str, found: object) -> str:
    return f"the script sets {name} to {found}, but the profile's {value} was used"


def restore(settings: Settings) -> list[str]:
    """Return a notice for each variable that the script had changed."""
    notices = []
    for name, value in wanted(settings).items():
        if not same(value, os.environ.get(name, "")):
            notices += [overruled(name, value, os.environ[name])] if name in os.environ else []
            os.environ[name] = value
    return notices
