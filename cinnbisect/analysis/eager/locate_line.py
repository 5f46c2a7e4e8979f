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
from cinnbisect.analysis.eager.compare_call import Meeting, zeros_like
from cinnbisect.analysis.eager.drift import MAX_DRIFT, exceeds
from cinnbisect.analysis.eager.match_tensors import MAX_TRIES, Line, Twin, lines_of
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
class Parting:
    value: int  # the first that differs
    result: int  # what leaves the function wrong because of it
    suspects: list[Node]  # whose lines are to blame
    note: str = ""


@dataclass
class Half:
    """The ruling on the forward or the backward half of a call."""

    wrong: list[int] = field(default_factory=list)  # the results that differ
    trail: set[int] = field(default_factory=set)  # they, and the values without a twin behind them
    parting: Parting | None = None
    excuse: Reason | None = None  # why results differ and yet nothing is blamed


Halves = dict[Phase, Half]


def rule(meeting: Meeting, strict: bool, backward: bool, in_order: bool) -> Halves:
    """With ``strict``, a half is blamed only if all that goes into it is identical in both runs.

    ``in_order`` says that the static run kept to the order of its programs.
    """
    drift = meeting.input_drift()
    forward = _rule_half(meeting, "forward", math.inf if strict and drift else drift)
    if (
        forward.parting
        and not in_order
        and meeting.static.may_reorder_draws(lines_of(forward.parting.suspects))
    ):
        forward.parting, forward.excuse = None, REORDERED
    elif not forward.wrong and not drift:
        forward.parting = _surplus_output(meeting)
    if not backward:
        return {"forward": forward, "backward": Half()}
    drift = math.inf if forward.wrong else max(drift, meeting.backward_drift())
    second = _rule_half(meeting, "backward", math.inf if strict and drift else drift)
    if second.wrong and forward.wrong:
        second.excuse = forward.excuse or Reason(Code.INPUTS_DIFFER, "the function's outputs already differ")
    return {"forward": forward, "backward": second}


def _rule_half(meeting: Meeting, phase: Phase, drift: float) -> Half:
    locator, seen = _Locator(meeting), meeting.seen
    wrong = [value for value in meeting.results[phase] if value not in meeting.cleared]
    half = Half(wrong, locator.trail(wrong))
    proofs = [v for v in wrong if (exceeds(seen[v], drift, phase) if v in seen else not drift)]
    if proofs:
        half.parting = locator.locate(proofs)
    elif wrong and drift >= MAX_DRIFT:
        half.excuse = Reason(Code.INPUTS_DIFFER, "what goes into the function already differs")
    elif wrong:
        half.excuse = Reason(Code.ROUNDING, "it differs by no more than the runs' drift could explain")
    return half


def _surplus_output(meeting: Meeting) -> Parting | None:
    theirs, graph = meeting.static.call.program.ops.outputs, meeting.graph
    surplus = [label for label in theirs if label.startswith("output:") and label not in graph.outputs]
    last = meeting.results["forward"][-1:] or [value for node in graph.nodes[:1] for value in node.outputs]
    if not surplus or not last:
        return None
    note = f"only the static run returns {surplus[0].replace(':', ' ')}"
    return Parting(last[0], last[0], [meeting.node(last[0])], note)


