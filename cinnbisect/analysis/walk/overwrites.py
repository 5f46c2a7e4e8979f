"""Blame the kernel that overwrites a value, and not the one that reads it next.

The agent has found the writer by experiment. The taps copied the value before it was overwritten, so in
the recording its later readers seem to compute wrong outputs from right inputs.
"""

from __future__ import annotations

from collections.abc import Sequence

from cinnbisect.agent.common.labels import describe_label
from cinnbisect.agent.common.watch import Overwrite
from cinnbisect.analysis.align.by_structure import Alignment, Unit
from cinnbisect.analysis.align.subgraphs import Cut
from cinnbisect.analysis.walk.judge import Ruling
from cinnbisect.analysis.walk.walk import Fault, Walk
from cinnbisect.model.graph import Graph
from cinnbisect.model.reasons import Code, Reason
from cinnbisect.model.result import Pair

EVIDENCE = "copies of that value from just before and just after this kernel differ"
EARLIER_EVIDENCE = "the earlier result changed during this call, and now shares this kernel's output buffer"
_READS_OVERWRITTEN = Reason(Code.INPUTS_DIFFER, "it reads or makes a value that another kernel overwrites")


def describe_overwrite(graph: Graph, overwrite: Overwrite, maker: str = "") -> str:
    """``maker`` names the op behind the value, where the graph's own node is a fused kernel."""
    labels = [label for label, value in {**graph.outputs, **graph.inputs}.items() if value == overwrite.value]
    label = next((label for label in labels if not label.startswith("saved:")), None)
    if label is not None:
        earlier = "earlier:" if overwrite.earlier else ""
        return f"it overwrites {describe_label(earlier + label)}"
    node = graph.producer(overwrite.value)
    name = (maker or (node.name if node else "")).removeprefix("pd_op.")
    return f"it overwrites {f'the result of {name}' if name else 'a value'}, which is still needed"


def account_for_overwrites(
    walk: Walk, overwrites: Sequence[Overwrite], to_blame: Sequence[Overwrite]
) -> None:
    """Withdraw the blame from the readers of all ``overwrites``, and blame the writers of ``to_blame``."""
    excused = {unit for entry in overwrites for unit in _victims(walk.alignment, entry)}
    for fault in [fault for fault in walk.faults if excused.intersection(fault.units)]:
        walk.withdraw(fault, _READS_OVERWRITTEN)
    for entry in to_blame:
        if any(_follows_from(walk.alignment.kernels, entry, first) for first in overwrites):
            continue
        writer = next((u for u in walk.alignment.units if entry.writer in u.kernels and not u.name), None)
        if writer is None or writer not in walk.outcomes:
            continue
        known = next(iter(walk.value_map.readings.get(entry.value, ())), -1)
        maker = walk.alignment.ops.producer(known)
        note = describe_overwrite(walk.alignment.kernels, entry, maker.name if maker else "")
        ruling, cut = Ruling("wrong", None, entry.change, confirmed=True), Cut(walk.outcomes[writer].ops)
        evidence = EARLIER_EVIDENCE if entry.earlier else EVIDENCE
        overwritten = None if entry.earlier else Pair(entry.value, known if known >= 0 else None)
        walk.blame(Fault([writer], ruling, cut, None, note, "overwrite", evidence, overwritten))


def _follows_from(graph: Graph, second: Overwrite, first: Overwrite) -> bool:
    """The first writer's result lies in the buffer that it took, and its last reader may reuse that."""
    is_its_result = second.value in graph.nodes[first.writer].outputs
    return (
        second.writer != first.writer and is_its_result and first.value in graph.nodes[second.writer].inputs
    )


def _victims(alignment: Alignment, overwrite: Overwrite) -> list[Unit]:
    """Return the groups that the overwrite can make look wrong.

    Paddle runs independent ops on several threads, so any reader may have come after it. So may the tap,
    which then shows the value's own kernel as wrong. Last comes the check that an argument leaves the
    call as it came.
    """
    graph = alignment.kernels
    states = {
        graph.outputs.get(f"state:{k}") for k, value in graph.inputs.items() if value == overwrite.value
    }
    touched = {overwrite.value, *states}
    return [unit for unit in alignment.units if touched.intersection((*unit.inputs, *unit.outputs))]
