"""Name the unit test of each finding, and account for the tests that end differently in the two runs."""

from __future__ import annotations

import math

from cinnbisect.agent.common.watch import Symptom
from cinnbisect.analysis.verdict import Assessment
from cinnbisect.model.result import Check, Group
from cinnbisect.model.run import Run
from cinnbisect.model.unit_test import UnitTest

# Of the expected values' size. A test that is further off is not said to be red by rounding: it may compare
# something else than the compiled calls' results. This is the default tolerance of bfloat16, roughly.
MAX_ROUNDING = 0.05
_ALONE = "Run that test alone, to see whether it depends on the others or on chance"


def judge_tests(seen: Assessment, other: Run) -> None:
    tests = other.info.tests
    for finding in seen.findings:
        finding.test = _name_at(other, finding.step, finding.call)
    if seen.symptom is not None:
        seen.symptom.test = _name_at(other, seen.symptom.step, seen.symptom.call)
    is_covered = not seen.obstacles
    before = {test.name: test for test in seen.base.tests}
    for test in tests:
        then = before.pop(test.name, None)
        if test.outcome == "running":  # the ending of the run answers for it
            continue
        if then is None or then.outcome == "running":
            if test.outcome == "red":
                seen.rule_out_match(
                    f"{test.name} is red, and the base run never ended it: {test.error}. {_ALONE}"
                )
        elif then.outcome == "green" and test.outcome == "red":
            _explain(test, seen, other, is_covered)
        elif then.outcome != test.outcome:
            seen.rule_out_match(
                f"{test.name} is {then.outcome} in the base run, but {test.outcome} compiled. {_ALONE}"
            )
        elif test.outcome == "red":
            seen.rule_out_match(
                f"{test.name} is red without the compiler too, so not all of it ran: {then.error}. "
                "Mend it, or leave it out"
            )
    if before and other.info.ending == "finished":
        seen.rule_out_match(f"the compiled run never ran {next(iter(before))}. {_ALONE}")


def _is_its_call(test: UnitTest, other: Run, step: int, call: int | None) -> bool:
    """Each process counts its own steps."""
    made = None if call is None or call >= len(other.calls) else other.calls[call]
    return test.has_step(step) and (made is None or test.process == f"rank-{made.rank}.{made.process}")


def _name_at(other: Run, step: int, call: int | None) -> str:
    names = {test.name for test in other.info.tests if _is_its_call(test, other, step, call)}
    return names.pop() if len(names) == 1 else ""


def _explain(test: UnitTest, seen: Assessment, other: Run, is_covered: bool) -> None:
    """Say why a test is red only when compiled, unless a finding or a symptom in it does."""
    checks: list[tuple[Group, Check]] = [
        (group, check)
        for group in seen.groups
        for check in group.checks
        if _is_its_call(test, other, check.step, check.call)
    ]
    symptoms: list[Symptom] = [*other.symptoms, *other.eager_symptoms]
    red = f"{test.name} is red only when compiled"
    seen.rule_out_match(f"{red}: {test.error}")
    if any(check.status == "wrong" for _, check in checks) or any(
        _is_its_call(test, other, found.step, found.call) and not found.within_tolerance for found in symptoms
    ):
        return
    moved = min(((c.call, g.id, g, c) for g, c in checks if c.error), key=lambda x: x[:2], default=None)
    is_right = is_covered and all(c.status == "agrees" or c.call in seen.watched_calls for _, c in checks)
    if not test.asserted:
        test.note = f"{red}, with {test.error}"
    elif moved and is_right and (test.gap is None or test.gap <= MAX_ROUNDING * test.scale):
        test.rounded_by = moved[2].ops
        test.note = f"{red}. {_rounding(test, moved[2], moved[3])}"
    else:  # nothing shows that the compiler has a part in it
        seen.rule_out_match(
            f"{red}, yet none of its calls was seen to be wrong: {test.error}. {_ALONE}", first=True
        )
        return
    seen.red_tests.append(test.note)


def _rounding(test: UnitTest, group: Group, check: Check) -> str:
    ops = ", ".join(name.rpartition(".")[2] for name in group.ops)
    place = "".join(f" at {source.file.rpartition('/')[2]}:{source.line}" for source in group.sources[:1])
    if test.gap is None or test.needed_atol <= 0:
        return (
            f"Its compiled calls differ by rounding alone, first in {ops}{place}, which the test does not "
            f"allow. That op's result would pass with a relative tolerance of {_rounded_up(check.error or 0)}"
        )
    return (
        f"The difference of {test.gap:.2g} is rounding, which starts in {ops}{place}, and which the test's "
        f"tolerance does not allow. That assertion would pass with atol={_rounded_up(test.needed_atol)}"
    )


def _rounded_up(number: float) -> str:
    unit = 10 ** (math.floor(math.log10(number)) - 1)
    return f"{(math.floor(number / unit) + 1) * unit:.2g}"
