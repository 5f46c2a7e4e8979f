"""Hold one eager call against the same call under ``to_static``, and find the line where they part.

Only what leaves the function decides whether they part at all. The lines then say where: going back
from a wrong result through the tensors that have no twin, the earliest is the culprit.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from cinnbisect.analysis import eager_drift
from cinnbisect.analysis.compare import compare, rms_of
from cinnbisect.analysis.eager_twins import MAX_TRIES, Line, StaticCall, Twin, lines_of
from cinnbisect.analysis.matching import is_blank
from cinnbisect.model.graph import Node, Phase
from cinnbisect.model.result import Comparison, Tolerance
from cinnbisect.model.run import Call
from cinnbisect.model.tensor import DTYPES, ArrayTensor, Tensor, is_inexact


@dataclass
class Parting:
    value: int  # the first that differs
    result: int  # what leaves the function wrong because of it
    suspects: list[Node]  # forward nodes, whose lines are to blame
    note: str = ""


@dataclass
class Half:
    """The ruling on the forward or the backward half of a call."""

    wrong: list[int] = field(default_factory=list)  # the results that differ
    trail: set[int] = field(default_factory=set)  # they, and the values without a twin behind them
    parting: Parting | None = None
    excuse: str = ""  # why results differ and yet nothing is blamed


def _zeros_like(tensor: Tensor) -> Tensor:
    return ArrayTensor(np.zeros(tensor.shape, DTYPES[tensor.dtype]))


class Meeting:
    def __init__(self, eager: Call, static: StaticCall, tolerance: Tolerance) -> None:
        self.eager, self.static, self._tolerance = eager, static, tolerance
        self.graph = eager.program.ops
        self.base = dict(eager.tensors)  # with zeros for the gradients that only the static run has
        self.twins: dict[int, Twin] = {}
        self.seen: dict[int, Comparison] = {}
        self.cleared: set[int] = set()  # the values that both runs have alike
        self.halves: dict[Phase, Half] = {"forward": Half(), "backward": Half()}
        self._results: dict[Phase, list[int]] = {"forward": [], "backward": []}
        for label, value in self.graph.inputs.items():
            self._pair(value, static.labelled(label))
        for label, value in self.graph.outputs.items():
            self._pair_result(label, value)
        self._forgive_residues()
        for node in self.graph.nodes:
            self._pair_by_numbers(node)

    def _node(self, value: int) -> Node:
        return self.graph.nodes[self.graph.producers[value]]

    def _pair(self, value: int, twin: Twin | None) -> None:
        if twin is not None and value in self.base:
            self.twins[value] = twin
            self.seen[value] = compare(self.base[value], twin.tensor, self._tolerance)
            if self.seen[value].agrees:
                self.cleared.add(value)

    def _pair_result(self, label: str, value: int) -> None:
        twin, ours = self.static.labelled(label), self.base.get(value)
        theirs = self.static.call.program.ops
        if value not in self.graph.producers or (twin is None and ours is None):
            return
        if label.startswith("state:"):
            if twin is None or label == "state:generator" or not self._changes(label):
                return
        elif label.startswith("grad:") and label not in theirs.outputs:
            return
        elif label.startswith("grad:"):  # a missing gradient equals a zero one
            ours = self.base.setdefault(value, _zeros_like(twin.tensor)) if twin else self.base[value]
            twin = twin or Twin(self.static.index, theirs.outputs[label], _zeros_like(ours), theirs)
        elif twin and ours and self._node(value).name.startswith("number") and twin.tensor.size == 1:
            number = twin.tensor.array().astype(DTYPES[ours.dtype]).reshape(())  # to_static made it a tensor
            twin = Twin(twin.call, twin.value, ArrayTensor(number), twin.graph)
        self._pair(value, twin)
        self._results[self._node(value).phase].append(value)

    def _changes(self, label: str) -> bool:
        """Say whether either run leaves an input other than it found it."""
        for call in (self.eager, self.static.call):
            graph = call.program.ops
            ends = graph.inputs.get(label.removeprefix("state:"), -1), graph.outputs.get(label, -1)
            if len({call.tensors[end].digest for end in ends if end in call.tensors}) > 1:
                return True
        return False

    def _forgive_residues(self) -> None:
        """A gradient's terms are about as large as those of its neighbours: a bias follows its weight."""
        gradients = sorted(self._results["backward"])
        for position, value in enumerate(gradients):
            if value not in self.cleared:
                near = gradients[max(position - 1, 0) : position + 2]
                scale = max((rms_of(self.base[other]) for other in near if other != value), default=0.0)
                if eager_drift.is_residue(
                    self.base[value], self.twins[value].tensor, self.seen[value], scale
                ):
                    self.cleared.add(value)

    def _pair_by_numbers(self, node: Node) -> None:
        for value in node.outputs:
            if value in self.base and value not in self.graph.output_values:
                self._pair(value, self.static.find(self.base[value], node, self._tolerance))
                if value not in self.cleared and self.static.has_constant(self.base[value]):
                    self.cleared.add(value)

    def rule(self, strict: bool, backward: bool) -> None:
        """With ``strict``, only a call whose inputs are identical in both runs can be blamed."""
        drift = self._input_drift()
        forward = self._rule_half("forward", math.inf if strict and drift else drift)
        if forward.parting is None and not forward.excuse:
            forward.parting = self._surplus_output(drift)
        if not backward:
            self._results["backward"] = []
            return
        drift = math.inf if forward.wrong else max(drift, self._backward_drift())
        self._rule_half("backward", math.inf if strict and drift else drift)

    def _input_drift(self) -> float:
        inputs = {label: value for label, value in self.graph.inputs.items() if value in self.seen}
        if (
            "generator" in inputs
            and inputs["generator"] not in self.cleared
            and self._changes("state:generator")
        ):
            return math.inf
        parameters = [value for label, value in inputs.items() if label.startswith("param:")]
        sizes = [rms_of(self.base[value]) for value in parameters if is_inexact(self.base[value].dtype)]
        # A bias that starts at zero holds little but noise at first, which matters only beside the weights.
        floor = statistics.median([size for size in sizes if size] or [0.0])
        drifts = [eager_drift.distance(self.seen[value], floor) for value in parameters]
        drifts += [
            eager_drift.distance(self.seen[v]) for label, v in inputs.items() if label.startswith("input:")
        ]
        return max(drifts, default=0.0)

    def _backward_drift(self) -> float:
        """In eager mode, the gradient of an output that the function also reads includes that reader's."""
        graph, values = self.graph, []
        for label, value in graph.outputs.items():
            if label.startswith("output:"):
                values.append(value)
                if all(len(graph.consumers[made]) == 1 for made in self._node(value).inputs):
                    values.append(graph.inputs.get(f"grad:{label}", -1))
        return max((eager_drift.distance(self.seen[v]) for v in values if v in self.seen), default=0.0)

    def _rule_half(self, phase: Phase, drift: float) -> Half:
        half = self.halves[phase]
        half.wrong = [value for value in self._results[phase] if value not in self.cleared]
        half.trail = self._trail(half.wrong)
        proofs = [
            value
            for value in half.wrong
            if (eager_drift.exceeds(self.seen[value], drift, phase) if value in self.seen else not drift)
        ]
        if proofs:
            half.parting = self._locate(proofs)
        elif half.wrong and drift >= eager_drift.MAX_DRIFT:
            half.excuse = "the function's inputs, parameters or random numbers already differ"
        elif half.wrong:
            half.excuse = "it differs by no more than the runs' drift could explain"
        return half

    def _surplus_output(self, drift: float) -> Parting | None:
        theirs = self.static.call.program.ops.outputs
        surplus = [
            label for label in theirs if label.startswith("output:") and label not in self.graph.outputs
        ]
        last = self._results["forward"][-1:] or [node.outputs[0] for node in self.graph.nodes[:1]]
        if not surplus or drift or not last:
            return None
        note = f"only the static run returns {surplus[0].replace(':', ' ')}"
        return Parting(last[0], last[0], [self._node(last[0])], note)

    def _causes(self, value: int) -> list[int]:
        node = self._node(value)
        return [cause for cause in node.inputs if cause not in node.shape_inputs]

    def _trail(self, results: Iterable[int]) -> set[int]:
        trail, stack = set(), list(results)
        while stack:
            value = stack.pop()
            if value not in trail and value not in self.cleared and value in self.graph.producers:
                trail.add(value)
                stack += self._causes(value)
        # A gradient that the eager run lacks matters only if one that it has could have led to it.
        for value in sorted(trail - self.base.keys()):
            if not any(cause in self.base or cause in trail for cause in self._causes(value)):
                trail.remove(value)
        return trail

    def _locate(self, results: list[int]) -> Parting:
        trail = sorted(self._trail(results))
        value = next(value for value in trail if value in results or self._is_contradicted(value))
        result = next(result for result in sorted(results) if value in self._trail([result]))
        # What the static run does not show may have gone wrong before.
        suspects = [node for unseen in sorted(self._trail([value])) for node in self._authors(unseen)]
        if value not in self.twins and value not in results:
            self._pair_nearest(value)
        return Parting(value, result, suspects)

    def _authors(self, value: int) -> list[Node]:
        """A gradient comes from the lines that read the forward value."""
        node = self._node(value)
        if node.phase == "forward" or not node.shape_inputs:
            return [node]
        forward = node.shape_inputs[0]
        readers = [self.graph.nodes[index] for index in self.graph.consumers[forward]]
        flowing = {
            made
            for cause in self._causes(value)
            if cause in self.eager.tensors and cause in self.graph.producers
            for made in self._node(cause).shape_inputs
        }
        authors = [
            reader
            for reader in readers
            if reader.phase == "forward"
            and (flowing.intersection(reader.outputs) or self.static.made_at("backward", lines_of([reader])))
        ]
        if value not in self.eager.tensors and forward in self.graph.producers:
            authors.insert(0, self._node(forward))  # that is where eager mode stops the gradient
        return authors or [node]

    def lines(self, value: int) -> set[Line]:
        return lines_of(self._authors(value))

    def _is_contradicted(self, value: int) -> bool:
        """Say whether the static run would show this value, which has no twin, if it had computed it."""
        node, lines = self._node(value), self.lines(value)
        if lines & self.static.loop_lines:
            return False
        if value not in self.base:
            return any(not is_blank(twin.tensor) for twin in self._rivals(value))
        causes = [self.base[cause].digest for cause in self._causes(value) if cause in self.base]
        if node.phase == "backward" and is_blank(self.base[value]):
            return bool(self._rivals(value))
        if self.base[value].digest in causes:
            return False
        return bool(self.static.made_at(node.phase, lines)) or (self.static.is_whole and bool(causes))

    def _rivals(self, value: int) -> list[Twin]:
        """Return the tensors of a value's type that its lines made in the static run alone."""
        declared, taken = self.graph.values[value], {twin.tensor.digest for twin in self.twins.values()}
        return [
            twin
            for twin in self.static.made_at(self._node(value).phase, self.lines(value))
            if (twin.tensor.dtype, twin.tensor.shape) == (declared.dtype, declared.shape)
            and twin.tensor.digest not in taken
        ]

    def _pair_nearest(self, value: int) -> None:
        """Find what the static run has in place of the first wrong value, to show the difference."""
        rivals, node = self._rivals(value), self._node(value)
        if not rivals and node.phase == "forward":  # its type has changed
            taken = {twin.tensor.digest for twin in self.twins.values()}
            made = self.static.made_at("forward", self.lines(value))
            rivals = [twin for twin in made if twin.leaves_its_line and twin.tensor.digest not in taken][:1]
        if rivals:
            ours = self.base.setdefault(value, _zeros_like(rivals[0].tensor))
            rivals = [twin for twin in rivals if twin.leaves_its_line] or rivals
            gaps = {twin: compare(ours, twin.tensor, self._tolerance).mean_abs for twin in rivals[:MAX_TRIES]}
            self._pair(value, min(gaps, key=gaps.__getitem__))

    def draws_otherwise(self) -> bool:
        """Say whether the runs began with the same random generator, and drew different amounts from it."""
        start, end = self.graph.inputs.get("generator"), self.static.labelled("state:generator")
        ours = self.base.get(self.graph.outputs.get("state:generator", -1))
        return start in self.cleared and bool(end and ours and end.tensor.digest != ours.digest)
