"""How strictly two models are compared."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.layers.trace import ModelTrace
from cinnbisect.model.errors import InputError
from cinnbisect.model.tensor import DTYPES, ArrayTensor, Tensor, is_inexact
from cinnbisect.numerics.compare import compare, rms_of, widen

# For float32 layers that had the very same inputs. Between Paddle and torch, healthy ResNet-18 layers
# need up to 5e-6, while a norm's epsilon of 1e-3 in place of 1e-5 needs only about 3e-4.
SAME_INPUT_RTOL = 1e-4
# A weight's gradient is a sum over the whole batch, so its rounding error grows with the batch: 2.5e-5
# for eight images. Its `atol` is multiplied by this, which undoes the tightening above for it.
BATCH_SUM_SLACK = 10.0

FORWARD, BACKWARD, GRADS, WEIGHTS = PARTS = ("forward", "backward", "grads", "weights")
PHASES = {"forward": (FORWARD,), "backward": (BACKWARD,), "both": (FORWARD, BACKWARD)}
COMPARISON_OPTIONS = ("atol", "rtol", "compare_mode")


@dataclass(frozen=True)
class LayerRules:
    tolerance: Tolerance = Tolerance()  # noqa: RUF009 (it is frozen)
    mode: str = "strict"
    parts: tuple[str, ...] = PARTS
    single_step: bool = False
    batch_sum_slack: float = 1.0

    def for_same_inputs(self, base: ModelTrace) -> LayerRules:
        """Tighten the default ``rtol`` where each layer ran on the base's inputs, in float32 or wider."""
        dtypes = {slot.value.dtype for slot in base.slots() if is_inexact(slot.value.dtype)}
        plain = "float32" in dtypes and dtypes <= {"float32", "float64", "complex64", "complex128"}
        if self.tolerance.rtol is not None or not plain:
            return self
        tolerance = Tolerance(SAME_INPUT_RTOL, self.tolerance.atol)
        return replace(self, tolerance=tolerance, batch_sum_slack=BATCH_SUM_SLACK)

    def reduced(self, tensor: Tensor) -> Tensor:
        """Return the tensor, or in the mean modes its mean. A mean's ``atol`` follows the elements' RMS."""
        if self.mode == "strict" or not tensor.size:
            return tensor
        chunks = (np.abs(widen(c)) if self.mode == "abs_mean" else widen(c) for c in tensor.chunks())
        with np.errstate(all="ignore"):
            mean = np.asarray(sum(chunk.sum() for chunk in chunks) / tensor.size)
        if not is_inexact(tensor.dtype):
            return ArrayTensor(mean)
        found = ArrayTensor(mean if mean.dtype.kind == "c" else mean.astype(DTYPES[tensor.dtype]))
        found.rms = rms_of(tensor)
        return found

    def agree(self, base: Tensor, other: Tensor) -> bool:
        return base is other or compare(self.reduced(base), self.reduced(other), self.tolerance).agrees


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise InputError(f"{name} is {value!r}, and must be one of: {', '.join(allowed)}.")
    return value


def count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise InputError(f"{name} is {value!r}, and must be a whole number of 1 or more.")
    return value


def rules_of(options: Mapping[str, Any] | None, further: Collection[str] = ()) -> LayerRules:
    """Read the options of a comparison. ``further`` names those that the caller reads itself."""
    options, known = {} if options is None else options, [*COMPARISON_OPTIONS, *further]
    if not isinstance(options, Mapping):
        raise InputError(f"the options must be a dictionary, such as {{'rtol': 1e-4}}, not {options!r}.")
    for name in options:
        if name not in known:
            near = "".join(f" Did you mean {n}?" for n in difflib.get_close_matches(str(name), known, 1))
            raise InputError(f"there is no option {name}.{near} The options are: {', '.join(known)}.")
    limits = []
    for name in ("rtol", "atol"):
        value: Any = options.get(name)
        if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise InputError(f"{name} is {value!r}, and must be a number of zero or more.")
        limits.append(None if value is None else float(value))
    mode = choice("compare_mode", options.get("compare_mode", "strict"), ("strict", "mean", "abs_mean"))
    return LayerRules(Tolerance(*limits), mode)
