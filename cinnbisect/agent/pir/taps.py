"""Copy a compiled program's values into variables that outlive the call.

Taps go in after compilation, so they cannot change fusion. They copy, because keeping the value
itself alive would hide the bugs that come from reusing its buffer.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import paddle
from numpy.typing import NDArray

from . import ir
from .graph import Point

_serial = itertools.count()  # static-graph programs share one scope
_TO_HOST = 0


def copy_behind(point: Point, place: Any) -> Any:
    if point.op is not None:
        ir.pir.set_insertion_point_after(point.op)
    else:
        ir.pir.set_insertion_point(point.block.ops[0])
    if isinstance(place, ir.core.CPUPlace):
        return paddle._C_ops.assign(point.value)
    return paddle._C_ops.memcpy(point.value, _TO_HOST)  # the card has no room for a second copy


class Taps:
    """The taps of one program."""

    def __init__(self, program: Any, points: dict[int, Point], place: Any) -> None:
        prefix = f"cinnbisect_{next(_serial)}"
        self._names = {number: f"{prefix}_{number}" for number in points}
        with ir.editing(program):
            for number, point in points.items():
                copy = copy_behind(point, place)
                copy.persistable = True  # lives in the root scope, which a call never clears
                paddle._C_ops.set_persistable_value(copy, self._names[number])

    def drain(self, scope: Any, read: bool = True) -> Iterator[tuple[int, NDArray[Any], str]]:
        """Yield what ran, and free it: an untaken branch must not show an earlier call's data."""
        for number, name in self._names.items():
            variable = scope.find_var(name)
            if variable is None:
                continue
            tensor = variable.get_tensor()
            found = ir.read_tensor(tensor) if read else None
            tensor._clear()
            tensor._set_dims([0])
            if found is not None:
                yield number, *found
