"""Read what each CINN kernel computes, from the dump that is kept with a run."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cinnbisect.agent.common import cinn_dump
from cinnbisect.agent.common.cinn_dump import DumpError, Fusion
from cinnbisect.formats import run_files
from cinnbisect.model.graph import Graph, Node, Value

_NUMBER = re.compile(r"(?<==)-?\d+\.\d*(?:e[-+]\d+)?|(?<==)-?\d+e[-+]\d+")


def read_bodies(program: Path, root: Path, ops: Graph, kernels: Graph) -> dict[int, Graph]:
    """``program`` is the path of ``program-N.json``. Raise ``DumpError`` if a dump does not fit it."""
    bodies = {}
    exact = _by_dumped_form(float(text) for node in ops.nodes for text in _NUMBER.findall(node.attrs))
    for half in ("forward", "backward"):
        path = program.with_suffix(f".{half}{cinn_dump.SUFFIX}")
        if not path.exists():
            continue
        fusions = cinn_dump.read(run_files.inside(path, root))[-1].fusions()
        made = [i for i, node in enumerate(kernels.nodes) if node.yields and node.block.startswith(half)]
        if [_outline(kernels.nodes[index]) for index in made] != [
            (fusion.members, len(fusion.inputs), len(fusion.yields)) for fusion in fusions
        ]:
            raise DumpError(f"{path.name} describes other kernels than the program has")
        for index, fusion in zip(made, fusions):
            bodies[index] = _body(fusion, exact | _by_dumped_form(kernels.nodes[index].numbers))
    return bodies


def _outline(kernel: Node) -> tuple[list[str], int, int]:
    return list(kernel.members), len(kernel.inputs), len(kernel.outputs)


def _by_dumped_form(numbers: Iterable[float]) -> dict[float, float]:
    """A dump has six digits of each float. The program before compilation has most of them in full."""
    return {float(f"{number:.6g}"): number for number in numbers}


def _restored(param: Any, exact: dict[float, float]) -> Any:
    return exact.get(param, param) if isinstance(param, float) else param


def _body(fusion: Fusion, exact: dict[float, float]) -> Graph:
    numbers = {name: number for number, name in enumerate(fusion.inputs)}
    body = Graph([], [Value(dtype, tuple(shape)) for dtype, shape in fusion.input_types])
    body.inputs, body.outputs = {f"input:{number}": number for number in numbers.values()}, {}
    for op in fusion.op.blocks[0]:
        if not numbers.keys() >= set(op.inputs):
            raise DumpError(f"{op.name} reads a value that nothing writes")
        operands = tuple(numbers[name] for name in op.inputs)
        if op.name == "cf.yield":
            body.outputs = {f"output:{slot}": number for slot, number in enumerate(operands)}
        elif op.name in cinn_dump.PLUMBING:
            numbers.update(zip(op.outputs, operands))
        else:
            results = tuple(range(len(body.values), len(body.values) + len(op.output_types)))
            numbers.update(zip(op.outputs, results))
            body.values += [Value(dtype, tuple(shape)) for dtype, shape in op.output_types]
            params = {name: _restored(param, exact) for name, param in op.params.items()}
            body.nodes.append(Node(op.name, operands, results, attrs=op.attrs, params=params))
    return body
