"""What the command tells the processes that run a saved model. It has checked the model already."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from . import wire

# The files of a model's directory. The driver writes the last, once Paddle has loaded the model.
PLAN, PROGRAM, FEEDS, NUMBERS = "plan.json", "program.json", "feeds.bin", "numbers.json"
DEVICE = "CINNBISECT_DEVICE"  # the variable by which two runs of one command get different devices


@dataclass
class Plan:
    origin: str  # the user's file, for messages
    parameter_file: str
    parameters: list[str]  # in the file's order
    scratch: list[str]  # parameters that the file lacks with good reason
    inputs: list[str]
    outputs: dict[str, str]  # each with its dtype
    values: dict[str, list[int]]  # by id: the route to each dense tensor's op or block, then its index there
    ops: dict[str, list[int]]  # by name: a result of one such op, addressed likewise
    devices: list[str]

    @classmethod
    def load(cls, directory: Path) -> Plan:
        return cls(**json.loads((directory / PLAN).read_text("utf-8")))


def read_arrays(path: Path) -> wire.Arrays:
    with open(path, "rb") as file:
        return wire.receive(file)[1]
