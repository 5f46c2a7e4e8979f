"""Judge a kernel against its own body, where the compiler says what that is.

The body runs on the kernel's recorded inputs. That needs no counterpart in the base program, so it is
exact even for the values that the compiler invented. It clears or blames the generated code alone: whether
the body computes what the user's ops do is a question about the compiler's rewrites, left to the walk.
"""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import msgspec

from cinnbisect.analysis.align.by_structure import Unit
from cinnbisect.analysis.align.subgraphs import Cut
from cinnbisect.analysis.walk.judge import Judge, Ruling
from cinnbisect.analysis.walk.value_map import ValueMap
from cinnbisect.model.errors import ReplayError
from cinnbisect.model.graph import Graph
from cinnbisect.model.run import Program
from cinnbisect.model.tensor import Array, ArrayTensor, Tensor, View
from cinnbisect.numerics.body_ops import depends_on_release, is_undefined
from cinnbisect.numerics.compare import compare
from cinnbisect.numerics.run_body import replay_body, run_nodes, run_op


@dataclass
class BodyCheck:
    """What a kernel's body gave. Both tables are by the kernel's output, and hold the wrong ones alone."""

    rulings: dict[int, Ruling] = field(default_factory=dict)
    corrected: dict[int, Tensor] = field(default_factory=dict)
    undefined: bool = False  # an output differs, but the body leaves open what it should be


class KernelBody:
    """A kernel's body, with the inputs of one call."""

    def __init__(self, program: Program, unit: Unit, value_map: ValueMap) -> None:
        graph, self._ordered = program.bodies[unit.kernels[0]], program.bodies_are_ordered
        kernel = value_map.alignment.kernels.nodes[unit.kernels[0]]
        self.graph, self._tensors = graph, value_map.tensors
        self._results = dict(zip(kernel.outputs, graph.outputs.values()))
        feeds = {
            slot: recorded_or_constant(value_map.alignment.kernels, value_map.tensors, value)
            for slot, value in enumerate(kernel.inputs)
        }
        self._feeds = {slot: tensor for slot, tensor in feeds.items() if tensor is not None}
        self._complete = len(self._feeds) == len(feeds)
        # The base run's inputs tell the judge whether a NaN in an input is new, or belongs there.
        base = {slot: _in_base(value_map, value) for slot, value in enumerate(kernel.inputs)}
        known = {slot: tensor for slot, tensor in base.items() if tensor is not None}
        self._judge = Judge(Program("", "", graph, graph), known, value_map.judge.tolerance, replay_body)

    def _cut(self) -> Cut:
        return Cut(list(range(len(self.graph.nodes))), self._feeds)

    def values(self, wanted: list[int]) -> dict[int, Tensor] | None:
        """Compute some of the body's own values. Return None if it cannot run."""
        return self._judge.replay(self._cut(), wanted) if self._complete else None

    def check(self, outputs: list[int]) -> BodyCheck | None:
        """Judge some of the kernel's outputs. Return None if one can be neither cleared nor blamed."""
        expected = self.values(
            [self._results[value] for value in (outputs if self._ordered else self._results)]
        )
        if expected is None or not all(self._tensors[value].stored for value in outputs):
            return None
        if not self._ordered:
            self._sort_out(expected)
        check = BodyCheck()
        for value in outputs:
            result, tensor = self._results[value], self._tensors[value]
            if compare(expected[result], tensor, self._judge.tolerance).agrees:
                continue
            if self._meets(is_undefined, result):
                check.undefined = True
                continue
            if self._meets(depends_on_release, result):  # only the script's own Paddle can judge that
                return None
            ruling = self._judge.rule(self._cut(), result, tensor)
            if ruling.status == "wrong" and ruling.confirmed:
                # Where float64 sides with the kernel, it is this tool's run of the body that is inexact.
                if ruling.proof is None or ruling.proof.favours != "compiled":
                    check.rulings[value], check.corrected[value] = ruling, expected[result]
            elif ruling.status != "agrees":
                return None
        return check

    def _meets(self, is_special: Callable[[str, Array, str], bool], result: int) -> bool:
        """Say whether any op on the way to a result gets a special operand in this call."""
        return any(
            is_special(node.name.partition(".")[2], operand, self.graph.values[node.outputs[0]].dtype)
            for node, operands, _ in run_nodes(self.graph, self._feeds, [result])
            for operand in operands
        )

    def _sort_out(self, expected: dict[int, Tensor]) -> None:
        """Let the numbers say which output is which, among those of one op name and type."""

        def kind(result: int) -> object:
            return getattr(self.graph.producer(result), "name", ""), self.graph.values[result]

        def agrees(value: int, result: int) -> bool:
            tensor = self._tensors.get(value)
            return tensor is not None and compare(expected[result], tensor, self._judge.tolerance).agrees

        results = self._results
        for value, other in itertools.permutations(results, 2):
            own, theirs = results[value], results[other]
            if (
                kind(own) == kind(theirs)
                and not (agrees(value, own) or agrees(other, theirs))
                and agrees(value, theirs)
            ):
                results[value], results[other] = theirs, own


def body_of(program: Program, unit: Unit, value_map: ValueMap) -> KernelBody | None:
    """Under ``prim`` a group may hold several kernels, of which the inner values are not its inputs."""
    if len(unit.kernels) != 1 or unit.name or unit.kernels[0] not in program.bodies:
        return None
    return KernelBody(program, unit, value_map)


def recorded_or_constant(graph: Graph, tensors: Mapping[int, Tensor], value: int) -> Tensor | None:
    """A constant is not recorded, but its op has the number."""
    node, declared = graph.producer(value), graph.values[value]
    written = (
        re.search(r"\bvalue=(\[[-\d, ]*\]|[^,]+)", node.attrs) if node and node.kind == "constant" else None
    )
    if value in tensors or node is None or written is None:
        return tensors.get(value)
    try:
        number = ast.literal_eval(written[1]) if written[1].startswith("[") else float(written[1])
        constant = msgspec.structs.replace(node, params={"value": number, "shape": declared.shape})
        return ArrayTensor(run_op(constant, [], declared))
    except (ValueError, SyntaxError, ReplayError):
        return None


def _in_base(value_map: ValueMap, value: int) -> Tensor | None:
    own = value_map.tensors.get(value)
    for base_value in value_map.readings.get(value, ()):
        found = value_map.judge.base.get(base_value)
        if own is not None and found is not None and found.size == own.size:
            return View(found, own.shape)
    return None
