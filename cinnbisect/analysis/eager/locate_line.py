"""Find the line at which a call first differs from its eager form.

The watch has said which of its results are wrong. The tensors in between say where: the search goes back
from a wrong result through unmatched tensors, and stops at those that agree. The earliest tensor on the
way that is known to differ is the culprit.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from cinnbisect.agent.common.eager_format import STOPPED
from cinnbisect.analysis.align.by_values import is_blank
from cinnbisect.analysis.eager.compare_call import CallComparison, zeros_like
from cinnbisect.analysis.eager.match_tensors import MAX_CANDIDATES, Line, StaticTensor, lines_of, part_of
from cinnbisect.model.graph import Node
from cinnbisect.model.tensor import is_inexact
from cinnbisect.numerics.compare import compare


@dataclass
class Culprit:
    """Where a call first goes wrong."""

    value: int  # the first eager value that differs
    result: int  # a result that is wrong because of it
    suspects: list[Node]  # the statements to name


class Locator:
    """Searches the eager graph backwards, from wrong results to the culprit."""

    def __init__(self, compared: CallComparison) -> None:
        self._compared, self._static, self._graph = compared, compared.static, compared.graph
        self._base, self._node = compared.base, compared.node
        self._agreeing_digests = compared.agreeing_digests()
        self._agreeing = {value for value in compared.agreeing if not self._agrees_by_chance(value)}

    def _operands(self, value: int) -> list[int]:
        """Return the values that a value is computed from, without those that give only its shape."""
        node = self._node(value)
        return [operand for operand in node.inputs if operand not in node.shape_inputs]

    def _agrees_by_chance(self, value: int) -> bool:
        """A statement that changes nothing in eager mode, such as a slice of everything, has an equal in the
        static run: its own operand. That proves nothing if the static line has made something else.
        """
        if value not in self._graph.producers or value not in self._base or not self._is_a_copy(value):
            return False
        made = [found for found in self._static_tensors_of(value) if found.leaves_its_line]
        return bool(made) and all(found.tensor.digest not in self._agreeing_digests for found in made)

    def _is_a_copy(self, value: int) -> bool:
        operands = (self._base[operand].digest for operand in self._operands(value) if operand in self._base)
        return self._node(value).phase == "forward" and self._base[value].digest in operands

    def unmatched_behind(self, results: Iterable[int]) -> set[int]:
        """Return the unmatched values that lead to ``results`` by way of unmatched values only."""
        unmatched, stack = set(), list(results)
        while stack:
            value = stack.pop()
            if value not in unmatched and value not in self._agreeing and value in self._graph.producers:
                unmatched.add(value)
                stack += self._operands(value)
        # The graph has a node for every gradient that might exist. Drop those that the eager run never
        # computed, unless they follow from one that it did compute.
        for value in sorted(unmatched - self._base.keys()):
            if not any(operand in self._base or operand in unmatched for operand in self._operands(value)):
                unmatched.remove(value)
        return unmatched

    def locate(self, results: list[int]) -> Culprit:
        """Find the culprit behind wrong results, and the statements to name for it.

        Usually that is one statement. There are more when the static run does not show every step: the
        unmatched tensors that lead to the first one known to differ may be wrong too, so their statements
        are named as well.
        """
        value = next(
            v for v in sorted(self.unmatched_behind(results)) if v in results or self._is_known_to_differ(v)
        )
        result = next(result for result in sorted(results) if value in self.unmatched_behind([result]))
        chain = [v for v in sorted(self.unmatched_behind([value])) if v in self._base or v == value]
        earlier = self._inputs_that_eager_lacks(value)
        if earlier and len(chain) > 1:
            chain.pop()
        suspects = [node for link in chain for node in self._statements_behind(link)]
        if chain[-1] == value:
            ours = lines_of(self._graph.nodes)
            suspects[:0] = [
                candidate.node
                for candidate in earlier
                if candidate.node and not lines_of([candidate.node]) & ours
            ]
            suspects[:0] = self._gradient_stoppers(value)
        if chain[-1] not in results:
            self._pair_nearest(chain[-1], earlier if chain[-1] != value else self._static_tensors_of(value))
        return Culprit(chain[-1], result, suspects)

    def _statements_behind(self, value: int) -> list[Node]:
        """Return the forward statements responsible for a value.

        For a forward value, that is the statement that made it. The gradient of a tensor is computed by
        the backward ops of the statements that read the tensor, so it is those that pass a gradient back.
        """
        node, graph = self._node(value), self._graph
        if node.phase == "forward" or not node.shape_inputs:
            return [node]
        sources = {
            made: operand
            for operand in self._operands(value)
            if operand in graph.producers
            for made in self._node(operand).shape_inputs
        }
        readers = [graph.nodes[index] for index in graph.consumers[node.shape_inputs[0]]]
        statements = [
            reader
            for reader in readers
            if reader.phase == "forward"
            and any(self._gradient_flows(sources[made], reader) for made in reader.outputs if made in sources)
        ]
        return statements or [node]

    def _gradient_flows(self, gradient: int, reader: Node) -> bool:
        """Say whether a gradient comes back through the statement ``reader`` in either run.

        It does if the eager run recorded it, if the static run has backward ops for that line, or if the
        static run has an unpaired tensor of the gradient's type at the line that would hand it to
        ``reader``.
        """
        if gradient in self._compared.eager.tensors or self._static.made_at("backward", lines_of([reader])):
            return True
        users = lines_of([self._node(gradient)])
        return any(
            candidate.tensor.digest not in self._agreeing_digests
            for candidate in self._static_tensors_like(gradient, users)
        )

    def _static_tensors_like(self, value: int, lines: set[Line]) -> list[StaticTensor]:
        """Return the static run's tensors from ``lines`` that have a value's dtype and shape."""
        declared, made = self._graph.values[value], self._static.made_at(part_of(self._node(value)), lines)
        return [t for t in made if (t.tensor.dtype, t.tensor.shape) == (declared.dtype, declared.shape)]

    def _static_tensors_of(self, value: int) -> list[StaticTensor]:
        """Return all that the static run computed for the statements responsible for a value."""
        return self._static.made_at(part_of(self._node(value)), lines_of(self._statements_behind(value)))

    def _is_known_to_differ(self, value: int) -> bool:
        """Say whether an unmatched value really differs, or is merely not visible in the static run.

        These prove nothing: a gradient that eager mode never computes; a line in a static loop, of which
        only the last iteration is recorded; and a plain copy of an operand, which needs no op. A missing
        or all-zero gradient differs if the static run has a non-zero one in its place. Any other value
        differs if its line made other tensors in the static run, or if that run recorded everything and
        still lacks it.
        """
        node, lines = self._node(value), lines_of(self._statements_behind(value))
        if node.attrs == STOPPED or lines & self._static.loop_lines:
            return False
        if value not in self._base or (node.phase == "backward" and is_blank(self._base[value])):
            candidates = (candidate.tensor for candidate in self._static_tensors_like(value, lines))
            return any(
                tensor.digest not in self._agreeing_digests and not is_blank(tensor) for tensor in candidates
            )
        has_operands = any(operand in self._base for operand in self._operands(value))
        is_shown = bool(self._static_tensors_of(value)) or (self._static.holds_every_value and has_operands)
        return is_shown and not self._is_a_copy(value)

    def _inputs_that_eager_lacks(self, value: int) -> list[StaticTensor]:
        """Return the static run's operands of a forward line that agree with no eager tensor.

        The line is then not where the error starts: an earlier line, which made such an operand, is.
        """
        made = self._static_tensors_of(value) if self._node(value).phase == "forward" else []
        lines = lines_of([self._node(value)])
        return [
            read
            for candidate in made
            for read in self._static.operands(candidate)
            if read.node
            and (read.node.source or read.node.kind == "loop")
            and not lines_of([read.node]) & lines
            if is_inexact(read.tensor.dtype) and read.tensor.digest not in self._agreeing_digests
        ]

    def _gradient_stoppers(self, value: int) -> list[Node]:
        """Return the statement that made a tensor, if the static run has no backward op for it.

        The static run does not compute a gradient that nothing would use. So when the tensor's gradient
        is missing, the cause may be that this earlier statement passes no gradient on.
        """
        node = self._node(value)
        makers = [
            self._graph.producer(made) for made in node.shape_inputs if value in self._compared.eager.tensors
        ]
        return [
            maker for maker in makers if maker and not self._static.made_at("backward", lines_of([maker]))
        ]

    def _pair_nearest(self, value: int, made: list[StaticTensor]) -> None:
        """Give the culprit the closest of the tensors ``made`` as its counterpart, for the report."""
        declared, tolerance = self._graph.values[value], self._compared.tolerance
        made = [candidate for candidate in made if candidate.tensor.digest not in self._agreeing_digests]
        candidates = [t for t in made if (t.tensor.dtype, t.tensor.shape) == (declared.dtype, declared.shape)]
        if not candidates and self._node(value).phase == "forward":  # to_static changed its dtype or shape
            candidates = [candidate for candidate in made if candidate.leaves_its_line][:1]
        if candidates:
            ours = self._base.setdefault(value, zeros_like(candidates[0].tensor))
            candidates = [candidate for candidate in candidates if candidate.leaves_its_line] or candidates
            gaps = {
                candidate: compare(ours, candidate.tensor, tolerance).mean_abs
                for candidate in candidates[:MAX_CANDIDATES]
            }
            self._compared.pair(value, min(gaps, key=gaps.__getitem__))
