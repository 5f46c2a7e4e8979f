"""Graded calls as a result and as two tables."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from cinnbisect.analysis.verdict import (
    Assessment,
)
from cinnbisect.model.reasons import Code
from cinnbisect.model.result import Check, Finding, Group, Status
from cinnbisect.model.run import RunInfo
from cinnbisect.ops import metrics, standards
from cinnbisect.ops.grading import PHASES, Graded
from cinnbisect.ops.standards import BY_SEVERITY, Grade
from cinnbisect.report.tables import write_csv
from cinnbisect.report.wording import plural

SUMMARY, DETAILS = "summary.csv", "details.csv"
_STATUS: dict[Grade, Status] = {
    "pass": "agrees",
    "warning": "agrees",
    "error": "wrong",
    "unchecked": "unchecked",
}
_COSTS = {"microseconds": "time", "peak_bytes": "memory"}


def _cost(entry: Graded | None, name: str) -> tuple[float | None, float | None, float | None]:
    """Return the base's figure, the other's, and their ratio."""
    base, other = (
        getattr(side, name, None) for side in ((entry.base, entry.other) if entry else (None, None))
    )
    return base, other, other / base if base and other is not None else None


def _short(value: object) -> object:
    return f"{value:.9g}" if isinstance(value, float) else value


def write_summary(path: Path, graded: list[Graded]) -> None:
    header = ["call", *PHASES, "message"]
    for phase in PHASES:
        for name, word in _COSTS.items():
            header += [f"{phase}_base_{name}", f"{phase}_other_{name}", f"{phase}_{word}_ratio"]
    by_call: dict[str, dict[str, Graded]] = {}
    for entry in graded:
        by_call.setdefault(entry.call.name, {})[entry.phase] = entry

    def row(name: str, entries: dict[str, Graded]) -> Iterator[object]:
        yield name
        yield from (entries[phase].ruling.grade if phase in entries else "" for phase in PHASES)
        yield max(
            (entry.ruling for entry in entries.values()), key=lambda r: BY_SEVERITY.index(r.grade)
        ).message
        for phase in PHASES:
            yield from (_short(figure) for cost in _COSTS for figure in _cost(entries.get(phase), cost))

    write_csv(path, header, (row(*item) for item in by_call.items()))


def write_details(path: Path, graded: list[Graded], three_way: bool) -> None:
    ratios = standards.RATIOS if three_way else ()
    header = ["call", "direction", "output", "status", "message", "base_type", "other_type", *metrics.COLUMNS]
    header += [f"{name}_ratio" for name in ratios]

    def rows() -> Iterator[list[object]]:
        for entry in graded:
            lead = [entry.call.name, entry.phase]
            if not entry.outputs:
                yield [*lead, "", *entry.ruling[:2], *[""] * (len(header) - 5)]
            for output in entry.outputs:
                figures = [getattr(output.metrics, name) for name in metrics.COLUMNS]
                figures += map(output.ratios.get, ratios)
                yield [
                    *lead,
                    output.number,
                    *output.ruling[:2],
                    output.base_type,
                    output.other_type,
                    *map(_short, figures),
                ]

    write_csv(path, header, rows())


def _group(number: int, entry: Graded) -> Group:
    call, ruling = entry.call, entry.ruling
    status, sources = _STATUS[ruling.grade], [call.source] if call.source else []
    reason = ruling.message if status == "unchecked" else ""
    check = Check(0, 0, call.rank, call.step, status, None if reason else ruling.error, reason)
    return Group(
        number,
        "API calls",
        entry.phase,
        [call.name],
        [call.api],
        sources,
        status=status,
        reason=reason,
        checks=[check],
    )


def _finding(group: Group, entry: Graded) -> Finding:
    call = entry.call
    finding = Finding(
        group.id, False, call.rank, call.step, group.phase, group.kernels, group.ops, group.sources
    )
    finding.note, finding.groups = entry.ruling.message, [group.id]
    finding.steps, finding.ranks = [call.step], [call.rank]
    return finding


def _cost_ratios(graded: list[Graded]) -> Iterator[tuple[str, float, Graded, float]]:
    for name, word in _COSTS.items():
        if known := [(ratio, entry) for entry in graded if (ratio := _cost(entry, name)[2]) is not None]:
            largest, entry = max(known, key=lambda pair: pair[0])
            yield word, statistics.median(ratio for ratio, _ in known), entry, largest


def assess(graded: list[Graded], base: RunInfo, other: RunInfo, doubt: str) -> Assessment:
    """``doubt``, unless empty, says why this is no match even if every call passes."""
    groups = [_group(number, entry) for number, entry in enumerate(graded)]
    findings = [_finding(group, entry) for group, entry in zip(groups, graded) if group.status == "wrong"]
    seen = Assessment(base, other, groups=groups, findings=findings)
    if doubt:
        seen.rule_out_match(doubt, Code.PARTLY_COMPARED)
    if left := [group for group in groups if group.reason]:
        seen.rule_out_match(
            f"{len(left):,} of {plural(len(groups), 'group')} could not be compared, and none of the rest is "
            f"wrong. {SUMMARY} says why. To judge some calls alone, replay both sides with --op"
        )
    notices = seen.notices
    if warned := [entry for entry in graded if entry.ruling.grade == "warning"]:
        first = warned[0]
        notices.append(
            f"{plural(len(warned), 'warning')}, such as {first.call.name}, {first.phase}: "
            f"{first.ruling.message}"
        )
    costs = list(_cost_ratios(graded))
    for word, median, entry, largest in costs:
        notices.append(
            f"{word}: {median:.3g} times the base's at the median, "
            f"and {largest:.3g} for {entry.call.name}, {entry.phase}"
        )
    grades = Counter(entry.ruling.grade for entry in graded)
    details = {"grades": {grade: grades[grade] for grade in BY_SEVERITY}}
    seen.details["ops"] = details | {f"median_{word}_ratio": median for word, median, *_ in costs}
    seen.steps = sorted({entry.call.step for entry in graded})
    seen.ranks = sorted({entry.call.rank for entry in graded})
    return seen
