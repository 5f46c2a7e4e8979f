"""Find the steps and ranks that a directory holds, in either tool's format, and compare two such."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from cinnbisect.analysis.verdict import Assessment
from cinnbisect.formats.foreign import padiff
from cinnbisect.layers.compare.judge_step import is_match, judge_step, merge_steps
from cinnbisect.layers.dumps import native
from cinnbisect.layers.dumps.padiff import drop_unpaired_statistics, read_padiff
from cinnbisect.layers.options import BACKWARD, FORWARD, GRADS, PARTS, WEIGHTS, LayerRules
from cinnbisect.layers.trace import ModelTrace
from cinnbisect.model.errors import InputError
from cinnbisect.model.reasons import Code

_LEVEL = re.compile(r"(step|rank)_(\d{1,12})|auto_diff")
_ANY = -1  # stands for the step or the rank, where the given path lies below the directory that names it

Places = dict[tuple[int, int], Path]


def find_dumps(path: Path, step: int = _ANY, rank: int = _ANY, depth: int = 3) -> Places:
    """Return the dumps at or below a path, by step and rank."""
    if native.is_dump(path) or padiff.is_dump(path):
        return {(step, rank): path}
    found: Places = {}
    try:
        children = sorted(path.iterdir()) if depth and path.is_dir() else []
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check its permissions.") from error
    for child in children:
        if (level := _LEVEL.fullmatch(child.name)) and not child.is_symlink():
            place = {"step": step, "rank": rank} | {level[1]: int(level[2] or 0)}
            found.update(find_dumps(child, place["step"], place["rank"], depth - 1))
    return found


def require_dumps(path: Path) -> Places:
    if not (found := find_dumps(path)):
        cause = "holds no dump of a model" if path.exists() else "does not exist"
        raise InputError(f"{path} {cause}. Give a directory that try_dump wrote, such as padiff_dump/NAME.")
    return found


def read_trace(directory: Path) -> ModelTrace:
    return native.read_dump(directory) if native.is_dump(directory) else read_padiff(directory)


def compare_dumps(base: Path, other: Path, rules: LayerRules) -> Assessment:
    left, right = require_dumps(base), require_dumps(other)
    if len(left) == len(right) == 1 and any(_ANY in place for place in (*left, *right)):
        right = dict(zip(left, right.values()))
    by_step: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for place in sorted(left.keys() & right.keys()):
        by_step[place[0]].append(place)
    if not by_step:
        raise InputError(f"{base} and {other} have no step and rank in common. Give paths of the same depth.")
    steps, drifted = [], False
    for places in by_step.values():
        steps.append(_judge([(left[place], right[place]) for place in places], rules, drifted))
        drifted = drifted or not is_match(steps[-1])
        if steps[-1].findings:  # the later steps only inherit them
            break
    seen = merge_steps(steps)
    seen.base.path, seen.other.path = str(base), str(other)
    if unpaired := sorted(left.keys() ^ right.keys()):
        alone = (left | right)[unpaired[0]]
        seen.rule_out_match(
            f"{alone} is in only one dump. Dump the same steps on both sides", Code.PARTLY_COMPARED
        )
    return seen


def _judge(directories: list[tuple[Path, Path]], rules: LayerRules, drifted: bool) -> Assessment:
    ranks, notices, gaps = [], [], []
    for paths in directories:
        base, other = map(read_trace, paths)
        ranks.append((base, other))
        if drop_unpaired_statistics(base, other) and WEIGHTS in rules.parts:
            notices.append("PaDiff does not save torch's running statistics, so they were not compared")
        if BACKWARD in rules.parts and base.has_input_gradients != other.has_input_gradients:
            # PaDiff saves none for torch. A wrong one shows in the gradients of the weights before it.
            rules = replace(rules, parts=tuple(part for part in PARTS if part in (*rules.parts, GRADS)))
        held = _held(base), _held(other)
        for part in rules.parts:
            lacking = [path for path, parts in zip(paths, held) if part not in parts]
            # A part missing from both dumps is an error only if the caller asked for it.
            if len(lacking) == 1 or (lacking and rules.parts != PARTS):
                gaps.append(f"{lacking[0]} holds no {'calls' if part in (FORWARD, BACKWARD) else part}")
    seen = judge_step(ranks, rules, drifted)
    seen.notices += notices
    if gaps:
        seen.rule_out_match(gaps[0], first=True)
    return seen


def _held(trace: ModelTrace) -> set[str]:
    calls = trace.calls or None
    parts = {FORWARD: calls, BACKWARD: calls, GRADS: trace.grads, WEIGHTS: trace.after}
    return {part for part, found in parts.items() if found is not None}
