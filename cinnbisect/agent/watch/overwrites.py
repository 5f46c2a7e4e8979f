"""Find the kernel that overwrites a value which is still needed.

A tap copies a value as it is written, so it shows the right numbers, while a later reader gets wrong
ones and would take the blame. Here the call runs again in the program's own order, and each value is
copied a second time just before its last use. Where the two copies differ, further copies in between
narrow the change down to one kernel.

A second copy is one more reader, and that can stop Paddle from reusing the buffer of a returned value.
So for those there is another test: whose output does the value hold when the script gets it?
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..common.compare import Comparison, Tolerance, compare_arrays, identical
from ..common.labels import OUTPUT, SAVED
from ..common.watch import Overwrite
from ..pir import ir
from ..pir.graph import Json, Point
from ..pir.taps import Taps
from .execution import Snapshot
from .program import EditableCopy, WatchedProgram

MAX_VALUES = 8  # that are followed; the views of one buffer all change together
COPIES_PER_ROUND = 8  # of each value


@dataclass
class _Span:
    """A value is intact after the op at position ``good`` of its half, and changed after that at ``bad``."""

    half: str
    value: int
    good: int  # -1 stands for the start of the program
    bad: int
    change: Comparison | None = None


def find_overwrites(program: WatchedProgram, snapshot: Snapshot, step: int) -> list[Overwrite]:
    copy = program.editable()
    halves = list(copy.halves)[: 1 if snapshot.gradients is None else 2]
    spans = [span for half in halves for span in _lifetimes(program, copy, half)]
    spans = _narrowed(program, snapshot, spans, 1)[:MAX_VALUES]
    while any(span.bad - span.good > 1 for span in spans):
        spans = _narrowed(program, snapshot, spans, COPIES_PER_ROUND)
    found = []
    for span in spans:
        writer = copy.builder.positions.get(copy.halves[span.half].global_block().ops[span.bad].id())
        if writer is not None and not _is_meant(program.graph["nodes"][writer], program):
            found.append(Overwrite(program.captured.key, step, writer, span.value, span.change))
    return found or _overwritten_outputs(program, snapshot, step)


def _overwritten_outputs(program: WatchedProgram, snapshot: Snapshot, step: int) -> list[Overwrite]:
    graph, copy = program.graph, program.editable()
    outputs = {label: value for label, value in graph["outputs"].items() if label.startswith(OUTPUT)}
    dtypes = {graph["values"][value][0] for value in outputs.values()}
    points = {
        value: point
        for value, point in copy.builder.points.items()
        if point.half == "forward" and graph["values"][value][0] in dtypes and not point.value.use_empty()
    }
    taps = Taps(copy.halves["forward"], points, ir.current_place())
    rerun, found = program.rerun(program.load(copy.halves, {"forward": taps}), snapshot), []
    for label, value in outputs.items():
        written, returned = rerun.tapped.get(value), rerun.results.get(label)
        if written and returned and (change := _change(written, returned)):
            writer = _writer_of(returned, graph, rerun.tapped, after=value)
            if writer is not None and not _is_meant(graph["nodes"][writer], program):
                found.append(Overwrite(program.captured.key, step, writer, value, change))
    return found


def _change(before: ir.Copy, after: ir.Copy) -> Comparison | None:
    found = compare_arrays(before, after, Tolerance(0.0, 0.0))
    return None if found.agrees else found


def _writer_of(content: ir.Copy, graph: Json, tapped: dict[int, ir.Copy], after: int) -> int | None:
    """Return the first kernel that computed these elements, in any shape. Values are numbered in order."""
    flat = content[0].reshape(-1), content[1]
    for index, node in enumerate(graph["nodes"]):
        copies = (tapped[value] for value in node.get("outputs", ()) if value > after and value in tapped)
        if any(identical(flat, (array.reshape(-1), dtype)) for array, dtype in copies):
            return index
    return None


def _is_meant(node: Json, program: WatchedProgram) -> bool:
    """The script's own write in place changes all views of its tensor, and rightly."""
    is_the_scripts = "op" in node or program.captured.kernels is None
    return is_the_scripts and bool(node["name"].endswith(("_", ".batch_norm")))


def _lifetimes(program: WatchedProgram, copy: EditableCopy, half: str) -> list[_Span]:
    block = copy.halves[half].global_block()
    ops = list(block.ops)
    # An op inside a block counts at the place of the op that holds the block.
    positions = {
        inner.id(): n for n, op in enumerate(ops) for b in ir.blocks_of(op) for inner in ir.all_ops(b)
    }
    top = {op.id(): number for number, op in enumerate(ops)}
    positions.update(top)
    graph, kwargs = program.graph, block.kwargs()
    skipped = {graph["inputs"].get(label) for label in program.written}
    returned = {number for label, number in graph["outputs"].items() if not label.startswith(SAVED)}
    skipped.update({copy.builder.named.get(name) for name in program.loader.freed_after_forward()} - returned)
    kept = {*graph["inputs"].values(), *graph["outputs"].values()}  # the script reads these afterwards
    given = {value.hash() for value in kwargs.values()}
    spans = []
    for number, value in copy.values[half].items():
        maker = value.get_defining_op()
        start = -1 if value.hash() in given else None if maker is None else top.get(maker.id())
        if start is None or number in skipped or value.use_empty():
            continue
        last_use = max(positions.get(op.id(), 0) for op in _readers(value))
        end = len(ops) - 1 if number in kept else last_use - 1
        if end > start:
            spans.append(_Span(half, number, start, end))
    return sorted(spans, key=lambda span: span.bad)


def _readers(value: Any) -> list[Any]:
    """A value that is packed with others is in use until the pack is read."""
    direct = list(value.all_used_ops())
    return direct + [
        reader for op in direct if op.name() == "builtin.combine" for reader in _readers(op.result(0))
    ]


def _narrowed(program: WatchedProgram, snapshot: Snapshot, spans: list[_Span], copies: int) -> list[_Span]:
    """Run the call once, and return a shorter span for each value that changed within its own."""
    stops = [
        sorted({*np.linspace(span.good, span.bad, copies + 1).round().astype(int).tolist()}) for span in spans
    ]
    copy, taps = program.editable(), {}
    for half, built in copy.halves.items():
        block = built.global_block()
        ops = list(block.ops)
        points = {
            (index, stop): Point(copy.values[half][span.value], ops[stop] if stop >= 0 else None, block, half)
            for index, span in enumerate(spans)
            if span.half == half
            for stop in stops[index]
        }
        taps[half] = Taps(built, points, ir.current_place())
    variant = program.load(copy.halves, dict(taps), sequential=True)
    tapped, narrowed = program.rerun(variant, snapshot).tapped, []
    for index, span in enumerate(spans):
        for good, bad in zip(stops[index], stops[index][1:]):
            before, after = tapped.get((index, good)), tapped.get((index, bad))
            if before and after and not identical(before, after):
                narrowed.append(_Span(span.half, span.value, good, bad, _change(before, after)))
                break
    return narrowed
