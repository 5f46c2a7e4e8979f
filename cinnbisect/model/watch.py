"""What checking each compiled call against the uncompiled program showed, and the cure of a symptom."""

from __future__ import annotations

from msgspec import Struct

from cinnbisect.model.comparison import Comparison
from cinnbisect.model.graph import Phase


class Symptom(Struct):
    """A result that differs from the uncompiled one, on the same inputs, by more than rounding explains."""

    step: int
    turn: int  # counts the compiled calls of the step
    phase: Phase
    program: str
    key: str
    result: str  # a label of `Graph.outputs`, or `earlier:` before that of an earlier call's output
    output: Comparison | None = None  # None for a large parameter, of which only a checksum was kept
    others: int = 0  # further results of the call that are wrong
    call: int | None = None  # a position in the compiled run's calls; None if the call was not recorded
    rank: int = 0


class Overwrite(Struct):
    """A kernel changes a value that is still needed. Both are positions in the graph of kernels."""

    key: str  # of the program
    step: int
    writer: int
    value: int
    change: Comparison | None = None
    earlier: bool = False  # the value is that of the program's previous call


class CurvePoint(Struct):
    step: int
    error: float  # the largest of any result, as a share of its scale
    # The mean of the first output, uncompiled and compiled. None where it is not finite.
    expected: float | None = None
    actual: float | None = None


class Watch(Struct):
    """The counts are of compiled calls."""

    calls: int = 0
    unchanged: int = 0  # of programs that the compiler left as they were, which need no watching
    watched: int = 0
    rounded: int = 0  # of the watched ones, those whose results differ by rounding alone
    amplified: int = 0  # of those, the ones in which rounding carries an output past the tolerance
    largest_rounding: float = 0.0
    steps: list[tuple[int, int]] = []  # the inclusive ranges in which no call was left out as a sample
    sampled_steps: int = 0  # further steps, on the way to a late one
    unwatched: dict[str, int] = {}  # by reason
    undecided: str = ""  # why some results that differ could be neither blamed nor cleared
    curve: list[CurvePoint] = []


class Link(Struct, frozen=True, array_like=True):
    """A value of the compiled program, and the value of the ops that it stands for."""

    value: int
    base_value: int
    negated: bool


class Replacement(Struct):
    """How to compute a kernel's outputs with ops. The last of ``kernels`` names it."""

    kernels: list[int]  # more than one where the values between them have no counterpart
    feeds: list[Link]
    outputs: list[Link]


class CureRequest(Struct):
    rank: int
    step: int
    turn: int
    key: str
    suspects: list[list[int]]  # the kernels of each finding, which are tried first
    replacements: list[Replacement]


class CureTrial(Struct):
    kernels: list[int]
    cures: bool


class CureTrials(Struct):
    repeats: bool  # the symptom showed again when the call was run with nothing replaced
    trials: list[CureTrial] = []
    minimal: list[int] | None = None  # kernels whose replacement cures, none of which can be spared
