"""The groups as the page's scripts read them: JSON, compressed, in base64.

Compression keeps a large model's page small enough to mail, and base64 cannot end a script element.
"""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from zlib_ng import zlib_ng

from cinnbisect.model.graph import Graph, Source
from cinnbisect.model.result import Check, Finding, Group, Result
from cinnbisect.report import listing, status_text, wording
from cinnbisect.report.graph import group_graph
from cinnbisect.report.views import ErrorMap, GroupView

MAX_CODE = 50_000  # characters of one kernel's generated source
_CUT = "\n… `cinnbisect show` prints the rest"
_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def pack(result: Result, views: Iterable[tuple[Group, GroupView]], rtol: tuple[str, float] | None) -> str:
    packer = zlib_ng.compressobj(6)
    packed = [packer.compress(piece.encode()) for piece in _Page(result, rtol).pieces(views)]
    return base64.b64encode(b"".join([*packed, packer.flush()])).decode()


def _number(value: float | None) -> float | str | None:
    """Two digits are all that is shown. JSON has no infinity."""
    if value is None:
        return None
    rounded = float(f"{value:.2g}")
    return rounded if math.isfinite(rounded) else "Infinity"


def _error(group: Group, check: Check, finding: Finding | None) -> float | None:
    """Where the base run lacks the wrong output, the finding has its distance from the replayed ops."""
    error = wording.measured_error(group, check)
    if (
        error is None
        and finding
        and finding.output
        and (finding.group, finding.call) == (group.id, check.call)
    ):
        return finding.output.error
    return error


def _shares(shares: Sequence[float]) -> list[int]:
    """Return percentages, in which only none is 0 and only all is 100."""
    return [100 if share == 1 else min(math.ceil(share * 100), 99) for share in shares]


def _map(name: str, found: ErrorMap) -> dict[str, Any]:
    return {
        "name": name,
        "shape": found.shape,
        "pattern": found.pattern,
        "rows": found.rows,
        "columns": found.columns,
        "cells": [_shares(row) for row in found.cells],
        "axes": [(axis, _shares(shares)) for axis, shares in found.axes.items()],
        "worst": [listing.element_cells(element) for element in found.worst],
    }


class _Page:
    """Groups refer by number to program listings and source files, which are stored once."""

    def __init__(self, result: Result, rtol: tuple[str, float] | None) -> None:
        self._result, self._rtol = result, rtol
        self._findings = wording.findings_by_group(result)
        self._listings: dict[int, int] = {}  # by the identity of a graph
        self._graphs: list[Graph] = []
        self._files: dict[str, tuple[int, str, dict[int, str]]] = {}

    def pieces(self, views: Iterable[tuple[Group, GroupView]]) -> Iterator[str]:
        yield '{"groups":['
        for place, (group, view) in enumerate(views):
            yield "," * bool(place) + _json(self._group(group, view, self._findings.get(group.id)))
        yield '],"listings":['
        for place, graph in enumerate(self._graphs):
            yield "," * bool(place) + _json([listing.node_line(graph, i) for i in range(len(graph.nodes))])
        rest = {
            "edges": list(group_graph(self._result.groups, facts=False).edges),
            "files": [(name, file, lines) for file, (_, name, lines) in self._files.items()],
            "findings": [finding.groups or [finding.group] for finding in self._result.findings],
            "first": next((finding.group for finding in self._result.findings), None),
            "context": listing.CONTEXT,
            "rtol": self._rtol,
        }
        yield "]," + _json(rest).removeprefix("{")

    def _source(self, source: Source) -> tuple[int, int]:
        new = len(self._files), wording.file_name(source)
        number, _, lines = self._files.setdefault(source.file, (*new, {}))
        lines[source.line] = source.text or lines.get(source.line, "")
        return number, source.line

    def _listing(self, graph: Graph | None, own: Sequence[int]) -> tuple[int, Sequence[int]] | None:
        if graph is None or not own:
            return None
        if id(graph) not in self._listings:
            self._listings[id(graph)] = len(self._graphs)
            self._graphs.append(graph)
        return self._listings[id(graph)], own

    def _group(self, group: Group, view: GroupView, finding: Finding | None) -> dict[str, Any]:
        harmless = status_text.differs_harmlessly(group, view, self._rtol and self._rtol[1])
        facts = [
            ("function", group.function),
            ("layer", group.layer),
            ("program", group.program),
            ("reason", group.reason),
        ]
        if finding and finding is not self._result.findings[0]:  # the first heads the page
            facts += wording.evidence_rows(finding)
        rare = {
            "role": status_text.role(group, self._result),
            "members": group.members,
            "why": status_text.why(group, finding, harmless),
            "indirect": status_text.is_indirect(group),
            "suspects": finding and [number for number in finding.groups if number != group.id],
            "wrongLine": finding and finding.source and self._source(finding.source),
            "code": view.code[:MAX_CODE] + _CUT * (len(view.code) > MAX_CODE),
        }
        return {
            **{name: value for name, value in rare.items() if value},
            "id": group.id,
            "cause": group.cause,
            "status": group.status,
            "phase": group.phase,
            "kernels": group.kernels,
            "ops": group.ops,
            "place": wording.places(group.sources) or group.layer,
            "facts": [fact for fact in facts if fact[1]],
            "sources": [self._source(source) for source in group.sources],
            "checks": [
                (check.step, check.rank, check.status, _number(_error(group, check, finding)))
                for check in group.checks
            ],
            "at": view.check and (view.check.step, view.check.rank),
            "tensors": [listing.tensor_cells(tensor) for tensor in view.tensors],
            "maps": [_map(tensor.name, tensor.map) for tensor in view.tensors if tensor.map],
            "before": self._listing(view.before, group.op_nodes),
            "after": self._listing(view.after, group.kernel_nodes),
        }
