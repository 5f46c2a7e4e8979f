"""A result in words. The terminal and the HTML page both use these."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from cinnbisect.agent.common.frames import path_in_package
from cinnbisect.model import secrets
from cinnbisect.model.comparison import Comparison
from cinnbisect.model.graph import Source
from cinnbisect.model.result import Check, Finding, Group, Proof, Result, Status
from cinnbisect.model.run import RunInfo

MAX_NAMES = 12
WORST_FIRST: tuple[Status, ...] = ("wrong", "inherits", "unchecked", "agrees")
_IDENTITY = ("kernel", "kernels", "function", "fuses", "op", "source", "layer")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Show control characters, so that a file name or a log cannot drive the terminal. Hide secrets."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), secrets.hide(text))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ranges(numbers: Iterable[int]) -> str:
    runs = [
        [n for _, n in run]
        for _, run in itertools.groupby(enumerate(sorted(set(numbers))), lambda p: p[1] - p[0])
    ]
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def counted(noun: str, numbers: Sequence[int]) -> str:
    return f"{noun}{'' if len(numbers) == 1 else 's'} {ranges(numbers)}"


def listed(names: Sequence[str], separator: str = ", ") -> str:
    rest = len(names) - MAX_NAMES
    return separator.join(names[:MAX_NAMES]) + (f" … and {rest} more" if rest > 0 else "")


def op_chain(ops: Sequence[str]) -> str:
    return listed([name.removeprefix("pd_op.") for name in ops], " → ")


def file_name(source: Source) -> str:
    return source.name or path_in_package(source.file)


def places(sources: Sequence[Source]) -> str:
    """Return, for instance, ``model.py:28-30``."""
    files = {source.file: file_name(source) for source in sources}
    return listed([f"{files[file]}:{ranges(s.line for s in sources if s.file == file)}" for file in files])


def headline(result: Result) -> str:
    """What follows the verdict on the first line."""
    remark = f" ({result.remark})" if result.remark else ""
    parts = [f"{result.profile} vs {result.base.profile}{remark}"]
    if version := result.other.paddle or result.base.paddle:
        parts.append(f"Paddle {version}")
    if result.steps:
        parts.append(counted("step", result.steps))
    if len(result.ranks) > 1:
        parts.append(counted("rank", result.ranks))
    if result.coverage.groups:
        parts.append(f"{result.coverage.checked:,} of {plural(result.coverage.groups, 'group')} checked")
    return " · ".join(parts)


def when(finding: Finding, result: Result) -> str:
    rank = f"rank {finding.rank}, " if len(result.ranks) > 1 else ""
    return f"{rank}step {finding.step}, {finding.phase}{'' if finding.confirmed else ', unconfirmed'}"


def _number(text: str) -> str:
    try:
        return text if re.fullmatch(r"-?\d+", text) else f"{float(text):.4g}"
    except ValueError:
        return text


def tensor_type(dtype: str, shape: Iterable[int]) -> str:
    return f"{dtype}[{','.join('?' if size < 0 else str(size) for size in shape)}]"


def difference(comparison: Comparison) -> str:
    kind = tensor_type(comparison.dtype, comparison.shape)
    if comparison.base_type:
        return f"{comparison.base_type} became {kind}"
    if comparison.summarized:
        return f"{kind}: {plural(comparison.off, 'block')} of elements off, judged from summaries alone"
    text = f"{kind}: {comparison.off:,} of {plural(math.prod(comparison.shape), 'element')} off"
    if worst := comparison.worst:
        before, after = _number(worst.base), _number(worst.other)
        before, after = (worst.base, worst.other) if before == after else (before, after)
        if not comparison.shape:
            return f"{before} became {after}"
        text += f"; worst at [{','.join(map(str, worst.index))}], {before} became {after}"
    for name, before_count, count in (
        ("NaN", comparison.base_nan, comparison.other_nan),
        ("Inf", comparison.base_inf, comparison.other_inf),
    ):
        text += f"; {count - before_count:,} more {name}" if count > before_count else ""
    return text


def tolerance_needed(comparison: Comparison) -> str:
    needed = comparison.needed_rtol
    if needed is None:
        return "none would pass"
    step = 10.0 ** (math.floor(math.log10(needed)) - 1) if needed > 1e-300 else 1.0
    return f"--rtol {math.ceil(needed / step) * step:.2g} would pass"


def proof_text(proof: Proof) -> str:
    if proof.ops_error is None:
        return "on the same inputs the unfused ops give another result; float64 cannot say which is right"
    kernel = "is not finite" if proof.kernel_error is None else f"{proof.kernel_error:.2g}"
    text = f"on the same inputs the unfused ops are {proof.ops_error:.2g} from float64, the kernel {kernel}"
    sides = {
        "base": "",
        "compiled": ": float64 favours the compiled run",
        "neither": ": float64 favours neither",
    }
    return text + sides[proof.favours]


def finding_rows(finding: Finding) -> list[tuple[str, str]]:
    """Return the labelled lines that describe a finding."""
    quoted = (finding.source or finding.sources[-1]).text if finding.sources else ""
    rows = [
        ("kernel" if len(finding.kernels) == 1 else "kernels", listed(finding.kernels)),
        ("function", listed(finding.functions)),
        (
            "fuses" if len(finding.ops) > 1 else "op",
            op_chain(finding.ops) if finding.ops != finding.kernels else "",
        ),
        ("source", f"{places(finding.sources)}   {quoted}".strip()),
        ("layer", finding.layer),
        ("output", difference(finding.output) if finding.output else ""),
        (
            "limit",
            tolerance_needed(finding.output) if _has_limit(finding) and finding.output else "",
        ),
        ("proof", finding.evidence or _grounds(finding)),
        ("note", finding.note),
        ("cure", finding.cure),
        ("seen at", counted("step", finding.steps) if len(finding.steps) > 1 else ""),
        ("seen on", counted("rank", finding.ranks) if len(finding.ranks) > 1 else ""),
        ("then", heirs(finding.inherited_by)),
        ("avoid", finding.workaround),
    ]
    return [(label, text) for label, text in rows if text]


def _has_limit(finding: Finding) -> bool:
    """Only a finding that the tolerance made can be passed by a looser one."""
    return finding.kind == "value" and finding.output is not None and not finding.output.base_type


def _grounds(finding: Finding) -> str:
    if finding.proof:
        return proof_text(finding.proof)
    if finding.confirmed:
        return "on the same inputs the unfused ops give another result"
    return "no replay: its inputs agree with the base run, its output does not" if finding.output else ""


def heirs(count: int) -> str:
    return f"{plural(count, 'group')} inherit{'s' if count == 1 else ''} the error" if count else ""


def finding_line(finding: Finding, result: Result) -> str:
    what = op_chain(finding.ops) or listed(finding.kernels)
    where = places(finding.sources) or finding.layer
    return f"{finding.group} ({when(finding, result)})  {what}  {where}".rstrip()


def explanation(result: Result) -> str:
    """Return the sentence that stands for a verdict without a finding."""
    if result.verdict == "crash":
        return f"Only the {result.profile} run fails: {result.reason}"
    if result.verdict == "inconclusive":
        return f"Cannot tell: {result.reason}"
    if result.verdict == "match":
        return "No group makes an error."
    return result.reason[:1].upper() + result.reason[1:] if result.symptom else result.reason


def notices(result: Result) -> list[str]:
    """Return what limits the verdict."""
    coverage, lines = result.coverage, []
    reasons: dict[str, list[int]] = {}
    for entry in coverage.unchecked:
        reasons.setdefault(entry.reason, []).append(entry.group)
    for reason, groups in sorted(reasons.items(), key=lambda item: -len(item[1]))[:3]:
        lines.append(f"{plural(len(groups), 'group')} unchecked, such as {groups[0]}: {reason}")
    if len(reasons) > 3:
        lines.append("report.json lists every unchecked group")
    if coverage.summarized:
        lines.append(
            f"{plural(coverage.summarized, 'group')} judged from summaries alone, to fit the disk budget"
        )
    for reason, count in (result.watch.unwatched if result.watch else {}).items():
        lines.append(f"the results of {plural(count, 'call')} were not watched: {reason}")
    return [*lines, *result.notices]


def failed_run(result: Result) -> RunInfo | None:
    """Return the run whose log explains the verdict."""
    info = result.base if result.base.log_tail else result.other
    return info if info.log_tail and result.verdict in ("crash", "inconclusive") else None


def failure_rows(result: Result) -> list[tuple[str, str]]:
    """Return the user's line at which a run failed, and what the error says after its first line."""
    info = failed_run(result)
    source = info and info.error_source
    rows = [("source", source and f"{places([source])}   {source.text}"), ("advice", info and info.advice)]
    if info and info.failed_group:
        rows += [
            ("group", op_chain([name.partition(".")[2] for name in info.failed_group])),
            ("from", places(info.failed_group_sources)),
        ]
    rows.append(("avoid", result.workaround))
    return [(label, text) for label, text in rows if text]


