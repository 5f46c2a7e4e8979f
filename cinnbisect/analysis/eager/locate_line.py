"""Decide whether a call parts from its eager form, and at which line.

Only what leaves the function decides whether. The lines then say where: going back from a wrong result
through the tensors that have no twin, the earliest is the culprit.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from cinnbisect.agent.common.eager_format import STOPPED
from cinnbisect.analysis.align.by_values import is_blank
from cinnbisect.analysis.eager.compare_call import CallComparison, zeros_like
from cinnbisect.analysis.eager.drift import MAX_DRIFT, exceeds
from cinnbisect.analysis.eager.match_tensors import MAX_CANDIDATES, Line, StaticTensor, lines_of
from cinnbisect.model.graph import Node, Phase
from cinnbisect.model.reasons import Code, Reason
from cinnbisect.model.tensor import is_inexact
from cinnbisect.numerics.compare import compare

IN_ORDER_FLAG = "FLAGS_new_executor_sequential_run"
REORDERED = Reason(
    Code.RANDOM,
    "to_static may draw independent random numbers in another order than eager mode; "
    f"set {IN_ORDER_FLAG}=1 to compare them",
)


@dataclass
class Culprit:
    value: int  # the first that differs
    result: int  # what leaves the function wrong because of it
    suspects: list[Node]  # whose lines are to blame
    note: str = ""


@dataclass
class PhaseJudgement:
    """The ruling on the forward or the backward half of a call."""

    wrong: list[int] = field(default_factory=list)  # the results that differ
    unmatched: set[int] = field(default_factory=set)  # they, and the values without a twin behind them
    culprit: Culprit | None = None
    why_unblamed: Reason | None = None  # why results differ and yet nothing is blamed


CallJudgement = dict[Phase, PhaseJudgement]


def judge_call(
    compared: CallComparison, after_a_fault: bool, has_gradients: bool, in_order: bool
) -> CallJudgement:
    """With ``strict``, a half is blamed only if all that goes into it is identical in both runs.

    ``in_order`` says that the static run kept to the order of its programs.
    """
    drift = compared.input_drift()
    forward = _judge_phase(compared, "forward", math.inf if after_a_fault and drift else drift)
    if (
        forward.culprit
        and not in_order
        and compared.static.may_reorder_draws(lines_of(forward.culprit.suspects))
    ):
        forward.culprit, forward.why_unblamed = None, REORDERED
    elif not forward.wrong and not drift:
        forward.culprit = _extra_output(compared)
    if not has_gradients:
        return {"forward": forward, "backward": PhaseJudgement()}
    drift = math.inf if forward.wrong else max(drift, compared.backward_drift())
    gradients = _judge_phase(compared, "backward", math.inf if after_a_fault and drift else drift)
    if gradients.wrong and forward.wrong:
        gradients.why_unblamed = forward.why_unblamed or Reason(
            Code.INPUTS_DIFFER, "the function's outputs already differ"
        )
    return {"forward": forward, "backward": gradients}


def _judge_phase(compared: CallComparison, phase: Phase, drift: float) -> PhaseJudgement:
    locator, comparisons = _Locator(compared), compared.comparisons
    wrong = [value for value in compared.results[phase] if value not in compared.agreeing]
    judgement = PhaseJudgement(wrong, locator.unmatched_behind(wrong))
    beyond_drift = [
        v for v in wrong if (exceeds(comparisons[v], drift, phase) if v in comparisons else not drift)
    ]
    if beyond_drift:
        judgement.culprit = locator.locate(beyond_drift)
    elif wrong and drift >= MAX_DRIFT:
        judgement.why_unblamed = Reason(Code.INPUTS_DIFFER, "what goes into the function already differs")
    elif wrong:
        judgement.why_unblamed = Reason(
            Code.ROUNDING, "it differs by no more than the runs' drift could explain"
        )
    return judgement


def _extra_output(compared: CallComparison) -> Culprit | None:
    theirs, graph = compared.static.call.program.ops.outputs, compared.graph
    extra = [label for label in theirs if label.startswith("output:") and label not in graph.outputs]
    last = compared.results["forward"][-1:] or [value for node in graph.nodes[:1] for value in node.outputs]
    if not extra or not last:
        return None
    note = f"only the static run returns {extra[0].replace(':', ' ')}"
    return Culprit(last[0], last[0], [compared.node(last[0])], note)


class _Locator:
    def __init__(self, compared: CallComparison) -> None:
        self._compared, self._static, self._graph = compared, compared.static, compared.graph
        self._base, self._node = compared.base, compared.node
        self._agreeing_digests = {
            compared.counterparts[v].tensor.digest for v in compared.agreeing if v in compared.counterparts
        }

    def _operands(self, value: int) -> list[int]:
        node = self._node(value)
        return [operand for operand in node.inputs if operand not in node.shape_inputs]

    def unmatched_behind(self, results: Iterable[int]) -> set[int]:
        unmatched, stack = set(), list(results)
        while stack:
            value = stack.pop()
            if (
                value not in unmatched
                and value not in self._compared.agreeing
                and value in self._graph.producers
            ):
                unmatched.add(value)
                stack += self._operands(value)
        # A gradient that the eager run lacks matters only if one that it has could have led to it.
        for value in sorted(unmatched - self._base.keys()):
            if not any(operand in self._base or operand in unmatched for operand in self._operands(value)):
                unmatched.remove(value)
        return unmatched

    def locate(self, results: list[int]) -> Culprit:
        value = next(
            v for v in sorted(self.unmatched_behind(results)) if v in results or self._is_known_to_differ(v)
        )
        result = next(result for result in sorted(results) if value in self.unmatched_behind([result]))
        # What the static run does not show may have gone wrong before.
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
        """A gradient comes from the lines that read the forward value."""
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
        """Say whether either run hands a gradient back through a reader, or brings one as far as that."""
        if gradient in self._compared.eager.tensors or self._static.made_at("backward", lines_of([reader])):
            return True
        users = lines_of([self._node(gradient)])
        return any(
            candidate.tensor.digest not in self._agreeing_digests
            for candidate in self._static_tensors_like(gradient, users)
        )

    def _static_tensors_like(self, value: int, lines: set[Line]) -> list[StaticTensor]:
        declared, made = self._graph.values[value], self._static.made_at(self._node(value).phase, lines)
        return [t for t in made if (t.tensor.dtype, t.tensor.shape) == (declared.dtype, declared.shape)]

    def _static_tensors_of(self, value: int) -> list[StaticTensor]:
        """Return what a value's lines made in the static run."""
        return self._static.made_at(self._node(value).phase, lines_of(self._statements_behind(value)))

    def _is_known_to_differ(self, value: int) -> bool:
        """Say whether the static run would show this value, which has no twin, if it had computed it."""
        node, lines = self._node(value), lines_of(self._statements_behind(value))
        if node.attrs == STOPPED or lines & self._static.loop_lines:
            return False
        if value not in self._base or (node.phase == "backward" and is_blank(self._base[value])):
            candidates = (candidate.tensor for candidate in self._static_tensors_like(value, lines))
            return any(
                tensor.digest not in self._agreeing_digests and not is_blank(tensor) for tensor in candidates
            )
        operands = [self._base[operand].digest for operand in self._operands(value) if operand in self._base]
        if node.phase == "forward" and self._base[value].digest in operands:
            return False
        return bool(self._static_tensors_of(value)) or (self._static.holds_every_value and bool(operands))

    def _inputs_that_eager_lacks(self, value: int) -> list[StaticTensor]:
        """Return what a forward line reads in the static run, although the eager run has no such tensor."""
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
        """The static run skips a gradient that would go nowhere: the line before may be what stops it."""
        node = self._node(value)
        makers = [
            self._graph.producer(made) for made in node.shape_inputs if value in self._compared.eager.tensors
        ]
        return [
            maker for maker in makers if maker and not self._static.made_at("backward", lines_of([maker]))
        ]

    def _pair_nearest(self, value: int, made: list[StaticTensor]) -> None:
        """Find what the static run has in place of the first wrong value, to show the difference."""
        declared, tolerance = self._graph.values[value], self._compared.tolerance
        made = [candidate for candidate in made if candidate.tensor.digest not in self._agreeing_digests]
        candidates = [t for t in made if (t.tensor.dtype, t.tensor.shape) == (declared.dtype, declared.shape)]
        if not candidates and self._node(value).phase == "forward":  # its type has changed
            candidates = [candidate for candidate in made if candidate.leaves_its_line][:1]
        if candidates:
            ours = self._base.setdefault(value, zeros_like(candidates[0].tensor))
            candidates = [candidate for candidate in candidates if candidate.leaves_its_line] or candidates
            gaps = {
                candidate: compare(ours, candidate.tensor, tolerance).mean_abs
                for candidate in candidates[:MAX_CANDIDATES]
            }
            self._compared.pair(value, min(gaps, key=gaps.__getitem__))
