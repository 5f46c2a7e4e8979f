"""Compare one eager call with the same call under ``to_static``: which of their tensors agree?"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

import numpy as np

from cinnbisect.analysis.eager import drift
from cinnbisect.analysis.eager.match_tensors import StaticCall, StaticTensor
from cinnbisect.model.comparison import Comparison, Tolerance
from cinnbisect.model.graph import Node, Phase
from cinnbisect.model.run import Call
from cinnbisect.model.tensor import DTYPES, ArrayTensor, Tensor, is_inexact
from cinnbisect.numerics.compare import compare, rms_of


def zeros_like(tensor: Tensor) -> Tensor:
    return ArrayTensor(np.zeros(tensor.shape, DTYPES[tensor.dtype]))


class CallComparison:
    """The tensors of an eager call, each with its counterpart where it has one. Values are the eager
    graph's.

    Inputs and results carry the same label in both runs, so they are paired by label. The tensors in
    between have no label, and are paired by their numbers.
    """

    def __init__(
        self, eager: Call, static: StaticCall, tolerance: Tolerance, earlier_calls: Sequence[StaticCall]
    ) -> None:
        """``earlier_calls`` are those that the same process of the static run made before this one."""
        self.eager, self.static, self.tolerance = eager, static, tolerance
        self.graph = eager.program.ops
        self.base = dict(eager.tensors)  # with zeros for the gradients that only the static run has
        self.counterparts: dict[int, StaticTensor] = {}
        self.comparisons: dict[int, Comparison] = {}  # of each value with its counterpart
        self.agreeing: set[int] = set()  # the values for which the static run has an equal
        self.results: dict[Phase, list[int]] = {"forward": [], "backward": []}
        for label, value in self.graph.inputs.items():
            self.pair(value, static.labelled(label))
        for label, value in self.graph.outputs.items():
            self._pair_result(label, value)
        self._pair_chained_arguments(earlier_calls)
        self._accept_rounding_noise()
        for node in self.graph.nodes:
            self._pair_by_numbers(node)

    def node(self, value: int) -> Node:
        return self.graph.nodes[self.graph.producers[value]]

    def pair(self, value: int, counterpart: StaticTensor | None) -> None:
        if counterpart is not None and value in self.base:
            self.counterparts[value] = counterpart
            self.comparisons[value] = compare(self.base[value], counterpart.tensor, self.tolerance)
            if self.comparisons[value].agrees:
                self.agreeing.add(value)

    def _pair_result(self, label: str, value: int) -> None:
        """Pair a result by its label, and add it to ``results`` if there is something to compare.

        State that neither run changes is left out, since it is still just an input.
        """
        counterpart, ours = self.static.labelled(label), self.base.get(value)
        theirs = self.static.call.program.ops
        if value not in self.graph.producers or (counterpart is None and ours is None):
            return
        if label.startswith("state:"):
            if counterpart is None or label == "state:generator" or not self._changes(label):
                return
        elif label.startswith("grad:") and label not in theirs.outputs:
            return
        elif label.startswith("grad:"):  # a missing gradient equals a zero one
            ours = (
                self.base.setdefault(value, zeros_like(counterpart.tensor))
                if counterpart
                else self.base[value]
            )
            counterpart = counterpart or StaticTensor(
                self.static.index, theirs.outputs[label], zeros_like(ours), theirs
            )
        elif (
            counterpart
            and ours
            and self.node(value).name.startswith("number")
            and counterpart.tensor.size == 1
        ):
            number = (
                counterpart.tensor.array().astype(DTYPES[ours.dtype]).reshape(())
            )  # to_static made it a tensor
            counterpart = StaticTensor(
                counterpart.call, counterpart.value, ArrayTensor(number), counterpart.graph
            )
        self.pair(value, counterpart)
        self.results[self.node(value).phase].append(value)

    def _changes(self, label: str) -> bool:
        """Say whether either run changes the argument or buffer that a ``state:`` label names."""
        for call in (self.eager, self.static.call):
            graph = call.program.ops
            ends = graph.inputs.get(label.removeprefix("state:"), -1), graph.outputs.get(label, -1)
            if len({call.tensors[end].digest for end in ends if end in call.tensors}) > 1:
                return True
        return False

    def _pair_chained_arguments(self, earlier_calls: Sequence[StaticCall]) -> None:
        """Pair again the gradient of an argument that an earlier ``to_static`` call returned.

        If that earlier function also uses the tensor itself, eager mode adds both functions' shares into
        one gradient. In the static run this call sees only its own share, and the sum is computed inside
        the earlier call's backward program. So look for the counterpart there.
        """
        for label, value in self.graph.outputs.items():
            if label.startswith("grad:input:") and value in self.comparisons and value not in self.agreeing:
                argument = self.static.labelled(label.removeprefix("grad:"))
                for call in earlier_calls:
                    if argument and call.returns(argument.tensor):
                        self.pair(value, call.find(self.base[value], self.node(value), self.tolerance))

    def _accept_rounding_noise(self) -> None:
        """Count a gradient as agreeing if its true value is zero, and both runs hold only rounding noise."""
        gradients = sorted(self.results["backward"])
        for position, value in enumerate(gradients):
            if value not in self.agreeing:
                scale = self._size_of_terms(value, gradients[max(position - 1, 0) : position + 2])
                if drift.is_rounding_noise(
                    self.base[value], self.counterparts[value].tensor, self.comparisons[value], scale
                ):
                    self.agreeing.add(value)

    def _size_of_terms(self, gradient: int, neighbours: list[int]) -> float:
        """Estimate the size of the numbers that were summed to give one element of a gradient.

        Rounding noise is proportional to that size, not to the sum, which may cancel to zero. There are
        two estimates, and the larger wins. One is the incoming gradients' RMS, times how many of their
        elements go into one of ours. The other is the RMS of the gradients listed next to ours, as a
        weight's is to its bias's.
        """
        node, size = self.node(gradient), max(self.base[gradient].size, 1)
        operands = [self.base[v] for v in node.inputs if v in self.base and v not in node.shape_inputs]
        shares = [rms_of(operand) * operand.size / size for operand in operands]
        return max([*shares, *(rms_of(self.base[v]) for v in neighbours if v != gradient)], default=0.0)

    def _pair_by_numbers(self, node: Node) -> None:
        """Look for the counterparts of the tensors that a statement made."""
        for value in node.outputs:
            if value in self.base and value not in self.graph.output_values:
                self.pair(value, self.static.find(self.base[value], node, self.tolerance))
                if value not in self.agreeing and self.static.has_constant(self.base[value]):
                    self.agreeing.add(value)

    def input_drift(self) -> float:
        """Return the largest relative difference among the call's arguments and parameters.

        It is infinite if the call draws random numbers and the two runs' generators start in different
        states.
        """
        inputs = {label: value for label, value in self.graph.inputs.items() if value in self.comparisons}
        if (
            "generator" in inputs
            and inputs["generator"] not in self.agreeing
            and self._changes("state:generator")
        ):
            return math.inf
        parameters = [value for label, value in inputs.items() if label.startswith("param:")]
        sizes = [rms_of(self.base[value]) for value in parameters if is_inexact(self.base[value].dtype)]
        # A bias that starts at zero is tiny for the first steps, so relative to itself it drifts a lot,
        # with no effect on the results. Measure it against the size of a typical parameter instead.
        floor = statistics.median([size for size in sizes if size] or [0.0])
        drifts = [drift.distance(self.comparisons[value], floor) for value in parameters]
        drifts += [
            drift.distance(self.comparisons[v]) for label, v in inputs.items() if label.startswith("input:")
        ]
        return max(drifts, default=0.0)

    def backward_drift(self) -> float:
        """Return the largest relative difference among the outputs and the gradients that arrive for
        them.

        An output that the function also reads itself is an exception: eager mode adds that reader's share
        to its gradient and the static run does not, so that gradient is left out.
        """
        graph, values = self.graph, []
        for label, value in graph.outputs.items():
            if label.startswith("output:"):
                values.append(value)
                if all(len(graph.consumers[made]) == 1 for made in self.node(value).inputs):
                    values.append(graph.inputs.get(f"grad:{label}", -1))
        return max(
            (drift.distance(self.comparisons[v]) for v in values if v in self.comparisons), default=0.0
        )

    def draws_differently(self) -> bool:
        """Say whether the runs began with the same random generator, and drew different amounts from it."""
        start, end = self.graph.inputs.get("generator"), self.static.labelled("state:generator")
        ours = self.base.get(self.graph.outputs.get("state:generator", -1))
        return start in self.agreeing and bool(end and ours and end.tensor.digest != ours.digest)
