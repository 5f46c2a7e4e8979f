"""A compiled program with its taps, as the recorder needs it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..pir.graph import Json
from ..pir.replay_copy import FlatProgram
from ..pir.taps import Taps


@dataclass(eq=False)
class Captured:
    """A program that is ready to be recorded."""

    key: str
    name: str
    ops: Json
    kernels: Json | None  # None where no compiler ran
    flat: FlatProgram
    taps: dict[str, Taps[int]]  # by half
    parameters: dict[str, int]  # read from outside before a call, which spares a copy of the model
    states: dict[str, int]  # read from outside after a call, to see a write in place that was lost
    watched: dict[str, int]  # the other parameters, which are recorded again only if the call changed them
    # Copies of the program without taps, by half, from before and after compilation. They never run
    # themselves, since running changes a program; copies of them do.
    uncompiled: dict[str, Any]
    compiled: dict[str, Any]
    changed: bool  # by the compiler
    traced: list[str]  # the names of the ops as they were traced, before any decomposition
    dumps: dict[str, bytes]  # by half: CINN's own description of the kernels
