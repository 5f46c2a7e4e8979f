"""What ``cinnbisect diff`` reads besides its own runs. Nothing here needs Paddle or torch."""

from __future__ import annotations

from pathlib import Path

from cinnbisect.analysis.diff import diff_runs
from cinnbisect.formats.paddle_tensor import looks_like_tensor, read_tensor
from cinnbisect.model.graph import Graph, Node, Value
from cinnbisect.model.result import Result, Tolerance
from cinnbisect.model.run import Call, Program, Run, RunInfo


def recognises(path: Path) -> bool:
    return looks_like_tensor(path)


def diff(
    base: Path, other: Path, tolerance: Tolerance, out: object = None, args: object = None
) -> tuple[Result, tuple[Run, Run] | None]:
    tensors = read_tensor(base), read_tensor(other)
    graph = Graph([Node("tensor", outputs=(0,))], [Value(tensors[0].dtype, tensors[0].shape)])
    program = Program("tensor", "tensor", graph, graph)
    left, right = (
        Run(RunInfo(path.name, str(path), ""), [Call(program, {0: tensor})])
        for path, tensor in zip((base, other), tensors)
    )
    return diff_runs(left, right, tolerance), (left, right)
