"""The one place that gives a verdict.

Each job gathers what it saw in an ``Assessment``: groups, findings, and the obstacles to a match.
``conclude`` turns that into the result, whose verdict and coverage no other code sets.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import msgspec

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.agent.common.eager_format import FUNCTION_KEY
from cinnbisect.agent.common.error_source import DECOMPOSING
from cinnbisect.agent.common.watch import CureRequest, Symptom, Watch
from cinnbisect.analysis.source_names import name_sources
from cinnbisect.model.reasons import Code, Reason
from cinnbisect.model.result import Coverage, Finding, Group, Result, Unchecked, Verdict
from cinnbisect.model.run import Run, RunInfo

_SIGNALS = 128  # from here on, a shell's exit status names a signal


@dataclass
class Assessment:
    base: RunInfo
    other: RunInfo
    tolerance: Tolerance = field(default_factory=Tolerance)
    groups: list[Group] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    obstacles: list[Reason] = field(default_factory=list)  # the most important first
    unchecked: dict[int, Reason] = field(default_factory=dict)  # by group: why it was first left unjudged
    changed: int | None = None  # see `Coverage`
    symptom: Symptom | None = None
    watch: Watch | None = None
    cure: CureRequest | None = None  # how the symptom's call could be run again with kernels replaced
    knew_the_cure: bool = False  # the walk had the trials of that cure
    symptom_is_rounding: bool = False  # one within the tolerance, whose kernels are as accurate as their ops
    eager_watch: Watch | None = None
    watched_calls: set[int] = field(default_factory=set)  # their results were compared, so no group has to be
    red_tests: list[str] = field(default_factory=list)  # what the compiler does to each, short of a finding
    stages: list[str] = field(default_factory=list)  # this and the next two are as in `Result`
    stages_left_out: list[str] = field(default_factory=list)
    stage: str | None = None
    # For a source that is too long to keep a group for each row: its rows, and those that were judged.
    rows: tuple[int, int] | None = None
    steps: list[int] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    remark: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    runs: tuple[Run, Run] | None = None  # for the page, where the runs lie in no run directory

    def rule_out_match(self, text: str, code: Code = Code.IN_DOUBT, first: bool = False) -> None:
        self.obstacles.insert(0 if first else len(self.obstacles), Reason(code, text))


def not_compared(base: RunInfo, other: RunInfo, text: str) -> Assessment:
    return Assessment(base, other, obstacles=[Reason(Code.NOT_COMPARED, text)])


def inconclusive(base: RunInfo, other: RunInfo, text: str) -> Result:
    """Return the result for runs that were not compared at all."""
    return conclude(not_compared(base, other, text))


def conclude(seen: Assessment) -> Result:
    name_sources([*seen.groups, *seen.findings], seen.base.command)
    coverage = _coverage(seen)
    verdict, reason = _verdict(seen, coverage)
    gaps = [gap.text for gap in seen.obstacles if gap.code is Code.PARTLY_COMPARED and gap.text != reason]
    red = [text for text in seen.red_tests if text != reason]
    return Result(
        verdict=verdict,
        profile=seen.other.profile,
        reason=reason,
        coverage=coverage,
        symptom=seen.symptom,
        watch=seen.watch,
        findings=seen.findings,
        stage="prim" if verdict == "crash" and seen.other.activity.startswith(DECOMPOSING) else seen.stage,
        stages=seen.stages,
        stages_left_out=seen.stages_left_out,
        eager_watch=seen.eager_watch,
        base=seen.base,
        other=seen.other,
        tolerance=seen.tolerance,
        steps=seen.steps,
        ranks=seen.ranks,
        notices=list(dict.fromkeys([*gaps, *red, *seen.notices])),
        remark=seen.remark,
        details=seen.details,
        groups=seen.groups,
    )


def beside_the_crash(result: Result) -> Result:
    """Return a crash's result as that of the wrong values that came before it."""
    return msgspec.structs.replace(result, verdict="mismatch")


def _coverage(seen: Assessment) -> Coverage:
    """A group is checked when it was judged in every call that ran it, or was found wrong in one."""
    if seen.rows is not None:
        return Coverage(*seen.rows)
    unchecked = [Unchecked(group.id, group.reason) for group in seen.groups if group.reason]
    summarized = sum(
        not group.reason and any(check.summarized for check in group.checks) for group in seen.groups
    )
    return Coverage(len(seen.groups), len(seen.groups) - len(unchecked), summarized, unchecked, seen.changed)


