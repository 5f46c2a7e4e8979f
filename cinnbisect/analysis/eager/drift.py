"""Decide whether a difference is a fault, or only follows from the drift of a call's inputs.

Elsewhere that is settled by replaying ops on identical inputs. Eager statements cannot be replayed.
"""

from __future__ import annotations

import math

from cinnbisect.analysis.walk.judge import CANCELLATION_STEPS
from cinnbisect.model.comparison import Comparison
from cinnbisect.model.graph import Phase
from cinnbisect.model.tensor import Tensor, is_inexact
from cinnbisect.numerics import rounding
from cinnbisect.numerics.compare import rms_of

# If inputs differ by a relative d, then about a share d of the discrete choices come out differently, such
# as which side of zero ReLU sees or which element top-k picks. Each such flip is a full-sized error in one
# element, and later layers spread it over all elements, so the result moves by about sqrt(d), not d.
# A result is blamed only if it is off by this many times sqrt(d). The backward margin is wider because a
# flipped ReLU barely changes its output, but switches its gradient on or off.
MARGINS: dict[Phase, float] = {"forward": 10, "backward": 100}
# At this drift the forward margin reaches 100%, so nothing is blamed any more: even another shape or a NaN
# may follow from the inputs.
MAX_DRIFT = 1e-2
# Noise is never taken to be more than this share of the summed terms. Without a cap, the limit for bfloat16
# would be nearly as large as the terms themselves, and real gradients would pass as noise.
MAX_NOISE = 1e-2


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
    """Say whether both tensors are zero but for rounding, as the gradient of a bias before a batch norm
    is.

    ``scale`` is the size of the terms that were summed to give an element.
    """
    if comparison.base_type or any(
        (comparison.base_nan, comparison.other_nan, comparison.base_inf, comparison.other_inf)
    ):
        return False
    limit = min(CANCELLATION_STEPS * rounding.epsilon([base.dtype]), MAX_NOISE) * scale
    return max(rms_of(base), rms_of(other)) < limit
