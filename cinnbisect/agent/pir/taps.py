"""Copy a compiled program's values into variables that outlive the call.

Taps go in after compilation, so they cannot change fusion. They copy, because keeping the value
itself alive would hide the bugs that come from reusing its buffer.

A very long program is the exception. The time that Paddle takes to build an executor grows with the square
of the number of ops, so twice the ops cost four times as much. There a tap keeps the value itself where it
can, and the watch, which also runs the program without taps, answers for the reuse of buffers.
"""

from __future__ import annotations

import itertools
import re
from typing import Any, Generic, TypeVar

import paddle

from . import ir
from .graph import Json, Point

LONG_PROGRAM = 2000  # ops; from here on, copying every value costs Paddle several seconds

Key = TypeVar("Key")

_SHARING = re.compile(r"_$|\.(data|feed|fetch|while|if|pylayer|share_data|view_\w+|as_strided|shadow_feed)$")
_SAVED_FOR_BACKWARD = "middle_"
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


def _hold_back_loops(value: Any, copy: Any) -> None:
    """A loop writes each iteration's condition over its first, and the executor does not know that.

    It may run the tap after the loop, on another thread. So the loop gets its condition from the tap.
    """
    if value.dtype == paddle.bool:
        for op in value.all_used_ops():
            if op.name() == "pd_op.while" and op.operand_source(0).is_same(value):
                ir.pir.set_insertion_point(op)
                op.operand(0).set_source(paddle._C_ops.assign(copy))


def _hold_back_readers_of_detached(value: Any, copy: Any) -> None:
    """A tensor and its `detach()` share a buffer, and the executor does not know that.

    It may run the tap of the detached one late, on another thread, when an op has reused the buffer.
    Assigning the value to itself changes nothing, but it counts as a write: it waits for the tap, and the
    value's readers wait for it.
    """
    maker = value.get_defining_op()
    if maker is not None and maker.name() == "pd_op.share_data_":
        ir.pir.set_insertion_point_after(copy.get_defining_op())
        paddle._C_ops.assign_(value)


def _name_to_keep(point: Point, new_name: str) -> str | None:
    """Return the name under which a value can be read without a copy, if it can.

    It must have a buffer of its own, in the plain layout, which nothing writes or hands to the script.
    """
    if point.op is None or point.block.parent_op.name() != "builtin.module":
        return None
    readers = point.value.all_used_ops()
    packs = [op for op in readers if op.name() == "builtin.combine"]
    names = [ir.attributes(op)["output_name"] for op in readers if op.name() == "builtin.shadow_output"]
    ops = [op for op in readers if op.name() not in ("builtin.combine", "builtin.shadow_output")]
    ops += [point.op, *(op for pack in packs for op in pack.result(0).all_used_ops())]
    if not all(op.name().startswith("pd_op.") and not _SHARING.search(op.name()) for op in ops):
        return None
    is_saved = len(names) == 1 and point.half == "forward" and names[0].startswith(_SAVED_FOR_BACKWARD)
    return names[0] if is_saved else None if names else new_name


class Taps(Generic[Key]):
    """The taps of one program."""

    def __init__(self, program: Any, points: dict[Key, Point], place: Any, keep: bool = False) -> None:
        """With ``keep``, values are not copied where they need not be."""
        prefix = f"cinnbisect_{next(_serial)}"
        self.keys = list(points)
        self._names = [f"{prefix}_{number}" for number in range(len(points))]
        self._saved: set[str] = set()  # the backward program still needs these after they are read
        with ir.editing(program):
            for number, point in enumerate(points.values()):
                name = self._names[number]
                kept = _name_to_keep(point, name) if keep and isinstance(place, ir.core.CPUPlace) else None
                value = copy_behind(point, place) if kept is None else point.value
                _hold_back_loops(point.value, value)
                _hold_back_readers_of_detached(point.value, value)
                value.persistable = True  # lives in the root scope, which a call never clears
                if kept in (None, name):
                    ir.pir.set_insertion_point_after(value.get_defining_op())
                    paddle._C_ops.set_persistable_value(value, name)
                elif kept is not None:
                    self._names[number] = kept
                    self._saved.add(kept)

    def read(self, scope: Any, keep: bool = True) -> dict[Key, ir.Copy]:
        """Return what ran, and empty the taps: an untaken branch must not show an earlier call's data."""
        copies = {}
        for key, name in zip(self.keys, self._names):
            variable = scope.find_var(name)
            if variable is None:
                continue
            tensor = variable.get_tensor()
            if keep and (found := ir.read_tensor(tensor)):
                copies[key] = (found[0].copy(), found[1]) if name in self._saved else found
            if name not in self._saved:
                tensor._clear()
                tensor._set_dims([0])
        return copies
