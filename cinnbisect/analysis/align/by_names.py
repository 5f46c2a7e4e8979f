"""Find a kernel that crashed, and the ops behind it. It left no numbers, so only names and structure tell."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from cinnbisect.analysis.align.by_structure import Anchors
from cinnbisect.model.graph import Graph, Node

_TAPS = ("assign", "memcpy", "memcpy_d2h")  # the executor ran these too, and no graph has them


def _bare(name: str) -> str:
    """Leave out the dialect, the mark of a write in place, and the ways in which CINN renames."""
    short = name.rpartition(".")[2].rstrip("_").removeprefix("reduce_")
    return "jit_kernel" if short == "cinn_jit" else short


def kernels_at(kernels: Graph, started: Sequence[str]) -> list[int]:
    """Return the last of the ``started`` kernels, in each block that begins with as many of them as any."""
    found, logged = [], [name for name in map(_bare, started) if name not in _TAPS]
    if not logged or _bare(started[-1]) in _TAPS:
        return []
    for block in dict.fromkeys(node.block for node in kernels.nodes):
        names = {index: _bare(node.name) for index, node in enumerate(kernels.nodes) if node.block == block}
        # The executor adds kernels of its own, and logs some others under no name.
        shared = set(logged) & set(names.values())
        ran = [name for name in logged if name in shared]
        own = [index for index, name in names.items() if name in shared][: len(ran)]
        if logged[-1] in shared and [names[index] for index in own] == ran:
            found.append(own)
    # All of CINN's kernels have one name, so any block fits a log once the other names are left out.
    return [own[-1] for own in found if len(own) == max(map(len, found))]


def _closure(first: Iterable[int], neighbours: Callable[[int], Iterable[int]]) -> set[int]:
    found, stack = set(), list(first)
    while stack:
        if (index := stack.pop()) not in found:
            found.add(index)
            stack += neighbours(index)
    return found


def ops_behind(ops: Graph, kernels: Graph, index: int) -> list[Node]:
    """Return the ops that a kernel replaces. Where structure cannot tell, a few more may be among them."""
    kernel = kernels.nodes[index]
    if kernels is ops or kernel.op is not None:
        return [ops.nodes[index if kernel.op is None else kernel.op]]
    region, candidates = _region(ops, kernels, index)
    if len(region) == 1:
        return candidates
    if kernel.members:
        return [op for op in candidates if _bare(op.name) in map(_bare, kernel.members)] or candidates
    # A pass puts its kernel in the place of the main op, and names it after that, as in `fused_conv2d`.
    name = _bare(kernel.name).removeprefix("fused_")
    peers = [other for other in region if _bare(kernels.nodes[other].name).removeprefix("fused_") == name]
    namesakes = [op for op in candidates if _bare(op.name) == name]
    return [namesakes[peers.index(index)]] if len(peers) == len(namesakes) else namesakes or candidates


def _region(ops: Graph, kernels: Graph, index: int) -> tuple[list[int], list[Node]]:
    """Return the new kernels around one, as far as values that both programs have, and the ops in between."""
    anchors = Anchors(ops, kernels, saved=True)
    anchors.add_survivors({k: node.op for k, node in enumerate(kernels.nodes) if node.op is not None})
    known = {base for value in range(len(kernels.values)) for base in anchors.of(value)}

    def next_kernels(k: int) -> Iterable[int]:
        node = kernels.nodes[k]
        for value in (value for value in (*node.inputs, *node.outputs) if not anchors.of(value)):
            if value in kernels.producers and kernels.nodes[kernels.producers[value]].kind != "constant":
                yield from (kernels.producers[value], *kernels.consumers.get(value, ()))

    def earlier_ops(op: int) -> Iterable[int]:
        return (ops.producers[v] for v in ops.nodes[op].inputs if v in ops.producers and v not in known)

    region = sorted(_closure([index], next_kernels))
    ends = (base for k in region for value in kernels.nodes[k].outputs for base in anchors.of(value))
    between = _closure((ops.producers[base] for base in ends if base in ops.producers), earlier_ops)
    return region, [ops.nodes[op] for op in sorted(between) if ops.nodes[op].kind != "constant"]
