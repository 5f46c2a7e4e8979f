"""Turn one step of two models into one graph, so that the walk over programs can judge it too.

A paired call is a node, and so is each stretch of code between paired calls. The backward pass
mirrors them. A tensor that is handed on unchanged is one value, so code that changes nothing has no node.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from cinnbisect.analysis.synthetic import Assembly
from cinnbisect.layers import term_sizes
from cinnbisect.layers.match_layers import CallMatcher, LayerCallPair, pair_layers, pair_weights
from cinnbisect.layers.options import BACKWARD, FORWARD, GRADS, WEIGHTS, LayerRules
from cinnbisect.layers.trace import (
    STATISTICS,
    ModelTrace,
    Slot,
    Weights,
    ancestors,
    counterparts_of,
    input_counterparts,
)
from cinnbisect.model.graph import Phase
from cinnbisect.model.tensor import DTYPES, ArrayTensor, Tensor
from cinnbisect.numerics.compare import rms_of
from cinnbisect.numerics.identical import identical

# We cannot see which tensors the code between two layers reads, so we assume the latest ones. With no
# limit, a container of n layers would have n * n edges.
RECENT_TENSORS = 32

Role = Literal["inputs", "layer", "code", "loss", "weights", "statistics", "optimizer"]
Slots = list[tuple[Slot, Slot]]


@dataclass
class NodeOrigin:
    """What a node stands for."""

    role: Role
    path: str  # in the other model
    call: LayerCallPair | None = None
    # For code between layers: the call whose input it computes, or in backward whose output it reads.
    neighbour: LayerCallPair | None = None


def _zeros_like(tensor: Tensor) -> Tensor:
    return ArrayTensor(np.zeros(tensor.shape, DTYPES[tensor.dtype]))


def _both_or_zeros(base: Tensor | None, other: Tensor | None) -> tuple[Tensor, Tensor] | None:
    present = base or other
    return (base or _zeros_like(present), other or _zeros_like(present)) if present else None


def _within(pairs: Iterable[LayerCallPair]) -> Iterator[LayerCallPair]:
    for pair in pairs:
        yield pair
        yield from _within(pair.children)


def outputs_of(pair: LayerCallPair) -> Slots:
    counterparts = counterparts_of([slot.label for slot in pair.other.outputs], pair.base.outputs)
    return [(counterpart, slot) for counterpart, slot in zip(counterparts, pair.other.outputs) if counterpart]


class StepGraph:
    def __init__(self, base: ModelTrace, other: ModelTrace, rules: LayerRules, drifted: bool = False) -> None:
        """``drifted``: the weights differed after an earlier step already, so that is no new fault here."""
        self.base, self.other, self.rules, self._drifted = base, other, rules, drifted
        self.pairing, self.assembly, self.origins = pair_layers(base, other), Assembly(), list[NodeOrigin]()
        matcher = CallMatcher(base.layers, other.layers, self.pairing)
        self.roots = [matcher.pair(left, right) for left, right in zip(base.calls, other.calls)]
        self.pairs = list(_within(self.roots))
        self.skipped: list[str] = []  # mapped layers whose weights are laid out in an unknown way
        self._lacks_inputs = base.from_padiff or other.from_padiff
        self._numbers: dict[tuple[Tensor, Tensor], int] = {}
        self._known_base: set[Tensor] = set()  # the base's tensors that have a value in the graph
        self._calls: dict[str, list[LayerCallPair]] = defaultdict(list)
        for pair in self.pairs:
            self._calls[pair.other.path].append(pair)
        # The layers with weights, by the innermost layer around them whose calls were recorded.
        self._owned: dict[str, list[str]] = defaultdict(list)
        for path in filter(self._is_compared, other.layers):
            self._owned[next((p for p in ancestors(path) if p in self._calls), "")].append(path)
        self._inputs: dict[LayerCallPair, Slots] = {}
        self._read: dict[LayerCallPair, list[int]] = {}  # the values that each call's backward pass may read
        self._weights: dict[str, list[int]] = defaultdict(list)
        self._grads: dict[str, list[int]] = defaultdict(list)
        self._phase: Phase = "forward"  # of the nodes that are added now
        self._build()

    def _is_compared(self, path: str) -> bool:
        if path not in self.pairing.weighted:
            return False
        base, other = self.base.layers[self.pairing.weighted[path]], self.other.layers[path]
        if base.hidden or other.hidden:
            return False
        start = self.weights_of(path, lambda trace: trace.before) if other.mapped is not None else []
        if any(left and right and not self.rules.agree(left, right) for _, left, right in start):
            self.skipped.append(path)
            return False
        return True

    def weights_of(
        self, path: str, part: Callable[[ModelTrace], Weights | None]
    ) -> list[tuple[str, Tensor | None, Tensor | None]]:
        """Return a layer's weights, or their gradients, on both sides. Empty unless both have that part."""
        counterpart, left, right = self.pairing.weighted.get(path), part(self.base), part(self.other)
        if counterpart is None or left is None or right is None:
            return []
        names = pair_weights(self.base.layers[counterpart], self.other.layers[path])
        return [(n, left.get(counterpart, {}).get(names[n]), right.get(path, {}).get(n)) for n in names]

    def _build(self) -> None:
        parts, results = self.rules.parts, list[int]()
        for root in self.roots:
            results += self._forward(root, [])
        losses, loss_origin = list[int](), NodeOrigin("loss", "")
        if self.base.loss and self.other.loss:
            outputs = [slot for call in self.base.calls for slot in call.outputs]
            scale = partial(term_sizes.of_loss, outputs)
            number = self._value(self.base.loss, self.other.loss, "loss", losses, scale)
            self._emit(loss_origin, results, losses)
            results.append(number)
        self._phase = "backward"
        if all(t.live or t.has_backward for t in (self.base, self.other)) and {BACKWARD, GRADS} & set(parts):
            for root in reversed(self.roots):
                self._backward(root, loss_origin, results, [])
            for path in reversed(self._owned[""] if not self.roots else []):
                self._emit(NodeOrigin("layer", path), [], self._weight_gradients(path, [], []))
        for paths in self._owned.values() if WEIGHTS in parts else ():
            for path in paths:
                self._update(path)

    def _value(
        self, base: Tensor, other: Tensor, label: str, new: list[int], scale: Callable[[], float] = float
    ) -> int:
        """Return the number of a pair of tensors, and add it to ``new`` if something has just computed it."""
        if (base, other) not in self._numbers:
            same = base is other
            left = self.rules.reduced(base if same else term_sizes.at_least(base, scale()))
            right = left if same else self.rules.reduced(other)
            self._numbers[base, other] = self.assembly.value(left, right, label)
            # If both sides hold a tensor that only the base held before, we put it in place of a wrong one.
            if not (same and base in self._known_base):
                new.append(self._numbers[base, other])
            self._known_base.add(base)
        return self._numbers[base, other]

    def _handed_on(self, base: Tensor, other: Tensor, passed: Tensor | None) -> int:
        """Return the value that later code read: the base's tensor, if that replaced a wrong one."""
        return self._value(base, passed or other, "the base's tensor", [])

    def _emit(self, origin: NodeOrigin, inputs: Iterable[int], outputs: list[int]) -> None:
        is_wanted = self._phase == "backward" or origin.role == "weights" or FORWARD in self.rules.parts
        if not (outputs and is_wanted):
            return
        pair, layer = origin.call, self.other.layers[origin.path]
        name = {"layer": layer.kind, "code": f"{layer.kind}.forward"}.get(origin.role, origin.role)
        kind = "random" if pair and pair.draws else "compute"
        source = (origin.neighbour or pair).other.source if pair else layer.source
        self.assembly.node(name, inputs, outputs, self._phase, kind=kind, source=source, layer=origin.path)
        self.origins.append(origin)

    def _paired_inputs(self, pair: LayerCallPair) -> Slots:
        """Return the inputs to compare. They serve only to decide whether to blame the layer or its caller.

        Ignore a differing input when the outputs agree: the models encode it differently, as with masks.
        """
        if self._lacks_inputs:
            return []
        counterparts = input_counterparts([slot.label for slot in pair.other.inputs], pair.base.inputs)
        slots = zip(counterparts, pair.other.inputs)
        found = [(a, b) for a, b in slots if a and a.value.dtype == b.value.dtype]
        alike = [(a, b) for a, b in found if self.rules.agree(a.value, b.value)]
        excused = len(alike) < len(found) and (self._outputs_agree(pair) or self.misreads(pair))
        return alike if excused else found

    def misreads(self, pair: LayerCallPair) -> bool:
        """Say whether two layers get the same sequence, and only one takes its first axis for time."""
        layers = self.base.layers[pair.base.path], self.other.layers[pair.other.path]
        if layers[0].time_major == layers[1].time_major or not (pair.base.inputs and pair.other.inputs):
            return False
        arrays = [call.inputs[0].value.array() for call in (pair.base, pair.other)]
        if any(array.ndim != 3 for array in arrays):
            return False
        given = (array.swapaxes(0, 1) if layer.swaps_axes else array for array, layer in zip(arrays, layers))
        return self.rules.agree(*map(ArrayTensor, given))

    def _outputs_agree(self, pair: LayerCallPair) -> bool:
        """Say whether a call's outputs agree, and those of its first sublayer.

        A wrong input shows in the first sublayer. That layer's output is then replaced by the base's,
        so the call's own outputs would agree in any case.
        """
        agree = pair.other.finished and all(self.rules.agree(a.value, b.value) for a, b in outputs_of(pair))
        return agree and all(map(self._outputs_agree, pair.children[:1]))

    def _forward(self, pair: LayerCallPair, around: list[int]) -> list[int]:
        """``around`` is what the enclosing layer's code can read. Return the call's output values."""
        path, new = pair.other.path, list[int]()
        self._inputs[pair] = self._paired_inputs(pair)
        read = [self._value(a.value, b.value, f"input {b.label}", new) for a, b in self._inputs[pair]]
        feeder = NodeOrigin("code", pair.parent.other.path, pair.parent, pair) if pair.parent else None
        self._emit(feeder or NodeOrigin("inputs", ""), around, new)
        if self._lacks_inputs:
            read = around[-RECENT_TENSORS:]
        for owned in self._owned[path]:
            read += self._starting_weights(owned)
        latest: list[int] = []
        for child in pair.children:
            latest = [*latest, *self._forward(child, read + latest)][-RECENT_TENSORS:]
        new = []
        for a, b in outputs_of(pair):
            scale = partial(term_sizes.of_output, self.base.layers[pair.base.path], pair.base.inputs)
            self._value(a.value, b.value, f"output {b.label}".strip(), new, scale)
        self._emit(NodeOrigin("code" if pair.children else "layer", path, pair), read + latest, new)
        self._read[pair] = read + latest + self._results(pair)
        return self._results(pair)

    def _results(self, pair: LayerCallPair) -> list[int]:
        """A layer that misreads its input hands on even the base's output in the wrong layout."""
        mended = not self.misreads(pair)
        return [self._handed_on(a.value, b.value, b.passed if mended else None) for a, b in outputs_of(pair)]

    def _starting_weights(self, path: str) -> list[int]:
        if path not in self._weights and WEIGHTS in self.rules.parts and len(self.rules.parts) > 1:
            new: list[int] = []
            for name, base, other in self.weights_of(path, lambda trace: trace.before):
                if base and other:
                    self._weights[path].append(self._value(base, _base_if_identical(base, other), name, new))
            self._emit(NodeOrigin("weights", path), [], [] if self._drifted else new)
        return self._weights.get(path, [])

    def _gradients(
        self, slots: Slots, what: str, new: list[int], inputs: Sequence[Slot], outputs: Sequence[Slot]
    ) -> list[int]:
        """``inputs`` and ``outputs`` are the base's, of the code that these gradients came through."""
        handed = []
        for a, b in slots if BACKWARD in self.rules.parts else ():
            if a.tracked and b.tracked and (both := _both_or_zeros(a.grad, b.grad)):
                label = f"gradient of {what} {b.label}".strip()
                self._value(*both, label, new, partial(term_sizes.of_gradient, a, inputs, outputs))
                handed.append(self._handed_on(*both, b.grad_passed))
        return handed

    def _backward(
        self, pair: LayerCallPair, reader: NodeOrigin, around: list[int], later: Sequence[Slot]
    ) -> list[int]:
        """``reader`` is the code that used the call's outputs, and ``later`` what that code computed."""
        path, new = pair.other.path, list[int]()
        given = self._gradients(outputs_of(pair), "output", new, pair.base.outputs, later)
        self._emit(reader, around + self._results(pair), new)
        given = given or around[-RECENT_TENSORS:]
        latest, later = list[int](), pair.base.outputs
        for child in reversed(pair.children):
            code, reads = NodeOrigin("code", path, pair, child), self._read[pair] + given + latest
            latest = [*latest, *self._backward(child, code, reads, later)][-RECENT_TENSORS:]
            later = child.base.inputs
        new, inputs = [], pair.base.inputs
        handed = self._gradients(self._inputs_with_gradients(pair), "input", new, inputs, pair.base.outputs)
        self._read[pair] += given + latest
        origin, calls = NodeOrigin("code" if pair.children else "layer", path, pair), self._calls[path]
        read = self._read[pair]
        if pair is calls[0]:  # a weight's gradient sums over all calls, and backward ends with the first
            read = [value for call in calls for value in self._read[call]]
            sums = [slot for call in calls for slot in call.base.outputs]
            new += [n for owned in self._owned[path] for n in self._weight_gradients(owned, inputs, sums)]
        self._emit(origin, read, new)
        return handed or given + latest

    def _inputs_with_gradients(self, pair: LayerCallPair) -> Slots:
        base, other = ([slot for slot in call.inputs if slot.tracked] for call in (pair.base, pair.other))
        if self._lacks_inputs:
            return list(zip(base, other)) if len(base) == len(other) else []
        return self._inputs[pair] if len(pair.base.inputs) == len(pair.other.inputs) else []

    def _weight_gradients(self, path: str, inputs: Sequence[Slot], outputs: Sequence[Slot]) -> list[int]:
        new: list[int] = []
        found = self.weights_of(path, lambda trace: trace.grads) if GRADS in self.rules.parts else []

        def scale(name: str, gradient: Tensor) -> float:
            terms = term_sizes.of_weight_gradient(name, gradient.size, inputs, outputs)
            if not terms and name.endswith("bias"):
                terms = term_sizes.of_siblings(base for _, base, _ in found)
            return max(terms, self.rules.batch_sum_slack * rms_of(gradient))

        for name, base, other in found:
            if both := _both_or_zeros(base, other):
                label = f"gradient of {path}.{name}" if path else f"gradient of {name}"
                self._grads[path].append(self._value(*both, label, new, partial(scale, name, both[0])))
        return new

    def _update(self, path: str) -> None:
        moved: dict[bool, list[int]] = {True: [], False: []}
        weights = self.weights_of(path, lambda trace: trace.after)
        variance = next((base for name, base, _ in weights if name == "_variance"), None)
        for name, base, other in weights:
            if base and other:
                scale = partial(term_sizes.of_running_mean, variance) if name == "_mean" else float
                self._value(base, _base_if_identical(base, other), name, moved[name in STATISTICS], scale)
        owner = next((self._calls[p] for p in ancestors(path) if p in self._calls), [])
        read = [value for call in owner for value in self._read[call]] if len(self.rules.parts) > 1 else []
        self._emit(NodeOrigin("statistics", path), read, moved[True])
        stepped = path in self._weights and path in self._grads
        read = self._weights.get(path, []) + self._grads.get(path, [])
        self._emit(NodeOrigin("optimizer" if stepped else "weights", path), read, moved[False])


def _base_if_identical(base: Tensor, other: Tensor) -> Tensor:
    """Return ``base`` if the two are identical. Weights mostly are, and this is quicker than comparing."""
    in_memory = isinstance(base, ArrayTensor) and isinstance(other, ArrayTensor)
    return base if in_memory and identical(base, other) else other
