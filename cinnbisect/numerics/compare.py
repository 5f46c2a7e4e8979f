"""Apply the comparator to tensors that may be on the disk, or of which only a summary is left."""

from __future__ import annotations

import math

import numpy as np

from cinnbisect.agent.common import agreement, summary
from cinnbisect.agent.common.agreement import DEFAULT_RTOL as DEFAULT_RTOL
from cinnbisect.agent.common.agreement import off_elements as off_elements
from cinnbisect.agent.common.agreement import type_name as type_name
from cinnbisect.agent.common.agreement import widen as widen
from cinnbisect.agent.common.compare import Comparison, Tolerance, compare_pieces, of_other_type
from cinnbisect.model.tensor import Array, Tensor, UnkeptTensor, is_inexact

# The sum of a block's rounding errors stays within this many standard deviations.
SUMMARY_DEVIATIONS = 6


def rms_of(tensor: Tensor) -> float:
    """Return the root mean square of the finite elements."""
    if tensor.rms is None:
        tensor.rms = summary.rms([summary.norm(chunk) for chunk in tensor.chunks()])
    return tensor.rms


def scale_of(tensor: Tensor) -> float:
    """Return the size of a typical element: the RMS, leaving out an attention mask's huge entries."""
    if not is_inexact(tensor.dtype):
        return 0.0
    if tensor.scale is None:
        rms = rms_of(tensor)
        tensor.scale = agreement.unmasked_rms(tensor.chunks, rms) if tensor.stored else rms
    return tensor.scale


def limits(base: Tensor, tolerance: Tolerance) -> tuple[float, float]:
    """Return the ``rtol`` and ``atol`` that apply to a tensor."""
    return agreement.limits(base.dtype, scale_of(base), tolerance.rtol, tolerance.atol)


def compare(base: Tensor, other: Tensor, tolerance: Tolerance) -> Comparison:
    """Compare ``other`` with ``base``, whose magnitudes set the scale. Shapes are never broadcast."""
    dtype, shape = other.dtype, other.shape
    if isinstance(base, UnkeptTensor) and base.value is not None and base.value in other.compared:
        return _as_seen_in_memory(other.compared[base.value], tolerance)
    if (base.dtype, base.shape) != (dtype, shape):
        return of_other_type(base.dtype, base.shape, dtype, shape)
    if base is other or (base.digest is not None and base.digest == other.digest) or not base.size:
        return Comparison(True, dtype, shape, 0.0, identical=True)
    if not (base.stored and other.stored):
        return _compare_summaries(base, other, tolerance)
    # `strict` also runs both readers to their ends, where they check what they read.
    pairs = zip(base.chunks(), other.chunks(), strict=True)
    return compare_pieces(pairs, dtype, shape, scale_of(base), tolerance)


def _as_seen_in_memory(seen: Comparison, tolerance: Tolerance) -> Comparison:
    """``diff`` may ask for a tighter ``rtol`` than a value is known to pass. Nothing is known of it then."""
    if seen.agrees and tolerance.rtol is not None and tolerance.atol is None and seen.error > tolerance.rtol:
        return Comparison(False, seen.dtype, seen.shape, None, summarized=True)
    return seen


def _summary_of(tensor: Tensor) -> Array | None:
    if tensor.summary is not None:
        return tensor.summary.array()
    return np.concatenate([summary.summarize(chunk) for chunk in tensor.chunks()]) if tensor.stored else None


def _compare_summaries(base: Tensor, other: Tensor, tolerance: Tolerance) -> Comparison:
    """Judge tensors whose digests differ. Any element that is off moves its block's sums past ``atol``."""
    left, right = (_summary_of(base), _summary_of(other)) if is_inexact(base.dtype) else (None, None)
    if left is None or right is None or left.shape != right.shape:
        # Unequal integers differ. Of unequal floats nothing is known: neither agreement nor an error.
        return Comparison(
            False, other.dtype, other.shape, None, summarized=True, off=int(not is_inexact(base.dtype))
        )
    gaps = np.abs(right - left)
    gap = np.where(gaps[:, 2] > 0, np.inf, gaps[:, :2].max(axis=1))
    rms, largest = rms_of(base), float(gap.max())
    off = int(np.count_nonzero(~(gap <= limits(base, tolerance)[1])))
    # Half-precision rounding, summed over a block, passes `atol` by itself. Such a gap says nothing.
    step = agreement.rounding_step([base.dtype])
    rounding = SUMMARY_DEVIATIONS * math.sqrt(summary.BLOCK) * step * rms * (step > agreement.HALF_PRECISION)
    if off and largest <= rounding:
        return Comparison(False, other.dtype, other.shape, None, summarized=True)
    needed = largest / rms if rms and math.isfinite(largest) else (None if off else 0.0)
    return Comparison(not off, other.dtype, other.shape, needed, summarized=True, off=off, base_rms=rms)
