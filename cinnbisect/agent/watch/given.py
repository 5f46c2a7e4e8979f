"""Give the reference what some ops gave the script's own call, since they cannot be run a second time.

A collective would need the other ranks to repeat it at the same moment, and Python code may do anything. A
random op would draw other numbers, the more so as the compiler may change the order of the draws. So in the
script's call such an op is tapped, and in every copy of the program its results are fed in. What the copy
would have handed to the op is compared like any other result.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import paddle

from ..common.labels import SENT
from ..common.op_kinds import why_unsafe
from ..pir import ir
from ..pir.graph import Json, Point
from ..pir.taps import Taps
from ..recording.captured import Captured
from .execution import GOT, CannotRun, Variant, fed_value

_KNOWN_DIALECTS = ("pd_op.", "builtin.", "cf.", "custom_op.", "block arguments")
_DROPOUT = "pd_op.dropout"  # only its mask is given, so that an error in its input goes on to the outputs


def _why_not_twice(node: Json) -> str:
    """A PyLayer needs no care: ``to_static`` has turned it into ops, and its Python code runs no more."""
    name = node["name"]
    if node["kind"] == "collective":
        return f"{name} talks to other processes"
    if name.startswith("pd_op.") and (why := why_unsafe(name)):
        return f"{name} {why}"
    return "" if name.startswith(_KNOWN_DIALECTS) else f"{name} runs other code"


def only_computes(graph: Json) -> bool:
    return not any(map(_why_not_twice, graph["nodes"]))


def _is_draw(node: Json) -> bool:
    return bool(node["kind"] == "random" and "empty" not in node["name"])


def _drawn(graph: Json) -> list[object]:
    nodes = filter(_is_draw, graph["nodes"])
    return [(node["name"], [graph["values"][v] for v in node.get("outputs", ())]) for node in nodes]


class Given:
    """Which ops of a program are given. Each is known by its position in the graph of ops."""

    def __init__(self, captured: Captured, gives_draws: bool = True) -> None:
        ops, self._nodes = captured.ops, captured.ops["nodes"]
        self._kernels = captured.kernels and [node.get("op") for node in captured.kernels["nodes"]]
        kept = set(range(len(self._nodes)) if self._kernels is None else self._kernels)

        def can_give(index: int) -> bool:
            node = self._nodes[index]
            dense = all(ops["values"][value][0] != ir.OPAQUE for value in node.get("outputs", ()))
            return index in kept and dense and "/" not in node["block"]  # a loop would need each iteration's

        foreign = [index for index, node in enumerate(self._nodes) if _why_not_twice(node)]
        draws = [index for index, node in enumerate(self._nodes) if _is_draw(node)]
        self.obstacle = next((_why_not_twice(self._nodes[i]) for i in foreign if not can_give(i)), "")
        # Otherwise the copies draw for themselves, from the generator's state before the script's call.
        self.has_draws = gives_draws and all(map(can_give, draws))
        self.redraws = bool(draws) and not self.has_draws
        self.redraws_alike = not self.redraws or _drawn(ops) == _drawn(captured.kernels or ops)
        self.decomposed_a_draw = bool(
            Counter(self._nodes[i]["name"] for i in draws) - Counter(captured.traced)
        )
        self.ops = set() if self.obstacle else {*foreign, *(draws if self.has_draws else ())}

    def points(self, program: Any, half: str) -> dict[str, Point]:
        """Return where to tap the script's own call, for what each op gets and what it gives."""
        points = {}
        for index, op in self._find(program, half, compiled=True):
            points.update(_operands(index, op, half))
            written = ir.written_operands(op)
            for label, value in _results(index, op):
                # The executor orders a tap only against the users of the very value that it copies.
                if value.use_empty() and value.index() in written:
                    value = op.operand_source(written[value.index()])
                points[label] = Point(value, op, op.get_parent_block(), half)
        return points

    def feed_into(self, variant: Variant, compiled: bool) -> None:
        """Edit a copy that has not run yet."""
        for half, program in variant.halves.items():
            for index, op in list(self._find(program, half, compiled)):
                variant.result_taps.append(
                    (half, Taps(program, _operands(index, op, half), ir.current_place()))
                )
                with ir.editing(program):
                    _replace(index, op)

    def _find(self, program: Any, half: str, compiled: bool) -> Iterator[tuple[int, Any]]:
        """A copy's ops have new ids, but those of one name are still in the same order."""
        order = self._kernels if compiled and self._kernels else range(len(self._nodes))
        nodes = ((index, self._nodes[index]) for index in order if index is not None)
        names = {self._nodes[index]["name"] for index in self.ops}
        wanted, found = defaultdict(list), defaultdict(list)
        for index, node in nodes if names else ():
            if node["name"] in names and node["block"] == half:
                wanted[node["name"]].append(index)
        for op in program.global_block().ops if wanted else ():
            found[op.name()].append(op)
        for name, indices in wanted.items():
            if len(indices) != len(found[name]):
                raise CannotRun(f"its copy has another number of {name} ops")
            yield from ((index, op) for index, op in zip(indices, found[name]) if index in self.ops)


def _results(index: int, op: Any) -> list[tuple[str, Any]]:
    """Return the results that matter. Paddle does not even allocate some of the others."""
    written = ir.written_operands(op)
    used = [n for n, value in enumerate(op.results()) if ir.exists(value) and ir.is_dense(value)]
    if op.name() == _DROPOUT:
        used = [1]
    elif op.name().startswith("pd_op.") and len(used) > 1:
        used = [n for n in used if n in written or not op.result(n).use_empty()]
    return [(f"{GOT}{index}.{number}", op.result(number)) for number in used]


def _operands(index: int, op: Any, half: str) -> dict[str, Point]:
    if op.name() == _DROPOUT:
        return {}
    block, values = op.get_parent_block(), [value for value in op.operands_source() if ir.exists(value)]
    for pack in [value for value in values if value.is_combine()]:
        values += pack.get_defining_op().operands_source()
    ops = list(block.ops)
    position = next(number for number, other in enumerate(ops) if other.id() == op.id())
    before = ops[position - 1] if position else None
    name = op.name().partition(".")[2]
    dense = ((number, value) for number, value in enumerate(values) if ir.is_dense(value))
    return {f"{SENT}{name}#{index}.{number}": Point(value, before, block, half) for number, value in dense}


def _replace(index: int, op: Any) -> None:
    ir.pir.set_insertion_point(op)
    written = ir.written_operands(op)
    for label, value in _results(index, op):
        new = fed_value(label, value.shape, value.dtype)
        if op.name() == _DROPOUT:
            operands = op.operands_source()
            op.result(0).replace_all_uses_with(ir.dropout_with_mask(op, operands[0], new, operands[-1]))
        elif value.index() in written:  # later ops may read the operand, and expect to find the result in it
            new = paddle._C_ops.assign_out_(new, op.operand_source(written[value.index()]))
        value.replace_all_uses_with(new)
    op.get_parent_block().remove_op(op)
