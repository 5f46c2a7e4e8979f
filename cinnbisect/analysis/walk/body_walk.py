"""The walk for a compiler that says what each kernel computes, as CINN does.

Each kernel is first judged against its own body, which names a wrong one exactly. What the ordinary walk
still finds after that lies between the kernels: the compiler has rewritten the ops wrongly.
"""

from __future__ import annotations

from cinnbisect.analysis.align.by_structure import Unit
from cinnbisect.analysis.align.by_values import is_blank
from cinnbisect.analysis.walk.blame import DOUBTFUL, BlamingWalk
from cinnbisect.analysis.walk.bodies import BodyCheck, body_of
from cinnbisect.analysis.walk.value_map import Attempt, ValueMap
from cinnbisect.analysis.walk.walk import Fault
from cinnbisect.model.reasons import Code, Reason
from cinnbisect.model.result import Pair
from cinnbisect.model.run import Program

_REWRITE = "each kernel computes its own body rightly, so the compiler has rewritten these ops wrongly"
_UNDEFINED = Reason(
    Code.INPUTS_DIFFER, "it compares or converts NaN or Inf, which devices do in different ways"
)


class BodyWalk(BlamingWalk):
    def __init__(self, value_map: ValueMap, watched: bool, program: Program) -> None:
        super().__init__(value_map, watched)
        self.program = program

    def run(self) -> None:
        super().run()
        for unit in self.cleared_by_body:
            if self.outcomes[unit].status == "inherits" and self.outcomes[unit].reason is DOUBTFUL:
                # The kernel itself was judged. But without a finding, the doubt must still block a match.
                self.outcomes[unit].reason = None if self.faults else DOUBTFUL
        for fault in self.faults:
            if fault.kind == "value" and fault.ruling.confirmed and self._is_rewrite(fault):
                fault.kind, fault.note = "rewrite", _REWRITE

    def blame(self, fault: Fault) -> None:
        """A rewrite counts only where the kernels and the ops are known to have had the same inputs.

        Behind a wrong kernel they may not have: the ops can compute afresh, from right inputs, a value
        that the kernel was handed in its wrong form.
        """
        if self._is_rewrite(fault) and self._follows_a_fault(fault):
            self._excuse(fault.units[-1], DOUBTFUL)
        else:
            super().blame(fault)

    def _follows_a_fault(self, fault: Fault) -> bool:
        spoiled = {value for earlier in self.faults for value in earlier.units[-1].outputs}
        for unit in self.alignment.units:
            if spoiled.intersection(unit.inputs):
                spoiled.update(unit.outputs)
        return any(spoiled.intersection(unit.inputs) for unit in fault.units)

    def _excuse(self, unit: Unit, reason: Reason) -> None:
        self.set_aside([unit], "inherits", reason)
        self.in_doubt.update(value for value in unit.outputs if value not in unit.anchors)

    def _is_rewrite(self, fault: Fault) -> bool:
        nodes = self.alignment.kernels.nodes
        generated = (unit for unit in fault.units if any(nodes[index].yields for index in unit.kernels))
        changed = not all(unit.survivor or unit.name for unit in fault.units)
        return changed and all(unit in self.cleared_by_body for unit in generated)

    def visit(self, attempt: Attempt) -> None:
        unit, value_map = attempt.unit, self.value_map
        body = body_of(self.program, unit, value_map)
        # An output needs no more checking if it agrees with the base value that it is known to stand for.
        known = {value for value in attempt.matches if value in unit.anchors or value in value_map.learned}
        rest = [value for value in value_map.recorded(unit) if value not in known]
        check = None if body is None else body.check(rest) if rest else BodyCheck()
        if check is not None and check.undefined and not check.rulings:
            self.commit(attempt)
            self._excuse(unit, _UNDEFINED)
            return
        if check is not None and not check.rulings:
            self.cleared_by_body.add(unit)
        if check is None or not check.rulings or not self._blame_kernel(attempt, check):
            super().visit(attempt)

    def _blame_kernel(self, attempt: Attempt, check: BodyCheck) -> bool:
        """Return False if the base program speaks for the kernel, and against this tool's run of its body."""
        unit, value_map = attempt.unit, self.value_map
        matched = {v for v in check.rulings if v in attempt.matches and not is_blank(value_map.tensors[v])}
        with value_map.corrected(check.corrected):
            corrected = value_map.attempt(unit)
            wrong = [v for v in check.rulings if v in corrected.matches or v not in matched]
            if wrong:
                self.commit(corrected)
                self._clear_inputs(corrected)
        if not wrong:
            return False
        for value in wrong:
            self._note_difference(self.outcomes[unit], value)
        meant = next(iter(value_map.readings.get(wrong[0], ())), None)
        cut = value_map.cut(corrected, [] if meant is None else [meant])
        self.blame(Fault([unit], check.rulings[wrong[0]], cut, Pair(wrong[0], meant)))
        self._lift_doubt(unit, wrong)
        return True

    def _lift_doubt(self, unit: Unit, wrong: list[int]) -> None:
        """The body has shown what each output stands for. Only a wrong and unpaired one stays in doubt."""
        if not any(value in self.in_doubt for value in unit.inputs):
            self.in_doubt -= {v for v in unit.outputs if v in self.value_map.readings or v not in wrong}
