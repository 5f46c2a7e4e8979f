"""Decide whether another run of the script shows the fault that is sought."""

from __future__ import annotations

from cinnbisect.model.result import Finding, Group, Result
from cinnbisect.search.journal import TrialOutcome, crash_cause


def judge_trial(sought: Result, found: Result) -> TrialOutcome:
    """Say whether ``found`` shows the first fault of ``sought``. Both have the same base run."""
    if sought.verdict == "crash":
        if found.verdict == "crash" and crash_cause(found.reason) == crash_cause(sought.reason):
            return TrialOutcome("bad", text=found.reason)
    elif _same_symptom(sought, found) and not (sought.findings and found.findings):
        return TrialOutcome("bad")
    elif not sought.findings:
        if found.verdict == "mismatch":
            return TrialOutcome("cannot tell", text="another result or group is wrong")
    elif any(_same_place(sought, found, finding) for finding in found.findings):
        return TrialOutcome("bad")
    if found.verdict == "crash":
        return TrialOutcome("cannot tell", text=f"it fails in another way: {found.reason}")
    if found.verdict == "inconclusive":
        return TrialOutcome("cannot tell", text=found.reason)
    for group in found.groups if sought.verdict != "crash" and sought.findings else ():
        if group.reason and _same_place(sought, found, group):
            return TrialOutcome("cannot tell", text=f"the suspect ops were not checked: {group.reason}")
    new = [
        finding
        for finding in found.findings
        if not any(_same_place(sought, found, finding, earlier) for earlier in sought.findings)
    ]
    return TrialOutcome("good", text="another group is wrong" if found.findings else "", moved=bool(new))


def _same_symptom(sought: Result, found: Result) -> bool:
    """A trial tries no cure, so it may show a symptom without naming the group that only a cure finds."""
    ours, theirs = sought.symptom, found.symptom
    return bool(
        ours and theirs and (ours.key, ours.step, ours.result) == (theirs.key, theirs.step, theirs.result)
    )


def _same_place(sought: Result, found: Result, other: Finding | Group, first: Finding | None = None) -> bool:
    """Other passes make other groups, so two faults are the same if they share an op of the base program."""
    first = first or sought.findings[0]
    group = other if isinstance(other, Group) else found.groups[other.group]
    own = sought.groups[first.group]
    # A call that was recorded for its symptom has no base call, and counts by its program's name.
    calls = {check.base_call for check in own.checks}
    if other.phase != first.phase or calls.isdisjoint(check.base_call for check in group.checks):
        return False
    if calls == {None} and own.program != group.program:
        return False
    if not (own.op_nodes and group.op_nodes):
        return (other.ops, other.sources) == (first.ops, first.sources)
    ours = {index for number in first.groups or [first.group] for index in sought.groups[number].op_nodes}
    members = [found.groups[number] for number in other.groups] if isinstance(other, Finding) else []
    return any(index in ours for member in (group, *members) for index in member.op_nodes)
