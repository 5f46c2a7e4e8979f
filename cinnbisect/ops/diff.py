"""``cinnbisect diff`` on replays of API calls: ours, PaddleAPEX's, and PaddleAPEX's tables of details."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.analysis.verdict import Assessment, conclude
from cinnbisect.formats import api_trace
from cinnbisect.formats.api_trace import Replay, ReplayedCall
from cinnbisect.formats.foreign import apex_results, apex_trace
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Phase
from cinnbisect.model.reasons import Code
from cinnbisect.model.result import Check, Finding, Group, Result, Status
from cinnbisect.model.run import Run, RunInfo
from cinnbisect.ops import metrics, standards
from cinnbisect.ops.grading import PHASES, Graded, GradedOutput, grade, worst
from cinnbisect.ops.metrics import Metrics
from cinnbisect.ops.standards import BY_SEVERITY, StandardRuling
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.report.naming import side_names
from cinnbisect.report.tables import write_csv
from cinnbisect.report.wording import plural

SUMMARY, DETAILS = "summary.csv", "details.csv"
_STATUS: dict[str, Status] = {"error": "wrong", "unchecked": "unchecked"}
_COSTS = {"microseconds": "time", "peak_bytes": "memory"}


def _is_replay(path: Path) -> bool:
    return api_trace.is_replay(path) or apex_results.is_results(path)


def _replays_in(path: Path) -> list[Path]:
    """Both tools write one directory for each dtype, so their parent may be named too."""
    return [path] if _is_replay(path) else sorted(filter(_is_replay, path.glob("*")))


def _is_trace(path: Path) -> bool:
    return api_trace.is_trace(path) or (path.is_dir() and bool(apex_trace.trace_files(path)))


def recognises(path: Path) -> bool:
    return bool(_replays_in(path)) or apex_results.is_details(path) or _is_trace(path)


def open_replay(path: Path) -> Replay:
    found = _replays_in(path)
    if len(found) > 1:
        raise InputError(f"{path} holds several replays. Name one of them: {', '.join(map(str, found))}.")
    if found:
        read = api_trace.read_replay if api_trace.is_replay(found[0]) else apex_results.read_results
        return read(found[0])
    if _is_trace(path):
        raise InputError(f"{path} is a trace, and holds no results. Run `cinnbisect ops replay` on it first.")
    state = "is not a replay" if path.exists() else "does not exist"
    raise InputError(f"{path} {state}. Give what `cinnbisect ops replay` or PaddleAPEX's replay wrote.")


def diff(
    base: Path, other: Path, tolerance: Tolerance, out: OutDir, reference: Path | None, standard: str | None
) -> tuple[Result, tuple[Run, Run]]:
    tables = apex_results.is_details(base) and apex_results.is_details(other)
    apex = standard == "apex" or tables
    if tables and (reference or standard == "default"):
        raise InputError(
            "tables of details hold figures alone, for PaddleAPEX's three-way standard. "
            "Leave out --reference and --standard."
        )
    if apex and tolerance != Tolerance():
        raise InputError("PaddleAPEX's standard has its own limits. Leave out --rtol and --atol.")
    names = zip(side_names(base, other), (base, other))
    base_info, other_info = (RunInfo(name, str(path.absolute()), compiler="") for name, path in names)
    seen, three_way = Assessment(base_info, other_info, tolerance), tables or reference is not None
    replays = [] if tables else [open_replay(path) for path in (base, other, reference) if path is not None]
    for info, replay in zip((seen.base, seen.other), replays):
        info.paddle, info.device = replay.content.paddle, replay.content.device
    for replay in (replay for replay in replays if not replay.content.complete):
        seen.rule_out_match(
            f"the replay into {replay.path} was interrupted. Run it again", Code.PARTLY_COMPARED
        )
    graded = _grade_tables(base, other) if tables else list(grade(replays, apex, tolerance))
    _write_summary(out.own(SUMMARY), graded)
    _write_details(out.own(DETAILS), graded, three_way)
    seen.remark = "API calls" + ", three-way" * three_way + ", PaddleAPEX's standard" * apex
    seen.details["ops"] = {"standard": "apex" if apex else "default", "reference": str(reference or "")}
    _assess(seen, graded)
    seen.notices.append(f"every call is in {out.path / SUMMARY}, with its figures in {DETAILS}")
    return conclude(seen), (Run(seen.base), Run(seen.other))


def _grade_tables(base: Path, other: Path) -> list[Graded]:
    """Each table measures one device against the same reference."""
    left, right = apex_results.read_details(base), apex_results.read_details(other)
    outputs: dict[tuple[str, Phase], list[GradedOutput]] = {}
    for key in right | left:
        output = GradedOutput(key[2], StandardRuling("unchecked", "only one table has it"))
        if key in left and key in right:
            before, after = left[key].figures, right[key].figures
            output.ruling = standards.apex_three_way(right[key].dtype, before, after)
            output.base_type, output.other_type = left[key].dtype, right[key].dtype
            output.metrics, output.ratios = Metrics(), standards.ratios(before, after)
            vars(output.metrics).update(after)
        outputs.setdefault(key[:2], []).append(output)
    return [
        Graded(ReplayedCall(name.partition("*")[0], name), phase, worst(found), found)
        for (name, phase), found in outputs.items()
    ]


def _cost(entry: Graded | None, name: str) -> tuple[float | None, float | None, float | None]:
    """Return the base's figure, the other's, and their ratio."""
    base, other = (getattr(getattr(entry, side, None), name, None) for side in ("base", "other"))
    return base, other, other / base if base and other is not None else None


def _short(value: object) -> object:
    return f"{value:.9g}" if isinstance(value, float) else value


def _write_summary(path: Path, graded: list[Graded]) -> None:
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


def _write_details(path: Path, graded: list[Graded], three_way: bool) -> None:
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


def _assess(seen: Assessment, graded: list[Graded]) -> None:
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
