"""The size that a gradient would have if its terms did not cancel.

Where they do, as for a bias before a batch norm, both models hold nothing but rounding noise. The
default ``atol`` must then follow the terms, and not the result.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from cinnbisect.layers.trace import Layer, Slot
from cinnbisect.model.tensor import Tensor, View, is_inexact
from cinnbisect.numerics.compare import rms_of

# An estimate that is only good to an order of magnitude is used at a tenth, so that it hides no fault.
ROUGH = 0.1


def at_least(tensor: Tensor, scale: float) -> Tensor:
    if not is_inexact(tensor.dtype) or not rms_of(tensor) < scale < math.inf:
        return tensor
    view = View(tensor, tensor.shape)
    view.rms = scale
    return view


def _norm(tensors: Iterable[Tensor | None]) -> float:
    return math.hypot(*(rms_of(t) * math.sqrt(t.size) for t in tensors if t and is_inexact(t.dtype)))


def of_output(layer: Layer, inputs: Sequence[Slot]) -> float:
    """Average pooling adds up its input, and behind a norm those terms cancel."""
    return ROUGH * rms_of(inputs[0].value) if "AvgPool" in layer.family and inputs else 0.0


def of_loss(outputs: Sequence[Slot]) -> float:
    return ROUGH * _norm(slot.value for slot in outputs) * _norm(slot.grad for slot in outputs)


def of_gradient(slot: Slot, inputs: Sequence[Slot], outputs: Sequence[Slot]) -> float:
    """A function's slope is taken to be the ratio of its outputs to its inputs."""
    size = _norm(found.value for found in inputs) * math.sqrt(slot.value.size)
    return of_loss(outputs) / size if size else 0.0


def of_weight_gradient(name: str, size: int, inputs: Sequence[Slot], outputs: Sequence[Slot]) -> float:
    """A bias sums the output's gradient. Any other weight multiplies it by an input first."""
    terms = _norm(slot.grad for slot in outputs) / math.sqrt(size or 1)
    if name.endswith("bias"):
        return terms
    factor = max((rms_of(slot.value) for slot in inputs if is_inexact(slot.value.dtype)), default=0.0)
    return ROUGH * terms * min(factor, 1.0)


def of_siblings(gradients: Iterable[Tensor | None]) -> float:
    """Without the output's gradient, a bias is measured by the gradients of the layer's other weights."""
    return ROUGH * max(
        (rms_of(found) for found in gradients if found and is_inexact(found.dtype)), default=0.0
    )


def of_running_mean(variance: Tensor | None) -> float:
    """The mean of centred data is what is left of terms as large as their deviation."""
    return ROUGH * math.sqrt(rms_of(variance)) if variance else 0.0
