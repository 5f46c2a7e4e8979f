"""Tune the memory management of the command's own process. A library call leaves it alone."""

from __future__ import annotations

import atexit
import contextlib
import gc

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's numbers for `mallopt`


def tune() -> None:
    import ctypes

    # Imports and graphs make many objects and little garbage. At Python's own pace, collecting takes a
    # fifth of a short command.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # glibc would hand each chunk's temporaries back to the system, and fault them in again for the next.
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 64 << 20)
