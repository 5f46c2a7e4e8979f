"""Compare one eager call with the same call under ``to_static``: which of their tensors agree?"""

from __future__ import annotations

import statistics
from dataclasses import replace

import numpy as np

from cinnbisect.agent.common.compare import Comparison, Tolerance
from cinnbisect.agent.common.labels import GRAD, INPUT, OUTPUT, PARAM, STATE
from cinnbisect.analysis.eager.match_tensors import StaticCall, StaticTensor
from cinnbisect.model.graph import Node
from cinnbisect.model.run import Call
from cinnbisect.model.tensor import DTYPES, ArrayTensor, Tensor, is_inexact
from cinnbisect.numerics.compare import compare, rms_of

# Inputs that are further apart than this, as a share of their size, may have other results for that reason
# alone. It is a hundredth of float32's tolerance, which leaves room for the layers to amplify it.
MAX_DRIFT = 1e-5
GENERATOR, GENERATOR_AFTER = "generator", STATE + "generator"


def zeros_like(tensor: Tensor) -> Tensor:
    return ArrayTensor(np.zeros(tensor.shape, DTYPES[tensor.dtype]))


class CallComparison:
    """The tensors of an eager call, each with its counterpart where it has one.

    Values are the eager graph's. Inputs and results carry the same label in both runs, so they are paired
    by label. The tensors in between have no label, and are paired by their numbers.
    """

    def __init__(self, index: int, eager: Call, static: StaticCall, tolerance: Tolerance) -> None:
        """``index`` is the position of ``eager`` in its run."""
        self.index, self.eager, self.static, self.tolerance = index, eager, static, tolerance
        self.graph = eager.program.ops
        self.base = dict(eager.tensors)  # with zeros for the gradients that only the static run has
        self.counterparts: dict[int, StaticTensor] = {}
        self.comparisons: dict[int, Comparison] = {}  # of each value with its counterpart
        self.agreeing: set[int] = set()  # the values for which the static run has an equal
        for label, value in self.graph.inputs.items():
            self.pair(value, static.labelled(label))
        for label, value in self.graph.outputs.items():
            self._pair_result(label, value)
        for node in self.graph.nodes:
            self._pair_by_numbers(node)

    def node(self, value: int) -> Node:
        return self.graph.nodes[self.graph.producers[value]]

    def agreeing_digests(self) -> set[str | None]:
        """Return those of the static tensors that equal an eager one."""
        return {self.counterparts[value].tensor.digest for value in self.agreeing & self.counterparts.keys()}

    def pair(self, value: int, counterpart: StaticTensor | None) -> None:
        if counterpart is not None and value in self.base:
            self.counterparts[value] = counterpart
            self.comparisons[value] = compare(self.base[value], counterpart.tensor, self.tolerance)
            if self.comparisons[value].agrees:
                self.agreeing.add(value)

    def _pair_result(self, label: str, value: int) -> None:
        """State that neither run changes is left out, since it is still just an input."""
        counterpart, ours = self.static.labelled(label), self.base.get(value)
        theirs = self.static.call.program.ops
        if value not in self.graph.producers or label not in theirs.outputs or not (counterpart or ours):
            return
        if label.startswith(STATE) and (label == GENERATOR_AFTER or not self._changes(label)):
            return
        if label.startswith(GRAD) and counterpart:  # a missing gradient equals a zero one
            self.base.setdefault(value, zeros_like(counterpart.tensor))
        elif label.startswith(GRAD) and ours:
            counterpart = StaticTensor(self.static.index, theirs.outputs[label], zeros_like(ours), theirs)
        elif (
            counterpart
            and ours
            and self.node(value).name.startswith("number")
            and counterpart.tensor.size == 1
        ):
            number = counterpart.tensor.array().astype(DTYPES[ours.dtype]).reshape(())
            counterpart = replace(counterpart, tensor=ArrayTensor(number))  # to_static made a tensor of it
        self.pair(value, counterpart)

    def _changes(self, label: str) -> bool:
        """Say whether either run changes the argument or buffer that a ``state:`` label names."""
        for call in (self.eager, self.static.call):
            graph = call.program.ops
            ends = graph.inputs.get(label.removeprefix(STATE), -1), graph.outputs.get(label, -1)
            if len({call.tensors[end].digest for end in ends if end in call.tensors}) > 1:
                return True
        return False

    def _pair_by_numbers(self, node: Node) -> None:
        """Look for the counterparts of the tensors that a statement made."""
        for value in node.outputs:
            if value in self.base and value not in self.graph.output_values:
                self.pair(value, self.static.find(self.base[value], node, self.tolerance))
                if value not in self.agreeing and self.static.has_constant(self.base[value]):
                    self.agreeing.add(value)

    def starts_alike(self, backward: bool) -> bool:
        """Say whether both runs began the forward pass, or the backward pass too, from the same numbers."""
        inputs = {label: value for label, value in self.graph.inputs.items() if value in self.comparisons}
        if inputs.get(GENERATOR) not in self.agreeing and self._changes(GENERATOR_AFTER):
            return False
        parameters = [self.base[value] for label, value in inputs.items() if label.startswith(PARAM)]
        sizes = [rms_of(tensor) for tensor in parameters if is_inexact(tensor.dtype)]
        # A bias that starts at zero is tiny for the first steps, so relative to itself it drifts a lot,
        # with no effect on the results. Measure it against the size of a typical parameter instead.
        floor = statistics.median([size for size in sizes if size] or [0.0])
        for label, value in inputs.items():
            found = self.comparisons[value]
            size = max(found.base_rms, floor * label.startswith(PARAM))
            is_near = found.needed_rtol is not None and found.mean_abs <= MAX_DRIFT * size
            if label.startswith((INPUT, PARAM)) and not is_near:
                return False
        outputs = {value for label, value in self.graph.outputs.items() if label.startswith(OUTPUT)}
        return not backward or outputs <= self.agreeing

    def draws_differently(self) -> bool:
        """Say whether the runs began with the same random generator, and drew different amounts from it."""
        start, end = self.graph.inputs.get(GENERATOR), self.static.labelled(GENERATOR_AFTER)
        ours = self.base.get(self.graph.outputs.get(GENERATOR_AFTER, -1))
        return start in self.agreeing and bool(end and ours and end.tensor.digest != ours.digest)
