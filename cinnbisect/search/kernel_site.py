"""Start a search from a CINN kernel's own body.

The user's ops would often be fused another way once they are cut out, since CINN has rewritten them and a
kernel's other outputs shape it too. Its body, with all of its outputs, is fused into that kernel again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from cinnbisect.analysis.walk.bodies import recorded_or_constant
from cinnbisect.model.errors import ReplayError
from cinnbisect.model.graph import Graph, Node
from cinnbisect.model.result import Result
from cinnbisect.model.run import Program, Run
from cinnbisect.model.tensor import Tensor
from cinnbisect.numerics.body_ops import RULES
from cinnbisect.numerics.run_body import replay_body
from cinnbisect.search.cuts import MAX_CALLS, Site

_PADDLES_NAME = {"broadcast": "expand", "reverse": "flip"}


class _BodyValues(Mapping[int, Tensor]):
    """A kernel's inner values were never in memory. A smaller cut needs some, so they are computed."""

    def __init__(self, body: Graph, inputs: dict[int, Tensor]) -> None:
        self._program, self._found, self._inputs = Program("", "", body, body), dict(inputs), inputs
        self._known = set(inputs)
        for node in body.nodes:
            if node.name.partition(".")[2] in RULES and self._known.issuperset(node.inputs):
                self._known.update(node.outputs)

    def __contains__(self, value: object) -> bool:
        return value in self._known

    def __getitem__(self, value: int) -> Tensor:
        if value not in self._found and value in self._known:
            self._found |= replay_body(self._program, self._inputs, [value], False)
        return self._found[value]

    def __iter__(self) -> Iterator[int]:
        return iter(self._known)

    def __len__(self) -> int:
        return len(self._known)


def kernel_site(result: Result, other: Run, replay: Path) -> tuple[Site, Graph]:
    """Return the site of the first finding, and the body that is yet to be saved as ``replay``."""
    finding = result.findings[0]
    nodes = [
        index for number in finding.groups or [finding.group] for index in result.groups[number].kernel_nodes
    ]
    call = other.calls[finding.call] if 0 <= finding.call < len(other.calls) else None
    if call is None or len(nodes) != 1 or nodes[0] not in call.program.bodies or finding.kind == "rewrite":
        raise ReplayError("the finding is not one kernel whose body is known")
    kernels, body = call.program.kernels, call.program.bodies[nodes[0]]
    kernel = kernels.nodes[nodes[0]]
    found = {
        slot: recorded_or_constant(kernels, call.tensors, value) for slot, value in enumerate(kernel.inputs)
    }
    inputs = {slot: tensor for slot, tensor in found.items() if tensor is not None and tensor.stored}
    if len(inputs) < len(found):
        raise ReplayError("an input was not recorded, or did not fit the disk budget")
    graph = Graph([_as_paddles(node) for node in body.nodes], body.values, body.inputs, body.outputs)
    results = dict(zip(kernel.outputs, body.outputs.values())) if call.program.bodies_are_ordered else {}
    calls: list[Mapping[int, Tensor]] = [_BodyValues(body, inputs)] * min(finding.step + 1, MAX_CALLS)
    target = results.get(finding.value.value) if finding.value else None
    site = Site(Program("kernel", "kernel", graph, graph, replay), calls, (), target)
    # A constant comes along with its readers, unless it is an output itself.
    constant_outputs = (graph.producers[v] for v in graph.output_values if v in graph.producers)
    site.suspects = tuple(sorted({*site.usable(), *constant_outputs}))
    return site, body


def _as_paddles(node: Node) -> Node:
    name = node.name.partition(".")[2].removeprefix("reduce_")
    kind = "constant" if name == "full" else "compute"
    return msgspec.structs.replace(
        node, name=f"pd_op.{_PADDLES_NAME.get(name, name)}", kind=kind, block="forward"
    )
