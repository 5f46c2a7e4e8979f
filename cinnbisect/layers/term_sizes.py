"""Estimate how large a sum's terms are, for sums whose terms may cancel.

The default ``atol`` follows a tensor's RMS. But the gradient of a bias before a batch norm, say, is
exactly zero, and what each model computes is only the rounding error of a long sum. Measured against
themselves, two such tensors never agree. So the comparison uses the size of the terms where that is larger.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from cinnbisect.layers.trace import Layer, Slot
from cinnbisect.model.tensor import Tensor, View, is_inexact
from cinnbisect.numerics.compare import rms_of

# An estimate that is only good to an order of magnitude is used at a tenth, so that it hides no fault.
ROUGH_ESTIMATE_SHARE = 0.1


def at_least(tensor: Tensor, scale: float) -> Tensor:
    """Return the tensor, to be judged as if its RMS were no less than ``scale``."""
    if not scale or not is_inexact(tensor.dtype) or not rms_of(tensor) < scale < math.inf:
        return tensor
    view = View(tensor, tensor.shape)
    view.rms = scale
    return view


def _norm(tensors: Iterable[Tensor | None]) -> float:
    return math.hypot(*(rms_of(t) * math.sqrt(t.size) for t in tensors if t and is_inexact(t.dtype)))


def of_output(layer: Layer, inputs: Sequence[Slot]) -> float:
    """Average pooling adds up its input, and behind a norm those terms cancel."""
    return ROUGH_ESTIMATE_SHARE * rms_of(inputs[0].value) if "AvgPool" in layer.family and inputs else 0.0


def of_loss(outputs: Sequence[Slot]) -> float:
    """Each output element adds about its value times its gradient to the loss."""
    return ROUGH_ESTIMATE_SHARE * _norm(slot.value for slot in outputs) * _norm(slot.grad for slot in outputs)


def of_gradient(slot: Slot, inputs: Sequence[Slot], outputs: Sequence[Slot]) -> float:
    """An input's gradient is the output's times a slope, estimated as the size of outputs over inputs."""
    size = _norm(found.value for found in inputs) * math.sqrt(slot.value.size)
    return of_loss(outputs) / size if size else 0.0


def of_weight_gradient(name: str, size: int, inputs: Sequence[Slot], outputs: Sequence[Slot]) -> float:
    """A bias's gradient is a sum of output gradients. For other weights, each term is also times an input."""
    terms = _norm(slot.grad for slot in outputs) / math.sqrt(size or 1)
    if name.endswith("bias"):
        return terms
    factor = max((rms_of(slot.value) for slot in inputs if is_inexact(slot.value.dtype)), default=0.0)
    return ROUGH_ESTIMATE_SHARE * terms * min(factor, 1.0)


def of_siblings(gradients: Iterable[Tensor | None]) -> float:
    """Without the output's gradient, a bias is measured by the gradients of the layer's other weights."""
    sizes = (rms_of(found) for found in gradients if found and is_inexact(found.dtype))
    return ROUGH_ESTIMATE_SHARE * max(sizes, default=0.0)


def of_running_mean(variance: Tensor | None) -> float:
    """The mean of centred data is near zero, while its terms are as large as the standard deviation."""
    return ROUGH_ESTIMATE_SHARE * math.sqrt(rms_of(variance)) if variance else 0.0
