"""The one graph model: a program before or after compilation, a tree of layers, or a log of calls."""

from __future__ import annotations

from functools import cached_property
from typing import Any, Literal

import networkx as nx
from msgspec import Struct

Phase = Literal["forward", "backward"]

Kind = Literal[
    "compute",  # a pure function of its inputs
    "constant",  # not recorded, and counted with the nodes that read it
    "random",
    "collective",  # reads the tensors of other ranks
    "branch",  # `if` or PyLayer: passes on what one of its blocks yields
    "loop",
    "arguments",  # the values that enter a block, such as the variables of a loop
]


class Source(Struct, frozen=True, omit_defaults=True):
    file: str
    line: int
    text: str = ""
    name: str = ""  # the end of `file` that tells it from others, where its bare name does not


class Value(Struct, frozen=True, array_like=True):
    """A tensor's declared type. A size of -1 is known only at run time."""

    dtype: str
    shape: tuple[int, ...]

    def fits(self, other: Value) -> bool:
        """Say whether both may be the type of one tensor."""
        sizes = all(ours == theirs or min(ours, theirs) < 0 for ours, theirs in zip(self.shape, other.shape))
        return self.dtype == other.dtype and len(self.shape) == len(other.shape) and sizes


class Node(Struct, frozen=True, omit_defaults=True):
    """An op or a kernel. Its inputs and outputs are positions in ``Graph.values``."""

    name: str
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    phase: Phase = "forward"
    kind: Kind = "compute"
    block: str = ""  # nodes fuse only within a block
    source: Source | None = None
    layer: str = ""
    attrs: str = ""  # as text, for display and to notice a change
    shape_inputs: tuple[int, ...] = ()  # the inputs that only give a shape
    scratch: tuple[int, ...] = ()  # the outputs that are opaque bytes or partly unwritten, and never judged
    op: int | None = None  # for a kernel: the op that it was before compilation, if it survived
    was: int | None = None  # for a kernel: the one op whose place it took, where a pass showed that
    origin: str = ""  # the traced op behind it: "7", its gradient "7.grad", or a sum of gradients "7.sum"
    members: tuple[str, ...] = ()  # for a kernel: what the compiler says it fused
    yields: tuple[str, ...] = ()  # for a kernel: the member that computes each output
    function: str = ""  # for a kernel: the name of the generated function
    numbers: tuple[float, ...] = ()  # for a kernel: its constants, of which a dump keeps only six digits
    params: dict[str, Any] | None = None  # for an op in a kernel's body: its attributes, by name

    @property
    def writes_in_place(self) -> bool:
        return any(name.endswith("_") for name in (self.name, *self.members))


class Graph(Struct, dict=True):
    """Nodes in execution order, forward then backward.

    The labels of ``inputs`` and ``outputs`` are the same in every run of a script: ``input:0``,
    ``param:NAME``, ``output:0``, ``grad:`` before any of these, ``saved:NAME`` for what the
    backward program reads, and ``state:`` before an input that the program writes in place.
    """

    nodes: list[Node]
    values: list[Value]
    inputs: dict[str, int] = {}
    outputs: dict[str, int] = {}

    @cached_property
    def producers(self) -> dict[int, int]:
        return {value: index for index, node in enumerate(self.nodes) for value in node.outputs}

    @cached_property
    def consumers(self) -> dict[int, list[int]]:
        readers: dict[int, list[int]] = {}
        for index, node in enumerate(self.nodes):
            for value in dict.fromkeys(node.inputs):
                readers.setdefault(value, []).append(index)
        return readers

    @cached_property
    def output_values(self) -> frozenset[int]:
        return frozenset(self.outputs.values())

    @cached_property
    def scratch(self) -> frozenset[int]:
        return frozenset(value for node in self.nodes for value in node.scratch)

    def producer(self, value: int) -> Node | None:
        return self.nodes[self.producers[value]] if value in self.producers else None

    def digraph(self) -> nx.DiGraph[int]:
        """Return the nodes by position, with an edge wherever one reads another's output."""
        graph: nx.DiGraph[int] = nx.DiGraph()
        graph.add_nodes_from((index, {"node": node}) for index, node in enumerate(self.nodes))
        graph.add_edges_from(
            (self.producers[value], index)
            for index, node in enumerate(self.nodes)
            for value in node.inputs
            if value in self.producers
        )
        return graph

    def flaw(self) -> str | None:
        """Say what makes this graph unusable, if anything does."""
        used = [value for node in self.nodes for value in (*node.inputs, *node.outputs)]
        used += [*self.inputs.values(), *self.outputs.values()]
        if used and not 0 <= min(used) <= max(used) < len(self.values):
            return "it refers to a value that does not exist"
        if len(self.producers) != sum(len(node.outputs) for node in self.nodes):
            return "two nodes produce the same value"
        for index, node in enumerate(self.nodes):
            if any(self.producers.get(value, -1) >= index for value in node.inputs):
                return f"node {index} reads a later node's output, so the graph is cyclic or out of order"
        return None
