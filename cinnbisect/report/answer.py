"""A result in words, part by part. The terminal and the page print the same parts, and add none."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from cinnbisect.agent.common.compare import Comparison
from cinnbisect.agent.common.labels import describe_label
from cinnbisect.agent.common.watch import Symptom, Watch
from cinnbisect.model.graph import Source
from cinnbisect.model.result import Finding, Group, Result
from cinnbisect.model.run import RunInfo
from cinnbisect.report import wording
from cinnbisect.report.wording import LinkedText, Rows, Text, counted, links, listed, places, plural

_STAGES = {"static": "to_static", "prim": "the decomposition into primitive ops", "compiler": "the compiler"}
_CPP_PLACE = re.compile(r" *\(at \S+:\d+\)")


@dataclass
class Section:
    name: str  # its id on the page
    label: str = ""  # stands before the text, in bold
    text: Text = ""
    rows: Rows = field(default_factory=list)
    table: Sequence[Sequence[str]] = ()


def parts(result: Result, job_rows: Sequence[tuple[str, str]], max_findings: int) -> list[Section]:
    """``job_rows`` are a job's own labelled lines."""
    symptom = result.symptom
    if symptom and symptom.error and symptom.error in result.reason and result.verdict == "crash":
        symptom = None  # it is the crash itself
    found = [
        *([_symptom(symptom, result)] if symptom else []),
        Section("outcome", "", explanation(result), [*_failure_rows(result), *_coverage_rows(result)]),
        *_findings(result, max_findings),
        Section("cause", "", cause_sentence(result)),
        Section("job", rows=[(label.rstrip(), text) for label, text in job_rows]),
    ]
    return [part for part in found if part.text or part.label or part.rows]


def headline(result: Result) -> str:
    """What follows the verdict on the first line."""
    remark = f" ({result.remark})" if result.remark else ""
    versions = " vs ".join(dict.fromkeys(filter(None, [result.other.paddle, result.base.paddle])))
    checked = f"{result.coverage.checked:,} of {plural(result.coverage.groups, wording.unit(result))} checked"
    # A late step is recorded only as far as the call that went wrong.
    for first in result.findings[:1]:
        seen = sum(any(check.step == first.step for check in group.checks) for group in result.groups)
        checked += f", {seen:,} at step {first.step}" * (seen < len(result.groups))
    pieces = [
        f"{result.profile} vs {result.base.profile}{remark}",
        versions and f"Paddle {versions}",
        counted("step", result.steps) if result.steps else "",
        counted("rank", result.ranks) if len(result.ranks) > 1 else "",
        checked if result.coverage.groups and result.verdict != "crash" else "",
    ]
    return " · ".join(filter(None, pieces))


def explanation(result: Result) -> str:
    """Return the sentence that stands for a verdict without a finding."""
    if result.verdict == "crash":
        return wording.crash_line(result)
    if result.verdict == "inconclusive":
        return f"Cannot tell: {_CPP_PLACE.sub('', result.reason)}"
    if result.verdict == "match":
        return f"No {wording.unit(result)} makes an error."
    return result.reason[:1].upper() + result.reason[1:] if result.symptom else result.reason


def cause_sentence(result: Result) -> str:
    """The passes are in pipeline order, and the fault appears with the last."""
    if len(result.findings) > 1 and all(finding.passes for finding in result.findings):
        return ""  # each has its own
    if result.passes:
        *needed, culprit = result.passes
        after = f", and only after {listed(needed)}" if needed else ""
        return f"The fault comes with the pass {culprit}{after}."
    if result.stage not in _STAGES or result.verdict not in ("mismatch", "crash") or _base_is_wrong(result):
        return ""
    early = "" if result.stage == "compiler" else ", before any compiler"
    return f"The fault comes with {_STAGES[result.stage]}{early}."


def _base_is_wrong(result: Result) -> bool:
    return any(first.proof and first.proof.favours == "compiled" for first in result.findings[:1])


def _quoted(sources: Sequence[Source], chosen: Source | None = None) -> str:
    return f"{places(sources)}   {(chosen or sources[-1]).text}".strip() if sources else ""


