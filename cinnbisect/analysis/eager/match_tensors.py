"""Index what the static run recorded of one call of a function, to find counterparts in it.

Eager lines and static ops share no structure, so tensors are paired by their numbers.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import networkx as nx
import numpy as np

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.agent.common.eager_format import GRADIENT_OF, PARTLY_EAGER
from cinnbisect.agent.common.labels import GRAD
from cinnbisect.model.graph import Graph, Node
from cinnbisect.model.run import Call, Run
from cinnbisect.model.tensor import Tensor, is_inexact
from cinnbisect.numerics.compare import compare, limits, rms_of

Line = tuple[str, int]  # the file's name without its directory, since the two runs may be from two machines

# How many static tensors are compared in full with one eager tensor, those of the nearest RMS first. Seldom
# is more than one near enough in RMS, so this only bounds the cost where many tensors look alike.
MAX_CANDIDATES = 8
# No real statement is longer. The bound keeps a damaged run from making us list a billion lines.
MAX_STATEMENT_LINES = 1000


def part_of(node: Node) -> str:
    """Return a node's phase, or "inner" for a gradient that the function computes by ``paddle.grad``."""
    is_gradient = node.phase == "backward" or node.name.startswith(GRADIENT_OF)
    return "inner" if is_gradient and not node.block.startswith("backward") else node.phase


def lines_of(nodes: Iterable[Node]) -> set[Line]:
    """Return the source lines of nodes. An eager node stands for a statement, which may span several."""
    lines: set[Line] = set()
    for node in nodes:
        if node.source:
            file, first = node.source.file.rpartition("/")[2], node.source.line
            span = re.fullmatch(r"last_line=(\d{1,9})", node.attrs)
            last = min(int(span[1]), first + MAX_STATEMENT_LINES) if span else first
            lines.update((file, line) for line in range(first, last + 1))
    return lines


@dataclass(frozen=True, eq=False)
class StaticTensor:
    """A tensor of the static run."""

    call: int  # a position in that run's calls
    value: int
    tensor: Tensor
    graph: Graph

    @property
    def node(self) -> Node | None:
        return self.graph.producer(self.value)

    @property
    def leaves_its_line(self) -> bool:
        """Say whether this is what its source line computes, and not an intermediate value of that line."""
        node, graph = self.node, self.graph
        readers = [graph.nodes[index] for index in graph.consumers.get(self.value, ())]
        sources = {reader.source for reader in readers if node and reader.phase == node.phase}
        return node is None or sources != {node.source}


