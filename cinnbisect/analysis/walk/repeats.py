"""Recognise one fault in many kernels, as when every batch norm of a network is wrong."""

from __future__ import annotations

import re
from collections import defaultdict

from cinnbisect.analysis.align.by_structure import Unit
from cinnbisect.analysis.walk.walk import Fault, Walk

MANY = 3  # two like kernels at different lines may well have two faults


def likeness(walk: Walk, unit: Unit) -> tuple[object, ...]:
    """Return what is equal for kernels that do the same job. A compiler may number their names."""
    nodes = [walk.alignment.kernels.nodes[index] for index in unit.kernels]
    ops = (walk.alignment.ops.nodes[index] for index in walk.outcomes[unit].ops)
    kernels = tuple((re.sub(r"_\d+$", "", node.name), *node.members) for node in nodes)
    return unit.phase, unit.name, kernels, tuple(op.name for op in ops if op.kind != "constant")


def _last_op(walk: Walk, fault: Fault) -> str:
    """A kernel that the compiler put in holds no op, so it is known by the op that it follows."""
    base_value = fault.value.base_value if fault.value else None
    op = None if base_value is None else walk.alignment.ops.producer(base_value)
    return op.name if op else ""


def families(walk: Walk) -> list[list[Fault]]:
    """Sort the walk's faults into those that are the same, in the order of the first of each."""
    alike: dict[object, list[Fault]] = defaultdict(list)
    for fault in walk.faults:
        kernels = tuple(likeness(walk, unit) for unit in fault.units)
        alike[fault.kind, fault.note, kernels, _last_op(walk, fault)].append(fault)
    found: dict[object, list[Fault]] = defaultdict(list)
    for key, faults in alike.items():
        for fault in faults:
            lines = frozenset(walk.alignment.ops.nodes[index].source for index in fault.cut.ops)
            found[key, len(faults) >= MANY or (any(lines) and lines) or fault].append(fault)
    return sorted(found.values(), key=lambda family: walk.faults.index(family[0]))
