"""What a program does besides computing, which decides whether two runs of it can be compared."""

from __future__ import annotations

from collections import Counter

from ..common.op_kinds import why_unsafe
from ..pir.graph import Json

_KNOWN_DIALECTS = ("pd_op.", "builtin.", "cf.", "custom_op.", "block arguments")


def why_not_twice(graph: Json) -> str:
    """Say why a program must not run a second time, if it must not.

    A PyLayer needs no care here: ``to_static`` has turned it into ops, and its Python code runs no more.
    """
    for node in graph["nodes"]:
        name = node["name"]
        if node["kind"] == "collective":  # the other ranks would have to repeat it at the same moment
            return f"{name} talks to other processes"
        if name.startswith("pd_op.") and (why := why_unsafe(name)):
            return f"{name} {why}"
        if not name.startswith(_KNOWN_DIALECTS):
            return f"{name} runs other code"
    return ""


def _is_draw(node: Json) -> bool:
    return bool(node["kind"] == "random" and "empty" not in node["name"])


def draws_alike(ops: Json, kernels: Json) -> bool:
    """Say whether the compiler left the random ops alone. A kernel of its own may draw other numbers."""

    def draws(graph: Json) -> list[object]:
        nodes = filter(_is_draw, graph["nodes"])
        return [(node["name"], [graph["values"][v] for v in node.get("outputs", ())]) for node in nodes]

    return draws(ops) == draws(kernels)


def decomposes_a_draw(graph: Json, traced: list[str]) -> bool:
    """Say whether decomposition has replaced a random op, such as dropout, of those ``traced``."""
    drawn = Counter(node["name"] for node in graph["nodes"] if _is_draw(node))
    return bool(drawn - Counter(traced))


def draws_may_race(graph: Json) -> bool:
    """Say whether two random ops are independent, so that Paddle's threads may run them in either order."""
    after: dict[int, int] = {}  # for each value, the number of the last draw that it depends on
    count = 0
    for node in graph["nodes"]:
        latest = max((after.get(value, 0) for value in node.get("inputs", ())), default=0)
        if _is_draw(node):
            if latest != count:
                return True
            latest = count = count + 1
        after.update(dict.fromkeys(node.get("outputs", ()), latest))
    return False
