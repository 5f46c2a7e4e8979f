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
from cinnbisect.model.result import ErrorMap, Finding, Group, Result
from cinnbisect.report import listing, wording
from cinnbisect.report.graph import group_graph
from cinnbisect.report.group_facts import GroupFacts, is_indirect
from cinnbisect.report.listing import GroupView

Views = Iterable[tuple[Group, list[GroupView]]]

MAX_CODE = 50_000  # characters of one kernel's generated source
_CUT = "\n… `cinnbisect show` prints the rest"
_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def pack(result: Result, views: Views, rtol: tuple[str, float] | None) -> str:
    packer = zlib_ng.compressobj(6)
    packed = [packer.compress(piece.encode()) for piece in _Page(result, rtol).pieces(views)]
    return base64.b64encode(b"".join([*packed, packer.flush()])).decode()


def _number(value: float | None) -> float | str | None:
    """Two digits are all that is shown. JSON has no infinity."""
    if value is None:
        return None
    rounded = float(f"{value:.2g}")
    return rounded if math.isfinite(rounded) else "Infinity"


def _map(title: str, found: ErrorMap) -> dict[str, Any]:
    return {
        "title": title,
        "shape": found.shape,
        "pattern": found.pattern,
        "rows": found.rows,
        "columns": found.columns,
        "cells": [list(row) for row in found.cells],
        "axes": [(axis, list(shares)) for axis, shares in found.axes.items()],
        "worst": [listing.element_cells(element) for element in found.worst],
    }


def _call(view: GroupView) -> dict[str, Any]:
    return {
        "at": (view.check.step, view.check.rank) if view.check else (),
        "tensors": [listing.tensor_cells(tensor) for tensor in view.tensors],
        "maps": [_map(tensor.map_title, tensor.map) for tensor in view.tensors if tensor.map],
    }


class _Page:
    """Groups refer by number to program listings and source files, which are stored once."""

    def __init__(self, result: Result, rtol: tuple[str, float] | None) -> None:
        self._result, self._rtol = result, rtol
        self._findings = wording.findings_by_group(result)
        self._facts = GroupFacts(result, rtol and rtol[1])
        self._listings: dict[int, int] = {}  # by the identity of a graph
        self._graphs: list[Graph] = []
        self._files: dict[str, tuple[int, str, dict[int, str]]] = {}

    def pieces(self, views: Views) -> Iterator[str]:
        yield '{"groups":['
        for place, (group, calls) in enumerate(views):
            yield "," * bool(place) + _json(self._group(group, calls, self._findings.get(group.id)))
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

    def _group(self, group: Group, views: list[GroupView], finding: Finding | None) -> dict[str, Any]:
        view = views[0]
        rare = {
            "role": self._facts.role(group),
            "indirect": is_indirect(group),
            "unjudged": group.status == "inherits" and bool(group.reason),
            # Ranks that were compiled differently have groups of their own for the same ops.
            "work": len(self._result.ranks) > 1 and group.op_nodes and (group.program, group.op_nodes),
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
            "facts": self._facts.rows(group, view),
            "sources": [self._source(source) for source in group.sources],
            "checks": [
                (check.step, check.rank, check.status, _number(wording.measured_error(group, check)))
                for check in group.checks
            ],
            "calls": [_call(view) for view in views],
            "before": self._listing(view.before, group.op_nodes),
            "after": self._listing(view.after, group.kernel_nodes),
        }
