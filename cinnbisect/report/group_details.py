"""Look a result's groups up in the runs behind it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from cinnbisect.agent.common.compare import Comparison
from cinnbisect.agent.common.generated_source import source_of
from cinnbisect.analysis.align.by_structure import Alignment
from cinnbisect.analysis.align.by_values import best_matches
from cinnbisect.analysis.align.calls import op_values
from cinnbisect.formats import run_files
from cinnbisect.formats.run_dir import is_run, open_run
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Graph
from cinnbisect.model.result import Check, ErrorMap, Finding, Group, Pair, Result
from cinnbisect.model.run import Call, Program, Run, RunInfo
from cinnbisect.model.tensor import Tensor, View, is_inexact
from cinnbisect.numerics.compare import DEFAULT_RTOL, compare, rms_of
from cinnbisect.numerics.error_map import error_map
from cinnbisect.report import wording
from cinnbisect.report.listing import GroupView, TensorView

Runs = tuple[Run, Run]

# The page is written after every comparison, so it rereads only so much, beginning at the first
# finding. `show` has no such limit. Either limit takes two or three seconds if every element is off.
PAGE_ELEMENTS, PAGE_MAP_ELEMENTS = 1 << 24, 1 << 25
# A tensor that agrees is compared far faster, so this share of its cost is given back to the allowance.
REFUND = 0.75
TENSOR_OVERHEAD, MAP_OVERHEAD = 1 << 14, 1 << 19  # what each costs however small it is, in elements
PAGE_CALLS = 2000  # further calls of groups, beside the one at which each opens
PAGE_SOURCES = 20  # the most wrong groups whose generated source the page holds
OVER_LIMIT = "for statistics, use `cinnbisect show`"


@dataclass
class ReadingLimit:
    """How much more may be read: elements of tensors, or kernels' sources."""

    left: float = math.inf

    def take(self, elements: int) -> bool:
        granted = elements <= self.left
        self.left -= elements * granted
        return granted


def open_runs(result: Result) -> Runs:
    """Open the runs that a result was made from."""
    return _reopen(result.base), _reopen(result.other)


def _reopen(info: RunInfo) -> Run:
    if not info.path or not is_run(Path(info.path)):
        raise InputError(f"there is no run directory at {info.path or 'the place of ' + info.profile}")
    run = open_run(Path(info.path))
    if run.info.seconds != info.seconds:
        raise InputError(f"{info.path} was recorded again after this result. Run `cinnbisect diff` on it")
    return run


def generated_source(run: RunInfo, group: Group) -> str:
    """Each machine of a run keeps the source that CINN generated on it."""
    files = sorted(Path(run.path).glob("kernels*.cu")) if group.function and run.path else []
    texts = (run_files.read_bytes(file, Path(run.path)).decode(errors="replace") for file in files)
    return next(filter(None, (source_of(group.function, text) for text in texts)), "")


