"""Tensors inside the lists, tuples, dictionaries and data classes that layers take and return."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

MAX_DEPTH = 32  # far beyond any real output, and it ends the search in a list that contains itself


def is_nest(thing: Any) -> bool:
    return isinstance(thing, (Mapping, list, tuple)) or (
        dataclasses.is_dataclass(thing) and not isinstance(thing, type)
    )


def _items(nest: Any) -> list[tuple[Any, Any]]:
    if isinstance(nest, Mapping):
        return list(nest.items())
    if isinstance(nest, (list, tuple)):
        return list(enumerate(nest))
    if is_nest(nest):
        return [(field.name, getattr(nest, field.name, None)) for field in dataclasses.fields(nest)]
    return []


def leaves(nest: Any, wanted: Callable[[Any], bool], keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield the wanted objects in order, each with the keys that lead to it."""
    if wanted(nest):
        yield ".".join(keys), nest
    elif len(keys) < MAX_DEPTH:
        for key, item in _items(nest):
            yield from leaves(item, wanted, (*keys, str(key)))


def substitute(nest: Any, by_id: Mapping[int, Any], depth: int = 0) -> Any:
    """Return a structure with some objects swapped. A part that holds none of them is not copied."""
    if id(nest) in by_id:
        return by_id[id(nest)]
    items = _items(nest) if by_id and depth < MAX_DEPTH else []
    changed = {key: new for key, item in items if (new := substitute(item, by_id, depth + 1)) is not item}
    if not changed:
        return nest
    if isinstance(nest, tuple):
        values = [changed.get(key, item) for key, item in items]
        return getattr(type(nest), "_make", type(nest))(values)
    result = copy.copy(nest)
    for key, new in changed.items():
        if isinstance(nest, (Mapping, list)):
            result[key] = new
        else:
            object.__setattr__(result, key, new)
    return result
