"""The graph of groups, and their table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import networkx as nx

from cinnbisect.model.result import Group
from cinnbisect.report import wording

COLUMNS = ("group", "status", "error", "phase", "kernels", "ops", "source", "layer", "program", "reason")

# The fill and the outline, so that a status can be told without colour.
_DOT_LOOKS = {
    "agrees": ("#eef7f0", "filled"),
    "wrong": ("#f6b3ad", "filled,bold"),
    "inherits": ("#fdecc8", "filled,dashed"),
    "unchecked": ("#f2f2f2", "filled,dotted"),
}


def _facts(group: Group) -> dict[str, Any]:
    texts = (", ".join(group.kernels), ", ".join(group.ops), wording.places(group.sources))
    cells = (
        group.status,
        wording.largest_error(group),
        group.phase,
        *texts,
        group.layer,
        group.program,
        group.reason,
    )
    return {name: wording.printable(c) if isinstance(c, str) else c for name, c in zip(COLUMNS[1:], cells)}


def group_graph(groups: Sequence[Group], facts: bool = True) -> nx.DiGraph[int]:
    """Attributes are text or numbers, so that any of networkx's writers takes the graph."""
    graph: nx.DiGraph[int] = nx.DiGraph()
    for group in groups:
        known = _facts(group) if facts else {}
        graph.add_node(group.id, **{name: fact for name, fact in known.items() if fact is not None})
    graph.add_edges_from((parent, group.id) for group in groups for parent in group.parents)
    return graph


def table_rows(groups: Sequence[Group]) -> Iterator[list[object]]:
    """Yield a row under ``COLUMNS`` for each group."""
    return ([group.id, *_facts(group).values()] for group in groups)


def _quoted(text: str) -> str:
    """Graphviz reads backslashes and HTML entities in a label."""
    escapes = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "&": "&amp;"}
    return f'"{text.translate(str.maketrans(escapes))}"'


def dot_lines(graph: nx.DiGraph[int]) -> Iterator[str]:
    yield "digraph groups {\n"
    yield '  node [shape=box, fontname="sans-serif"];\n'
    for number, facts in graph.nodes(data=True):
        kernels, ops = (
            wording.listed(facts["kernels"].split(", ")),
            wording.op_chain(facts["ops"].split(", ")),
        )
        label = "\n".join(filter(None, [f"{number}: {facts['status']}", kernels, ops, facts["source"]]))
        fill, style = _DOT_LOOKS[facts["status"]]
        yield f'  {number} [label={_quoted(label)}, fillcolor="{fill}", style="{style}"];\n'
    yield from (f"  {parent} -> {child};\n" for parent, child in graph.edges)
    yield "}\n"