class Evidence:
    """Reads a group's tensors and programs. Without runs, it gives only what the result itself holds."""

    def __init__(self, result: Result, runs: Runs | None, compared: bool = True) -> None:
        self._result, self._compared = result, compared
        self._base_calls, self._calls = (run.calls for run in runs) if runs else ([], [])
        self._programs = {call.program.key: call.program for call in self._base_calls}
        self._findings = wording.findings_by_group(result)
        self._faulty_calls = {finding.call for finding in result.findings}
        self._aligned: dict[Program, Alignment] = {}
        self._base_values: dict[int, Mapping[int, Tensor]] = {}
        self._seen: dict[tuple[Tensor, Tensor], tuple[Comparison, str]] = {}
        self._labels: dict[Program, dict[int, str]] = {}

    def finding(self, group: Group) -> Finding | None:
        return self._findings.get(group.id)

    def check_to_show(self, group: Group, checks: list[Check]) -> Check | None:
        """Choose the call of the group's finding, or else one with its worst status, best a fault's."""
        finding = self.finding(group)
        return min(
            checks,
            key=lambda check: (
                not finding or check.call != finding.call,
                wording.WORST_FIRST.index(check.status),
                check.call not in self._faulty_calls,
            ),
            default=None,
        )

    def _call(self, check: Check | None) -> Call | None:
        return self._calls[check.call] if check and 0 <= check.call < len(self._calls) else None

    def _base_call(self, check: Check) -> Call | None:
        index = check.base_call
        return self._base_calls[index] if index is not None and 0 <= index < len(self._base_calls) else None

    def _base(self, check: Check) -> Mapping[int, Tensor]:
        call = self._base_call(check)
        if call is None or check.base_call is None:
            return {}
        if check.base_call not in self._base_values:
            self._base_values[check.base_call] = op_values(call, self._aligned)
        return self._base_values[check.base_call]

    def _before(self, check: Check, call: Call) -> Graph:
        base_call = self._base_call(check)
        return (base_call.program if base_call else self._programs.get(call.program.key, call.program)).ops

    def _named_values(self, group: Group) -> Iterator[tuple[str, Pair]]:
        """Yield a group's inputs and outputs, each with its name, such as ``output_0``.

        A wrong output equals no base value, so the group could not be paired with one. The finding knows
        which base value it should have equalled.
        """
        finding = self.finding(group)
        blamed = {finding.value.value: finding.value} if finding and finding.value else {}
        for number, pair in enumerate(group.inputs):
            yield f"input_{number}", pair
        for number, pair in enumerate(group.outputs):
            yield f"output_{number}", blamed.get(pair.value, pair)

    def tensors(self, group: Group, check: Check | None) -> dict[str, Tensor]:
        """Return a group's inputs and outputs in both runs, and what its ops passed to each other."""
        call = self._call(check)
        if call is None or check is None:
            return {}
        found = {name: call.tensors.get(pair.value) for name, pair in self._named_values(group)}
        if self._compared:
            base, before = self._base(check), self._before(check, call)
            paired = {f"base_{name}": pair.base_value for name, pair in self._named_values(group)}
            nodes = [before.nodes[index] for index in group.op_nodes if 0 <= index < len(before.nodes)]
            inner = [value for node in nodes for value in node.outputs if value not in paired.values()]
            paired |= {f"base_value_{value}": value for value in inner}
            found |= {name: base.get(value) for name, value in paired.items() if value is not None}
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def view(
        self,
        group: Group,
        check: Check | None,
        reads: ReadingLimit | None = None,
        maps: ReadingLimit | None = None,
    ) -> GroupView:
        call = self._call(check)
        if call is None or check is None:
            return GroupView(check)
        view = GroupView(check, self._before(check, call), call.program.kernels)
        base, finding = self._base(check), self.finding(group)
        blamed = finding.value if finding and finding.call == check.call else None
        for name, pair in self._named_values(group):
            tensor = call.tensors.get(pair.value)
            base_tensor = None if pair.base_value is None else base.get(pair.base_value)
            shown = self._tensor_view(name, pair, call, base_tensor, reads or ReadingLimit())
            shown.known_as = group.value_names.get(pair.value, "")
            if tensor and base_tensor and maps and name.startswith("output"):
                shown.map = self._map(shown, base_tensor, tensor, maps)
            if finding and finding.map and pair == blamed and not shown.map:
                shown.map, shown.against = finding.map, "its unfused ops on the same inputs"
            view.tensors.append(shown)
        return view

    def _tensor_view(
        self, name: str, pair: Pair, call: Call, base_tensor: Tensor | None, reads: ReadingLimit
    ) -> TensorView:
        graph, value, tensor = call.program.kernels, pair.value, call.tensors.get(pair.value)
        if call.program not in self._labels:
            labelled = (graph.outputs | graph.inputs).items()
            self._labels[call.program] = {v: label for label, v in labelled if not label.startswith("saved:")}
        view = TensorView(name, value, self._labels[call.program].get(value, ""))
        if tensor is None:
            declared = graph.values[value] if 0 <= value < len(graph.values) else None
            view.type = wording.tensor_type(declared.dtype, declared.shape) if declared else ""
            view.note = "not recorded" if self._compared else ""
            return view
        view.type, view.rms = wording.tensor_type(tensor.dtype, tensor.shape), tensor.rms
        if view.rms is None and tensor.stored and is_inexact(tensor.dtype) and reads.take(_cost(tensor)):
            view.rms = rms_of(tensor)
        if self._compared and base_tensor is not None:
            self._compare(view, base_tensor, tensor, reads)
        elif self._compared and pair.base_value is not None and pair.base_value in tensor.compared:
            view.comparison, view.note = tensor.compared[pair.base_value], "compared in memory and not kept"
        elif self._compared:
            view.note = "the base program has no such value" if pair.base_value is None else "not kept"
        return view

    def _compare(self, view: TensorView, base_tensor: Tensor, tensor: Tensor, reads: ReadingLimit) -> None:
        tolerance = self._result.tolerance
        if base_tensor.digest and (base_tensor.digest, base_tensor.shape, base_tensor.dtype) == (
            tensor.digest,
            tensor.shape,
            tensor.dtype,
        ):
            view.comparison = compare(base_tensor, tensor, tolerance)
        elif (base_tensor, tensor) in self._seen:  # as another group's output or input
            view.comparison, view.note = self._seen[base_tensor, tensor]
        elif reads.take(_cost(tensor)):
            view.comparison = compare(base_tensor, tensor, tolerance)
            reads.left += REFUND * tensor.size * view.comparison.agrees
            # A compiler may pass a value between its kernels in another shape, or with the other sign.
            if not view.comparison.agrees:
                for match in best_matches(tensor, {0: base_tensor}, tolerance):
                    view.note = f"agrees once {'negated' if match.meaning.negated else 'reshaped'}"
            self._seen[base_tensor, tensor] = view.comparison, view.note
        else:
            view.note = OVER_LIMIT

    def _map(
        self, view: TensorView, base_tensor: Tensor, tensor: Tensor, maps: ReadingLimit
    ) -> ErrorMap | None:
        alike = (
            base_tensor.stored
            and tensor.stored
            and (base_tensor.dtype, base_tensor.size) == (tensor.dtype, tensor.size)
        )
        if not alike or (view.comparison and view.comparison.agrees):
            return None
        if not maps.take(tensor.size + MAP_OVERHEAD):
            view.note = "for its map, use `cinnbisect show`"
            return None
        return error_map(base_tensor, View(tensor, base_tensor.shape), self._result.tolerance)

    def page_views(self) -> Iterator[tuple[Group, list[GroupView]]]:
        """Yield every group with its calls, of which the first is the one to open.

        Those nearest to a finding come first, since the limits may end the reading.
        """
        reads, maps = ReadingLimit(PAGE_ELEMENTS), ReadingLimit(PAGE_MAP_ELEMENTS)
        more_calls, more_reads = ReadingLimit(PAGE_CALLS), ReadingLimit(PAGE_ELEMENTS / 4)
        order = {finding.group: place for place, finding in enumerate(self._result.findings)}
        _, rtol = self.usual_rtol() or ("", math.inf)
        centre, sources = next(iter(order), 0), ReadingLimit(PAGE_SOURCES if self._calls else 0)
        for group in sorted(
            self._result.groups, key=lambda g: (order.get(g.id, math.inf), abs(g.id - centre))
        ):
            check = self.check_to_show(group, group.checks)
            if not order and group.status == "agrees" and (error := wording.largest_error(group) or 0) > rtol:
                # Its high point in the plot is what a reader will want explained.
                check = next(c for c in group.checks if wording.measured_error(group, c) == error)
            views = [self.view(group, check, reads, maps if group.status == "wrong" else None)]
            if group.status == "wrong" and group.function and sources.take(1):
                views[0].code = generated_source(self._result.other, group)
            seen = {(check.step, check.rank)} if check else set()
            for other in sorted(group.checks, key=lambda c: wording.WORST_FIRST.index(c.status)):
                if (other.step, other.rank) not in seen and more_calls.take(1):
                    seen.add((other.step, other.rank))
                    views.append(
                        self.view(group, other, more_reads, more_reads if other.status == "wrong" else None)
                    )
            yield group, views

    def usual_rtol(self) -> tuple[str, float] | None:
        """Return the commonest floating dtype, with its ``rtol``."""
        dtypes = Counter(t.dtype for call in self._calls[:1] for t in call.tensors.values())
        dtype = next((dtype for dtype, _ in dtypes.most_common() if dtype in DEFAULT_RTOL), None)
        given = self._result.tolerance.rtol
        if given is not None:
            return "", given
        return (dtype, DEFAULT_RTOL[dtype]) if dtype else None


def _cost(tensor: Tensor) -> int:
    return tensor.size + TENSOR_OVERHEAD
