"""Drive the walk, and narrow each wrong output down to the kernel that made it."""

from __future__ import annotations

from collections import defaultdict

from cinnbisect.analysis.align.by_structure import LoneGradient, Unit
from cinnbisect.analysis.align.by_values import TIE_FACTOR, has_nan, is_blank
from cinnbisect.analysis.walk.disputes import Disputes
from cinnbisect.analysis.walk.judge import UNEXPLAINED
from cinnbisect.analysis.walk.masked_errors import hidden_faults
from cinnbisect.analysis.walk.reinterpret_inputs import INTACT, Option, explain, options_for, try_options
from cinnbisect.analysis.walk.value_map import Ledger, Trial
from cinnbisect.analysis.walk.walk import LOOSE, Fault, Walk
from cinnbisect.model.reasons import Code, Reason
from cinnbisect.model.result import Pair

DOUBTFUL = Reason(Code.READS_WRONG_VALUE, "it reads a wrong group's output, whose counterpart is unknown")
# A value may have matched by chance while some weights were still all one. Training moves it away
# slowly, and a fault that counts as garbage moves it by more than this, in cosine distance.
GARBAGE = 0.1


class Search(Walk):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._disputes = Disputes(self)
        self._carried: dict[int, list[Trial]] = defaultdict(list)  # the readers that vouch for a loose value

    def run(self) -> None:
        tensors, units = self.ledger.tensors, self.alignment.units
        self.judge.prefetch(
            (a[0], tensors[v]) for unit in units for v, a in unit.anchors.items() if v in tensors
        )
        lone: dict[Unit, list[LoneGradient]] = defaultdict(list)
        for gradient in self.alignment.lone_gradients:
            lone[gradient.feeder].append(gradient)
        for unit in units:
            trial = self.start(unit)
            if trial is not None:
                self._visit(trial)
            self._note_missing(unit)
            for gradient in lone.get(unit, ()):
                self.check_lone_gradient(gradient)
        self._disputes.decide()
        self._review_loose_values()

    def _note_missing(self, unit: Unit) -> None:
        """Outside a branch, what the base run computed and this program uses must be there."""
        graph, base = self.alignment.kernels, self.judge.base
        for value, anchors in unit.anchors.items() if unit.kernels and not unit.name else ():
            used = (value in graph.consumers or value in graph.output_values) and graph.values[
                value
            ].dtype != "opaque"
            if used and value not in self.ledger.tensors and anchors[0] in base and "/" not in unit.block:
                self.set_aside(
                    [unit],
                    "unchecked",
                    Reason(Code.UNEXPLAINED, f"{UNEXPLAINED}: the compiled run lacks its output"),
                )

    def _visit(self, trial: Trial) -> None:
        unit, guessed = trial.unit, False
        worst = self.worst_ruling(trial)
        if worst is not None and worst[0].confirmed:
            for member in self.ledger.chain(unit, {}):
                if not all(self._is_cleared(value) for value in self.ledger.recorded(member)):
                    self._clear(self.ledger.attempt(member))
            trial = self.ledger.attempt(unit)
            cleared = self._clear(trial)
            trial, guessed = cleared or trial, cleared is not None
            worst = self.worst_ruling(trial)
        self.commit(trial, guessed)
        if worst is None:
            self._carry(trial)
            for fault in hidden_faults(self, unit):
                self.blame(fault)
            return
        ruling, cut, pair = worst
        if ruling.status != "wrong":
            self.set_aside([*trial.chain, unit], ruling.status, ruling.reason)
        else:
            self._accuse(trial, Fault([unit], ruling, cut, pair))

    def _is_cleared(self, value: int) -> bool:
        return value in self.ledger.loose and self.ledger.is_unchanged(value)

    def _carry(self, trial: Trial) -> None:
        """A reader whose outputs are accounted for vouches for the loose values behind them."""
        if trial.chain and (trial.matches or any(value in trial.unit.anchors for value in trial.failed)):
            for value in {value for unit in (*trial.chain, trial.unit) for value in unit.inputs}:
                if value in self.ledger.loose:
                    self._carried[value].append(trial)

    def _suspects(self, trial: Trial, fault: Fault) -> list[Unit]:
        """Return the chain behind a wrong output, less the kernels whose outputs are known to be due."""
        computed = self._computed_for(trial, fault)
        found: dict[Unit, None] = {}
        stack = [trial.unit]
        while stack:
            for value in stack.pop().inputs:
                writer = self.ledger.loose.get(value)
                if writer is None or writer in found:
                    continue
                if not computed.intersection(self.blanks[value]) and not self.ledger.is_unchanged(value):
                    found[writer] = None
                    stack.append(writer)
        return [*sorted(found, key=self.alignment.position), trial.unit]

    def _computed_for(self, trial: Trial, fault: Fault) -> set[int]:
        """Return what is computed on the way to a wrong output.

        A sum with a zero term ties with its other term, so the replay may start behind it.
        """
        ops = self.alignment.ops
        tied = (ops.producer(value) for value in fault.cut.feeds)
        terms = {value for op in tied if op and trial.own.keys() & op.inputs for value in op.inputs}
        computed = {value for index in fault.cut.ops for value in ops.nodes[index].outputs}
        return computed | (terms & trial.inside.keys())

    def _accuse(self, trial: Trial, fault: Fault) -> None:
        suspects = self._suspects(trial, fault)
        if self.reads_spoiled(trial) or any(self.outcomes[unit].status == "wrong" for unit in suspects):
            self.set_aside(suspects, "inherits", DOUBTFUL)
            self.spoiled.update(
                value for unit in suspects for value in unit.outputs if value not in unit.anchors
            )
        else:
            fault.units = suspects
            self.blame(fault)

    def _clear(self, trial: Trial) -> Trial | None:
        """Try to account for a unit's failed outputs by a fault in its inputs."""
        unit = trial.unit
        if not trial.failed:
            if any(value in self.ledger.loose for value in unit.outputs):
                self.commit(trial)  # a guess further up has explained them since
            return None
        explanation = explain(self.ledger, unit, trial.failed) if unit.opaque else None
        if explanation is None:
            self._adopt_evident(trial)
            return None
        for option in explanation.options:
            self._adopt(option, trial, explanation.trial)
        self.commit(explanation.trial, guessed=True)
        return explanation.trial

    def _adopt_evident(self, trial: Trial) -> None:
        """A reader that is wrong too reproduces no guess. But garbage needs no reader to show it."""
        ledger = self.ledger
        for value in trial.unit.inputs:
            if value in ledger.loose and ledger.loose[value].opaque:
                for option in options_for(ledger, value)[:1]:
                    moved = ledger.untrained_since_learned(value) or 1 - option.likeness.cosine > GARBAGE
                    if (option.learned and moved) or has_nan(option.tensor):
                        self._adopt(option, trial, trial)

    def _adopt(self, option: Option, before: Trial, after: Trial) -> None:
        """A reader takes a value for something that its writer did not compute."""
        ledger, value, meant = self.ledger, option.value, option.meaning.value
        if value not in ledger.loose and value not in self.spoiled and self.reads_spoiled(before):
            # The spoiled input may be the misread one: either factor's sign flips a product.
            self.set_aside([before.unit], "inherits", DOUBTFUL)
            return
        writer = ledger.prepare(ledger.writers[value])
        ruling, cut = self.rule(writer, value, meant, option.tensor)
        fault = Fault([writer.unit], ruling, cut, Pair(value, meant))
        right_type = ruling.status == "wrong" and not (ruling.comparison and ruling.comparison.base_type)
        tainted = value in self.spoiled or self.reads_spoiled(writer)
        fresh = not tainted and self.outcomes[writer.unit].status != "wrong"
        if right_type and fresh and self._disputes.arises(option, before, writer):
            fault.units = self._suspects(writer, fault)
            wanted = [
                match.meaning.value for failed in before.failed for match in after.matches.get(failed, [])[:1]
            ]
            self._disputes.add(
                option, fault, Fault([before.unit], ruling, ledger.cut(before, wanted), fault.value)
            )
            return
        if ruling.status == "wrong":
            self._accuse(writer, fault)
        if ruling.status != "agrees":
            self.spoiled.add(value)
            if not option.evident:
                self.misread.add(value)
        ledger.readings.pop(value, None)
        ledger.settle(value, {meant: option.tensor})

    def _review_loose_values(self) -> None:
        for value, writer in list(self.ledger.loose.items()):
            outcome = self.outcomes[writer]
            if (
                outcome.status != "agrees"
                or value not in self.ledger.loose
                or self.ledger.is_unchanged(value)
            ):
                continue
            if self.blanks[value]:
                if value in self._carried and value not in self.spoiled:
                    self.ledger.note_cleared(value)
            elif value in self.spoiled:
                self.set_aside([writer], "inherits", DOUBTFUL)
            elif value not in self._carried:
                if self._was_read(value):
                    self.set_aside([writer], "unchecked", LOOSE)
            elif writer.opaque:
                self._review_faded(value)
                if outcome.status == "agrees" and value not in self.ledger.learned:
                    self.ledger.invented.add(value)
                    self.ledger.note_cleared(value)

    def _was_read(self, value: int) -> bool:
        """What is saved for a backward pass that never ran has no effect."""
        graph, tensors = self.alignment.kernels, self.ledger.tensors
        writer = self.ledger.loose[value]
        readers = (graph.nodes[index] for index in graph.consumers.get(value, ()))
        alone = all(output in self.ledger.loose for output in self.ledger.recorded(writer))
        return alone or any(output in tensors for node in readers for output in node.outputs)

    def _is_wrong_as(self, option: Option) -> bool:
        writer = self.ledger.prepare(self.ledger.writers[option.value])
        return self.rule(writer, option.value, option.meaning.value, option.tensor)[0].status == "wrong"

    def _review_faded(self, value: int) -> None:
        """An error can fade below the tolerance, or cancel as softmax's maximum does, before an anchor."""
        ledger, tensor = self.ledger, self.ledger.tensors[value]
        readers = [trial for trial in self._carried[value] if value in trial.unit.inputs]
        blank = is_blank(tensor)
        for option in options_for(ledger, value)[: 8 if blank else 2] if readers else ():
            if not (option.learned or blank or option.likeness.distance < 0.5):
                continue
            before, after = readers[0], try_options(ledger, readers[0].unit, [option])
            wanted = [matches[0].meaning.value for matches in after.matches.values()]
            if (
                set(after.failed) - set(before.failed)
                or option.meaning.value not in ledger.cut(after, wanted).feeds
            ):
                continue
            damaged = option.learned or blank or option.likeness.equal_share >= INTACT
            if damaged or TIE_FACTOR * _error(after) < _error(ledger.attempt(before.unit, {-1: {}})):
                self._adopt(option, before, after)
            elif self._is_wrong_as(option):
                reason = Reason(Code.NO_COUNTERPART, "its output is close to an op's, yet not equal")
                self.set_aside([ledger.writers[value]], "unchecked", reason)
            return


def _error(trial: Trial) -> float:
    return max((min(match.error for match in matches) for matches in trial.matches.values()), default=0.0)
