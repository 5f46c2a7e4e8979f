"""Statistics that stand in for a tensor's elements. The recorder and the comparator share them."""

from __future__ import annotations

import math
import random
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Three numbers per 1,024 elements: 0.3% of the tensor. Float32 rounding over a block adds up to
# about 1e-5 of the RMS, a hundred times below the default tolerance.
BLOCK = 1024


def _weights() -> NDArray[np.float32]:
    # No weight is below 1, so a single wrong element moves both sums by its error or more. They
    # are irregular, so that swapped elements and opposite errors do not cancel.
    draw = random.Random(0).random
    signed = [(1 + draw() / 2) * (1 if draw() < 0.5 else -1) for _ in range(2 * BLOCK)]
    return np.array(signed, np.float32).reshape(BLOCK, 2)


_WEIGHTS = _weights()


def _real(chunk: NDArray[Any]) -> NDArray[Any]:
    if chunk.dtype.kind == "c":
        return np.ascontiguousarray(chunk).view(chunk.real.dtype)
    return chunk if chunk.dtype in (np.float32, np.float64) else chunk.astype(np.float32)


def summarize(chunk: NDArray[Any]) -> NDArray[np.float64]:
    """Return, per block, two weighted sums of the finite elements and a code for the others."""
    flat = _real(chunk)
    if flat.size % BLOCK:
        flat = np.concatenate([flat, np.zeros(-flat.size % BLOCK, flat.dtype)])
    blocks = flat.reshape(-1, BLOCK)
    summary = np.zeros((len(blocks), 3))
    with np.errstate(all="ignore"):
        summary[:, :2] = blocks @ _WEIGHTS
        if not np.isfinite(summary).all():
            codes = np.isnan(blocks) + 2 * np.isposinf(blocks) + 3 * np.isneginf(blocks)
            summary[:, :2] = np.where(codes, 0, blocks).astype(np.float64) @ _WEIGHTS
            summary[:, 2] = codes @ np.arange(1, BLOCK + 1)
    return summary


def norm(chunk: NDArray[Any]) -> tuple[float, int]:
    """Return the Euclidean norm of the finite elements, and their number."""
    flat = _real(chunk)
    with np.errstate(all="ignore"):
        squares = float(np.dot(flat, flat))
    if 1e-25 < squares < math.inf:  # else the squares overflowed or underflowed, or something is not finite
        return math.sqrt(squares), chunk.size
    wide = chunk.astype(np.complex128 if chunk.dtype.kind == "c" else np.float64)
    sizes = np.abs(wide[np.isfinite(wide)])
    peak = float(sizes.max(initial=0))
    return (peak * float(np.linalg.norm(sizes / peak)) if peak else 0.0), sizes.size


def rms(norms: list[tuple[float, int]]) -> float:
    """Combine the norms of a tensor's chunks."""
    root = math.sqrt(sum(count for _, count in norms))
    return min(math.hypot(*(length / root for length, _ in norms)), 1e308) if root else 0.0
