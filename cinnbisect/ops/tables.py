"""Graded calls as a result and as two tables."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from cinnbisect.analysis.verdict import Assessment
from cinnbisect.model.result import Check, Finding, Group, Status
from cinnbisect.ops import metrics, standards
from cinnbisect.ops.grading import PHASES, Graded
from cinnbisect.ops.standards import BY_SEVERITY
from cinnbisect.report.tables import write_csv
from cinnbisect.report.wording import plural

SUMMARY, DETAILS = "summary.csv", "details.csv"
_STATUS: dict[str, Status] = {"error": "wrong", "unchecked": "unchecked"}
_COSTS = {"microseconds": "time", "peak_bytes": "memory"}


def _cost(entry: Graded | None, name: str) -> tuple[float | None, float | None, float | None]:
    """Return the base's figure, the other's, and their ratio."""
    base, other = (getattr(getattr(entry, side, None), name, None) for side in ("base", "other"))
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
        rulings = (entry.ruling for entry in entries.values())
        yield max(rulings, key=lambda ruling: BY_SEVERITY.index(ruling.grade)).message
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
                types = output.base_type, output.other_type
                yield [*lead, output.number, *output.ruling[:2], *types, *map(_short, figures)]

    write_csv(path, header, rows())


def _add_group(seen: Assessment, entry: Graded) -> None:
    call, ruling, number = entry.call, entry.ruling, len(seen.groups)
    sources = [call.source] if call.source else []
    group = Group(number, "API calls", entry.phase, [call.name], [call.api], sources)
    group.status = _STATUS.get(ruling.grade, "agrees")
    group.reason = reason = ruling.message if group.status == "unchecked" else ""
    group.checks = [Check(0, 0, call.rank, call.step, group.status, None if reason else ruling.error, reason)]
    seen.groups.append(group)
    if group.status == "wrong":
        identity = group.phase, group.kernels, group.ops, group.sources
        finding = Finding(number, False, call.rank, call.step, *identity, note=ruling.message)
        finding.groups, finding.steps, finding.ranks = [number], [call.step], [call.rank]
        seen.findings.append(finding)


def assess(seen: Assessment, graded: list[Graded]) -> None:
    """Add the groups, the findings, and notes on warnings, time and memory."""
    for entry in graded:
        _add_group(seen, entry)
    seen.steps, seen.ranks = sorted({e.call.step for e in graded}), sorted({e.call.rank for e in graded})
    grades = Counter(entry.ruling.grade for entry in graded)
    seen.details["ops"]["grades"] = {grade: grades[grade] for grade in BY_SEVERITY}
    if grades["unchecked"]:
        seen.rule_out_match(
            f"{grades['unchecked']:,} of {plural(len(graded), 'group')} could not be compared, and none of "
            f"the rest is wrong. {SUMMARY} says why. To judge some calls alone, replay both sides with --op"
        )
    if first := next((entry for entry in graded if entry.ruling.grade == "warning"), None):
        example = f"{first.call.name}, {first.phase}: {first.ruling.message}"
        seen.notices.append(f"{plural(grades['warning'], 'warning')}, such as {example}")
    for name, word in _COSTS.items():
        if known := [(ratio, entry) for entry in graded if (ratio := _cost(entry, name)[2]) is not None]:
            median = statistics.median(ratio for ratio, _ in known)
            largest, entry = max(known, key=lambda pair: pair[0])
            seen.details["ops"][f"median_{word}_ratio"] = median
            most = f"{largest:.3g} for {entry.call.name}, {entry.phase}"
            seen.notices.append(f"{word}: {median:.3g} times the base's at the median, and {most}")
