"""Walk one call's groups in topological order, and separate those that make an error from the rest.

Each group's ops are replayed on the compiled run's own inputs. So the drift between two training runs
neither raises an alarm nor hides a fault.

Structure pairs some compiled values with base values; those are *anchored*. The others are paired by
their numbers. A value whose numbers match no base value is *unpaired*. That is no evidence of a fault
yet, since a compiler may invent values, so its kernel is checked together with the kernels that read it.
Only when an anchored output turns out wrong does the search turn back, to find which kernel of that
chain made the error. ``docs/architecture.md`` works through an example.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from cinnbisect.analysis.align.by_structure import LoneGradient, Unit
from cinnbisect.analysis.align.by_values import TIE_FLOOR, has_nan, is_blank
from cinnbisect.analysis.align.subgraphs import CONTROL_FLOW, Cut
from cinnbisect.analysis.walk.judge import Ruling
from cinnbisect.analysis.walk.value_map import Attempt, ValueMap
from cinnbisect.model.reasons import Code, Reason
from cinnbisect.model.result import FindingKind, Pair, Status
from cinnbisect.model.tensor import Tensor

UNPAIRED = Reason(
    Code.NO_COUNTERPART,
    "the uncompiled program has no value like its output, and no later group shows it to be right",
)

# Many iterations can amplify one rounding error without limit. Only the watch can tell that from a fault.
LOOP_DIFFERS = Reason(Code.UNEXPLAINED, "the loop's result differs, and only its last iteration is recorded")


@dataclass
class GroupState:
    status: Status = "agrees"
    reason: Reason | None = None
    differs: bool = False  # from the base run
    error: float | None = 0.0
    summarized: bool = False
    replayed: bool = False  # see `Check`
    ops: list[int] = field(default_factory=list)


@dataclass(eq=False)
class Fault:
    units: list[Unit]  # the one whose output is wrong comes last
    ruling: Ruling
    cut: Cut
    value: Pair | None
    note: str = ""
    kind: FindingKind = "value"
    evidence: str = ""  # why it is blamed, where the ruling's proof does not say
    overwritten: Pair | None = None


def _is_informative(tensor: Tensor) -> bool:
    """Zeros and NaNs equal too many unrelated values for a match with them to prove anything."""
    return not is_blank(tensor) and not has_nan(tensor)


class Walk:
    """The walk's state, and the steps that need no guessing. ``BlamingWalk`` adds the rest."""

    def __init__(self, value_map: ValueMap, watched: bool = False) -> None:
        """``watched`` says that the call's results agree with the uncompiled program's."""
        self.watched = watched
        self.value_map, self.judge, self.alignment = value_map, value_map.judge, value_map.alignment
        self.outcomes: dict[Unit, GroupState] = {}
        self.faults: list[Fault] = []
        # Outputs of a wrong group, and values computed from them, whose base counterpart is not known.
        # A group that reads one cannot be blamed, since we do not know what it should have computed.
        self.in_doubt: set[int] = set()
        # Of those, the ones whose counterpart was only guessed. They stay in doubt up to the next anchor.
        self.guessed_at: set[int] = set()
        # Values whose pairing is confirmed, because a reader's replay on them gave that reader's output.
        self.read_correctly: set[int] = set()
        self.blanks: dict[int, list[int]] = {}  # the base values that each all-zero unpaired value could be
        # The groups that carry a gradient which only one run computes, and whether that gradient is a fault.
        self._lone_units: dict[Unit, bool] = {}
        self._lone_ops: set[int] = set()

    def start(self, unit: Unit) -> Attempt | None:
        """Hold a unit's outputs against its ops'. Return None for a unit that computes nothing to check."""
        recorded = self.value_map.recorded(unit)
        if unit in self._lone_units:
            self._follow_lone_gradient(unit, recorded)
        elif not recorded:
            self._note_unrecorded(unit)
        elif unit.kind in ("arguments", "branch", "loop"):
            self._pass_through(unit, recorded)
        else:
            return self.value_map.attempt(unit)
        return None

    def commit(self, attempt: Attempt, guessed: bool = False) -> GroupState:
        """Record what an attempt showed. Anchored outputs that failed are left for the caller to rule on."""
        value_map, unit = self.value_map, attempt.unit
        outcome = self.outcomes.setdefault(unit, GroupState())
        wanted = [unit.anchors[value][0] for value in attempt.failed if value in unit.anchors]
        wanted += [matches[0].meaning.value for matches in attempt.matches.values()]
        cut = value_map.cut(attempt, wanted)
        outcome.ops = cut.ops
        doubtful = guessed or self.reads_doubtful(attempt)
        for value in value_map.recorded(unit):
            self._settle(attempt, value, doubtful)
            if value not in self.alignment.kernels.scratch:
                self._note_difference(outcome, value)
        if any(value in self.guessed_at for member in (*attempt.chain, unit) for value in member.inputs):
            self.guessed_at.update(value for value in unit.outputs if value not in unit.anchors)
        if not self.judge.base and (found := list(filter(None, attempt.matches.values()))):
            outcome.error, outcome.replayed = max(min(m.error for m in matches) for matches in found), True
        # A value that is only rounding noise around zero differs between any two runs. So a difference
        # counts as inherited only if one of the group's inputs differs too.
        outcome.differs = outcome.differs and (doubtful or self._reads_difference(cut))
        if not any(value in value_map.readings for value in unit.outputs):
            # Nothing in the base run compares with its outputs, so they differ if its inputs do.
            writers = (self.outcomes.get(self.alignment.writer(value) or unit) for value in unit.inputs)
            outcome.differs = any(state and (state.differs or state.status == "wrong") for state in writers)
        if not attempt.failed:
            used = {
                v for v in unit.inputs if any(known in cut.feeds for known in value_map.readings.get(v, ()))
            }
            if not doubtful:
                self.read_correctly |= used
            elif all(_is_informative(value_map.tensors[value]) for value in (*used, *attempt.matches)):
                self.in_doubt -= used  # the group's outputs came out right, so these are paired rightly
        self.in_doubt |= self.guessed_at
        return outcome

    def _settle(self, attempt: Attempt, value: int, doubtful: bool) -> None:
        value_map, unit = self.value_map, attempt.unit
        matches, tensor = attempt.matches.get(value, []), value_map.tensors[value]
        if value in unit.anchors:
            value_map.settle(
                value, dict.fromkeys([m.meaning.value for m in matches] or unit.anchors[value], tensor)
            )
            return
        value_map.writers[value] = unit
        if value_map.note_parameters(unit, value) and any(match.error > TIE_FLOOR for match in matches):
            # A rewrite may fold a factor near one into a weight. The product then passes the tolerance
            # for the weight itself, but is another value.
            matches = []
        informative = bool(matches) and not is_blank(tensor)
        if doubtful and not informative:
            self.in_doubt.add(value)
        if informative or (matches and (doubtful or not unit.opaque)):
            value_map.settle(value, {match.meaning.value: match.tensor for match in matches})
            found = {match.meaning for match in matches}
            if all(meaning.negated for meaning in found):
                value_map.negated.add(value)
            if not doubtful:
                value_map.learn(value, found)
        else:
            value_map.unpaired[value] = unit
            self.blanks[value] = [match.meaning.value for match in matches]

    def _note_difference(self, outcome: GroupState, value: int) -> None:
        for base_value, tensor in list(self.value_map.readings.get(value, {}).items())[:1]:
            seen = self.judge.against_base(base_value, tensor)
            if seen is not None:
                outcome.differs |= not seen.agrees
                outcome.summarized |= seen.summarized
                errors = outcome.error, seen.needed_rtol
                outcome.error = None if None in errors else max(filter(None, errors), default=0.0)

    def _reads_difference(self, cut: Cut) -> bool:
        compared = (self.judge.against_base(value, tensor) for value, tensor in cut.feeds.items())
        return not all(seen is None or seen.agrees for seen in compared)

    def reads_doubtful(self, attempt: Attempt) -> bool:
        return any(value in self.in_doubt for unit in (*attempt.chain, attempt.unit) for value in unit.inputs)

    def rule(self, attempt: Attempt, value: int, base_value: int, tensor: Tensor) -> tuple[Ruling, Cut]:
        cut = self.value_map.cut(attempt, [base_value])
        if cut.draws and attempt.unit.survivor and attempt.unit.kind == "compute":
            cut.draws = False  # this kernel cannot draw, so the op that did has been deleted
        ruling = self.judge.rule(cut, base_value, tensor)
        if self.watched and not ruling.confirmed and cut.obstacle and cut.obstacle.code is Code.OVER_BUDGET:
            # Summaries of two runs that drift apart say less than the call's own results do.
            return ruling if ruling.status == "agrees" else Ruling("unchecked", cut.obstacle), cut
        if ruling.status == "wrong" and self._lone_ops.intersection(cut.ops):
            return Ruling(
                "inherits", Reason(Code.INPUTS_DIFFER, "it lacks a gradient that only the base computes")
            ), cut
        return ruling, cut

    def worst_ruling(self, attempt: Attempt) -> tuple[Ruling, Cut, Pair] | None:
        """Rule on the anchored outputs that failed. Return None if rounding explains them all."""
        worst = None
        for value in (value for value in attempt.failed if value in attempt.unit.anchors):
            tensor = self.value_map.tensors[value]
            rulings = [
                (*self.rule(attempt, value, b, tensor), Pair(value, b)) for b in attempt.unit.anchors[value]
            ]
            if not any(ruling.status == "agrees" for ruling, _, _ in rulings):
                if rulings[0][0].status == "wrong":
                    return rulings[0]
                worst = worst or rulings[0]
        return worst

    def blame(self, fault: Fault) -> None:
        self.faults.append(fault)
        for unit in fault.units:
            outcome = self.outcomes.setdefault(unit, GroupState())
            outcome.status, outcome.reason = "wrong", None
            outcome.ops = sorted({*outcome.ops, *fault.cut.ops})
            self.in_doubt.update(value for value in unit.outputs if value not in unit.anchors)

    def withdraw(self, fault: Fault, reason: Reason) -> None:
        """Take a blame back, because an experiment has shown that the error comes from elsewhere."""
        self.faults.remove(fault)
        for unit in fault.units:
            self.outcomes[unit].status, self.outcomes[unit].reason = "inherits", reason

    def set_aside(self, units: list[Unit], status: Status, reason: Reason | None) -> None:
        for unit in units:
            outcome = self.outcomes.setdefault(unit, GroupState())
            if outcome.status == "agrees":
                outcome.status, outcome.reason = status, reason

    def _note_unrecorded(self, unit: Unit) -> None:
        """A unit without tensors did not run, or computed nothing that is used, or cannot be tapped."""
        graph = self.alignment.kernels
        used = (value for value in unit.outputs if value in graph.consumers or value in graph.output_values)
        made = [
            value for value in unit.inputs if (node := graph.producer(value)) and node.block == unit.block
        ]
        ran = unit.block == "forward" or any(value in self.value_map.tensors for value in made)
        if ran and unit.kind == "compute" and any(graph.values[value].dtype == "opaque" for value in used):
            self.outcomes[unit] = GroupState(
                "unchecked", Reason(Code.NOT_RECORDED, "its output is not a dense tensor"), ops=list(unit.ops)
            )

    def _pass_through(self, unit: Unit, recorded: list[int]) -> None:
        """Control flow computes nothing. The groups inside its blocks answer for the values."""
        value_map = self.value_map
        outcome = GroupState(ops=list(unit.ops))
        for value in recorded:
            value_map.settle(value, dict.fromkeys(unit.anchors.get(value, ()), value_map.tensors[value]))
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
        value_map, graph = self.value_map, self.alignment.kernels
        first = max((i for i in range(unit.kernels[0]) if graph.nodes[i].block == unit.block), default=-1)
        inner = graph.nodes[first + 1 : unit.kernels[0] + 1]
        made = {value for node in inner for value in node.outputs}
        if any(value in made for fault in self.faults for blamed in fault.units for value in blamed.outputs):
            return
        yielded = {value_map.tensors[value].digest for value in unit.inputs if value in value_map.tensors}
        outside = [value for node in inner for value in node.inputs if value not in made]
        feeds = {
            known: tensor for value in outside for known, tensor in value_map.readings.get(value, {}).items()
        }
        draws = any(node.kind in ("random", "collective") for node in inner)
        cut = Cut(list(unit.ops), feeds, CONTROL_FLOW, draws)
        for value in recorded:
            tensor = value_map.tensors[value]
            if value in unit.anchors and (unit.kind == "loop" or tensor.digest not in yielded):
                ruling = self.judge.rule(cut, unit.anchors[value][0], tensor)
                if ruling.status != "wrong":
                    continue
                if unit.kind == "branch":
                    self.blame(Fault([unit], ruling, cut, Pair(value, unit.anchors[value][0])))
                elif not self.watched:
                    self.outcomes[unit].reason = LOOP_DIFFERS
                return

    def check_lone_gradient(self, lone: LoneGradient) -> None:
        """A missing gradient equals a zero one, so only one that is not zero is a fault."""
        tensor = (self.value_map.tensors if lone.compiled else self.judge.base).get(lone.value)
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
            self.outcomes[unit] = GroupState(
                "inherits",
                Reason(Code.INPUTS_DIFFER, "it carries a gradient that only one run computes"),
                True,
                None,
            )
            self.in_doubt.update(recorded)
        elif recorded:
            self.outcomes[unit] = GroupState()
