"""The faults that the fake can plant."""

from __future__ import annotations

import ctypes
import json
import os
import random
from dataclasses import dataclass, field

import numpy as np

OVERRUNS = []


@dataclass
class Fault:
    """Without a ``seed``, it is in every kernel that fits. With one, it is in one of them."""

    # "scale", "shift", "tail", "nan" and "unwritten" spoil the last float output that is no constant.
    # "uncleared" adds whatever fresh memory holds to it. "segfault" ends the process, and "overrun" has the
    # next kernel end it. "error" fails to compile the kernel, and "swap" exchanges two slices behind a
    # merged matmul.
    kind: str
    phase: str = ""  # "forward" or "backward"; both if empty
    holding: list = field(default_factory=list)  # the kernel has all of these members, named without dialect
    lacking: list = field(default_factory=list)  # and none of these
    seed: int | None = None
    every: int = 1  # like a race, it shows only in the first of this many calls

    def kernels(self, candidates):
        fitting = [
            kernel
            for kernel in candidates
            if (names := {op.short_name for op in kernel.members}).issuperset(self.holding)
            and names.isdisjoint(self.lacking)
            and victim(kernel) is not None
        ]
        return (
            fitting if self.seed is None else random.Random(self.seed).sample(fitting, min(len(fitting), 1))
        )

    def spoil(self, array):
        flat = array.reshape(-1)
        size = np.sqrt(np.mean(flat**2)) or 1
        if self.kind == "scale":
            flat *= 1.05
        elif self.kind in ("shift", "tail"):
            flat[-3 if self.kind == "tail" else 0 :] += size / 4
        elif self.kind == "nan":
            flat[flat.size // 2] = np.nan
        elif self.kind == "uncleared":
            flat += fresh_memory(flat) + ("FAKE_CINN_DIRTY" in os.environ)
        elif self.kind == "segfault":
            ctypes.string_at(0)
        elif self.kind == "overrun":
            OVERRUNS.append(self)
        else:
            assert self.kind == "unwritten", self.kind
            flat[:] = 0


def allocate():
    """The C library notices an overrun only when it next hands out memory."""
    if OVERRUNS:
        os.write(2, b"corrupted size vs. prev_size\n")
        os.abort()


def requested(phase):
    faults = [Fault(**fields) for fields in json.loads(os.environ.get("FAKE_CINN_FAULTS") or "[]")]
    return [fault for fault in faults if fault.phase in ("", phase)]


def victim(kernel):
    """Return the position of the output that a fault spoils."""
    varying, last, yielded = set(kernel.inputs), None, kernel.body[-1].inputs
    for op in kernel.body:
        for value in op.outputs if varying.intersection(op.inputs) else ():
            varying.add(value)
            last = yielded.index(value) if value in yielded and "float" in value.dtype else last
    return last


def fresh_memory(like):
    """A block this large comes straight from the system, so it is all zeros unless malloc fills it."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    address = libc.malloc(40 << 20)
    found = np.frombuffer(ctypes.string_at(address, like.nbytes), like.dtype)
    libc.free(ctypes.c_void_p(address))
    return found