def why_unusable(base: RunInfo) -> str:
    """Say why a base run cannot serve as the reference, if it cannot."""
    return f"the base run failed: {base.detail}" if base.ending in ("failed", "timeout") else ""


def has_crashed(other: RunInfo) -> bool:
    """Say whether a run failed in a way that may be the compiler's fault."""
    return other.ending in ("failed", "timeout") and not other.excuse


def _verdict(seen: Assessment, coverage: Coverage) -> tuple[Verdict, str]:
    uncompared = [obstacle.text for obstacle in seen.obstacles if obstacle.code is Code.NOT_COMPARED]
    if reason := next(iter(uncompared), why_unusable(seen.base)):
        return "inconclusive", reason
    if has_crashed(seen.other) and not _failed_of_its_symptom(seen):
        if seen.base.ending == "incomplete":  # it might have failed too, had it gone on
            return "inconclusive", _incomplete("base", seen.base)
        return "crash", seen.other.detail
    if seen.findings:
        return "mismatch", ""
    if seen.symptom is not None:
        return _unexplained(seen, seen.symptom)
    if seen.red_tests:
        return "mismatch", seen.red_tests[0]
    reason = _why_no_match(seen, coverage)
    return ("inconclusive", reason) if reason else ("match", "")


def _failed_of_its_symptom(seen: Assessment) -> bool:
    """A script that tests its own results fails after a wrong one. The wrong result is then the fault."""
    symptom, info = seen.symptom, seen.other
    if symptom is None or symptom.error or info.activity or not 0 < (info.exit_status or 0) < _SIGNALS:
        return False
    return not info.error or symptom.key.startswith(FUNCTION_KEY)


def _unexplained(seen: Assessment, symptom: Symptom) -> tuple[Verdict, str]:
    """Rule on a symptom that no finding explains. It is never a match."""
    if symptom.within_tolerance:
        return "inconclusive", (
            f"a result at step {symptom.step} differs by more than rounding explains, though within the "
            "tolerance, and its kernels could not all be judged. Give --rtol to accept such a difference"
        )
    if symptom.error or symptom.key.startswith(FUNCTION_KEY):
        return "mismatch", symptom.cause
    if symptom.call is None:
        return "mismatch", "no group can be named, because the call came out right when it was recorded"
    checks = [check for group in seen.groups for check in group.checks if check.call == symptom.call]
    if open_checks := [check for check in checks if check.reason]:
        why = Counter(check.reason for check in open_checks).most_common(1)[0][0]
        return "mismatch", f"no group can be named; {len(open_checks)} could not be judged, because {why}"
    return "inconclusive", (
        "a result differs, yet no group of that call is less accurate than its ops. "
        "The program may amplify rounding: try it in float64, or give a larger --rtol"
    )


def _why_no_match(seen: Assessment, coverage: Coverage) -> str:
    """A match is earned. It is never what is left when nothing was found."""
    base, other = seen.base, seen.other
    if other.excuse:
        return f"the compiled run failed ({other.detail}), but {other.excuse}"
    for name, info in (("base", base), ("compiled", other)):
        if info.ending == "incomplete":
            return _incomplete(name, info)
    if base.has_failed and not other.has_failed:
        return f"only the base run fails, with {base.detail}. See by hand whether it always does"
    if seen.obstacles:
        return seen.obstacles[0].text
    unjudged = [
        group
        for group in seen.groups
        if group.reason
        and not (group.checks and all(c.call in seen.watched_calls for c in group.checks if c.reason))
    ]
    if unjudged or (seen.rows is not None and coverage.checked < coverage.groups) or not coverage.groups:
        return f"only {coverage.checked} of {coverage.groups} groups could be checked{_why(seen, unjudged)}"
    return ""


def _why(seen: Assessment, unjudged: list[Group]) -> str:
    if not unjudged:
        return ". Check that both sides come from the same script and steps"
    text = Counter(group.reason for group in unjudged).most_common(1)[0][0]
    reason = seen.unchecked.get(next(group.id for group in unjudged if group.reason == text))
    return f", mostly because {text}. {reason.next_step if reason else 'Find the others in the report'}"


def _incomplete(name: str, info: RunInfo) -> str:
    return f"the {name} run is incomplete: {info.detail or 'its recording was killed'}. Run it again"
