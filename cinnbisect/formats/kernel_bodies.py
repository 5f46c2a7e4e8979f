"""Read what each CINN kernel computes, from the dump that is kept with a run."""

from __future__ import annotations

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from cinnbisect.agent.common import cinn_dump
from cinnbisect.agent.common.cinn_dump import DumpError, Fusion
from cinnbisect.formats import run_files
from cinnbisect.formats.run_files import ProgramFile
from cinnbisect.model.graph import Graph, Node, Value

_NUMBER = re.compile(r"(?<==)-?\d+\.\d*(?:e[-+]\d+)?|(?<==)-?\d+e[-+]\d+")


def read_bodies(program: Path, root: Path, stored: ProgramFile) -> dict[int, Graph]:
    """``program`` is the path of ``program-N.json``. Raise ``DumpError`` if a dump does not fit it."""
    bodies, kernels = {}, stored.kernels or stored.ops
    exact = _by_dumped_form(float(text) for node in stored.ops.nodes for text in _NUMBER.findall(node.attrs))
    for half in ("forward", "backward"):
        path = program.with_suffix(f".{half}{cinn_dump.SUFFIX}")
        if half in stored.dump_crc32:
            if zlib.crc32(run_files.read_bytes(path, root)) != stored.dump_crc32[half]:
                raise run_files.damaged(path, "its checksum does not match")
        elif not path.exists():
            continue
        waiting: dict[object, list[Fusion]] = defaultdict(list)
        for fusion in reversed(cinn_dump.read(run_files.inside(path, root))[-1].fusions()):
            waiting[(*fusion.members, len(fusion.inputs), *sorted(fusion.yields))].append(fusion)
        for index, node in enumerate(kernels.nodes):
            if node.yields and node.block.startswith(half):
                fusions = waiting[(*node.members, len(node.inputs), *sorted(node.yields))]
                if not fusions:
                    raise DumpError(f"{path.name} describes other kernels than the program has")
                body = _body(fusions.pop(), exact | _by_dumped_form(node.numbers))
                bodies[index] = _in_kernels_order(body, node, kernels)
    return bodies


def _in_kernels_order(body: Graph, kernel: Node, kernels: Graph) -> Graph:
    """CINN orders a kernel's outputs by their addresses, so a dump from another launch has another order."""
    if not all(kernels.values[value].fits(body.values[slot]) for slot, value in enumerate(kernel.inputs)):
        raise DumpError("a fusion op has other operands than its kernel")
    left, ordered = list(body.outputs.values()), {}
    for slot, (value, name) in enumerate(zip(kernel.outputs, kernel.yields)):
        fitting = (r for r in left if kernels.values[value].fits(body.values[r]))
        found = next((r for r in fitting if (body.producer(r) or Node("")).name == name), None)
        if found is None:
            raise DumpError("a fusion op has other results than its kernel")
        left.remove(found)
        ordered[f"output:{slot}"] = found
    body.outputs = ordered
    return body


def _by_dumped_form(numbers: Iterable[float]) -> dict[float, set[float]]:
    """A dump has six digits of each float. The program before compilation has most of them in full."""
    forms = defaultdict(set)
    for number in numbers:
        forms[float(f"{number:.6g}")].add(number)
    return forms


def _restored(param: Any, exact: dict[float, set[float]]) -> Any:
    """Return None for a number that may be either of two, as 1 may be 1 - 1e-7. Its op cannot run then."""
    if isinstance(param, list):
        return [_restored(item, exact) for item in param]
    known = exact.get(param) if isinstance(param, float) else None
    if not known:
        return param
    with np.errstate(over="ignore"):  # the same constant may be there as a double and as a float
        return max(known) if len({np.float32(number) for number in known}) == 1 else None


def _body(fusion: Fusion, exact: dict[float, set[float]]) -> Graph:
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