class _Locator:
    def __init__(self, meeting: Meeting) -> None:
        self._meeting, self._static, self._graph = meeting, meeting.static, meeting.graph
        self._base, self._node = meeting.base, meeting.node
        self._taken = {meeting.twins[v].tensor.digest for v in meeting.cleared if v in meeting.twins}

    def _causes(self, value: int) -> list[int]:
        node = self._node(value)
        return [cause for cause in node.inputs if cause not in node.shape_inputs]

    def trail(self, results: Iterable[int]) -> set[int]:
        trail, stack = set(), list(results)
        while stack:
            value = stack.pop()
            if value not in trail and value not in self._meeting.cleared and value in self._graph.producers:
                trail.add(value)
                stack += self._causes(value)
        # A gradient that the eager run lacks matters only if one that it has could have led to it.
        for value in sorted(trail - self._base.keys()):
            if not any(cause in self._base or cause in trail for cause in self._causes(value)):
                trail.remove(value)
        return trail

    def locate(self, results: list[int]) -> Parting:
        value = next(v for v in sorted(self.trail(results)) if v in results or self._is_contradicted(v))
        result = next(result for result in sorted(results) if value in self.trail([result]))
        # What the static run does not show may have gone wrong before.
        chain = [v for v in sorted(self.trail([value])) if v in self._base or v == value]
        earlier = self._foreign_inputs(value)
        if earlier and len(chain) > 1:
            chain.pop()
        suspects = [node for link in chain for node in self._authors(link)]
        if chain[-1] == value:
            ours = lines_of(self._graph.nodes)
            suspects[:0] = [twin.node for twin in earlier if twin.node and not lines_of([twin.node]) & ours]
            suspects[:0] = self._stopped_by(value)
        if chain[-1] not in results:
            self._pair_nearest(chain[-1], earlier if chain[-1] != value else self._made(value))
        return Parting(chain[-1], result, suspects)

    def _authors(self, value: int) -> list[Node]:
        """A gradient comes from the lines that read the forward value."""
        node, graph = self._node(value), self._graph
        if node.phase == "forward" or not node.shape_inputs:
            return [node]
        sources = {
            made: cause
            for cause in self._causes(value)
            if cause in graph.producers
            for made in self._node(cause).shape_inputs
        }
        readers = [graph.nodes[index] for index in graph.consumers[node.shape_inputs[0]]]
        authors = [
            reader
            for reader in readers
            if reader.phase == "forward"
            and any(self._flows(sources[made], reader) for made in reader.outputs if made in sources)
        ]
        return authors or [node]

    def _flows(self, gradient: int, reader: Node) -> bool:
        """Say whether either run hands a gradient back through a reader, or brings one as far as that."""
        if gradient in self._meeting.eager.tensors or self._static.made_at("backward", lines_of([reader])):
            return True
        users = lines_of([self._node(gradient)])
        return any(twin.tensor.digest not in self._taken for twin in self._of_its_type(gradient, users))

    def _of_its_type(self, value: int, lines: set[Line]) -> list[Twin]:
        declared, made = self._graph.values[value], self._static.made_at(self._node(value).phase, lines)
        return [t for t in made if (t.tensor.dtype, t.tensor.shape) == (declared.dtype, declared.shape)]

    def _made(self, value: int) -> list[Twin]:
        """Return what a value's lines made in the static run."""
        return self._static.made_at(self._node(value).phase, lines_of(self._authors(value)))

    def _is_contradicted(self, value: int) -> bool:
        """Say whether the static run would show this value, which has no twin, if it had computed it."""
        node, lines = self._node(value), lines_of(self._authors(value))
        if node.attrs == STOPPED or lines & self._static.loop_lines:
            return False
        if value not in self._base or (node.phase == "backward" and is_blank(self._base[value])):
            rivals = (twin.tensor for twin in self._of_its_type(value, lines))
            return any(rival.digest not in self._taken and not is_blank(rival) for rival in rivals)
        causes = [self._base[cause].digest for cause in self._causes(value) if cause in self._base]
        if node.phase == "forward" and self._base[value].digest in causes:
            return False
        return bool(self._made(value)) or (self._static.is_whole and bool(causes))

    def _foreign_inputs(self, value: int) -> list[Twin]:
        """Return what a forward line reads in the static run, although the eager run has no such tensor."""
        made = self._made(value) if self._node(value).phase == "forward" else []
        lines = lines_of([self._node(value)])
        return [
            read
            for twin in made
            for read in self._static.operands(twin)
            if read.node
            and (read.node.source or read.node.kind == "loop")
            and not lines_of([read.node]) & lines
            if is_inexact(read.tensor.dtype) and read.tensor.digest not in self._taken
        ]

    def _stopped_by(self, value: int) -> list[Node]:
        """The static run skips a gradient that would go nowhere: the line before may be what stops it."""
        node = self._node(value)
        makers = [
            self._graph.producer(made) for made in node.shape_inputs if value in self._meeting.eager.tensors
        ]
        return [
            maker for maker in makers if maker and not self._static.made_at("backward", lines_of([maker]))
        ]

    def _pair_nearest(self, value: int, made: list[Twin]) -> None:
        """Find what the static run has in place of the first wrong value, to show the difference."""
        declared, tolerance = self._graph.values[value], self._meeting.tolerance
        made = [twin for twin in made if twin.tensor.digest not in self._taken]
        rivals = [t for t in made if (t.tensor.dtype, t.tensor.shape) == (declared.dtype, declared.shape)]
        if not rivals and self._node(value).phase == "forward":  # its type has changed
            rivals = [twin for twin in made if twin.leaves_its_line][:1]
        if rivals:
            ours = self._base.setdefault(value, zeros_like(rivals[0].tensor))
            rivals = [twin for twin in rivals if twin.leaves_its_line] or rivals
            gaps = {twin: compare(ours, twin.tensor, tolerance).mean_abs for twin in rivals[:MAX_TRIES]}
            self._meeting.pair(value, min(gaps, key=gaps.__getitem__))