def cause_rows(result: Result) -> list[tuple[str, str]]:
    """Return what ``bisect`` found."""
    rows = [("stage", result.stage or ""), ("passes", ", ".join(result.passes or ()))]
    return [(label, text) for label, text in rows if text]


def measured_error(group: Group, check: Check) -> float | None:
    """Return a check's distance from the base run, or None if the base run had nothing to compare."""
    unpaired = bool(group.outputs) and all(pair.base_value is None for pair in group.outputs)
    if check.base_call is None or unpaired or (check.status == "unchecked" and not check.error):
        return None
    if check.status == "wrong" and check.error == 0:  # its wrong output was paired with no value of the base
        return None
    return math.inf if check.error is None else check.error


def largest_error(group: Group) -> float | None:
    errors = (measured_error(group, check) for check in group.checks)
    return max((error for error in errors if error is not None), default=None)


def status_counts(groups: Iterable[Group]) -> list[tuple[Status, int]]:
    counts = Counter(group.status for group in groups)
    return [(status, counts[status]) for status in WORST_FIRST if counts[status]]


def side_titles(result: Result) -> tuple[str, str]:
    """Name the two listings of a program."""
    if result.other.compiler in ("", "none"):
        return "In the base run", f"In the {result.profile} run"
    return "Before compilation", "After compilation"


def error_text(error: float | None) -> str:
    return "" if error is None else f"{error:.2g}"


def findings_by_group(result: Result) -> dict[int, Finding]:
    return {number: found for found in reversed(result.findings) for number in (found.group, *found.groups)}


def evidence_rows(finding: Finding) -> list[tuple[str, str]]:
    """Return what a finding adds to the description of its group."""
    return [row for row in finding_rows(finding) if row[0] not in _IDENTITY]


def blamed_with(group: Group, finding: Finding | None) -> str:
    others = [number for number in finding.groups if number != group.id] if finding else []
    return f"{counted('group', others)}: the fault lies in one of them or here" if others else ""
