"""Read the faults out of one case's result."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from cinnbisect.model.graph import Source
from cinnbisect.model.result import Finding, Result
from cinnbisect.report import wording
from cinnbisect.sweep.causes import CaseFault, Effect

# These only hand an op its attributes or a list of tensors, and come and go with how it was called.
_PLUMBING = ("full", "full_int_array", "combine")


def op_names(ops: Iterable[str]) -> list[str]:
    names = [name.rpartition(".")[2] for name in ops]
    return [name for name in names if name not in _PLUMBING] or names


def is_the_predictors(result: Result) -> bool:
    """A Predictor's faults come with their fewest ops and passes, and each was looked for past the others."""
    return any(model.get("faults") for model in result.details.get("deployed", ())) and not result.base.path


def _ops_of(finding: Finding) -> list[str]:
    """Against eager mode a finding may only name a variable, which tells nothing. Its line's calls do."""
    if not any(name.startswith("value of ") for name in finding.ops):
        return op_names(finding.ops)
    return [name for source in finding.sources for name in re.findall(r"(\w+)\(", source.text)]


def _where(test: str, sources: Sequence[Source]) -> str:
    return ", ".join(filter(None, [test, wording.places(sources)]))


def faults_of(result: Result, directory: str, stage: str, digest: str) -> list[CaseFault]:
    """Return at least one fault, for a mismatch or a crash. ``stage`` is that of the profile."""
    stage, other, faults = result.stage or stage, result.other, []
    if result.verdict == "crash":
        effect: Effect = (
            "hangs" if other.ending == "timeout" else "raises" if other.error else "kills the process"
        )
        running = next((test.name for test in other.tests if test.outcome == "running"), "")
        crash = CaseFault(stage, effect, op_names(other.failed_group), result.passes or [], error=other.error)
        crash.where = _where(running, result.sources_of_fault)
        faults.append(crash)
    # What is wrong before a crash is found again, and can be reduced, in the run that gets past the crash.
    for finding in result.findings if is_the_predictors(result) or not faults else ():
        effect = "has a wrong gradient" if finding.phase == "backward" else "is wrong"
        fault = CaseFault(
            finding.stage or stage, effect, _ops_of(finding), finding.passes, finding=len(faults)
        )
        if finding.proof and finding.proof.favours == "compiled":
            fault.effect = "is right only"
        elif finding.kind == "raises":
            fault.effect, fault.error = "raises", finding.note.removeprefix("it raises ")
        fault.where = _where(finding.test, finding.sources)
        faults.append(fault)
    for test in (test for test in other.tests if test.note):
        effect = "rounds past a test's tolerance" if test.rounded_by else "raises"
        fault = CaseFault(
            stage, effect, op_names(test.rounded_by), error="" if test.rounded_by else test.error
        )
        fault.where, fault.note, fault.is_reducible = test.name, test.note, False
        faults.append(fault)
    faults = faults or [CaseFault(stage, "is wrong", is_reducible=False)]
    for fault in faults:
        fault.result, fault.reduced = directory, is_the_predictors(result)
        fault.only_in = "" if fault.ops else digest
    return faults
