"""Pair a compiled program with the base program by structure alone. Numbers come later, in the walk."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import networkx as nx

from cinnbisect.model.graph import Graph, Kind, Node, Phase


@dataclass(eq=False)
class Unit:
    """A group as the walk sees it. Its inputs and outputs are values of the compiled program."""

    kernels: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    phase: Phase
    block: str
    ops: tuple[int, ...] = ()  # empty where only numbers can tell
    kind: Kind = "compute"
    survivor: bool = False  # an op that the compiler left alone
    name: str = ""  # stands in for the kernels where there are none
    # An output is anchored when it must equal one of these values of the base program.
    anchors: dict[int, tuple[int, ...]] = field(default_factory=dict)

    @property
    def opaque(self) -> bool:
        return not self.ops


@dataclass(eq=False)
class LoneGradient:
    """A gradient that only one program computes."""

    label: str
    compiled: bool  # which side has it
    value: int
    feeder: Unit  # the last group on its way that both sides have
    units: set[Unit] = field(default_factory=set)  # the rest of its way, on the compiled side
    ops: set[int] = field(default_factory=set)  # or on the base side


@dataclass(eq=False)
class Alignment:
    ops: Graph
    kernels: Graph
    inputs: dict[int, int]  # the compiled program's inputs, and the base program's
    units: list[Unit]  # in topological order, ties broken by execution order
    graph: nx.DiGraph[int]  # of positions in `units`
    lone_gradients: list[LoneGradient] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._positions = {unit: index for index, unit in enumerate(self.units)}
        self._writers = {value: unit for unit in self.units if not unit.name for value in unit.outputs}

    @cached_property
    def changes_layout(self) -> bool:
        return _changes_layout(self.ops, self.kernels)

    def writer(self, value: int) -> Unit | None:
        return self._writers.get(value)

    def position(self, unit: Unit) -> int:
        return self._positions[unit]


def _changes_layout(ops: Graph, kernels: Graph) -> bool:
    before, after = (sum("format=NHWC" in node.attrs for node in graph.nodes) for graph in (ops, kernels))
    return after > before


class Anchors:
    """Collects what each compiled value must equal."""

    def __init__(self, ops: Graph, kernels: Graph, saved: bool) -> None:
        """``saved`` says whether both programs keep the same values for their backward halves."""
        self.ops, self.kernels = ops, kernels
        self._layout_changed = _changes_layout(ops, kernels)
        self.inputs = {
            value: ops.inputs[label] for label, value in kernels.inputs.items() if label in ops.inputs
        }
        self.outputs = {
            label: (value, ops.outputs[label])
            for label, value in kernels.outputs.items()
            if label in ops.outputs and (saved or not label.startswith("saved:"))
        }
        for label, value in kernels.outputs.items():
            # What the ops do not write must stay as it came.
            if label.startswith("state:") and label.removeprefix("state:") in ops.inputs:
                self.outputs.setdefault(label, (value, ops.inputs[label.removeprefix("state:")]))
        self._own = dict(self.inputs)  # a surviving op knows its results better than their readers do
        self._read_as: dict[int, dict[int, None]] = {}
        for value, base_value in self.outputs.values():
            self.read_as(value, base_value)

    def may_be_transposed(self, value: int) -> bool:
        """Say whether a value may be NHWC where the base's is NCHW, with nothing in its shape to show it."""
        shape = self.kernels.values[value].shape
        return self._layout_changed and len(shape) == 4 and len(set(shape[1:])) == 1

    def read_as(self, value: int, base_value: int) -> None:
        self._read_as.setdefault(value, {})[base_value] = None

    def of(self, value: int) -> tuple[int, ...]:
        return (self._own[value],) if value in self._own else tuple(self._read_as.get(value, ()))

    def add_survivors(self, claimed: dict[int, int]) -> dict[int, int]:
        """Anchor the operands and results of the kernels that still are an op. Return those trusted."""
        kernels, ops = self.kernels.nodes, self.ops.nodes
        same = {k: o for k, o in claimed.items() if self._unchanged(kernels[k], ops[o])}
        results = dict(self.inputs)
        for k, o in same.items():
            results.update(zip(kernels[k].outputs, ops[o].outputs))
        leaving = {value for value, _ in self.outputs.values()}
        trusted = {}
        for k, o in same.items():
            rewired = any(results.get(new, old) != old for new, old in zip(kernels[k].inputs, ops[o].inputs))
            # A rewrite may move a factor from before an op to behind it. The op then reads other operands
            # and gives another result, which only new kernels read, so it anchors nothing.
            if not rewired or any(
                value in leaving or any(reader in same for reader in self.kernels.consumers.get(value, ()))
                for value in kernels[k].outputs
            ):
                trusted[k] = o
                self._own.update(zip(kernels[k].outputs, ops[o].outputs))
                for new, old in zip(kernels[k].inputs, ops[o].inputs):
                    self.read_as(new, old)
        return trusted

    def _unchanged(self, kernel: Node, op: Node) -> bool:
        is_same_op = kernel.was is not None or (kernel.name, kernel.attrs) == (op.name, op.attrs)
        if not is_same_op or (len(kernel.inputs), len(kernel.outputs)) != (len(op.inputs), len(op.outputs)):
            return False
        # A kernel of another library may leave out what nothing reads.
        results = [
            pair for pair in zip(kernel.outputs, op.outputs) if kernel.was is None or self._is_used(pair[0])
        ]
        if any(self.kernels.values[new] != self.ops.values[old] for new, old in results):
            return False
        # Of two reshapes or casts in a row, CINN keeps the second and gives it the first one's input.
        operands = zip(kernel.inputs, op.inputs)
        if not all(self.kernels.values[new].fits(self.ops.values[old]) for new, old in operands):
            return False
        if any(map(self.may_be_transposed, kernel.outputs)):
            return False
        # Folding a batch norm keeps the convolution and swaps its filter for a computed one.
        return not any(
            old not in self.ops.producers and new in self.kernels.producers
            for new, old in zip(kernel.inputs, op.inputs)
        )

    def _is_used(self, value: int) -> bool:
        return value in self.kernels.consumers or value in self.kernels.output_values

    def unit(
        self, members: tuple[int, ...], outputs: tuple[int, ...], ops: tuple[int, ...], survivor: bool
    ) -> Unit:
        nodes = [self.kernels.nodes[index] for index in members]
        made = {value for node in nodes for value in node.outputs}
        inputs = tuple(dict.fromkeys(value for node in nodes for value in node.inputs if value not in made))
        special: list[Kind] = [node.kind for node in nodes if node.kind not in ("compute", "constant")]
        kind = special[0] if special else "compute"
        anchors = {value: found for value in outputs if (found := self.of(value))}
        return Unit(
            members, inputs, outputs, nodes[0].phase, nodes[0].block, ops, kind, survivor, anchors=anchors
        )

    def exit_units(self) -> list[Unit]:
        """Check what no kernel answers for: ops deleted just before an output, and writes in place."""
        units = []
        for label, (value, base_value) in self.outputs.items():
            op = self.ops.producer(base_value) or Node("")
            if label.startswith("state:"):
                written = self.kernels.inputs.get(label.removeprefix("state:"), -1)
                readers = self.kernels.consumers.get(written, ())
                writers = tuple(index for index in readers if self.kernels.nodes[index].writes_in_place)
                name = "no write" if op.name else "stray write"
                stray = () if op.name else tuple(self.ops.consumers.get(base_value, ())[:1])
                unit = Unit(writers, (), (value,), op.phase, op.block, stray, name=name)
            elif self.of(value) != (base_value,):
                unit = Unit((), (value,), (value,), op.phase, op.block, name="builtin.shadow_output")
            else:
                continue
            unit.anchors = {value: (base_value,)}
            units.append(unit)
        return units


