"""Make a running model follow the base, so that each layer is judged on exactly the base's inputs.

Left alone, two healthy models drift apart: rounding moves one activation across a ReLU's threshold,
and every gradient before it then differs. So each output and gradient of the other model is compared
with the base's as soon as it exists. There are three cases:

- It differs by no more than rounding: it is replaced by the base's.
- It is beyond the user's tolerance: it is recorded, and then replaced, so that later layers are not
  blamed for it.
- It lies between, which a generous tolerance allows: it is kept, because such errors may add up.
"""

from __future__ import annotations

from cinnbisect.layers import term_sizes
from cinnbisect.layers.match_layers import CallMatcher, LayerPairing
from cinnbisect.layers.options import LayerRules
from cinnbisect.layers.trace import Layer, ModelTrace, descend
from cinnbisect.model.tensor import Array, ArrayTensor, Tensor
from cinnbisect.numerics.compare import compare, limits
from cinnbisect.numerics.identical import identical

# Rounding leaves the elements far closer than the tolerance, on average. An error above this share of it
# passes, but a few of them may add up, or a later layer may magnify one.
SUSPECT_SHARE = 0.1


def _term_sizes(base: ModelTrace) -> dict[Tensor, float]:
    found: dict[Tensor, float] = {}
    for call in descend(base.calls):
        layer, inputs, outputs = base.layers[call.path], call.inputs, call.outputs
        sizes = [(slot.value, term_sizes.of_output(layer, inputs)) for slot in outputs]
        sizes += [(slot.grad, term_sizes.of_gradient(slot, inputs, outputs)) for slot in inputs if slot.grad]
        for tensor, size in sizes:
            found[tensor] = max(size, found.get(tensor, 0.0))
    return found


class BaseFollower:
    def __init__(
        self, base: ModelTrace, layers: dict[str, Layer], pairing: LayerPairing, rules: LayerRules
    ) -> None:
        self.base, self.rules = base, rules.for_same_inputs(base)
        self.matcher = CallMatcher(base.layers, layers, pairing)
        self._rounding = LayerRules().for_same_inputs(base).tolerance
        # Where terms cancel, the result is all rounding error, and no two such tensors are close. The
        # strict mode takes them for wrong and replaces them anyway. The mean modes must be told.
        self._terms = {} if rules.mode == "strict" else _term_sizes(base)
        self.removed_an_error = False  # it took for rounding what may be more than that

    def reconcile(self, base: Tensor, array: Array, judged: bool) -> tuple[Tensor, bool]:
        """Return what to record, and whether the model's tensor must be replaced by the base's.

        ``judged`` is false for a layer's input. Two models may encode an input differently, as with
        masks, so one that differs by more than rounding is left alone.
        """
        rules, mine = self.rules, ArrayTensor(array)
        if identical(base, mine):
            return base, False
        fits = (base.dtype, base.shape) == (mine.dtype, mine.shape)
        scaled = term_sizes.at_least(base, self._terms.get(base, 0.0))
        found = compare(scaled, mine, self._rounding)
        if rounding := found.agrees:
            self.removed_an_error |= found.mean_abs > SUSPECT_SHARE * limits(scaled, self._rounding)[1]
        strict = rules.mode == "strict"
        agrees = rounding if strict and rules.tolerance == self._rounding else rules.agree(scaled, mine)
        if rounding and agrees:
            return base, True
        wrong = strict and not agrees
        return ArrayTensor(array.copy()), rounding or (fits and judged and (wrong or rules.single_step))