def _symptom(symptom: Symptom, result: Result) -> Section:
    rank = f" on rank {symptom.rank}" if len(result.ranks) > 1 else ""
    when = f"at step {symptom.step}{f', call {symptom.turn + 1}' * bool(symptom.turn)}{rank}"
    reference = "eager mode" if symptom.key.startswith("function:") else "the uncompiled program"
    if symptom.error:
        text, change = f"{symptom.program} raises {when}, and {reference} does not", ""
    else:
        # That two results differ does not say which of them is right.
        text = f"{describe_label(symptom.result)} of {symptom.program} differs from {reference}'s {when}"
        change = wording.difference(symptom.output, symptom.within_tolerance) if symptom.output else ""
        change += f"; {plural(symptom.others, 'more result')} of the call too" * bool(symptom.others)
    flaky = symptom.wrong_calls < symptom.calls
    rows = [
        ("test", symptom.test),
        ("error", _CPP_PLACE.sub("", symptom.error)),
        ("change", change.removeprefix("; ")),
        ("rate", f"{symptom.wrong_calls} of {symptom.calls} calls on the same inputs" * flaky),
    ]
    if not result.findings:
        rows += [("cause", symptom.cause), ("source", _quoted([Source(**s) for s in symptom.sources]))]
    return Section("symptom", "Symptom: ", text, wording.filled(rows))


def failed_run(result: Result) -> RunInfo | None:
    """Return the run whose failure, or whose log, explains the verdict."""
    if result.verdict == "crash":
        return result.other
    info = result.base if result.base.log_tail else result.other
    return info if info.log_tail and result.verdict == "inconclusive" else None


def _failure_rows(result: Result) -> Rows:
    info = failed_run(result)
    if info is None:
        return []
    crashed, call = result.verdict == "crash", [info.error_source] if info.error_source else []
    ops, lines = info.failed_group, info.failed_group_sources
    rows = [
        ("error", _CPP_PLACE.sub("", result.reason).replace(".,", ",") * crashed),
        ("hint", _CPP_PLACE.sub("", info.advice)),
        ("kernel", info.failed_kernel),
        ("function", listed(info.failed_functions, " or ")),
        ("ops", wording.op_chain(ops) * (len(ops) > 1 or not crashed)),
        ("source", _quoted(lines or call)),
        ("called", _quoted(call) if lines and call != lines else ""),
        ("avoid", result.workaround),
    ]
    if info is result.base and info.ending in ("failed", "timeout"):
        rows.append(("to do", "make the script run without the compiler, then try again"))
    return wording.filled(rows)


def _coverage_rows(result: Result) -> Rows:
    """Say what a match stands for, or how far an inconclusive run got."""
    watch, changed = result.watch or Watch(), result.coverage.changed
    if result.verdict not in ("match", "inconclusive") or not (result.groups or watch.calls):
        return []
    how = f"the compiler made or changed {changed or 0:,} of {plural(result.coverage.groups, 'group')}"
    if watch.calls and watch.calls == watch.unchanged:
        how, changed = "nothing: the compiler left every program as it was, so this tests none of it", 0
    left_out = listed([_STAGES.get(stage, stage) for stage in result.stages_left_out])
    endings = {"finished": "ran to its end", "stopped": "was stopped after these steps"}
    rows = [
        ("stages", listed([_STAGES.get(stage, stage) for stage in result.stages])),
        ("left out", left_out and f"{left_out}; without --profile and --base, every stage is compared"),
        ("changed", how * (changed is not None)),
        ("watched", _watched(watch, "compiled call", "the uncompiled program")),
        ("eager", _watched(result.eager_watch or Watch(), "to_static call", "eager mode")),
        ("script", endings.get(result.other.ending, "") * bool(result.other.command)),
        ("rounding", _rounding(watch)),
    ]
    return wording.filled(rows)


