"""A compiled program with its taps, as the recorder needs it."""

from __future__ import annotations

from dataclasses import dataclass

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
    taps: dict[str, Taps]  # by half
    parameters: dict[str, int]  # read from outside before a call, which spares a copy of the model
    states: dict[str, int]  # read from outside after a call, to see a write in place that was lost
    watched: dict[str, int]  # the other parameters, which are recorded again only if the call changed them
