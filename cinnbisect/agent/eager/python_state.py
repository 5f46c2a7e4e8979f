"""Save what a function may change in Python, and put it back: attributes, containers and generators."""

from __future__ import annotations

import contextlib
import random
import types
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from .reachable import Holder, is_tensor, leaves

MAX_ARRAY = 1 << 20  # elements; a larger NumPy array is a data set, which a model does not write to
ABSENT = object()
_NUMBERS = (int, float, bool)


def contents(holder: Holder) -> Any:
    """Return a shallow copy. It is a dictionary for all that has named slots."""
    thing, kind = holder.thing, type(holder.thing)
    if holder.names is not None:
        return {name: thing[name] for name in holder.names if name in thing}
    if issubclass(kind, dict):
        return dict(dict.items(thing))
    if issubclass(kind, (list, set, deque)):
        return list(thing)
    if issubclass(kind, type):
        return dict(vars(thing))
    if kind is types.CellType:
        with contextlib.suppress(ValueError):  # not bound yet
            return {"": thing.cell_contents}
        return {}
    if issubclass(kind, np.ndarray):
        return thing.copy() if thing.flags.writeable and thing.size <= MAX_ARRAY else None
    if issubclass(kind, np.random.Generator):
        return (thing.bit_generator.state,)
    if issubclass(kind, np.random.RandomState):
        return (thing.get_state(legacy=False),)
    return None if issubclass(kind, random.SystemRandom) else (thing.getstate(),)


def changes(holder: Holder, saved: Any) -> dict[Any, Any]:
    """Return the slots or items that hold something else than was saved. A deleted one holds ``ABSENT``."""
    if type(saved) is list:
        known = set(map(id, saved))
        return {number: item for number, item in enumerate(contents(holder)) if id(item) not in known}
    if type(saved) is not dict:
        return {}
    now = contents(holder)
    changed = {key: value for key, value in now.items() if saved.get(key, ABSENT) is not value}
    return (
        changed
        if len(now) == len(saved) and not changed
        else changed | dict.fromkeys(saved.keys() - now, ABSENT)
    )


def put_back(holder: Holder, saved: Any) -> None:
    thing, kind = holder.thing, type(holder.thing)
    if type(saved) is dict:
        for key in changes(holder, saved):
            assign(thing, key, saved.get(key, ABSENT))
    elif type(saved) is list:
        if len(thing) != len(saved) or any(now is not then for now, then in zip(thing, saved)):
            thing.clear()
            (thing.update if issubclass(kind, set) else thing.extend)(saved)
    elif saved is None:
        return
    elif issubclass(kind, np.ndarray):
        np.copyto(thing, saved)
    elif issubclass(kind, np.random.Generator):
        thing.bit_generator.state = saved[0]
    else:
        (thing.set_state if issubclass(kind, np.random.RandomState) else thing.setstate)(saved[0])


def assign(thing: Any, key: Any, value: Any) -> None:
    """Set a slot without running the script's code."""
    if issubclass(type(thing), dict):
        table: Any = OrderedDict if issubclass(type(thing), OrderedDict) else dict
        table.__delitem__(thing, key) if value is ABSENT else table.__setitem__(thing, key, value)
    else:
        base: Any = type if issubclass(type(thing), type) else object
        name = key or "cell_contents"
        base.__delattr__(thing, name) if value is ABSENT else base.__setattr__(thing, name, value)


class EagerMemory:
    """What eager mode would have left in the slots that ``to_static`` leaves otherwise.

    With ``full_graph=True``, a line such as ``self.calls += 1`` runs only while the function is traced. If
    each eager call started from what the static one left, both would stay near 1 for ever, and a line that
    depends on ``self.calls > 10`` would never be seen to differ.
    """

    def __init__(self) -> None:
        # By the id of a holder: the holder, and for each slot what to_static left and what eager mode did.
        self._slots: dict[int, tuple[Any, dict[Any, tuple[Any, Any]]]] = {}
        self._set_by_script: set[tuple[int, Any]] = set()

    @property
    def counts_calls(self) -> bool:
        """Say whether some slot would fall behind if the eager side left a call out."""
        return any(
            type(eager) in _NUMBERS for _, slots in self._slots.values() for _, eager in slots.values()
        )

    def recall(self, holder: Holder, saved: Any) -> Iterator[tuple[Any, Any]]:
        """Yield the slots in which eager mode would now have another value."""
        for key, (static, eager) in self._slots.get(id(holder.thing), (None, {}))[1].items():
            if holder.names is not None and key not in holder.names:
                continue
            if saved.get(key, ABSENT) is not static:
                # A script that resets a counter to 0 cannot be told from one that leaves it at 0.
                self._set_by_script.add((id(holder.thing), key))
            elif eager is not static and (id(holder.thing), key) not in self._set_by_script:
                yield key, eager

    def note(self, holder: Holder, eager_changes: dict[Any, Any]) -> None:
        """Call this once the static call has returned."""
        now = contents(holder)
        for key, eager in eager_changes.items() if type(now) is dict else ():
            static = now.get(key, ABSENT)
            if any(type(leaf) is paddle.pir.Value for leaf in leaves(static)):  # left over from tracing
                eager = paddle.utils.map_structure(lambda t: t.detach() if is_tensor(t) else t, eager)
            elif type(eager) not in (*_NUMBERS, str):
                continue
            self._slots.setdefault(id(holder.thing), (holder.thing, {}))[1][key] = static, eager