class StaticCall:
    """A call of a function, with the calls of programs that it made."""

    def __init__(self, index: int, call: Call, programs: dict[int, Call]) -> None:
        self.index, self.call, self.programs = index, call, programs
        self._by_type: dict[tuple[str, str, tuple[int, ...]], list[StaticTensor]] = defaultdict(list)
        self._by_line: dict[tuple[str, Line], list[StaticTensor]] = defaultdict(list)
        for number, part in (*programs.items(), (index, call)):
            labels = part.program.kernels.inputs
            given = {value for label, value in labels.items() if label.startswith(GRAD)}
            for value in sorted(part.tensors):
                candidate = StaticTensor(number, value, part.tensors[value], part.program.kernels)
                node = candidate.node
                phase = part_of(node) if node else "backward" if value in given else "forward"
                self._by_type[phase, candidate.tensor.dtype, candidate.tensor.shape].append(candidate)
                if part is not call and node:
                    for line in lines_of([node]):
                        self._by_line[phase, line].append(candidate)

    @cached_property
    def holds_every_value(self) -> bool:
        """Say whether its programs hold every value that the function computed.

        They do not if a compiler fused some away, or if SOT ran a part of the function eagerly.
        """
        return (
            bool(self.programs)
            and all(call.program.kernels is call.program.ops for call in self.programs.values())
            and not any(node.attrs == PARTLY_EAGER for node in self.call.program.ops.nodes)
        )

    def _graphs(self) -> list[Graph]:
        return [program.kernels for program in dict.fromkeys(call.program for call in self.programs.values())]

    @cached_property
    def loop_lines(self) -> set[Line]:
        """The source lines inside static loops. Only their last iteration is recorded."""
        lines = set()
        for graph in self._graphs():
            inside = None
            for node in reversed(graph.nodes):  # a loop's node follows its body
                if inside and node.block.startswith(inside):
                    lines |= lines_of([node])
                else:
                    inside = f"{node.block}/" if node.kind == "loop" else None
        return lines

    def labelled(self, label: str) -> StaticTensor | None:
        graph = self.call.program.ops
        value = graph.outputs.get(label, graph.inputs.get(label, -1))
        tensor = self.call.tensors.get(value)
        return None if tensor is None else StaticTensor(self.index, value, tensor, graph)

    def operands(self, candidate: StaticTensor) -> list[StaticTensor]:
        tensors, values = (
            self.programs[candidate.call].tensors,
            candidate.node.inputs if candidate.node else (),
        )
        return [
            StaticTensor(candidate.call, value, tensors[value], candidate.graph)
            for value in values
            if value in tensors
        ]

    def may_reorder_draws(self, lines: set[Line]) -> bool:
        """Say whether a random op of ``lines`` may draw earlier or later than it does in eager mode.

        All random ops draw from one generator, and Paddle's executor runs an op as soon as its inputs are
        ready. So the order is open between two random ops of which neither depends on the other.
        """
        for graph in self._graphs():
            draws = {index for index, node in enumerate(graph.nodes) if node.kind == "random"}
            ours = [index for index in draws if lines_of([graph.nodes[index]]) & lines]
            edges = graph.digraph() if ours else nx.DiGraph()
            if any(draws - {i} - nx.ancestors(edges, i) - nx.descendants(edges, i) for i in ours):
                return True
        return False

    def uses_lines(self, lines: set[Line]) -> bool:
        """Say whether a program has an op from some lines whose result is read or returned."""
        return any(
            value in graph.consumers or value in graph.output_values
            for graph in self._graphs()
            for node in graph.nodes
            if node.kind != "constant" and lines & lines_of([node])
            for value in node.outputs
        )

    def made_at(self, part: str, lines: set[Line]) -> list[StaticTensor]:
        found = (candidate for line in lines for candidate in self._by_line.get((part, line), ()))
        return sorted(found, key=lambda candidate: (candidate.call, candidate.value))

    def find(self, tensor: Tensor, node: Node, tolerance: Tolerance) -> StaticTensor | None:
        """Return a tensor that agrees with an eager one, from the same line if that has any."""
        pool = self._by_type.get((part_of(node), tensor.dtype, tensor.shape), [])
        near = [candidate for candidate in pool if tensor.digest and candidate.tensor.digest == tensor.digest]
        if not near and is_inexact(tensor.dtype) and tensor.size:
            (rtol, atol), rms = limits(tensor, tolerance), rms_of(tensor)
            gaps = {candidate: abs(rms_of(candidate.tensor) - rms) for candidate in pool}
            near = sorted(
                (candidate for candidate in pool if gaps[candidate] <= atol + rtol * rms),
                key=gaps.__getitem__,
            )
        local = set(self.made_at(part_of(node), lines_of([node])))
        tries = sorted(near, key=lambda candidate: candidate not in local)[:MAX_CANDIDATES]
        return next(
            (candidate for candidate in tries if compare(tensor, candidate.tensor, tolerance).agrees), None
        )

    def has_constant(self, tensor: Tensor) -> bool:
        """Say whether a constant op gives this tensor. Constants are not recorded, but their ops are."""
        numbers = [*self._constants(tensor)] if tensor.stored and tensor.size else []
        if not numbers:
            return False
        flat = tensor.array().reshape(-1)
        with np.errstate(all="ignore"):
            return bool((flat == flat[0]).all() and (np.array(numbers).astype(flat.dtype) == flat[0]).any())

    def _constants(self, tensor: Tensor) -> Iterator[float]:
        for graph in self._graphs():
            for node in graph.nodes:
                if node.kind == "constant" and node.outputs:
                    declared = graph.values[node.outputs[0]]
                    number = re.search(r"\bvalue=(-?inf|-?\d+(\.\d+)?(e[-+]\d+)?)", node.attrs)
                    if number and (declared.dtype, declared.shape) == (tensor.dtype, tensor.shape):
                        yield float(number[1])


def static_calls(run: Run) -> list[StaticCall]:
    """A function's record is written when it returns, so its programs' calls are those just before it."""
    found = []
    waiting: dict[tuple[int, int, int], dict[int, Call]] = defaultdict(dict)
    for index, call in enumerate(run.calls):
        moment = call.rank, call.process, call.step
        if call.is_function:
            found.append(StaticCall(index, call, waiting.pop(moment, {})))
        else:
            waiting[moment][index] = call
    return found
