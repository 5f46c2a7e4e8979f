"""Hold one eager call against the same call under ``to_static``: which tensors do both have alike?"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

import numpy as np

from cinnbisect.analysis.eager import drift
from cinnbisect.analysis.eager.match_tensors import StaticCall, StaticTensor
from cinnbisect.model.graph import Node, Phase
from cinnbisect.model.result import Comparison, Tolerance
from cinnbisect.model.run import Call
from cinnbisect.model.tensor import DTYPES, ArrayTensor, Tensor, is_inexact
from cinnbisect.numerics.compare import compare, rms_of


def zeros_like(tensor: Tensor) -> Tensor:
    return ArrayTensor(np.zeros(tensor.shape, DTYPES[tensor.dtype]))


class CallComparison:
    def __init__(
        self, eager: Call, static: StaticCall, tolerance: Tolerance, earlier_calls: Sequence[StaticCall]
    ) -> None:
        """``before`` holds the earlier calls of the same process."""
        self.eager, self.static, self.tolerance = eager, static, tolerance
        self.graph = eager.program.ops
        self.base = dict(eager.tensors)  # with zeros for the gradients that only the static run has
        self.counterparts: dict[int, StaticTensor] = {}
        self.comparisons: dict[int, Comparison] = {}
        self.agreeing: set[int] = set()  # the values that both runs have alike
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
        """Say whether either run leaves an input other than it found it."""
        for call in (self.eager, self.static.call):
            graph = call.program.ops
            ends = graph.inputs.get(label.removeprefix("state:"), -1), graph.outputs.get(label, -1)
            if len({call.tensors[end].digest for end in ends if end in call.tensors}) > 1:
                return True
        return False

    def _pair_chained_arguments(self, earlier_calls: Sequence[StaticCall]) -> None:
        """Where an argument is another function's output, only eager mode adds that function's own share
        to its gradient. The static run has the same sum inside the other call."""
        for label, value in self.graph.outputs.items():
            if label.startswith("grad:input:") and value in self.comparisons and value not in self.agreeing:
                argument = self.static.labelled(label.removeprefix("grad:"))
                for call in earlier_calls:
                    if argument and call.returns(argument.tensor):
                        self.pair(value, call.find(self.base[value], self.node(value), self.tolerance))

    def _accept_rounding_noise(self) -> None:
        gradients = sorted(self.results["backward"])
        for position, value in enumerate(gradients):
            if value not in self.agreeing:
                scale = self._size_of_terms(value, gradients[max(position - 1, 0) : position + 2])
                if drift.is_rounding_noise(
                    self.base[value], self.counterparts[value].tensor, self.comparisons[value], scale
                ):
                    self.agreeing.add(value)

    def _size_of_terms(self, gradient: int, neighbours: list[int]) -> float:
        """Estimate what was added up to give one element of a gradient.

        That is its share of the gradients that flow in, or as much as a neighbour: a bias has its weight.
        """
        node, size = self.node(gradient), max(self.base[gradient].size, 1)
        operands = [self.base[v] for v in node.inputs if v in self.base and v not in node.shape_inputs]
        shares = [rms_of(operand) * operand.size / size for operand in operands]
        return max([*shares, *(rms_of(self.base[v]) for v in neighbours if v != gradient)], default=0.0)

    def _pair_by_numbers(self, node: Node) -> None:
        for value in node.outputs:
            if value in self.base and value not in self.graph.output_values:
                self.pair(value, self.static.find(self.base[value], node, self.tolerance))
                if value not in self.agreeing and self.static.has_constant(self.base[value]):
                    self.agreeing.add(value)

    def input_drift(self) -> float:
        inputs = {label: value for label, value in self.graph.inputs.items() if value in self.comparisons}
        if (
            "generator" in inputs
            and inputs["generator"] not in self.agreeing
            and self._changes("state:generator")
        ):
            return math.inf
        parameters = [value for label, value in inputs.items() if label.startswith("param:")]
        sizes = [rms_of(self.base[value]) for value in parameters if is_inexact(self.base[value].dtype)]
        # A bias that starts at zero holds little but noise at first, which matters only beside the weights.
        floor = statistics.median([size for size in sizes if size] or [0.0])
        drifts = [drift.distance(self.comparisons[value], floor) for value in parameters]
        drifts += [
            drift.distance(self.comparisons[v]) for label, v in inputs.items() if label.startswith("input:")
        ]
        return max(drifts, default=0.0)

    def backward_drift(self) -> float:
        """In eager mode, the gradient of an output that the function also reads includes that reader's."""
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
