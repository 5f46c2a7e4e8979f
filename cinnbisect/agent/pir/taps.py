"""Copy a compiled program's values into variables that outlive the call.

Taps go in after compilation, so they cannot change fusion. They copy, because keeping the value
itself alive would hide the bugs that come from reusing its buffer.
"""

from __future__ import annotations

import itertools
from typing import Any, Generic, TypeVar

import paddle

from . import ir
from .graph import Json, Point

Key = TypeVar("Key")

_serial = itertools.count()  # static-graph programs share one scope
TO_HOST = 0


def worth_recording(graph: Json) -> set[int]:
    """Leave out constants, and the results that nothing reads: those are often never allocated."""
    results = {number for label, number in graph["outputs"].items() if not label.startswith("saved:")}
    used, constants = set(graph["outputs"].values()), set()
    for node in graph["nodes"]:
        used.update(node.get("inputs", ()))
        if node["kind"] == "constant":
            constants.update(node["outputs"])
        elif node["kind"] in ("branch", "loop"):
            results.update(node.get("inputs", ()))
        elif node["kind"] == "random" and node["name"] == "pd_op.dropout":
            used.update(node["outputs"])  # replay needs the mask
    return (used - constants) | results


def copy_behind(point: Point, place: Any) -> Any:
    if point.op is not None:
        ir.pir.set_insertion_point_after(point.op)
    else:
        ir.pir.set_insertion_point(point.block.ops[0])
    if isinstance(place, ir.core.CPUPlace):
        return paddle._C_ops.assign(point.value)
    return paddle._C_ops.memcpy(point.value, TO_HOST)  # the card has no room for a second copy


class Taps(Generic[Key]):
    """The taps of one program."""

    def __init__(self, program: Any, points: dict[Key, Point], place: Any) -> None:
        prefix = f"cinnbisect_{next(_serial)}"
        self.keys = list(points)
        self._names = [f"{prefix}_{number}" for number in range(len(points))]
        with ir.editing(program):
            for name, point in zip(self._names, points.values()):
                copy = copy_behind(point, place)
                copy.persistable = True  # lives in the root scope, which a call never clears
                paddle._C_ops.set_persistable_value(copy, name)

    def read(self, scope: Any, keep: bool = True) -> dict[Key, ir.Copy]:
        """Return what ran, and empty the taps: an untaken branch must not show an earlier call's data."""
        copies = {}
        for key, name in zip(self.keys, self._names):
            variable = scope.find_var(name)
            if variable is None:
                continue
            tensor = variable.get_tensor()
            if keep and (found := ir.read_tensor(tensor)):
                copies[key] = found
            tensor._clear()
            tensor._set_dims([0])
        return copies
