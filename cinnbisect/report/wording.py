"""Small pieces of text that every report uses."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cinnbisect.agent.common.compare import Comparison
from cinnbisect.agent.common.error_source import DECOMPOSING
from cinnbisect.agent.common.frames import path_in_package
from cinnbisect.model import secrets
from cinnbisect.model.graph import Source
from cinnbisect.model.result import Check, Finding, Group, Proof, Result, Status

MAX_NAMES = 12
WORST_FIRST: tuple[Status, ...] = ("wrong", "inherits", "unchecked", "agrees")
# What a group and its kernel are called, for each source of runs that has no compiler.
_NOUNS = {"nan_logs": ("row", "op"), "layers": ("group", "class"), "ops": ("call", "API")}
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class LinkedText(NamedTuple):
    """Text that the page makes a link. The terminal prints the text alone."""

    text: str
    address: str


Text = str | list[str | LinkedText]
Rows = list[tuple[str, Text]]


def plain(text: Text) -> str:
    return text if isinstance(text, str) else "".join(p if isinstance(p, str) else p.text for p in text)


def filled(rows: Iterable[tuple[str, Text]]) -> Rows:
    return [(label, text) for label, text in rows if text]


def links(groups: Sequence[int], noun: str = "") -> list[str | LinkedText]:
    """Return, for instance, ``groups 3, 7``."""
    pieces = [
        piece for group in groups[:MAX_NAMES] for piece in (", ", LinkedText(str(group), f"group-{group}"))
    ]
    lead = f"{noun}{'s' * (len(groups) > 1)} " if noun else ""
    rest = f" … and {len(groups) - MAX_NAMES} more" * (len(groups) > MAX_NAMES)
    return list(filter(None, [lead, *pieces[1:], rest])) if groups else []


def source_kind(result: Result) -> str:
    return next((kind for kind in _NOUNS if kind in result.details), "")


def unit(result: Result) -> str:
    return _NOUNS.get(source_kind(result), ["group"])[0]


def kernel_label(result: Result, count: int) -> str:
    return _NOUNS.get(source_kind(result), ["kernels" if count > 1 else "kernel"])[-1]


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


def crash_line(result: Result) -> str:
    """Return, for instance, ``Only the cinn run fails, in exp → add at model.py:8``."""
    info = result.other
    ops = op_chain([name.partition(".")[2] or name for name in info.failed_group]) or info.failed_kernel
    doing = "compiling " * info.failed_in_cinn or "decomposing " * info.activity.startswith(DECOMPOSING)
    lines = places(result.sources_of_fault)
    where = [f"while {doing}{ops}".strip() if doing else ops and f"in {ops}", lines and f"at {lines}"]
    text = f"Only the {result.profile} run {'hangs' if info.ending == 'timeout' else 'fails'}"
    return f"{text}, {' '.join(filter(None, where))}" if any(where) else text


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


def difference(comparison: Comparison, small: bool = False) -> str:
    """``small`` is for a difference within the tolerance, of which a count of elements says nothing."""
    kind = tensor_type(comparison.dtype, comparison.shape)
    if comparison.base_type:
        return f"{comparison.base_type} became {kind}"
    if comparison.agrees or (small and comparison.needed_rtol is not None):
        gap, size = comparison.max_abs, comparison.base_rms
        return f"{kind}: off by up to {gap:.2g}, in values of about {size:.2g}"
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
        text += f"; {before_count:,} {name} became {count:,}" if count != before_count else ""
    return text


def proof_text(proof: Proof, seen: Comparison | None = None) -> str:
    """Float64 runs the same logic as the ops and shares their NaN, so distances from it then say nothing."""
    if seen is not None and seen.base_nan > seen.other_nan:
        kernel = f"{seen.other_nan:,}" if seen.other_nan else "none"
        return f"on the same inputs the unfused ops give {seen.base_nan:,} NaN, and the kernel {kernel}"
    if proof.ops_error is None:
        return "on the same inputs the unfused ops give another result"
    ops = f"on the same inputs the unfused ops are off from float64 by {proof.ops_error:.2g}"
    if proof.kernel_error is None:
        return f"{ops}, and the kernel's output is not finite"
    return f"{ops}, and the kernel by {proof.kernel_error:.2g}"


def wrong_side(proof: Proof, result: Result) -> str:
    """Say against what to file the bug, where that is not the compiled side."""
    if proof.favours == "compiled":
        return f"the {result.profile} run is right, so report this against the base's op"
    return "float64 cannot say which run is right" * (proof.favours == "neither" and proof.ops_error is None)


def finding_line(finding: Finding, result: Result) -> str:
    what = op_chain(finding.ops) or listed(finding.kernels)
    where = places(finding.sources) or finding.layer
    return f"{finding.group} ({when(finding, result)})  {what}  {where}".rstrip()


def measured_error(group: Group, check: Check) -> float | None:
    """Return a check's distance from the base run or from its replay, or None if nothing was compared."""
    if check.replayed:
        return math.inf if check.error is None else check.error
    unpaired = bool(group.outputs) and all(pair.base_value is None for pair in group.outputs)
    if check.base_call is None or unpaired or (check.status == "unchecked" and not check.error):
        return None
    if check.status == "wrong" and check.error == 0:  # its wrong output was paired with no value of the base
        return None
    return math.inf if check.error is None else check.error


def largest_error(group: Group) -> float | None:
    """A wrong group's healthy calls say nothing of its fault."""
    calls = (check for check in group.checks if group.status != "wrong" or check.status == "wrong")
    errors = (measured_error(group, check) for check in calls)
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
