"""Replace an attribute for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """An attribute that was inherited is inherited again afterwards."""
    # A layer's own `__setattr__` registers sublayers and parameters, so it is bypassed.
    kind: Any = type if isinstance(owner, type) else object
    before = vars(owner).get(name, _ABSENT)
    kind.__setattr__(owner, name, replacement)
    try:
        yield
    finally:
        if before is _ABSENT:
            kind.__delattr__(owner, name)
        else:
            kind.__setattr__(owner, name, before)
