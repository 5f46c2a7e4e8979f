"""Work out which of the user's ops each of CINN's kernels really holds.

The walk knows the ops between a kernel's inputs and outputs. Where a value on the way has no counterpart,
those are the ops of several kernels. CINN merges the matmuls that share an input, for instance:

    q = x @ Wq                      W = concat(Wq, Wk)      a kernel that holds no op of the user's
    k = x @ Wk          becomes     y = x @ W               both matmuls
    s = f(q, k)                     s = f(y[:n], y[n:])     a kernel that holds f alone

Here such ops are shared out among the kernels, by the names and the values in their bodies.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from cinnbisect.analysis.align.by_structure import Unit
from cinnbisect.analysis.align.by_values import best_matches
from cinnbisect.analysis.walk.bodies import body_of
from cinnbisect.analysis.walk.body_walk import BodyWalk
from cinnbisect.analysis.walk.value_map import Attempt
from cinnbisect.model.graph import Node

# What CINN turns some ops into, before it fuses them.
_BECOMES = {
    **dict.fromkeys(("squeeze", "unsqueeze", "flatten"), "reshape"),
    **dict.fromkeys(("split", "split_with_num"), "slice"),
    "expand": "broadcast",
    "add_n": "add",
    "sigmoid": "exp",
    "pow": "elementwise_pow",
}
_CONSTANT_OPS = ("full", "full_int_array", "broadcast", "reshape", "cast", "share_data_", "generate_shape")


@dataclass
class Holding:
    ops: list[int] = field(default_factory=list)
    role: str = ""  # what a kernel does that holds no op
    serves: list[int] = field(default_factory=list)  # where it has no source line: the ops whose lines fit


def _short(name: str) -> str:
    short = name.partition(".")[2].removeprefix("reduce_")
    return _BECOMES.get(short, short)


def held_ops(walk: BodyWalk) -> dict[Unit, Holding]:
    """Describe the groups that the compiler made, from one call."""
    made = [unit for unit in walk.alignment.units if unit in walk.outcomes and unit.opaque and not unit.name]
    held: dict[Unit, set[int]] = {unit: set() for unit in made}
    for unit in made:
        attempt = walk.value_map.prepare(unit)
        ops = _ops_behind_outputs(walk, attempt)
        for earlier in attempt.chain:
            share = _share_of(walk, earlier, attempt, ops)
            held.setdefault(earlier, set()).update(share)
            ops -= share
        held[unit] |= ops
    holdings = {unit: Holding(_without_dropped(walk, unit, ops)) for unit, ops in held.items()}
    graph = walk.alignment.ops
    for unit in reversed(made):  # its readers are then described already
        if not holdings[unit].ops:
            holdings[unit].role = _role(walk, unit)
            holdings[unit].serves = _served(walk, unit, holdings)
        elif not any(graph.nodes[index].source for index in holdings[unit].ops):
            # One of CINN's earlier passes has built these ops, as it does the sum for a bias's gradient.
            inputs = graph.nodes[holdings[unit].ops[0]].inputs[:1]
            holdings[unit].serves = [index for value in inputs for index in graph.consumers[value]]
    return holdings


def _without_dropped(walk: BodyWalk, unit: Unit, ops: set[int]) -> list[int]:
    """CINN drops copies, and reshapes that undo each other."""
    nodes, dropped = walk.alignment.ops.nodes, {"assign", "reshape"}.difference(_members(walk, unit))
    return [i for i in sorted(ops) if nodes[i].kind != "constant" and _short(nodes[i].name) not in dropped]


def _members(walk: BodyWalk, unit: Unit) -> list[str]:
    nodes = [walk.alignment.kernels.nodes[index] for index in unit.kernels]
    return [_short(name) for node in nodes for name in node.members or [node.name]]


def _ops_behind_outputs(walk: BodyWalk, attempt: Attempt) -> set[int]:
    """An output may equal several base values, as while weights are ones. The body's names choose."""
    value_map, nodes = walk.value_map, walk.alignment.ops.nodes
    members = Counter(name for unit in (*attempt.chain, attempt.unit) for name in _members(walk, unit))

    def fit(ops: set[int]) -> int:
        names = Counter(_short(nodes[i].name) for i in ops if nodes[i].kind != "constant")
        return (names & members).total() - (names - members).total()

    found: set[int] = set()
    for value in attempt.unit.outputs:
        cuts = (value_map.cut(attempt, [known]).ops for known in value_map.readings.get(value, ()))
        found = max((found.union(ops) for ops in cuts), key=fit, default=found)
    return {index for index in found if nodes[index].block == attempt.unit.block}


def _share_of(walk: BodyWalk, earlier: Unit, reader: Attempt, ops: set[int]) -> set[int]:
    """Return those of ``ops`` that an earlier kernel computes, whose own output has no counterpart."""
    value_map, graph = walk.value_map, walk.alignment.ops
    names = set(_members(walk, earlier))
    body = body_of(walk.program, earlier, value_map)
    if body is None:
        # An ordinary op that the compiler built stands for those of its kind. One that is fused, such as
        # `fused_gemm_epilogue`, has another name, and takes whatever the reader cannot have computed.
        later = set(_members(walk, reader.unit))
        own = {index for index in ops if _short(graph.nodes[index].name) in names}
        is_copy = names <= set(_CONSTANT_OPS)
        return own or {i for i in ops if not is_copy and _is_library_op(graph.nodes[i], later)}
    candidates = [
        v for index in ops if _short(graph.nodes[index].name) in names for v in graph.nodes[index].outputs
    ]
    expected = (value_map.expected(reader, candidates) if candidates else {}) or {}
    inner = body.values([node.outputs[0] for node in body.graph.nodes]) if expected else None
    return {
        graph.producers[match.meaning.value]
        for node in body.graph.nodes
        if inner is not None
        for match in best_matches(inner[node.outputs[0]], expected, walk.judge.tolerance)
        if _short(graph.nodes[graph.producers[match.meaning.value]].name) == _short(node.name)
    }


def _is_library_op(op: Node, members: set[str]) -> bool:
    return bool(re.search("matmul|conv", op.name)) and _short(op.name) not in members


def _role(walk: BodyWalk, unit: Unit) -> str:
    names, graph = set(_members(walk, unit)), walk.alignment.kernels
    readers = {graph.nodes[i].name for value in unit.outputs for i in graph.consumers.get(value, ())}
    if names == {"concat"} and readers == {"pd_op.matmul"}:
        return "joins the weights of merged matmuls"
    if all((node := graph.producer(value)) and node.kind == "constant" for value in unit.inputs):
        return "makes constants"
    return "computes a value that only the compiled program has"


def _served(walk: BodyWalk, unit: Unit, holdings: dict[Unit, Holding]) -> list[int]:
    """Return the ops that read this kernel's values, or else all those of its first reader."""
    alignment, graph = walk.alignment, walk.alignment.ops
    readers = [alignment.units[i] for i in sorted(alignment.graph.successors(alignment.position(unit)))]
    theirs = [_ops_of(reader, holdings) for reader in readers]
    stands_for = {known for value in unit.outputs for known in walk.value_map.readings.get(value, ())}
    direct = [index for ops in theirs for index in ops if stands_for.intersection(graph.nodes[index].inputs)]
    return direct or list(next(filter(None, theirs), ()))


def _ops_of(unit: Unit, holdings: dict[Unit, Holding]) -> Iterable[int]:
    return list(unit.ops) if unit not in holdings else holdings[unit].ops or holdings[unit].serves
