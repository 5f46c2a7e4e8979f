"""Tell which base values a compiled value can stand for, by the program's inputs that it depends on."""

from __future__ import annotations

from collections import defaultdict

from cinnbisect.analysis.align.by_structure import Alignment
from cinnbisect.model.graph import Graph


def _sources(graph: Graph, inputs: dict[int, int]) -> dict[int, int]:
    """Return for each value a set of the program's inputs, as the bits of a number."""
    found: dict[int, int] = defaultdict(int, inputs)
    for node in graph.nodes:
        bits = 0
        for value in node.inputs:
            bits |= found[value]
        found.update(dict.fromkeys(node.outputs, bits))
    return found


class Layers:
    """A network's activations. Each layer adds its own weights to what a value depends on."""

    def __init__(self, alignment: Alignment) -> None:
        self._ops, self._kernels = ops, kernels = alignment.ops, alignment.kernels
        bits = {label: 1 << number for number, label in enumerate(ops.inputs)}
        self._weights = sum(bit for label, bit in bits.items() if label.startswith("param:"))
        self._of_kernels = _sources(kernels, {v: bits.get(label, 0) for label, v in kernels.inputs.items()})
        self._base_values: dict[int, list[int]] = defaultdict(list)
        for value, sources in _sources(ops, {v: bits[label] for label, v in ops.inputs.items()}).items():
            if value in ops.producers and sources & ~self._weights:
                self._base_values[sources].append(value)

    def counterparts(self, value: int) -> list[int]:
        """Return the activations of the base program that have a compiled value's type and sources."""
        declared = self._kernels.values[value]
        return [v for v in self._base_values[self._of_kernels[value]] if self._ops.values[v] == declared]

    def has_more_weights(self, later: int, earlier: int) -> bool:
        return bool(self._of_kernels[later] & ~self._of_kernels[earlier] & self._weights)
