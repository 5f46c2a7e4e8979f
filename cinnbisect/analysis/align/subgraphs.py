"""Which ops of the base program a kernel can have replaced, and what they need to be rerun."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from cinnbisect.model.graph import Graph, Node
from cinnbisect.model.reasons import Code, Reason
from cinnbisect.model.tensor import Tensor

# The most ops that are searched for one kernel, which keeps the walk linear. The largest kernel in
# the public CINN dumps has under a hundred. Past the limit, an output is checked with its reader.
MAX_REACH = 256
MAX_CONSTANTS = 32  # candidates of one size, among the values that depend on no input
_FREE = (".reshape", ".squeeze", ".unsqueeze", ".flatten", ".assign", ".cast", ".shape", ".shape64", ".slice")

CONTROL_FLOW = Reason(Code.NOT_RECORDED, "it holds control flow")
_DRAWS = Reason(Code.RANDOM, "it draws random numbers")
_OTHER_RANKS = Reason(Code.NOT_RECORDED, "it reads other ranks' tensors")


@dataclass
class Cut:
    """Ops of the base program, with the compiled run's tensors at their inputs."""

    ops: list[int] = field(default_factory=list)
    feeds: dict[int, Tensor] = field(default_factory=dict)
    obstacle: Reason | None = None  # why it cannot be replayed
    draws: bool = False  # its result depends on more than its inputs: a generator, or other ranks


def _needed(node: Node) -> Iterable[int]:
    return (value for value in node.inputs if value not in node.shape_inputs)


class Cutter:
    def __init__(self, graph: Graph, survivors: Iterable[int] = ()) -> None:
        self.graph = graph
        # An op that still runs by itself is in no kernel, unless it is free enough to be copied into one.
        self._unfused = {index for index in survivors if not graph.nodes[index].name.endswith(_FREE)}
        self._constant: set[int] = set()
        self._constants_by_size: dict[tuple[str, int], list[int]] = defaultdict(list)
        for node in graph.nodes:
            if node.kind in ("compute", "constant") and all(
                value in self._constant for value in _needed(node)
            ):
                self._constant.update(node.outputs)
                for value in node.outputs:
                    declared = graph.values[value]
                    self._constants_by_size[declared.dtype, math.prod(declared.shape)].append(value)

    def reach(self, seeds: Collection[int], block: str) -> list[int]:
        """Return, in order, the values that can be computed from ``seeds`` and constants alone."""
        available, found, seen = set(seeds), [], set()
        queue = [index for value in seeds for index in self.graph.consumers.get(value, ())]
        heapq.heapify(queue)
        taken = 0
        while queue and taken < MAX_REACH:
            index = heapq.heappop(queue)
            node = self.graph.nodes[index]
            if index in seen or index in self._unfused or node.block != block or node.kind != "compute":
                continue
            seen.add(index)
            if all(value in available or value in self._constant for value in _needed(node)):
                taken += 1
                found += [value for value in node.outputs if value not in available]
                available.update(node.outputs)
                for value in node.outputs:
                    for reader in self.graph.consumers.get(value, ()):
                        heapq.heappush(queue, reader)
        return found

    def constants_like(self, tensor: Tensor, near: int) -> list[int]:
        """Kernels emit masks and tables too. A lone number is cheaper to check with its reader."""
        values = self._constants_by_size.get((tensor.dtype, tensor.size), []) if tensor.size > 1 else []
        return heapq.nsmallest(MAX_CONSTANTS, values, key=lambda value: abs(value - near))

    def could_be(self, value: int, tensor: Tensor) -> bool:
        declared = self.graph.values[value]
        fixed = math.prod(size for size in declared.shape if size >= 0)
        fits = (
            fixed and tensor.size % fixed == 0 if min(declared.shape, default=0) < 0 else fixed == tensor.size
        )
        used = value in self.graph.consumers or value in self.graph.output_values
        return declared.dtype == tensor.dtype and bool(fits) and used

    def cut(
        self,
        wanted: Iterable[int],
        own: Mapping[int, Tensor],
        inside: Collection[int],
        known: Mapping[int, Tensor],
    ) -> Cut:
        """Walk back from ``wanted`` to the kernel's ``own`` inputs.

        What lies ``inside`` the kernel is recomputed even where another kernel has written it too,
        since that copy may be wrong. Anything else comes from ``known`` where possible.
        """
        cut, seen, stack = Cut(), set(), list(wanted)
        ops: set[int] = set()
        while stack:
            value = stack.pop()
            if value in seen:
                continue
            seen.add(value)
            if value in own or (value in known and value not in inside):
                cut.feeds[value] = own[value] if value in own else known[value]
            elif value not in self.graph.producers:
                cut.obstacle = Reason(Code.NOT_RECORDED, "an input was not recorded")
            elif len(ops) > 4 * MAX_REACH:
                cut.obstacle = Reason(
                    Code.NO_COUNTERPART, "too many ops lie between its inputs and its output"
                )
            else:
                ops.add(self.graph.producers[value])
                stack += self._expand(cut, self.graph.nodes[self.graph.producers[value]], own, known)
        cut.ops = sorted(ops)
        return cut

    @staticmethod
    def _expand(
        cut: Cut, node: Node, own: Mapping[int, Tensor], known: Mapping[int, Tensor]
    ) -> tuple[int, ...]:
        mask = node.outputs[-1]
        if node.name == "pd_op.dropout" and node.kind == "random" and (mask in own or mask in known):
            cut.feeds[mask] = own[mask] if mask in own else known[mask]
        elif node.kind in ("random", "collective"):
            cut.draws = True
            cut.obstacle = _DRAWS if node.kind == "random" else _OTHER_RANKS
        elif node.kind not in ("compute", "constant"):
            cut.obstacle = CONTROL_FLOW
        return node.inputs
