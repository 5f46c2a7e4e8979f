"""Decide between two kernels when an op is missing where they join.

Say the ops are `c = exp(b)` and `b = a + 1`, and one kernel hands `b` to the next, which uses it as `c`.
Either the writer dropped the `exp` at its end, or the reader dropped it at its start.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from cinnbisect.analysis.align.by_structure import Unit
from cinnbisect.analysis.walk.reinterpret_inputs import Option
from cinnbisect.analysis.walk.value_map import Attempt
from cinnbisect.analysis.walk.walk import Fault, Walk


@dataclass
class _Dispute:
    """An op is missing between two kernels, and either could have been the one to compute it."""

    option: Option
    writers_fault: Fault
    readers: dict[Unit, Fault] = field(default_factory=dict)


class Disputes:
    def __init__(self, walk: Walk) -> None:
        self._walk, self._value_map, self._alignment = walk, walk.value_map, walk.alignment
        self._open: dict[int, _Dispute] = {}

    def arises(self, option: Option, reader: Attempt, writer: Attempt) -> bool:
        """The value is right for an earlier op, and the reader has all it needs to go on from there."""
        if option.value in self._value_map.unpaired or option.learned:
            return False
        meant = option.meaning.value
        if meant not in reader.inside and meant not in reader.own:
            return False
        if all(known in writer.own for known in self._value_map.readings[option.value]):
            return False  # no compiler builds a kernel that only copies its input
        if self._leaves_an_input_unused(writer):
            return False
        said = self._said(writer.unit, option.value).removeprefix("reduce_")
        return said not in self._names([meant]) or said in self._names(
            [*self._value_map.readings[option.value]]
        )

    def add(self, option: Option, writers_fault: Fault, readers_fault: Fault) -> None:
        dispute = self._open.setdefault(option.value, _Dispute(option, writers_fault))
        dispute.readers[readers_fault.units[-1]] = readers_fault

    def decide(self) -> None:
        for value, dispute in self._open.items():
            self._walk.blame(self._loser(value, dispute))

    def _loser(self, value: int, dispute: _Dispute) -> Fault:
        """A value's other readers settle a dispute. Without any, both kernels are named."""
        fault, (reader, readers_fault) = dispute.writers_fault, next(iter(dispute.readers.items()))
        writer, readings, is_right = (
            fault.units[-1],
            self._value_map.readings[value],
            value in self._walk.read_correctly,
        )
        if value in self._value_map.negated and dispute.option.meaning.value in readings:
            # A linear reader fits with either sign, so its output shows neither to be right.
            fault.units = [*dispute.readers, *self._negating(writer), *fault.units]
            fault.note = "a value changes sign on its way through these kernels"
        elif is_right or (
            len(dispute.readers) == 1 and self._said(writer, value) in self._names([*readings])
        ):
            readers_fault.note = "it skips an op at its start"
            return readers_fault
        elif len(dispute.readers) == 1:
            fault.note = "an op is missing between these two kernels" if fault.units == [writer] else ""
            fault.units = [reader, *fault.units]
        return fault

    def _negating(self, writer: Unit) -> set[Unit]:
        """Return the kernels from which a wrong sign may have come, passing for the compiler's own choice."""
        value_map, stack = self._value_map, [writer]
        found: set[Unit] = set()
        while stack:
            sources = {value_map.writers[value] for value in stack.pop().inputs if value in value_map.negated}
            stack += sources - found
            found |= sources
        return found

    def _leaves_an_input_unused(self, writer: Attempt) -> bool:
        readings = self._value_map.readings
        wanted = [known for value in writer.unit.outputs for known in readings.get(value, ())]
        feeds = self._value_map.cut(writer, wanted).feeds
        return any(
            value in readings and not feeds.keys() & readings[value].keys() for value in writer.unit.inputs
        )

    def _said(self, writer: Unit, value: int) -> str:
        """Return the op that yields a value by the compiler's own account, if it gives one."""
        node = self._alignment.kernels.nodes[writer.kernels[-1]]
        return dict(zip(node.outputs, node.yields)).get(value, "").rpartition(".")[2]

    def _names(self, values: list[int]) -> set[str]:
        return {op.name.rpartition(".")[2] for value in values if (op := self._alignment.ops.producer(value))}
