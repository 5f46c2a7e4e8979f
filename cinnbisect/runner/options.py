"""Parse the quantities that users type: steps, times and sizes."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from cinnbisect.model.errors import InputError

Steps = tuple[tuple[int, int], ...]  # inclusive ranges, sorted and apart

DEFAULT_STEPS: Steps = ((0, 2),)


class WatchLimit(NamedTuple):
    """How long to go on watching after the last recorded step. Whichever limit comes first ends it."""

    steps: float = math.inf
    seconds: float = math.inf


NO_WATCH, DEFAULT_WATCH = WatchLimit(steps=0), WatchLimit(seconds=60)

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600}
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def parse_steps(text: str) -> Steps:
    """Read ``500`` or ``0-2,100``. Steps count from 0."""
    ranges = []
    for part in text.replace("，", ",").split(","):
        found = re.fullmatch(r"\s*([0-9]{1,12})\s*(?:-\s*([0-9]{1,12})\s*)?", part)
        if found is None or int(found[1]) > int(found[2] or found[1]):
            raise InputError(
                f"cannot read the steps {text!r}. Write step numbers and rising ranges, as in 0-2,100."
            )
        ranges.append((int(found[1]), int(found[2] or found[1])))
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(merged[-1][1], last)
        else:
            merged.append((first, last))
    return tuple(merged)


def parse_watch(text: str) -> WatchLimit:
    """Read a number of steps such as ``200``, a time such as ``5m``, or ``all``."""
    word = text.strip().lower()
    if word == "all":
        return WatchLimit()
    if re.fullmatch(r"[0-9]{1,12}", word):
        return WatchLimit(steps=int(word))
    if found := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)\s*(s|m|min|h)", word):
        return WatchLimit(seconds=float(found[1]) * _SECONDS[found[2]])
    raise InputError(
        f"cannot read --watch {text!r}. Write a number of steps, a time such as 90s or 5m, all, or 0."
    )


def watch_limit(steps: str | None, watch: str | None) -> WatchLimit:
    """Whoever names the steps wants no others, unless a watch is asked for too."""
    return parse_watch(str(watch)) if watch is not None else DEFAULT_WATCH if steps is None else NO_WATCH


def with_step(steps: Steps, step: int) -> Steps:
    return parse_steps(",".join(f"{first}-{last}" for first, last in (*steps, (step, step))))


def parse_size(text: str) -> int:
    found = re.fullmatch(r"\s*([0-9]{1,15}(?:\.[0-9]+)?)\s*([kmgt]i?|)b?\s*", text.lower())
    if found is None or not float(found[1]):
        raise InputError(
            f"cannot read the size {text!r}. Write a number above zero and a unit, as in 300MB or 2GB."
        )
    return int(float(found[1]) * _UNITS[found[2]])
