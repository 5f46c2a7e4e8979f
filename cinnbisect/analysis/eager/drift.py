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


def distance(seen: Comparison, floor: float = 0.0) -> float:
    """Return the mean difference as a share of the tensor's size, or of ``floor`` if that is larger."""
    if seen.identical or (seen.agrees and not seen.max_abs and not seen.summarized):
        return 0.0
    if seen.summarized or (seen.needed_rtol is None and is_inexact(seen.dtype)) or seen.base_type:
        return seen.error
    scale = max(seen.base_rms, floor)
    return max(seen.mean_abs / scale, rounding.epsilon([seen.dtype])) if scale else math.inf


def exceeds(seen: Comparison, drift: float, phase: Phase) -> bool:
    """Say whether a tensor that disagrees is further off than the drift of its inputs can explain."""
    if not drift:
        return True
    error = distance(seen) if is_inexact(seen.dtype) or seen.base_type else seen.off / math.prod(seen.shape)
    return drift < MAX_DRIFT and error > MARGINS[phase] * math.sqrt(drift)


def is_residue(base: Tensor, other: Tensor, seen: Comparison, scale: float) -> bool:
    """Both runs hold noise where a gradient is truly zero, as that of a bias before a batch norm."""
    if seen.base_type or any((seen.base_nan, seen.other_nan, seen.base_inf, seen.other_inf)):
        return False
    limit = min(CANCELLATION_STEPS * rounding.epsilon([base.dtype]), 1e-2) * scale
    return max(rms_of(base), rms_of(other)) < limit
