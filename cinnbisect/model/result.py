"""The one result type. The terminal text, ``report.json`` and the HTML page are all views of it."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from cinnbisect.agent.common.compare import Comparison, Element, Tolerance
from cinnbisect.agent.common.watch import Symptom, Watch
from cinnbisect.model.graph import Phase, Source
from cinnbisect.model.run import RunInfo

REPORT_FORMAT = 1

Verdict = Literal["match", "mismatch", "crash", "inconclusive"]
Status = Literal["agrees", "wrong", "inherits", "unchecked"]
FindingKind = Literal[
    "value",  # its output is outside the tolerance
    "overwrite",  # it writes to memory that holds another value
    "cure",  # its recorded output shows nothing, but replacing it removes the symptom
    "rewrite",  # each kernel computes its own body rightly, but the bodies do not compute what the ops do
    "distribution",  # its random numbers are drawn wrongly
    "raises",  # it raises an exception, and its ops do not
]

EXIT_CODES: dict[Verdict, int] = {"match": 0, "mismatch": 1, "crash": 1, "inconclusive": 125}


class Proof(Struct, frozen=True):
    """What the group's ops gave, unfused, on the compiled run's own inputs."""

    ops_error: float | None  # the largest distance from float64; None where that replay is impossible
    kernel_error: float | None  # likewise, and None also where the kernel's output is not finite
    favours: Literal["base", "compiled", "neither"]


class Pair(Struct, frozen=True, array_like=True):
    """A value of the compiled run, and the base program's value that it stands for."""

    value: int
    base_value: int | None


class ErrorMap(Struct):
    """Where the wrong elements of a tensor lie. Each byte is the percentage that is off in one block."""

    shape: tuple[int, ...]
    off: int
    pattern: list[str]  # in words
    rows: int  # the tensor as a matrix, whose columns are its last axis longer than 1
    columns: int
    cells: list[bytes]  # the blocks of that matrix
    axes: dict[int, bytes]  # the blocks along each axis longer than 1
    worst: list[Element]


class Check(Struct, omit_defaults=True):
    """A group's outcome in one call."""

    call: int  # a position in the compiled run's calls
    base_call: int | None
    rank: int
    step: int
    status: Status
    error: float | None = 0.0  # the largest `needed_rtol` against the base run; None if infinite or unknown
    reason: str = ""  # why it could not be judged; an inheriting group has one too, unless replay cleared it
    summarized: bool = False
    replayed: bool = False  # the base run lacks its output, so `error` is against its ops on the same inputs


class Group(Struct):
    """A kernel with the ops that it replaces."""

    id: int
    program: str
    phase: Phase
    kernels: list[str]
    ops: list[str]
    sources: list[Source]
    layer: str = ""
    members: list[str] = []  # the compiler's own account of the kernel, where it gives one
    status: Status = "unchecked"
    reason: str = ""
    parents: list[int] = []  # the groups whose outputs it reads
    kernel_nodes: list[int] = []  # positions in the compiled run's `Program.kernels`
    op_nodes: list[int] = []  # positions in the base run's `Program.ops`
    inputs: list[Pair] = []
    outputs: list[Pair] = []
    checks: list[Check] = []
    function: str = ""  # the name of the generated function, where the compiler gives it
    role: str = ""  # what a kernel does that stands for no op, such as joining weights
    cause: int | None = None  # the `group` of the finding whose error it makes or inherits
    note: str = ""  # why a wrong group that has no finding of its own is wrong
    value_names: dict[int, str] = {}  # by `Pair.value`, for a source of runs that names its tensors


class Finding(Struct):
    """A group that makes an error, as opposed to inheriting one."""

    group: int
    confirmed: bool
    rank: int
    step: int
    phase: Phase
    kernels: list[str]
    ops: list[str]
    sources: list[Source]
    output: Comparison | None = None  # against the replay if confirmed, else against the base run
    proof: Proof | None = None
    evidence: str = ""  # why it is blamed, for a source of runs that has no unfused ops to replay
    note: str = ""
    layer: str = ""
    groups: list[int] = []  # more than `group` where the boundary between kernels is unknown
    op_nodes: list[int] = []
    call: int = 0
    base_call: int | None = None
    value: Pair | None = None  # the wrong output
    feeds: list[Pair] = []  # the values from which `op_nodes` compute it
    steps: list[int] = []
    ranks: list[int] = []
    inherited_by: int = 0
    workaround: str = ""
    kind: FindingKind = "value"
    functions: list[str] = []  # the generated functions' names
    source: Source | None = None  # of the op that computes the wrong output; one of `sources`
    # Whether the symptom went when the call ran again with the group's ops in place of its kernels.
    cured: bool | None = None  # None if that was not tried
    cure: str = ""  # the same in words
    passes: list[str] = []  # the smallest set of passes that makes this fault, where that was searched
    test: str = ""  # the unit test that made the call
    occurrences: int = 1  # how many kernels of the call are this same fault; the cure replaces them together
    repeats: list[int] = []  # the groups of the other occurrences
    map: ErrorMap | None = None  # against the replay, where the base run did not keep that output
    overwritten: Pair | None = None  # for an overwrite: the value that it destroys, which `output` describes
    stage: str | None = None  # static, prim or compiler, where one result has faults of several stages
    table: list[list[str]] = []  # evidence as a small table, whose first row is its header


class Unchecked(Struct, frozen=True):
    group: int
    reason: str


class Coverage(Struct):
    groups: int = 0
    checked: int = 0
    summarized: int = 0  # of the checked groups, those judged from summaries alone
    unchecked: list[Unchecked] = []
    changed: int | None = None  # the groups that the compiler made or changed; None without a compiler


class Result(Struct, kw_only=True):
    format: int = REPORT_FORMAT
    verdict: Verdict
    profile: str
    reason: str = ""  # for `crash` and `inconclusive`
    workaround: str = ""  # for `crash`; a finding has its own
    coverage: Coverage
    symptom: Symptom | None = None
    watch: Watch | None = None  # None where no call could be checked against an uncompiled program
    eager_watch: Watch | None = None  # of `to_static` against eager mode
    findings: list[Finding] = []
    stages: list[str] = []  # which of static, prim and compiler were compared
    stages_left_out: list[str] = []
    stage: str | None = None  # the one at fault
    passes: list[str] | None = None
    base: RunInfo
    other: RunInfo
    tolerance: Tolerance = Tolerance()
    steps: list[int] = []
    ranks: list[int] = []
    notices: list[str] = []
    remark: str = ""  # for the first line, such as why this profile was chosen
    next_commands: list[str] = []
    details: dict[str, Any] = {}  # what only one job has to say, under that job's name
    groups: list[Group] = []

    @property
    def sources_of_fault(self) -> list[Source]:
        """The user's lines of the crash, or else of the first finding."""
        if self.verdict == "crash":
            call = [self.other.error_source] if self.other.error_source else []
            return self.other.failed_group_sources or call
        return self.findings[0].sources if self.findings else []

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]
