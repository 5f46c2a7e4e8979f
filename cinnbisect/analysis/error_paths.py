"""Find which fault can reach a group.

Within a call an error follows the edges of the graph. It gets into another call by three ways: the script
passes it on as an input, a collective op brings it from another rank, or it changes the parameters.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cinnbisect.analysis.align.by_structure import Alignment, Unit
from cinnbisect.analysis.align.calls import CallPair
from cinnbisect.analysis.walk.walk import Walk

# When a group ran: process, step, backward or not, call, place in the program. Backward halves run after
# the forward ones, and in reverse.
Moment = tuple[int, int, bool, int, int]
NO_FAULT = -1


@dataclass(eq=False)
class CallPaths:
    """The ways by which an error can enter one call, and leave it."""

    alignment: Alignment
    process: int
    step: int
    turn: int  # counts the calls of one rank within one step
    differing_inputs: set[int]  # the values from the script that differ from the base run's
    has_backward: bool

    @classmethod
    def of(cls, pair: CallPair, turn: int, walk: Walk) -> CallPaths:
        alignment, call, differing = pair.programs.alignment, pair.call, set()
        if any(outcome.differs or outcome.status == "inherits" for outcome in walk.outcomes.values()):
            for label, value in alignment.kernels.inputs.items():
                if not label.startswith("param:") and value in call.tensors and value in alignment.inputs:
                    seen = walk.judge.against_base(alignment.inputs[value], call.tensors[value])
                    if seen is not None and not seen.agrees:
                        differing.add(value)
        has_backward = any(unit.phase == "backward" for unit in walk.outcomes)
        return cls(alignment, call.process, call.step, turn, differing, has_backward)

    def moment(self, unit: Unit) -> Moment:
        backward, position = unit.block.startswith("backward"), self.alignment.position(unit)
        return self.process, self.step, backward, -self.turn if backward else self.turn, position

    def changes_parameters_after(self, faults: Iterable[FaultSite]) -> tuple[float, ...]:
        """Return the process, step and turn after which the parameters show what this call computed."""
        ops = self.alignment.ops
        states = (value for label, value in ops.outputs.items() if label.startswith("state:param:"))
        if any(map(ops.producer, states)) or any(fault.overwrites for fault in faults):
            return self.process, self.step, self.turn
        return (self.process, self.step, math.inf) if self.has_backward else (math.inf,)


@dataclass
class FaultSite:
    """A fault in one call."""

    call: CallPaths
    units: list[Unit]
    overwrites: bool  # it may write to another value's memory, so its error need follow no edge

    @property
    def moment(self) -> Moment:
        return min(map(self.call.moment, self.units))


class ErrorPaths:
    """``sites`` are in execution order. A fault is named by its position among them."""

    def __init__(self, calls: Sequence[CallPaths], sites: Sequence[FaultSite]) -> None:
        self._moments = [site.moment for site in sites]
        own: dict[CallPaths, dict[int, FaultSite]] = {}
        for number, site in enumerate(sites):
            own.setdefault(site.call, {})[number] = site
        self._reached = {call: self._follow(call, own.get(call, {})) for call in (calls if sites else ())}
        changes = (
            (call.changes_parameters_after(own.get(call, {}).values()), max(reached.values()))
            for call, reached in self._reached.items()
            if reached
        )
        self._parameters_change, self._fault_in_parameters = min(changes, default=((math.inf,), NO_FAULT))

    def fault_that_reaches(self, call: CallPaths, unit: Unit) -> int:
        """Return the latest fault that has a path to the unit, or ``NO_FAULT``."""
        exposed = (call.process, call.step, call.turn) > self._parameters_change
        return self._reached.get(call, {}).get(unit, self._fault_in_parameters if exposed else NO_FAULT)

    def fault_upstream(self, call: CallPaths, unit: Unit) -> int:
        """Likewise, but not by way of the parameters, which a fault may or may not have changed much."""
        return self._reached.get(call, {}).get(unit, NO_FAULT)

    def latest_fault_before(self, call: CallPaths, unit: Unit) -> int:
        return bisect.bisect_left(self._moments, call.moment(unit)) - 1

    def _follow(self, call: CallPaths, own: dict[int, FaultSite]) -> dict[Unit, int]:
        units, graph = call.alignment.units, call.alignment.graph
        made = {unit: number for number, site in own.items() for unit in site.units}
        reached: dict[Unit, int] = {}
        overwriter = NO_FAULT
        for position, unit in enumerate(units):
            faults = [reached.get(units[parent], NO_FAULT) for parent in graph.predecessors(position)]
            if unit.kind == "collective" or not call.differing_inputs.isdisjoint(unit.inputs):
                faults.append(self.latest_fault_before(call, unit))
            if (fault := max(overwriter, made.get(unit, NO_FAULT), *faults)) != NO_FAULT:
                reached[unit] = fault
            if unit in made and own[made[unit]].overwrites:
                overwriter = made[unit]
        return reached
