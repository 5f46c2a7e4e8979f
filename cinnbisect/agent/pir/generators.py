"""Draw a call's random numbers a second time, without changing what the script draws.

Paddle has one generator for each device, and a data loader's thread draws from it too. If the generator
were rewound under that thread, the script would get the same numbers twice. So other threads wait.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

import paddle

from . import ir
from .graph import RANDOM
from .patching import wrap

States = list[tuple[Any, Any]]

_lock = threading.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def states() -> States:
    place, generators = ir.current_place(), [ir.core.default_cpu_generator()]
    if isinstance(place, ir.core.CUDAPlace):
        generators.append(ir.core.default_cuda_generator(place.get_device_id()))
    return [(generator, generator.get_state()) for generator in generators]


@contextlib.contextmanager
def reserved() -> Iterator[None]:
    """Within this block, no other thread of the script draws."""
    _make_draws_wait()
    with _lock:
        yield


@contextlib.contextmanager
def at(earlier: States) -> Iterator[None]:
    """Draw from earlier states, and leave the script's generators where they were."""
    with reserved():
        current = states()
        _restore(earlier)
        try:
            yield
        finally:
            _restore(current)


def _restore(saved: States) -> None:
    for generator, state in saved:
        generator.set_state(state)


@functools.cache
def _make_draws_wait() -> None:
    for name in dir(paddle._C_ops):
        if RANDOM.search(name):
            wrap(paddle._C_ops, name, _draw)


def _draw(original: Any, *args: Any, **kwargs: Any) -> Any:
    # A thread that Python did not start is the executor's, and works for whoever holds the lock.
    if isinstance(threading.current_thread(), threading._DummyThread):
        return original(*args, **kwargs)
    with _lock:
        return original(*args, **kwargs)
