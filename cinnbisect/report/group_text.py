"""Groups in the terminal: all as a table, or one in full."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cinnbisect.model.graph import Graph
from cinnbisect.model.result import ErrorMap, Group
from cinnbisect.report import listing, wording
from cinnbisect.report.listing import GroupView
from cinnbisect.report.terminal import Screen

_STYLES = {"wrong": "bold red", "inherits": "yellow", "unchecked": "", "agrees": ""}
MAX_CHECKS = 24
MAP_ROWS, MAP_COLUMNS = 16, 64


def print_groups(screen: Screen, groups: Sequence[Group], compared: bool) -> None:
    """``compared`` is false for a single run, whose groups have no status."""
    header = ["group", "status", "error", "phase", "source", "kernel", "ops"]
    rows = [
        [
            str(group.id),
            group.status,
            wording.error_text(wording.largest_error(group)),
            group.phase,
            wording.places(group.sources) or group.layer,
            wording.listed(group.kernels),
            (wording.op_chain(group.ops) or group.role) if group.ops != group.kernels else "",
        ]
        for group in groups
    ]
    kept = [
        i for i in range(len(header)) if any(row[i] for row in rows) and (compared or header[i] != "status")
    ]
    styled = (([row[i] for i in kept], _STYLES[group.status]) for row, group in zip(rows, groups))
    screen.table([header[i] for i in kept], styled)


def print_fusions(screen: Screen, groups: Sequence[Group], views: Sequence[GroupView]) -> None:
    """List a dump's groups, which have neither a status nor a source."""
    programs = len({group.program for group in groups}) > 1
    rows = []
    for group, view in zip(groups, views):
        outputs = wording.listed([tensor.type for tensor in view.tensors if tensor.name.startswith("output")])
        ops = " → ".join(name.partition(".")[2] or name for name in group.ops)
        rows.append(
            ([str(group.id), group.program * programs, wording.ranges(group.parents), outputs, ops], "")
        )
    screen.table(["group", "program" * programs, "reads", "outputs", "ops"], rows)


def print_group(screen: Screen, group: Group, facts: wording.Rows, compared: bool) -> None:
    status = f"  {group.status}" if compared else ""
    screen.line(f"Group {group.id}{status}", _STYLES[group.status] or "bold")
    screen.rows([("phase", group.phase), *facts] if compared or group.sources else facts)
    if group.sources:
        _heading(screen, "Source")
        for source in group.sources:
            screen.clipped(f"  {wording.file_name(source)}:{source.line}  {source.text}".rstrip())
    if compared and group.checks:
        _print_checks(screen, group)


def _heading(screen: Screen, text: str) -> None:
    screen.line()
    screen.clipped(text, "bold")


def _print_checks(screen: Screen, group: Group) -> None:
    _heading(screen, "Calls")
    rows = [
        (
            [
                f"  {c.step}",
                str(c.rank),
                c.status,
                wording.error_text(wording.measured_error(group, c)),
                c.reason,
            ],
            "",
        )
        for c in group.checks
    ]
    screen.table(["  step", "rank", "status", "error", ""], rows[:MAX_CHECKS])
    if len(rows) > MAX_CHECKS:
        screen.line(f"  and {len(rows) - MAX_CHECKS:,} more, in report.json")


def print_view(
    screen: Screen, group: Group, view: GroupView, titles: tuple[str, str], recorded: bool
) -> None:
    """``titles`` head the two listings. ``recorded`` is false for a dump, which has types and no values."""
    if view.tensors and view.check:
        _heading(
            screen, f"Tensors at step {view.check.step} on rank {view.check.rank}" if recorded else "Tensors"
        )
        rows = [listing.tensor_cells(tensor) for tensor in view.tensors]
        kept = [i for i in range(len(listing.TENSOR_COLUMNS)) if any(row[i] for row in rows)]
        header, *cells = (
            [f"  {row[0]}", *(row[i] for i in kept[1:])] for row in [listing.TENSOR_COLUMNS, *rows]
        )
        screen.table(header, ((row, "") for row in cells))
    for tensor in view.tensors:
        if tensor.map:
            _print_map(screen, tensor.map_title, tensor.map)
    _print_program(screen, titles[0], view.before, group.op_nodes)
    _print_program(screen, titles[1], view.after, group.kernel_nodes)


def print_source(screen: Screen, code: str) -> None:
    _heading(screen, "Generated source")
    for line in code.splitlines():
        screen.line(f"  {line}")


def _print_map(screen: Screen, title: str, found: ErrorMap) -> None:
    _heading(screen, title)
    for sentence in found.pattern:
        screen.labelled("  ", sentence)
    screen.labelled("  ", f"as {found.rows:,} × {found.columns:,}, with # all off, + some, . none:")
    down, across = math.ceil(len(found.cells) / MAP_ROWS), math.ceil(len(found.cells[0]) / MAP_COLUMNS)
    for top in range(0, len(found.cells), down):
        band = found.cells[top : top + down]
        blocks = (
            [s for row in band for s in row[left : left + across]] for left in range(0, len(band[0]), across)
        )
        screen.clipped("  " + "".join("#" if min(b) == 100 else "+" if max(b) else "." for b in blocks))
    rows = (listing.element_cells(element) for element in found.worst)
    screen.table(["  worst at", "base", "became", "ratio"], (([f"  {row[0]}", *row[1:]], "") for row in rows))


def _print_program(screen: Screen, title: str, graph: Graph | None, own: Sequence[int]) -> None:
    if graph is None or not own:
        return
    _heading(screen, title)
    previous = None
    for index in listing.around(graph, own):
        if previous not in (None, index - 1):
            screen.line("  …", "dim")
        previous = index
        if index in own:
            screen.labelled("> ", listing.node_line(graph, index))
        else:
            screen.clipped(f"  {listing.node_line(graph, index)}", "dim")
