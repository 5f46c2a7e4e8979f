"""Drive the walk, and narrow each wrong output down to the kernel that made it."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property

from cinnbisect.analysis.align.by_sources import Layers
from cinnbisect.analysis.align.by_structure import LoneGradient, Unit
from cinnbisect.analysis.align.by_values import TIE_FACTOR, has_nan, is_blank
from cinnbisect.analysis.walk.disputes import Disputes
from cinnbisect.analysis.walk.judge import UNEXPLAINED
from cinnbisect.analysis.walk.random_draws import wrong_draws
from cinnbisect.analysis.walk.reinterpret_inputs import INTACT, Option, explain, options_for, try_options
from cinnbisect.analysis.walk.repeats import MANY
from cinnbisect.analysis.walk.value_map import Attempt, ValueMap
from cinnbisect.analysis.walk.walk import UNPAIRED, Fault, Walk
from cinnbisect.model.reasons import Code, Reason
from cinnbisect.model.result import Pair

DOUBTFUL = Reason(Code.READS_WRONG_VALUE, "it reads a wrong group's output, whose right value is unknown")
# A value may have matched by chance at step 0, while some weights were still all ones. Training moves it
# away from that match slowly. If it moves by more than this, in cosine distance, it has been corrupted.
GARBAGE = 0.1
# How many base values are tried as the meaning of an unpaired value. Zeros resemble none of them, so their
# ranking is poor and more are tried. A value further than SIMILAR from a base value is no damaged copy of it.
TRIED_MEANINGS, TRIED_MEANINGS_OF_ZEROS, SIMILAR = 2, 8, 0.5


class BlamingWalk(Walk):
    def __init__(self, value_map: ValueMap, watched: bool = False) -> None:
        super().__init__(value_map, watched)
        self._disputes = Disputes(self)
        self._lost_layers = 0  # see `_anchor_lost_layers`
        self.cleared_by_body: set[Unit] = set()  # see `BodyWalk`
        # For each unpaired value, the later groups that were replayed through it and came out right.
        self._cleared_by: dict[int, list[Attempt]] = defaultdict(list)

    def run(self) -> None:
        tensors, units = self.value_map.tensors, self.alignment.units
        self.judge.prefetch(
            (a[0], tensors[v]) for unit in units for v, a in unit.anchors.items() if v in tensors
        )
        lone: dict[Unit, list[LoneGradient]] = defaultdict(list)
        for gradient in self.alignment.lone_gradients:
            lone[gradient.feeder].append(gradient)
        for unit in units:
            attempt = self.start(unit)
            if attempt is not None:
                self.visit(self._anchor_lost_layers(attempt) if self.value_map.has_symptom else attempt)
            self._note_missing(unit)
            for gradient in lone.get(unit, ()):
                self.check_lone_gradient(gradient)
        self._disputes.decide()
        self._review_unpaired_values()

    @cached_property
    def _layers(self) -> Layers:
        return Layers(self.alignment)

    def _anchor_lost_layers(self, attempt: Attempt) -> Attempt:
        """Keep track of a network in which every layer is wrong, so that no reader can confirm a guess.

        A value that a compiler invents leads back to a real one at the next layer. If the next layer's output
        matches nothing either, then the first is held against the base value with the same sources.
        """
        value_map, unit = self.value_map, attempt.unit
        lost = [
            value
            for value in (unit.inputs if attempt.failed and unit.opaque else ())
            if value in value_map.unpaired and value_map.unpaired[value].opaque
            if any(self._layers.has_more_weights(output, value) for output in attempt.failed)
            if not is_blank(value_map.tensors[value]) and not self.alignment.changes_layout
        ]
        if not lost or not all(map(self._layers.counterparts, attempt.failed)):
            return attempt
        if not any(map(self._layers.counterparts, lost)):
            return attempt
        if self._lost_layers < MANY and explain(value_map, unit, attempt.failed):
            return attempt
        self._lost_layers += 1
        for value in lost:
            alike, writer = self._layers.counterparts(value), value_map.unpaired[value]
            options = (option.meaning for option in options_for(value_map, value))
            if meaning := next((m for m in options if m.value in alike and not m.negated), None):
                writer.anchors[value] = (meaning.value,)
                del value_map.writers[value]
                self.visit(value_map.attempt(writer))
        return value_map.attempt(unit)

    def _note_missing(self, unit: Unit) -> None:
        """Outside a branch, what the base run computed and this program uses must be there."""
        graph, base = self.alignment.kernels, self.judge.base
        for value, anchors in unit.anchors.items() if unit.kernels and not unit.name else ():
            used = (value in graph.consumers or value in graph.output_values) and graph.values[
                value
            ].dtype != "opaque"
            if used and value not in self.value_map.tensors and anchors[0] in base and "/" not in unit.block:
                self.set_aside(
                    [unit],
                    "unchecked",
                    Reason(Code.UNEXPLAINED, f"{UNEXPLAINED}: the compiled run lacks its output"),
                )

    def visit(self, attempt: Attempt) -> None:
        unit, guessed = attempt.unit, False
        worst = self.worst_ruling(attempt)
        if worst is not None and worst[0].confirmed:
            for member in self.value_map.chain(unit, {}):
                if not all(self._is_cleared(value) for value in self.value_map.recorded(member)):
                    self._clear(self.value_map.attempt(member))
            attempt = self.value_map.attempt(unit)
            cleared = self._clear(attempt)
            attempt, guessed = cleared or attempt, cleared is not None
            worst = self.worst_ruling(attempt)
        self.commit(attempt, guessed)
        if worst is None:
            self._clear_inputs(attempt)
            return
        ruling, cut, pair = worst
        if cut.draws and ruling.status == "unchecked" and (fault := wrong_draws(self, unit, cut, pair)):
            self._accuse(attempt, fault)
        elif ruling.status != "wrong":
            self.set_aside([*attempt.chain, unit], ruling.status, ruling.reason)
        else:
            self._accuse(attempt, Fault([unit], ruling, cut, pair))

    def _is_cleared(self, value: int) -> bool:
        return value in self.value_map.unpaired and self.value_map.is_unchanged(value)

    def _clear_inputs(self, attempt: Attempt) -> None:
        """If a group's outputs are right, then so are the unpaired values from which it computed them."""
        if attempt.chain and (
            attempt.matches or any(value in attempt.unit.anchors for value in attempt.failed)
        ):
            for value in {value for unit in (*attempt.chain, attempt.unit) for value in unit.inputs}:
                if value in self.value_map.unpaired:
                    self._cleared_by[value].append(attempt)

    def _suspects(self, attempt: Attempt, fault: Fault) -> list[Unit]:
        """Return the chain behind a wrong output, without the kernels that are known to be right."""
        computed = self._computed_for(attempt, fault)
        found: dict[Unit, None] = {}
        stack = [attempt.unit]
        while stack:
            for value in stack.pop().inputs:
                writer = self.value_map.unpaired.get(value)
                if writer is None or writer in found:
                    continue
                if not computed.intersection(self.blanks[value]) and not self.value_map.is_unchanged(value):
                    found[writer] = None
                    stack.append(writer)
        return [*sorted(found, key=self.alignment.position), attempt.unit]

    def _computed_for(self, attempt: Attempt, fault: Fault) -> set[int]:
        """Return what is computed on the way to a wrong output.

        If `a` is zero, then `a + b` has the same numbers as `b`. The replay may then have started from
        the sum, so its terms count as computed too.
        """
        ops = self.alignment.ops
        tied = (ops.producer(value) for value in fault.cut.feeds)
        terms = {value for op in tied if op and attempt.own.keys() & op.inputs for value in op.inputs}
        computed = {value for index in fault.cut.ops for value in ops.nodes[index].outputs}
        return computed | (terms & attempt.inside.keys())

    def _accuse(self, attempt: Attempt, fault: Fault) -> None:
        suspects = self._suspects(attempt, fault)
        if self.reads_doubtful(attempt) or any(self.outcomes[unit].status == "wrong" for unit in suspects):
            self.set_aside(suspects, "inherits", DOUBTFUL)
            self.in_doubt.update(
                value for unit in suspects for value in unit.outputs if value not in unit.anchors
            )
        else:
            fault.units = suspects
            self.blame(fault)

    def _clear(self, attempt: Attempt) -> Attempt | None:
        """Try to account for a unit's failed outputs by a fault in its inputs."""
        unit = attempt.unit
        if not attempt.failed:
            if any(value in self.value_map.unpaired for value in unit.outputs):
                self.commit(attempt)  # its outputs match now, thanks to a guess about an earlier value
            return None
        explanation = explain(self.value_map, unit, attempt.failed) if unit.opaque else None
        if explanation is None:
            self._adopt_evident(attempt)
            return None
        for option in explanation.options:
            self._adopt(option, attempt, explanation.attempt)
        self.commit(explanation.attempt, guessed=True)
        return explanation.attempt

    def _adopt_evident(self, attempt: Attempt) -> None:
        """Blame the writer of an input that is plainly corrupt.

        If the reader is wrong as well, its replay cannot test a guess about its input. The writer is blamed
        all the same if its output has NaNs, or is far from the value that it matched in an earlier call.
        """
        value_map = self.value_map
        for value in attempt.unit.inputs:
            if value in value_map.unpaired and value_map.unpaired[value].opaque:
                for option in options_for(value_map, value)[:1]:
                    moved = value_map.untrained_since_learned(value) or 1 - option.likeness.cosine > GARBAGE
                    if (option.learned and moved) or has_nan(option.tensor):
                        self._adopt(option, attempt, attempt)

    def _adopt(self, option: Option, before: Attempt, after: Attempt) -> None:
        """Accept a guess about which base value an input stands for, and judge its writer against that."""
        value_map, value, meant = self.value_map, option.value, option.meaning.value
        if value not in value_map.unpaired and value not in self.in_doubt and self.reads_doubtful(before):
            # The reader has another input that is in doubt, and the fault may lie with that one. A product,
            # for instance, changes sign whichever factor does.
            self.set_aside([before.unit], "inherits", DOUBTFUL)
            return
        writer = value_map.prepare(value_map.writers[value])
        ruling, cut = self.rule(writer, value, meant, option.tensor)
        fault = Fault([writer.unit], ruling, cut, Pair(value, meant))
        right_type = ruling.status == "wrong" and not (ruling.comparison and ruling.comparison.base_type)
        tainted = value in self.in_doubt or self.reads_doubtful(writer)
        fresh = not tainted and self.outcomes[writer.unit].status != "wrong"
        if right_type and fresh and self._disputes.arises(option, before, writer):
            fault.units = self._suspects(writer, fault)
            wanted = [
                match.meaning.value for failed in before.failed for match in after.matches.get(failed, [])[:1]
            ]
            self._disputes.add(
                option, fault, Fault([before.unit], ruling, value_map.cut(before, wanted), fault.value)
            )
            return
        if ruling.status == "wrong":
            self._accuse(writer, fault)
        if ruling.status != "agrees":
            self.in_doubt.add(value)
            if not option.evident:
                self.guessed_at.add(value)
        value_map.readings.pop(value, None)
        value_map.settle(value, {meant: option.tensor})

    def _review_unpaired_values(self) -> None:
        """After the walk, settle each kernel whose output still matches no base value."""
        for value, writer in list(self.value_map.unpaired.items()):
            outcome = self.outcomes[writer]
            if (
                outcome.status != "agrees"
                or value not in self.value_map.unpaired
                or self.value_map.is_unchanged(value)
            ):
                continue
            if self.blanks[value]:
                if value in self._cleared_by and value not in self.in_doubt:
                    self.value_map.note_cleared(value)
            elif value in self.in_doubt:
                self.set_aside([writer], "inherits", DOUBTFUL)
            elif writer in self.cleared_by_body:
                continue
            elif value not in self._cleared_by:
                if self._was_read(value):
                    self.set_aside([writer], "unchecked", UNPAIRED)
            elif writer.opaque:
                self._look_for_absorbed_error(value)
                if outcome.status == "agrees" and value not in self.value_map.learned:
                    self.value_map.invented.add(value)
                    self.value_map.note_cleared(value)

    def _was_read(self, value: int) -> bool:
        """What is saved for a backward pass that never ran has no effect."""
        graph, tensors = self.alignment.kernels, self.value_map.tensors
        writer = self.value_map.unpaired[value]
        readers = (graph.nodes[index] for index in graph.consumers.get(value, ()))
        alone = all(output in self.value_map.unpaired for output in self.value_map.recorded(writer))
        return alone or any(output in tensors for node in readers for output in node.outputs)

    def _is_wrong_as(self, option: Option) -> bool:
        writer = self.value_map.prepare(self.value_map.writers[option.value])
        return self.rule(writer, option.value, option.meaning.value, option.tensor)[0].status == "wrong"

    def _look_for_absorbed_error(self, value: int) -> None:
        """Check an unpaired value whose readers came out right.

        It may be wrong all the same: later ops can shrink an error below the tolerance, or cancel it, as
        softmax cancels any error in the maximum that it subtracts. So if the value resembles a base value,
        see whether the reader's replay fits better with it in that role.
        """
        value_map, tensor = self.value_map, self.value_map.tensors[value]
        readers = [attempt for attempt in self._cleared_by[value] if value in attempt.unit.inputs]
        blank = is_blank(tensor)
        for option in (
            options_for(value_map, value)[: TRIED_MEANINGS_OF_ZEROS if blank else TRIED_MEANINGS]
            if readers
            else ()
        ):
            if not (option.learned or blank or option.likeness.distance < SIMILAR):
                continue
            before, after = readers[0], try_options(value_map, readers[0].unit, [option])
            wanted = [matches[0].meaning.value for matches in after.matches.values()]
            if (
                set(after.failed) - set(before.failed)
                or option.meaning.value not in value_map.cut(after, wanted).feeds
            ):
                continue
            damaged = option.learned or blank or option.likeness.equal_share >= INTACT
            if damaged or TIE_FACTOR * _error(after) < _error(value_map.attempt(before.unit, {-1: {}})):
                self._adopt(option, before, after)
            elif self._is_wrong_as(option):
                reason = Reason(Code.NO_COUNTERPART, "its output is close to an op's, yet not equal")
                self.set_aside([value_map.writers[value]], "unchecked", reason)
            return


def _error(attempt: Attempt) -> float:
    return max((min(match.error for match in matches) for matches in attempt.matches.values()), default=0.0)
