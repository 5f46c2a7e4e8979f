"""Walk one call's groups in topological order, and separate those that make an error from the rest.

Each group is tried on the compiled run's own inputs, so drift neither raises an alarm nor hides a
fault. An output that matches nothing is no evidence yet, since a compiler may invent values: its
kernel is checked together with the readers. Only when an anchored output is wrong does the search
turn back, to narrow that chain down.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from cinnbisect.analysis.align.by_structure import LoneGradient, Unit
from cinnbisect.analysis.align.by_values import TIE_FLOOR, has_nan, is_blank
from cinnbisect.analysis.align.subgraphs import CONTROL_FLOW, Cut
from cinnbisect.analysis.walk.judge import Ruling
from cinnbisect.analysis.walk.value_map import Ledger, Trial
from cinnbisect.model.reasons import Code, Reason
from cinnbisect.model.result import Pair, Status
from cinnbisect.model.tensor import Tensor

LOOSE = Reason(
    Code.NO_COUNTERPART, "its output has no counterpart in the base program, and no reader vouched for it"
)


@dataclass
class Outcome:
    status: Status = "agrees"
    reason: Reason | None = None
    differs: bool = False  # from the base run
    error: float | None = 0.0
    summarized: bool = False
    ops: list[int] = field(default_factory=list)


@dataclass
class Fault:
    units: list[Unit]  # the one whose output is wrong comes last
    ruling: Ruling
    cut: Cut
    value: Pair | None
    note: str = ""


def _is_telling(tensor: Tensor) -> bool:
    return not is_blank(tensor) and not has_nan(tensor)


class Walk:
    """The walk's state, and the steps that need no guessing. ``Search`` adds the rest."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.judge, self.alignment = ledger, ledger.judge, ledger.alignment
        self.outcomes: dict[Unit, Outcome] = {}
        self.faults: list[Fault] = []
        self.spoiled: set[int] = set()  # values whose reading is in doubt because of a wrong group
        self.misread: set[int] = set()  # of those, the ones that rest on a mere guess, up to the next anchor
        self.vouched: set[int] = set()  # values that a reader was shown to read as they are paired
        self.blanks: dict[int, list[int]] = {}  # what each all-zero loose value could be
        self._lone_units: dict[
            Unit, bool
        ] = {}  # on the way of a one-sided gradient, and whether that is a fault
        self._lone_ops: set[int] = set()

    def start(self, unit: Unit) -> Trial | None:
        """Return a unit's trial, or None if it needs none."""
        recorded = self.ledger.recorded(unit)
        if unit in self._lone_units:
            self._follow_lone_gradient(unit, recorded)
        elif not recorded:
            self._note_unrecorded(unit)
        elif unit.kind in ("arguments", "branch", "loop"):
            self._pass_through(unit, recorded)
        else:
            return self.ledger.attempt(unit)
        return None

    def commit(self, trial: Trial, guessed: bool = False) -> Outcome:
        """Record what a trial showed. Anchored outputs that failed are left for the caller to rule on."""
        ledger, unit = self.ledger, trial.unit
        outcome = self.outcomes.setdefault(unit, Outcome())
        wanted = [unit.anchors[value][0] for value in trial.failed if value in unit.anchors]
        wanted += [matches[0].meaning.value for matches in trial.matches.values()]
        cut = ledger.cut(trial, wanted)
        outcome.ops = cut.ops
        doubtful = guessed or self.reads_spoiled(trial)
        for value in ledger.recorded(unit):
            self._settle(trial, value, doubtful)
            self._note_difference(outcome, value)
        if any(value in self.misread for member in (*trial.chain, unit) for value in member.inputs):
            self.misread.update(value for value in unit.outputs if value not in unit.anchors)
        # Noise around zero differs between the runs without anything being inherited.
        outcome.differs = outcome.differs and (doubtful or self._reads_difference(cut))
        if not trial.failed:
            used = {v for v in unit.inputs if any(known in cut.feeds for known in ledger.readings.get(v, ()))}
            if not doubtful:
                self.vouched |= used
            elif all(_is_telling(ledger.tensors[value]) for value in (*used, *trial.matches)):
                self.spoiled -= used  # real numbers went in and came out right, so the reading holds
        self.spoiled |= self.misread
        return outcome

    def _settle(self, trial: Trial, value: int, doubtful: bool) -> None:
        ledger, unit = self.ledger, trial.unit
        matches, tensor = trial.matches.get(value, []), ledger.tensors[value]
        if value in unit.anchors:
            ledger.settle(
                value, dict.fromkeys([m.meaning.value for m in matches] or unit.anchors[value], tensor)
            )
            return
        ledger.writers[value] = unit
        if ledger.note_parameters(unit, value) and any(match.error > TIE_FLOOR for match in matches):
            matches = []  # a filter with a factor near one folded in is not that filter
        telling = bool(matches) and not is_blank(tensor)
        if doubtful and not telling:
            self.spoiled.add(value)
        if telling or (matches and (doubtful or not unit.opaque)):
            ledger.settle(value, {match.meaning.value: match.tensor for match in matches})
            found = {match.meaning for match in matches}
            if all(meaning.negated for meaning in found):
                ledger.negated.add(value)
            if not doubtful:
                ledger.learn(value, found)
        else:
            ledger.loose[value] = unit
            self.blanks[value] = [match.meaning.value for match in matches]

    def _note_difference(self, outcome: Outcome, value: int) -> None:
        for base_value, tensor in list(self.ledger.readings.get(value, {}).items())[:1]:
            seen = self.judge.against_base(base_value, tensor)
            if seen is not None:
                outcome.differs |= not seen.agrees
                outcome.summarized |= seen.summarized
                errors = outcome.error, seen.needed_rtol
                outcome.error = None if None in errors else max(filter(None, errors), default=0.0)

    def _reads_difference(self, cut: Cut) -> bool:
        compared = (self.judge.against_base(value, tensor) for value, tensor in cut.feeds.items())
        return not all(seen is None or seen.agrees for seen in compared)

    def reads_spoiled(self, trial: Trial) -> bool:
        return any(value in self.spoiled for unit in (*trial.chain, trial.unit) for value in unit.inputs)

    def rule(self, trial: Trial, value: int, base_value: int, tensor: Tensor) -> tuple[Ruling, Cut]:
        cut = self.ledger.cut(trial, [base_value])
        if cut.draws and trial.unit.survivor and trial.unit.kind == "compute":
            cut.draws = False  # this kernel cannot draw, so the op that did has been deleted
        ruling = self.judge.rule(cut, base_value, tensor)
        if ruling.status == "wrong" and self._lone_ops.intersection(cut.ops):
            return Ruling(
                "inherits", Reason(Code.INPUTS_DIFFER, "it lacks a gradient that only the base computes")
            ), cut
        return ruling, cut

    def worst_ruling(self, trial: Trial) -> tuple[Ruling, Cut, Pair] | None:
        """Rule on the anchored outputs that failed. Return None if rounding explains them all."""
        worst = None
        for value in (value for value in trial.failed if value in trial.unit.anchors):
            tensor = self.ledger.tensors[value]
            rulings = [
                (*self.rule(trial, value, b, tensor), Pair(value, b)) for b in trial.unit.anchors[value]
            ]
            if not any(ruling.status == "agrees" for ruling, _, _ in rulings):
                if rulings[0][0].status == "wrong":
                    return rulings[0]
                worst = worst or rulings[0]
        return worst

    def blame(self, fault: Fault) -> None:
        self.faults.append(fault)
        for unit in fault.units:
            outcome = self.outcomes.setdefault(unit, Outcome())
            outcome.status, outcome.reason = "wrong", None
            outcome.ops = sorted({*outcome.ops, *fault.cut.ops})
            self.spoiled.update(value for value in unit.outputs if value not in unit.anchors)

    def set_aside(self, units: list[Unit], status: Status, reason: Reason | None) -> None:
        for unit in units:
            outcome = self.outcomes.setdefault(unit, Outcome())
            if outcome.status == "agrees":
                outcome.status, outcome.reason = status, reason

    def _note_unrecorded(self, unit: Unit) -> None:
        """A unit without tensors did not run, or computed nothing that is used, or cannot be tapped."""
        graph = self.alignment.kernels
        used = (value for value in unit.outputs if value in graph.consumers or value in graph.output_values)
        made = [
            value for value in unit.inputs if (node := graph.producer(value)) and node.block == unit.block
        ]
        ran = unit.block == "forward" or any(value in self.ledger.tensors for value in made)
        if ran and unit.kind == "compute" and any(graph.values[value].dtype == "opaque" for value in used):
            self.outcomes[unit] = Outcome(
                "unchecked", Reason(Code.NOT_RECORDED, "its output is not a dense tensor"), ops=list(unit.ops)
            )

    def _pass_through(self, unit: Unit, recorded: list[int]) -> None:
        """Control flow computes nothing. The groups inside its blocks answer for the values."""
        ledger = self.ledger
        outcome = Outcome(ops=list(unit.ops))
        for value in recorded:
            ledger.settle(value, dict.fromkeys(unit.anchors.get(value, ()), ledger.tensors[value]))
            self._note_difference(outcome, value)
        if unit.kind == "arguments":
            return
        self.outcomes[unit] = outcome
        if unit.kind == "loop":
            outcome.status, outcome.reason = (
                "unchecked",
                Reason(Code.NOT_RECORDED, "only the loop's last iteration is recorded"),
            )
        if outcome.differs:
            self._suspect_region(unit, recorded)

    def _suspect_region(self, unit: Unit, recorded: list[int]) -> None:
        """A region's result differs although all that it read agrees, and nothing inside was blamed."""
        ledger, graph = self.ledger, self.alignment.kernels
        first = max((i for i in range(unit.kernels[0]) if graph.nodes[i].block == unit.block), default=-1)
        inner = graph.nodes[first + 1 : unit.kernels[0] + 1]
        made = {value for node in inner for value in node.outputs}
        if any(value in made for fault in self.faults for blamed in fault.units for value in blamed.outputs):
            return
        yielded = {ledger.tensors[value].digest for value in unit.inputs if value in ledger.tensors}
        outside = [value for node in inner for value in node.inputs if value not in made]
        feeds = {
            known: tensor for value in outside for known, tensor in ledger.readings.get(value, {}).items()
        }
        draws = any(node.kind in ("random", "collective") for node in inner)
        cut = Cut(list(unit.ops), feeds, CONTROL_FLOW, draws)
        for value in recorded:
            tensor = ledger.tensors[value]
            if value in unit.anchors and (unit.kind == "loop" or tensor.digest not in yielded):
                ruling = self.judge.rule(cut, unit.anchors[value][0], tensor)
                if ruling.status == "wrong":
                    note = (
                        "the error arises in an iteration that was not recorded"
                        if unit.kind == "loop"
                        else ""
                    )
                    self.blame(Fault([unit], ruling, cut, Pair(value, unit.anchors[value][0]), note))
                    return

    def check_lone_gradient(self, lone: LoneGradient) -> None:
        """A missing gradient equals a zero one, so only one that is not zero is a fault."""
        tensor = (self.ledger.tensors if lone.compiled else self.judge.base).get(lone.value)
        if tensor is None:
            return
        wrong = not is_blank(tensor)
        for unit in lone.units:
            self._lone_units[unit] = wrong or self._lone_units.get(unit, False)
        if wrong:
            self._lone_ops |= lone.ops
            what = lone.label.removeprefix("grad:").replace("param:", "").replace(":", " ")
            note = f"only the {'compiled' if lone.compiled else 'base'} run computes a gradient for {what}"
            if not any(fault.units == [lone.feeder] and fault.note for fault in self.faults):
                self.blame(Fault([lone.feeder], Ruling("wrong"), Cut(list(lone.feeder.ops)), None, note))

    def _follow_lone_gradient(self, unit: Unit, recorded: list[int]) -> None:
        if recorded and self._lone_units[unit]:
            self.outcomes[unit] = Outcome(
                "inherits",
                Reason(Code.INPUTS_DIFFER, "it carries a gradient that only one run computes"),
                True,
                None,
            )
            self.spoiled.update(recorded)
        elif recorded:
            self.outcomes[unit] = Outcome()
