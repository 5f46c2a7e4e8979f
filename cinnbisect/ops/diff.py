"""``cinnbisect diff`` on replays of API calls: ours, PaddleAPEX's, and PaddleAPEX's tables of details."""

from __future__ import annotations

from pathlib import Path

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.analysis.verdict import Assessment, conclude
from cinnbisect.formats import api_replay, api_trace
from cinnbisect.formats.api_replay import Replay, ReplayedCall
from cinnbisect.formats.foreign import apex_results, apex_trace
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Phase
from cinnbisect.model.reasons import Code
from cinnbisect.model.result import Result
from cinnbisect.model.run import Run, RunInfo
from cinnbisect.ops import standards
from cinnbisect.ops.grading import Graded, GradedOutput, grade, worst
from cinnbisect.ops.metrics import Metrics
from cinnbisect.ops.standards import Ruling
from cinnbisect.ops.tables import DETAILS, SUMMARY, assess, write_details, write_summary
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.report.naming import side_names


def _is_replay(path: Path) -> bool:
    return api_replay.is_replay(path) or apex_results.is_results(path)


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
        read = api_replay.read_replay if api_replay.is_replay(found[0]) else apex_results.read_results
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
        seen.rule_out_match(f"the replay into {replay.path} was interrupted", Code.PARTLY_COMPARED)
    graded = _grade_tables(base, other) if tables else list(grade(replays, apex, tolerance))
    write_summary(out.own(SUMMARY), graded)
    write_details(out.own(DETAILS), graded, three_way)
    seen.remark = "API calls" + ", three-way" * three_way + ", PaddleAPEX's standard" * apex
    seen.details["ops"] = {"standard": "apex" if apex else "default", "reference": str(reference or "")}
    assess(seen, graded)
    seen.notices.append(f"every call is in {out.path / SUMMARY}, with its figures in {DETAILS}")
    return conclude(seen), (Run(seen.base), Run(seen.other))


def _grade_tables(base: Path, other: Path) -> list[Graded]:
    """Each table measures one device against the same reference."""
    left, right = apex_results.read_details(base), apex_results.read_details(other)
    outputs: dict[tuple[str, Phase], list[GradedOutput]] = {}
    for key in right | left:
        output = GradedOutput(key[2], Ruling("unchecked", "only one table has it"))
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
