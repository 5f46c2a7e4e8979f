"""What ``sweep.json`` holds, and how the faults of many cases become a few causes."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from cinnbisect.model.errors import InputError
from cinnbisect.model.result import EXIT_CODES, Verdict
from cinnbisect.report import wording

SWEEP, SWEEP_FORMAT = "sweep.json", 1
FAILING = ("mismatch", "crash")

Effect = Literal[
    "is wrong",
    "has a wrong gradient",
    "is right only",  # the base is the wrong side
    "raises",
    "kills the process",
    "hangs",
    "rounds past a test's tolerance",
]
# Against a baseline. A cause that is gone is `untested` if its cases could not have shown it this time.
Standing = Literal["new", "known", "fixed", "untested"]

_STAGES = {"static": "to_static", "prim": "decomposition"}
_ERROR_WORDS = 8  # Paddle's messages say first what is wrong, and then quote the program's own values


class CaseFault(Struct, omit_defaults=True):
    """One fault of one case. The fields up to ``only_in`` say which fault it is, and the rest where."""

    stage: str
    effect: Effect
    ops: list[str] = []  # the fewest that show it
    passes: list[str] = []  # the fewest that make it
    denied: list[str] = []  # the op types that CINN must leave alone to avoid it
    error: str = ""
    only_in: str = ""  # the case's digest, if too little is known to liken the fault to any other
    result: str = ""  # the directory that holds it, within the sweep's
    finding: int = 0  # a position among that result's faults: its crash, if any, and then its findings
    where: str = ""  # its test and source lines
    note: str = ""
    is_reducible: bool = True  # it is a crash, or names a wrong group
    reduced: bool = False  # otherwise `ops` are all of its group's

    @property
    def cause(self) -> str:
        """Nothing of the day, the machine or the other cases goes into this id."""
        names = (sorted(names) for names in (self.ops, self.passes, self.denied))
        traits = [self.stage, self.effect, *names, gist(self.error), self.only_in]
        return hashlib.sha256(msgspec.json.encode(traits)).hexdigest()[:8]

    @property
    def title(self) -> str:
        if len(self.passes) > 1:
            under = f"{self.passes[-1]}, after {wording.listed(self.passes[:-1])}"
        else:
            under = "".join(self.passes) or _STAGES.get(self.stage, "the compiler")
        denial = f", unless {wording.listed(self.denied)} is denied" if self.denied else ""
        return f"{wording.op_chain(self.ops) or 'an unknown op'} {self.effect} under {under}{denial}"


def gist(error: str) -> str:
    """Return an error without the sizes, names and paths that differ between two cases of one fault."""
    text = re.sub(r"\[[^\]]*\]|\(at .*|\S*[\d/]\S*", " ", error)
    return " ".join(text.split()[:_ERROR_WORDS])


class SweptCase(Struct):
    path: str
    verdict: Verdict | Literal["broken"]
    causes: list[str] = []
    result: str = ""
    reason: str = ""
    faults: list[CaseFault] = []
    # Why it may have further faults. Empty if all of it was checked, with the known faults out of the way.
    unexplored: str = ""
    left_out: list[str] = []  # the passes, or else the ops, that were kept from the compiler to get further
    profile: str = ""
    paddle: str = ""
    size: int = 0  # its number of groups, or of ops if it crashed
    digest: str = ""  # of its files
    seconds: float = 0.0
    known: bool = False  # the baseline has all of its causes, or could not judge it either

    @property
    def exit_code(self) -> int:
        return 0 if self.known else EXIT_CODES["inconclusive" if self.verdict == "broken" else self.verdict]


class Cause(Struct):
    id: str
    title: str
    cases: list[str]  # the smallest first
    stage: str = ""
    ops: list[str] = []
    passes: list[str] = []
    error: str = ""
    standing: Standing | None = None
    report: str = ""  # the path of its report.md; empty until the reproducer has been attempted
    reproducer: str = ""
    note: str = ""  # why there is no reproducer
    in_predictor: bool | None = None  # whether Paddle Inference's own Predictor has the fault too
    predictor: str = ""  # the same in words


class SweepFile(Struct, kw_only=True):
    format: int
    finished: bool = False
    cases: list[SweptCase]
    causes: list[Cause]
    gone: list[Cause] = []  # the baseline's causes that no case has now
    passed_over: list[str] = []  # scripts and modules that were not taken for cases
    question: str = ""  # a digest of the options, so that only the same sweep resumes this one

    @property
    def exit_code(self) -> int:
        codes = {case.exit_code for case in self.cases}
        return 1 if 1 in codes else max(codes, default=0)


def read_sweep(path: Path) -> SweepFile:
    file = path / SWEEP if path.is_dir() else path
    try:
        sweep = msgspec.json.decode(file.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=SweepFile)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}. Give the --out of a sweep.") from error
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise InputError(f"{file} is damaged, or is not a sweep's: {error}. Sweep again.") from error
    if sweep.format != SWEEP_FORMAT:
        raise InputError(f"{file} has format {sweep.format}, which this release cannot read. Upgrade it.")
    return sweep


def group(cases: list[SweptCase]) -> list[Cause]:
    """Return the causes, those with the most cases first."""
    causes: dict[str, Cause] = {}
    for case in sorted(cases, key=lambda case: (case.size, case.path)):
        faults = {fault.cause: fault for fault in reversed(case.faults)}
        case.causes = list(dict.fromkeys(fault.cause for fault in case.faults))
        for name, fault in faults.items():
            new = Cause(name, fault.title, [], fault.stage, fault.ops, fault.passes, fault.error)
            causes.setdefault(name, new).cases.append(case.path)
    return sorted(causes.values(), key=lambda cause: (-len(cause.cases), cause.id))


def compare_with_baseline(sweep: SweepFile, old: SweepFile) -> None:
    """Cases are paired by path or else by content, since yesterday's checkout may have been elsewhere."""
    known, present = {cause.id for cause in old.causes}, {cause.id for cause in sweep.causes}
    by_path, by_digest = {c.path: c for c in sweep.cases}, {c.digest: c for c in sweep.cases if c.digest}
    now = {case.path: by_path.get(case.path) or by_digest.get(case.digest) for case in old.cases}
    for cause in sweep.causes:
        cause.standing = "known" if cause.id in known else "new"
    for case in sweep.cases:
        case.known = bool(case.causes) and known.issuperset(case.causes)
    for then in old.cases:
        if (again := now[then.path]) and again.verdict == then.verdict in ("broken", "inconclusive"):
            again.known = True
    sweep.gone = []
    for cause in (cause for cause in old.causes if cause.id not in present):
        tried = [again for path in cause.cases if (again := now.get(path))]
        fixed = tried and all(_would_show_it(again, cause, old) for again in tried)
        standing: Standing = "fixed" if fixed else "untested"
        sweep.gone.append(Cause(cause.id, cause.title, cause.cases, standing=standing))


def _would_show_it(case: SweptCase, cause: Cause, old: SweepFile) -> bool:
    """A fault that could not be reduced this time gets another id, and may still be the same one."""
    known = {other.id for other in old.causes}
    same_profile = any(then.profile == case.profile for then in old.cases if then.path in cause.cases)
    disguised = any(
        not fault.ops or (set(fault.ops) & set(cause.ops) and fault.cause not in known)
        for fault in case.faults
    )
    hidden = case.unexplored or set(case.left_out) & {*cause.passes, *cause.ops}
    return same_profile and case.verdict in ("match", *FAILING) and not (hidden or disguised)
