"""Keep a running model on the base's tensors, so that each layer is judged on the very same inputs.

Left alone, two healthy models part: rounding moves one activation across a ReLU's threshold, and
every gradient before it differs. So a tensor that is within rounding of the base's becomes the
base's. A wrong one does too, once it is on record, so that later layers are not blamed. One that
is tolerated and yet beyond rounding goes on unchanged, because such errors may add up.
"""

from __future__ import annotations

from cinnbisect.layers.match_layers import Matcher, Twins
from cinnbisect.layers.options import Rules
from cinnbisect.layers.trace import Layer, Trace
from cinnbisect.model.tensor import Array, ArrayTensor, Tensor
from cinnbisect.numerics.compare import compare
from cinnbisect.numerics.identical import identical


class Guide:
    def __init__(self, base: Trace, layers: dict[str, Layer], twins: Twins, rules: Rules) -> None:
        self.base, self.rules = base, rules.for_same_inputs(base)
        self.matcher = Matcher(base.layers, layers, twins)
        self._rounding = Rules().for_same_inputs(base).tolerance

    def settle(self, base: Tensor, array: Array, judged: bool) -> tuple[Tensor, bool]:
        """Return what to record, and whether the model's elements must give way to the base's.

        A tensor that is not ``judged`` may differ with good reason, as masks do, and is then left alone.
        """
        rules, mine = self.rules, ArrayTensor(array)
        if identical(base, mine):
            return base, False
        fits = (base.dtype, base.shape) == (mine.dtype, mine.shape)
        rounding = fits and compare(base, mine, self._rounding).agrees
        strict = rules.mode == "strict"
        agrees = rounding if strict and rules.tolerance == self._rounding else rules.agree(base, mine)
        if rounding and agrees:
            return base, True
        wrong = strict and not agrees
        return ArrayTensor(array.copy()), rounding or (fits and judged and (wrong or rules.single_step))
