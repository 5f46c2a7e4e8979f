"""Tell a fault from what two runs' drift can explain, where nothing can be replayed."""

from __future__ import annotations

import math

from cinnbisect.analysis.walk.judge import CANCELLATION_STEPS
from cinnbisect.model.graph import Phase
from cinnbisect.model.result import Comparison
from cinnbisect.model.tensor import Tensor, is_inexact
from cinnbisect.numerics import rounding
from cinnbisect.numerics.compare import rms_of

# A drift of d flips a share d of all choices, such as ReLU's or top-k's. Each flip is a full-sized
# error in one element, which later layers spread, so the result moves by about sqrt(d), not d.
# These are the margins above that. ReLU is continuous, so its flips show in the gradients alone.
MARGINS: dict[Phase, float] = {"forward": 10, "backward": 100}
# Beyond this much drift, even another shape or a NaN may be inherited.
MAX_DRIFT = 1e-2


def distance(comparison: Comparison, floor: float = 0.0) -> float:
    """Return the mean difference as a share of the tensor's size, or of ``floor`` if that is larger."""
    if comparison.identical or (comparison.agrees and not comparison.max_abs and not comparison.summarized):
        return 0.0
    if (
        comparison.summarized
        or (comparison.needed_rtol is None and is_inexact(comparison.dtype))
        or comparison.base_type
    ):
        return comparison.error
    scale = max(comparison.base_rms, floor)
    return max(comparison.mean_abs / scale, rounding.epsilon([comparison.dtype])) if scale else math.inf


def exceeds(comparison: Comparison, drift: float, phase: Phase) -> bool:
    """Say whether a tensor that disagrees is further off than the drift of its inputs can explain."""
    if not drift:
        return True
    error = (
        distance(comparison)
        if is_inexact(comparison.dtype) or comparison.base_type
        else comparison.off / math.prod(comparison.shape)
    )
    return drift < MAX_DRIFT and error > MARGINS[phase] * math.sqrt(drift)


def is_rounding_noise(base: Tensor, other: Tensor, comparison: Comparison, scale: float) -> bool:
    """Both runs hold noise where a gradient is truly zero, as that of a bias before a batch norm."""
    if comparison.base_type or any(
        (comparison.base_nan, comparison.other_nan, comparison.base_inf, comparison.other_inf)
    ):
        return False
    limit = min(CANCELLATION_STEPS * rounding.epsilon([base.dtype]), 1e-2) * scale
    return max(rms_of(base), rms_of(other)) < limit