def _watched(watch: Watch, noun: str, reference: str) -> str:
    if not watch.watched:
        return ""
    steps = ",".join(str(first) if first == last else f"{first}-{last}" for first, last in watch.steps)
    where = [f"in step{'s' * (not steps.isdecimal())} {steps}"] if steps else []
    if watch.sampled_steps:
        where.append(f"in a sample of {plural(watch.sampled_steps, 'earlier step')}")
    calls = plural(max(watch.calls - watch.unchanged, watch.watched), noun)
    return f"{watch.watched:,} of {calls} compared with {reference}, {' and '.join(where)}".removesuffix(", ")


def _rounding(watch: Watch) -> str:
    amplified = f", which the program itself amplifies in {watch.amplified:,}" if watch.amplified else ""
    return bool(watch.rounded) * (
        f"moves the results of {plural(watch.rounded, 'call')} by at most {watch.largest_rounding:.1g}"
        f"{amplified}. Each step builds on the last, so two loss curves can part with no fault"
    )


def _findings(result: Result, limit: int) -> list[Section]:
    if not result.findings:
        return []
    first, *rest = result.findings
    label, which = f"First wrong {wording.unit(result)}: ", _suspects(first, result)
    if _base_is_wrong(result):
        label, which = "The base is wrong: ", ["in group ", *which]
    others: Rows = [("", _finding_line(finding, result)) for finding in rest[:limit]]
    if len(rest) > limit:
        others.append(("", f"and {len(rest) - limit} more, in report.json"))
    return [
        Section("first", label, which, finding_rows(first, result), first.table),
        *([Section("also", "Also wrong:", rows=others)] if rest else []),
    ]


def _suspects(finding: Finding, result: Result) -> list[str | LinkedText]:
    several = len(finding.groups) > 1 and finding.kind != "rewrite"
    named = ["one of ", *links(finding.groups)] if several else links([finding.group])
    if wording.source_kind(result) == "nan_logs":  # a row is known by its line
        named = [places(finding.sources)]
    return [*named, f" ({wording.when(finding, result)})"]


def _finding_line(finding: Finding, result: Result) -> Text:
    passes = finding.passes and f"passes: {listed(finding.passes)}"
    times = finding.occurrences > 1 and f"{finding.occurrences} times"
    side = finding.proof and finding.proof.favours == "compiled" and "the base is wrong here"
    what = wording.op_chain(finding.ops) or listed(finding.kernels)
    avoid = finding.workaround and "avoid: " + finding.workaround.partition("\n")[0]
    facts = (what, places(finding.sources), finding.layer, times, passes, side or avoid)
    return [*_suspects(finding, result), *(f"  {fact}" for fact in facts if fact)]


def finding_rows(finding: Finding, result: Result) -> Rows:
    kernel = wording.kernel_label(result, len(finding.kernels))
    rows = [
        (kernel, listed(finding.kernels)),
        ("function", listed(finding.functions)),
        (
            ("ops" if finding.kernels[1:] else "fuses") if finding.ops[1:] else "op",
            wording.op_chain(finding.ops) * (finding.ops != finding.kernels),
        ),
        ("source", _quoted(finding.sources, finding.source)),
        ("layer", finding.layer),
    ]
    return [*wording.filled(rows), *evidence_rows(finding, result)]


def evidence_rows(finding: Finding, result: Result) -> Rows:
    """Return what a finding adds to the description of its group."""
    change = wording.difference(finding.output, finding.kind == "cure") if finding.output else ""
    # Replacing a right kernel by wrong ops cures nothing, and no setting should avoid that kernel.
    blames_kernel = not (finding.proof and finding.proof.favours == "compiled")
    heirs = finding.inherited_by
    differ = f"inherit{'s' * (heirs == 1)} the {'error' if blames_kernel else 'difference'}"
    repeats: Text = [f"{finding.occurrences} times in the call; also in ", *links(finding.repeats, "group")]
    rows: Rows = [
        ("damage", _overwrite(finding, result)),
        ("change" if finding.kind == "overwrite" and finding.value is None else "output", change),
        ("limit", _limit(finding, result) * blames_kernel),
        ("proof", _grounds(finding)),
        ("side", wording.wrong_side(finding.proof, result) if finding.proof else ""),
        ("note", "" if finding.kind == "raises" and result.symptom else finding.note),
        ("cure", finding.cure * blames_kernel),
        ("stage", _STAGES.get(finding.stage or "", "") * (finding.stage != result.stage)),
        ("passes", listed(finding.passes) * (finding.passes != result.passes or len(result.findings) > 1)),
        (
            "repeats",
            repeats if finding.repeats else f"{finding.occurrences} times" * (finding.occurrences > 1),
        ),
        ("test", "" if result.symptom and result.symptom.test == finding.test else finding.test),
        ("seen at", counted("step", finding.steps) if finding.steps[1:] else ""),
        ("seen on", counted("rank", finding.ranks) if finding.ranks[1:] else ""),
        (
            "then",
            [LinkedText(f"{plural(heirs, 'group')} {differ}", f"list-from-{finding.group}")] if heirs else "",
        ),
        ("avoid", finding.workaround * blames_kernel),
    ]
    return wording.filled(rows)


