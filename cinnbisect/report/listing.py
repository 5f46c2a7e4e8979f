"""Programs and tensors as lines of text, for the terminal and the page alike."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from cinnbisect.agent.common.compare import Comparison, Element
from cinnbisect.model.graph import Graph
from cinnbisect.model.result import Check, ErrorMap
from cinnbisect.report import wording

CONTEXT = 2  # nodes shown on each side of a group's own
TENSOR_COLUMNS = ("tensor", "value", "type", "RMS", "max gap", "mean gap", "against the base run")


@dataclass
class TensorView:
    """An input or output of a group, in one call."""

    name: str  # such as "output_0"
    value: int
    label: str = ""  # its name in the program, such as "param:linear_0.w_0"
    known_as: str = ""  # in words, for a source of runs that has no program
    type: str = ""
    rms: float | None = None
    comparison: Comparison | None = None  # against the base run
    note: str = ""
    map: ErrorMap | None = None
    against: str = "the base run"  # what the map compares with

    @property
    def map_title(self) -> str:
        return f"Where {self.known_as or self.name} differs from {self.against}"


@dataclass
class GroupView:
    check: Check | None = None  # the call that the tensors are from
    before: Graph | None = None  # holds `Group.op_nodes`
    after: Graph | None = None  # holds `Group.kernel_nodes`
    tensors: list[TensorView] = field(default_factory=list)
    code: str = ""  # the source that the compiler generated for it


def node_line(graph: Graph, index: int) -> str:
    """Return, for instance, ``%7 = pd_op.scale(%5, %6) : float32[8,16]  {bias=0.0}``."""
    node = graph.nodes[index]
    line = f"{node.name}({_values(node.inputs)})"
    if node.outputs:
        values = (graph.values[value] for value in node.outputs)
        types = ", ".join(wording.tensor_type(value.dtype, value.shape) for value in values)
        line = f"{_values(node.outputs)} = {line} : {types}"
    return f"{line}  {{{node.attrs}}}" if node.attrs else line


def _values(values: Iterable[int]) -> str:
    return ", ".join(f"%{value}" for value in values)


def around(graph: Graph, own: Sequence[int]) -> list[int]:
    """Return a group's nodes with their neighbours in execution order."""
    near = {index + offset for index in own for offset in range(-CONTEXT, CONTEXT + 1)}
    return sorted(index for index in near if 0 <= index < len(graph.nodes))


def tensor_cells(tensor: TensorView) -> list[str]:
    """Return a row under ``TENSOR_COLUMNS``."""
    seen = tensor.comparison
    exact = seen is not None and not (seen.identical or seen.summarized or seen.base_type)
    return [
        tensor.name,
        tensor.known_as or f"%{tensor.value} {tensor.label}".rstrip(),
        tensor.type,
        "" if tensor.rms is None else f"{tensor.rms:.3g}",
        f"{seen.max_abs:.2g}" if seen and exact else "",
        f"{seen.mean_abs:.2g}" if seen and exact else "",
        "; ".join(filter(None, [_agreement(seen) if seen else "", tensor.note])),
    ]


def _agreement(seen: Comparison) -> str:
    if seen.base_type:
        return f"it was {seen.base_type}"
    if seen.summarized:
        return f"{'agrees' if seen.agrees else 'differs'}, judged from summaries"
    if seen.identical:
        return "identical"
    parts = ["agrees" if seen.agrees else f"{seen.off:,} of {math.prod(seen.shape):,} off"]
    specials = ("NaN", seen.base_nan, seen.other_nan), ("Inf", seen.base_inf, seen.other_inf)
    parts += [f"{after:,} {name} (base {before:,})" for name, before, after in specials if before or after]
    return ", ".join(parts)


def element_cells(element: Element) -> list[str]:
    """Return an element's index, both values, and their ratio, which reveals a wrong factor."""
    try:
        ratio = float(element.other) / float(element.base)
    except (ValueError, ZeroDivisionError):
        ratio = math.nan
    index = f"[{','.join(map(str, element.index))}]"
    return [index, element.base, element.other, f"{ratio:.4g}" if math.isfinite(ratio) else ""]
