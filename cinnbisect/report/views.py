"""What the reports show beyond the result itself. ``group_details`` reads it from the runs."""

from __future__ import annotations

from dataclasses import dataclass, field

from cinnbisect.model.comparison import Comparison, Element
from cinnbisect.model.graph import Graph
from cinnbisect.model.result import Check


@dataclass
class ErrorMap:
    """Where the wrong elements of a tensor lie."""

    shape: tuple[int, ...]
    off: int
    pattern: list[str]  # in words
    rows: int  # the tensor as a matrix, whose columns are its last axis longer than 1
    columns: int
    cells: list[list[float]]  # the share of wrong elements in each block of that matrix
    axes: dict[int, list[float]]  # the same share along each axis longer than 1
    worst: list[Element]


@dataclass
class TensorView:
    """An input or output of a group, in one call."""

    name: str  # such as "output_0"
    value: int
    label: str = ""  # its name in the program, such as "param:linear_0.w_0"
    type: str = ""
    rms: float | None = None
    comparison: Comparison | None = None  # against the base run
    note: str = ""
    map: ErrorMap | None = None


@dataclass
class GroupView:
    check: Check | None = None  # the call that the tensors are from
    before: Graph | None = None  # holds `Group.op_nodes`
    after: Graph | None = None  # holds `Group.kernel_nodes`
    tensors: list[TensorView] = field(default_factory=list)
    code: str = ""  # the source that the compiler generated for it
