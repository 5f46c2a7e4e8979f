"""What checking each compiled call against a reference showed, and the cure of a symptom."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .compare import Comparison

ALL_NAN = "its results are NaN or Inf with and without the compiler"


@dataclass
class Symptom:
    """A result that differs from the reference's, on the same inputs, by more than rounding explains."""

    step: int
    turn: int  # counts the compiled calls of the step
    phase: Literal["forward", "backward"]
    program: str
    key: str
    result: str  # a label; empty where the call raised
    output: Comparison | None = None  # None for a large parameter, of which only a checksum was kept
    others: int = 0  # further results of the call that are wrong
    call: int | None = None  # a position in the compiled run's calls; None if the call was not recorded
    rank: int = 0
    # Such a difference is a fault only if the walk finds a kernel that is far less accurate than its ops.
    within_tolerance: bool = False
    error: str = ""  # what the compiled call raised, while the reference did not
    kernel: int | None = None  # the position of the kernel that raised
    wrong_calls: int = 1  # how often the call went wrong, of the times that it was run on these inputs
    calls: int = 1
    test: str = ""  # the unit test that was running
    # The rest is for `to_static` against eager mode.
    cause: str = ""  # a sentence
    sources: list[dict[str, Any]] = field(default_factory=list)  # each with the fields of `Source`
    wrong: list[str] = field(default_factory=list)  # the labels of all wrong results


@dataclass
class Overwrite:
    """A kernel changes a value that is still needed. Both are positions in the graph of kernels."""

    key: str  # of the program
    step: int
    writer: int
    value: int
    change: Comparison | None = None
    earlier: bool = False  # the value is that of the program's previous call


@dataclass
class CurvePoint:
    step: int
    error: float  # the largest of any result, as a share of its scale
    # The mean of the first output, uncompiled and compiled. None where it is not finite.
    expected: float | None = None
    actual: float | None = None


@dataclass
class Watch:
    """The ledger of compiled calls."""

    calls: int = 0
    unchanged: int = 0  # of programs that the compiler left as they were, which need no watching
    watched: int = 0
    # Of the calls in the range that was asked for, those that leave nothing to check. None if not counted.
    covered: int | None = None
    repeated: int = 0  # how often a call came out right when `Settings.repeats` asked to run it again
    rounded: int = 0  # of the watched ones, those whose results differ by rounding alone
    amplified: int = 0  # of those, the ones in which rounding carries an output past the tolerance
    largest_rounding: float = 0.0
    steps: list[tuple[int, int]] = field(default_factory=list)  # the ranges in which no call was left out
    sampled_steps: int = 0  # further steps, on the way to a late one
    unwatched: dict[str, int] = field(default_factory=dict)  # by reason
    undecided: str = ""  # why some results could be neither blamed nor cleared; this rules out a match
    eager_error: str = ""  # what a function raised in eager mode, where it ran under `to_static`
    curve: list[CurvePoint] = field(default_factory=list)


@dataclass
class WatchFile(Watch):
    compares: bool = True  # otherwise the run had no reference, and the file holds only overwrites
    symptom: Symptom | None = None  # its `call` counts within the process
    symptoms: list[Symptom] = field(default_factory=list)  # against eager mode: the first of each function
    overwrites: list[Overwrite] = field(default_factory=list)


class Link(NamedTuple):
    """A value of the compiled program, and the value of the ops that it stands for."""

    value: int
    base_value: int
    negated: bool


@dataclass
class Replacement:
    """How to compute a kernel's outputs with ops. The last of ``kernels`` names it."""

    kernels: list[int]  # more than one where the values between them have no counterpart
    feeds: list[Link]
    outputs: list[Link]


@dataclass
class CureRequest:
    suspects: list[list[int]]  # the kernels of each finding, which are tried first
    replacements: list[Replacement]


@dataclass
class CureTrial:
    kernels: list[int]
    cures: bool


@dataclass
class CureTrials:
    repeats: bool  # the symptom showed again when the call was run with nothing replaced
    trials: list[CureTrial] = field(default_factory=list)
    minimal: list[int] | None = None  # kernels whose replacement cures, none of which can be spared
