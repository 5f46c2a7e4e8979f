"""Build one graph for two sources that have no program, from the tensors that they hold."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from cinnbisect.model.graph import Graph, Node, Phase, Value
from cinnbisect.model.run import Call, Program
from cinnbisect.model.tensor import Tensor


class Assembly:
    """Nodes must be added in execution order. A value that none of them writes is an input."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.tensors: tuple[dict[int, Tensor], dict[int, Tensor]] = ({}, {})
        self.labels: list[str] = []
        self._values: list[Value] = []

    def value(self, base: Tensor | None, other: Tensor, label: str) -> int:
        number = len(self._values)
        self._values.append(Value(other.dtype, other.shape))
        self.labels.append(label)
        self.tensors[1][number] = other
        if base is not None:
            self.tensors[0][number] = base
        return number

    def node(
        self, name: str, inputs: Iterable[int], outputs: Iterable[int], phase: Phase = "forward", **facts: Any
    ) -> None:
        written = tuple(outputs)
        read = tuple(value for value in dict.fromkeys(inputs) if value not in written)
        self.nodes.append(Node(name, read, written, phase, block=phase, **facts))

    def calls(self, name: str, step: int = 0, rank: int = 0) -> tuple[Call, Call]:
        """Return the base's call and the other's, of one program."""
        written = {value for node in self.nodes for value in node.outputs}
        inputs = {f"given:{value}": value for value in range(len(self._values)) if value not in written}
        graph = Graph(self.nodes, self._values, inputs)
        program = Program(name, name, graph, graph)
        return Call(program, self.tensors[0], step, rank), Call(program, self.tensors[1], step, rank)
