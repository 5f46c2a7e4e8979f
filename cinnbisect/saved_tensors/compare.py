"""What ``cinnbisect diff`` reads besides its own runs. Nothing here needs Paddle or torch."""

from __future__ import annotations

from pathlib import Path

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.analysis.diff import walk_runs
from cinnbisect.analysis.synthetic import Assembly
from cinnbisect.analysis.verdict import Assessment, conclude
from cinnbisect.formats.foreign.paddle_tensor import looks_like_tensor, read_tensors
from cinnbisect.formats.foreign.padiff_cinn import tensor_directory
from cinnbisect.model.errors import InputError
from cinnbisect.model.result import Result
from cinnbisect.model.run import Run, RunInfo
from cinnbisect.saved_tensors.cinn_diff import compare_directories, representatives

_TENSORS, _DIRECTORY, _MODEL = "a file of Paddle tensors", "a cinn_diff directory", "a model's dump"


def _kind(path: Path) -> str | None:
    if not path.is_dir():
        return _TENSORS if looks_like_tensor(path) else None
    if tensor_directory(path):
        return _DIRECTORY
    from cinnbisect.layers.dumps.locate import find_dumps  # slow to import, and seldom needed

    return _MODEL if find_dumps(path) else None


def recognises(path: Path) -> bool:
    return _kind(path) is not None


def diff(base: Path, other: Path, tolerance: Tolerance) -> tuple[Result, tuple[Run, Run] | None]:
    kinds = _kind(base), _kind(other)
    kind = kinds[0] or kinds[1]
    if all(kinds) and kinds[0] != kinds[1]:
        raise InputError(f"{base} is {kinds[0]}, and {other} is {kinds[1]}. Give two of one kind.")
    if kind == _MODEL:
        from cinnbisect.layers.dumps.locate import compare_dumps
        from cinnbisect.layers.options import LayerRules

        outcome = compare_dumps(base, other, LayerRules(tolerance))
    else:
        outcome = (compare_directories if kind == _DIRECTORY else _compare_files)(base, other, tolerance)
    return conclude(outcome), outcome.runs


def _compare_files(base: Path, other: Path, tolerance: Tolerance) -> Assessment:
    """A file holds one tensor, or several without names, as a ``.pdiparams`` does."""
    left, right, assembly = read_tensors(base), read_tensors(other), Assembly()
    if len(left) != len(right):
        raise InputError(
            f"{base} holds {len(left)} tensors and {other} holds {len(right)}, so they cannot be paired. "
            "Is one truncated, or from another model?"
        )
    kept = representatives(zip(left, right))
    for number, pair in enumerate(zip(left, (kept[tensor] for tensor in right))):
        assembly.node(f"tensor {number}", [], [assembly.value(*pair, "")])
    calls = assembly.calls("tensors")
    first, second = (Run(RunInfo(p.name, str(p), ""), [call]) for p, call in zip((base, other), calls))
    result = walk_runs(first, second, tolerance)
    result.steps = []
    for finding in result.findings:
        finding.confirmed, finding.evidence = True, "the two were compared directly"
    return result