def victims(finding: Finding, result: Result) -> tuple[list[Group], list[Group]]:
    """Return the group that made the value which a finding overwrites, if any did, and those that read it."""
    if finding.overwritten is None:
        return [], []
    value = finding.overwritten.value
    ran = [group for group in result.groups if any(check.call == finding.call for check in group.checks)]
    return (
        [group for group in ran if any(pair.value == value for pair in group.outputs)],
        [g for g in ran if g.id != finding.group and any(pair.value == value for pair in g.inputs)],
    )


def _overwrite(finding: Finding, result: Result) -> Text:
    makers, readers = victims(finding, result)
    if finding.overwritten is None or not makers or makers[0].id == finding.group:
        return ""
    about = ", ".join(filter(None, [wording.op_chain(makers[0].ops), places(makers[0].sources)]))
    text = [f"it overwrites %{finding.overwritten.value}, the result of ", *links([makers[0].id], "group")]
    later = [group.id for group in readers if group.id > finding.group] or [group.id for group in readers]
    needed = (
        [*links(later, "group"), " still read" + "s" * (len(later) == 1)] if later else ["the call returns"]
    )
    return [*text, f" ({about})" * bool(about), ", which ", *needed]


def _limit(finding: Finding, result: Result) -> str:
    """Only a finding that the tolerance made can be passed by a looser one."""
    seen: Comparison | None = finding.output
    if finding.kind != "value" or seen is None or seen.agrees or seen.base_type or not seen.needed_rtol:
        return ""
    if wording.source_kind(result):  # these have tolerances of their own
        return ""
    step = 10.0 ** (math.floor(math.log10(max(seen.needed_rtol, 1e-300))) - 1)
    return f"--rtol {math.ceil(seen.needed_rtol / step) * step:.2g} would pass"


def _grounds(finding: Finding) -> str:
    if finding.evidence or finding.output is None:
        return finding.evidence
    if finding.proof:
        return wording.proof_text(finding.proof, finding.output)
    if finding.confirmed:
        return "on the same inputs the unfused ops give another result"
    return (
        "its inputs agree with the base run and its output does not; its ops were not rerun to confirm that"
    )


def notices(result: Result) -> list[str]:
    """Return what limits the verdict. A crash needs no coverage, and ends the run before there is any."""
    if result.verdict == "crash":
        return [notice for notice in result.notices if "--budget" not in notice]
    coverage, lines, unit = result.coverage, [], wording.unit(result)
    reasons: dict[str, list[int]] = {}
    for entry in coverage.unchecked:
        reasons.setdefault(entry.reason, []).append(entry.group)
    for reason, groups in sorted(reasons.items(), key=lambda item: -len(item[1]))[:3]:
        lines.append(f"{plural(len(groups), unit)} unchecked, such as {groups[0]}: {reason}")
    if len(reasons) > 3:
        lines.append(f"report.json lists every unchecked {unit}")
    if coverage.summarized:
        lines.append(
            f"{plural(coverage.summarized, unit)} judged from summaries alone, to fit the disk budget"
        )
    for watch, reference in ((result.watch, "the uncompiled program"), (result.eager_watch, "eager mode")):
        for reason, count in (watch.unwatched if watch else {}).items():
            lines.append(f"{plural(count, 'call')} not compared with {reference}: {reason}")
    return [*lines, *result.notices]