def is_group(kernels: Graph, index: int, results: set[int]) -> bool:
    """A constant counts with its readers, unless it is itself a result."""
    node = kernels.nodes[index]
    return node.kind != "constant" or any(value in results for value in node.outputs)


def result_values(kernels: Graph) -> set[int]:
    values = {value for label, value in kernels.outputs.items() if not label.startswith("saved:")}
    return values.union(*(node.inputs for node in kernels.nodes if node.kind in ("branch", "loop")))


def arrange(anchors: Anchors, units: list[Unit], exits: list[Unit]) -> Alignment:
    """Put the units in topological order. They must come in execution order, and be acyclic."""
    producers = {value: index for index, unit in enumerate(units) for value in unit.outputs}
    units = [*units, *exits]
    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from(range(len(units)))
    graph.add_edges_from(
        (producers[value], index)
        for index, unit in enumerate(units)
        for value in unit.inputs
        if value in producers
    )
    # Forward comes first, so that its exits are checked before the backward half reads them.
    order = list(nx.lexicographical_topological_sort(graph, lambda i: units[i].block.startswith("backward")))
    if order != list(graph):
        graph = nx.relabel_nodes(graph, {old: new for new, old in enumerate(order)})
    return Alignment(anchors.ops, anchors.kernels, anchors.inputs, [units[index] for index in order], graph)


def align(ops: Graph, kernels: Graph) -> Alignment:
    """Align a program with what a compiler made of it."""
    anchors = Anchors(ops, kernels, saved=True)
    links = (
        index if kernels is ops else node.op if node.was is None else node.was
        for index, node in enumerate(kernels.nodes)
    )
    survivors = anchors.add_survivors({index: op for index, op in enumerate(links) if op is not None})
    results = result_values(kernels)
    units = [
        anchors.unit(
            (index,),
            node.outputs,
            (survivors[index],) if index in survivors else (),
            index in survivors and node.was is None,
        )
        for index, node in enumerate(kernels.nodes)
        if is_group(kernels, index, results)
    ]
    return arrange(anchors, units, [] if kernels is ops else anchors.exit_units())
