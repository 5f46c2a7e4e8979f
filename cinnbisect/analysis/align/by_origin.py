"""Align two different programs that were traced from the same code, such as one and its decomposition.

All that came from one traced op, in one direction, is a group.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

import networkx as nx

from cinnbisect.analysis.align.by_structure import (
    Alignment,
    Anchors,
    LoneGradient,
    Unit,
    arrange,
    is_group,
    result_values,
)
from cinnbisect.model.graph import Graph

Key = tuple[str, str]  # origin and block


class _ByOrigin:
    """One program's nodes, by origin."""

    def __init__(self, graph: Graph, name: str) -> None:
        self.graph = graph
        self.keys: list[Key] = []
        self.members: dict[Key, list[int]] = defaultdict(list)
        results = result_values(graph)
        for index, node in enumerate(graph.nodes):
            self.keys.append((self._origin(index) or f"{name} {index}", node.block))
            if is_group(graph, index, results):
                self.members[self.keys[index]].append(index)
        self.members = dict(self.members)

    def _origin(self, index: int) -> str:
        node = self.graph.nodes[index]
        sources = {self.key_of(value) for value in node.inputs}
        only = next(iter(sources)) if len(sources) == 1 else None
        if only is not None and only[1] == node.block:
            # Common-subexpression elimination leaves unlabelled copies behind.
            if not node.origin and node.name == "pd_op.assign":
                return only[0]
            if node.origin.endswith(".sum") and only[0].endswith(".grad"):
                return only[0]
        return f"{node.origin} arguments" if node.kind == "arguments" else node.origin

    def key_of(self, value: int) -> Key | None:
        index = self.graph.producers.get(value)
        return None if index is None else self.keys[index]

    def flow_into(self, key: Key) -> Iterator[int]:
        """Yield what a group reads from other groups of its own direction."""
        nodes = [self.graph.nodes[index] for index in self.members[key]]
        for value in dict.fromkeys(value for node in nodes for value in node.inputs):
            producer = self.graph.producer(value)
            if producer and producer.kind != "constant" and producer.phase == nodes[0].phase:  # noqa: SIM102
                if self.key_of(value) != key:
                    yield value

    def is_passed_on(self, value: int, key: Key) -> bool:
        """What an op saves for its own gradient is not an output: it would join the two directions."""
        readers = (self.keys[index] for index in self.graph.consumers.get(value, ()))
        return any(reader != key and reader[0] != f"{key[0]}.grad" for reader in readers)


def _is_sum(key: Key | None) -> bool:
    return key is not None and key[0].endswith(".sum")


def _anchor_inputs(anchors: Anchors, base: _ByOrigin, other: _ByOrigin, key: Key) -> None:
    """Pair what a group reads on both sides, by type and by the group that wrote it."""
    by_type: dict[object, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for which, side in enumerate((base, other)):
        for value in side.flow_into(key):
            by_type[side.graph.values[value]][which].append(value)
    for olds, news in by_type.values():
        for new in (new for new in news if not anchors.may_be_transposed(new)):
            writer = other.key_of(new)
            same = [old for old in olds if base.key_of(old) == writer]
            if len(same) != sum(other.key_of(value) == writer for value in news):
                # The terms of a sum are split differently, so only the total can be paired.
                summed = len(olds) == len(news) == 1 and (_is_sum(writer) or _is_sum(base.key_of(olds[0])))
                same = olds if summed and not _is_sum(key) else []
            for old in same:
                anchors.read_as(new, old)


def _acyclic(other: _ByOrigin) -> list[list[Key]]:
    """Merge the origins that feed each other, which moving or sharing ops can bring about."""
    graph: nx.DiGraph[Key] = nx.DiGraph()
    graph.add_nodes_from(other.members)
    for key, members in other.members.items():
        writers = (other.key_of(value) for index in members for value in other.graph.nodes[index].inputs)
        graph.add_edges_from((writer, key) for writer in writers if writer in other.members)
    parts = [
        sorted(part, key=lambda key: other.members[key]) for part in nx.strongly_connected_components(graph)
    ]
    return sorted(parts, key=lambda part: other.members[part[0]])


def align_by_origin(ops: Graph, kernels: Graph) -> Alignment:
    base, other = _ByOrigin(ops, "base"), _ByOrigin(kernels, "other")
    anchors = Anchors(ops, kernels, saved=False)
    shared = [key for key in other.members if key in base.members]
    alone = [
        key for key in shared if len(base.members[key]) == len(other.members[key]) == 1 and not _is_sum(key)
    ]
    survivors = anchors.add_survivors({other.members[key][0]: base.members[key][0] for key in alone})
    for key in shared:
        if other.members[key][0] not in survivors:
            _anchor_inputs(anchors, base, other, key)
    results, units = result_values(kernels), {}
    for part in _acyclic(other):
        members = tuple(sorted(index for key in part for index in other.members[key]))
        survivor = len(members) == 1 and members[0] in survivors
        outputs = tuple(
            value
            for index in members
            for value in kernels.nodes[index].outputs
            if survivor or value in results or other.is_passed_on(value, other.keys[index])
        )
        known = tuple(sorted(index for key in part for index in base.members.get(key, ())))
        units.update(dict.fromkeys(part, anchors.unit(members, outputs, known, survivor)))
    exits = anchors.exit_units()
    lone = [
        *_lone_gradients(other, base, units, exits, True),
        *_lone_gradients(base, other, units, exits, False),
    ]
    alignment = arrange(anchors, list(dict.fromkeys(units.values())), exits)
    alignment.lone_gradients = lone
    return alignment


def _lone_gradients(
    side: _ByOrigin, rest: _ByOrigin, units: dict[Key, Unit], exits: list[Unit], compiled: bool
) -> Iterable[LoneGradient]:
    for label, value in side.graph.outputs.items():
        if not label.startswith("grad:") or label in rest.graph.outputs:
            continue
        way, feeders = _way_back(side, rest, value)
        nodes = sorted(index for key in way for index in side.members.get(key, ()))
        if not feeders:  # nothing on its way is shared, so it needs a group of its own
            kernels, ops = (tuple(nodes), ()) if compiled else ((), tuple(nodes))
            exits.append(Unit(kernels, (), (), "backward", "backward", ops, name="no kernel"))
        for feeder in [units[key] for key in feeders] or exits[-1:]:
            lone = LoneGradient(label, compiled, value, feeder)
            if compiled:
                lone.units = {units[key] for key in way if key in units}
            else:
                lone.ops = set(nodes)
            yield lone


def _way_back(side: _ByOrigin, rest: _ByOrigin, value: int) -> tuple[set[Key], list[Key]]:
    """Follow a gradient back through the groups that the other side lacks, to those that it has."""
    way: set[Key] = set()
    feeders: dict[Key, None] = {}
    stack = [value]
    while stack:
        key = side.key_of(stack.pop())
        if key is None or key in way or key not in side.members:
            continue
        if key in rest.members:
            feeders[key] = None
        else:
            way.add(key)
            stack += side.flow_into(key)
    return way, list(feeders)
