"""Grade each call of one replay against another's, directly or through a more exact reference."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from cinnbisect.formats.api_replay import Outcome, Replay, ReplayedCall
from cinnbisect.model.comparison import Tolerance
from cinnbisect.model.graph import Phase
from cinnbisect.model.tensor import Tensor
from cinnbisect.numerics.compare import type_name
from cinnbisect.ops import standards
from cinnbisect.ops.draw_inputs import coarsest
from cinnbisect.ops.metrics import Metrics, family
from cinnbisect.ops.standards import BY_SEVERITY, GradeWithReason, OutputPair

PHASES: tuple[Phase, ...] = ("forward", "backward")
_SIDES = ("the base", "the other replay", "the reference")


@dataclass
class GradedOutput:
    number: int
    ruling: GradeWithReason
    base_type: str = ""
    other_type: str = ""
    metrics: Metrics = field(default_factory=Metrics)  # against the reference, if there is one
    ratios: dict[str, float] = field(default_factory=dict)


@dataclass
class Graded:
    """One direction of one call."""

    call: ReplayedCall
    phase: Phase
    ruling: GradeWithReason
    outputs: list[GradedOutput] = field(default_factory=list)
    base: Outcome | None = None
    other: Outcome | None = None


def worst(outputs: list[GradedOutput]) -> GradeWithReason:
    found = max(
        outputs, key=lambda output: (BY_SEVERITY.index(output.ruling.grade), output.ruling.error or 0)
    )
    lead = f"output {found.number}: " if len(outputs) > 1 and found.ruling.message else ""
    return found.ruling._replace(message=lead + found.ruling.message)


class Grader:
    def __init__(self, replays: list[Replay], apex: bool, tolerance: Tolerance) -> None:
        """``replays`` are the base, the other, and perhaps the reference."""
        self._replays, self._apex, self._tolerance = replays, apex, tolerance

    def __iter__(self) -> Iterator[Graded]:
        by_name = [{call.name: call for call in replay.content.calls} for replay in self._replays]
        for name, call in (by_name[1] | by_name[0]).items():
            calls = [found.get(name) for found in by_name]
            for phase in PHASES:
                outcomes = [found.outcomes.get(phase) if found else None for found in calls]
                if any(outcomes[:2]):
                    graded = Graded(call, phase, GradeWithReason("pass"), [], *outcomes[:2])
                    if self._grade(graded, calls, outcomes):
                        yield graded

    def _grade(
        self, graded: Graded, calls: list[ReplayedCall | None], outcomes: list[Outcome | None]
    ) -> bool:
        """Fill in ``graded``. Return false for a backward pass that gave no gradient on either side."""
        if obstacle := _obstacle(calls, outcomes):
            graded.ruling = obstacle
            return True
        present = [call for call in calls if call is not None]
        found = [replay.outputs(call, graded.phase) for replay, call in zip(self._replays, present)]
        if not found[0] and not found[1] and graded.phase == "backward":
            return False
        if not found[0] or not found[-1 if len(found) > 2 else 0]:
            graded.ruling = GradeWithReason(
                "unchecked", f"it gave no tensor in {_SIDES[2 if found[0] else 0]}"
            )
        elif len({len(tensors or ()) for tensors in found}) > 1:
            counts = [len(tensors or ()) for tensors in found]
            graded.ruling = (
                GradeWithReason("error", f"{counts[0]} outputs became {counts[1]}", None)
                if counts[0] != counts[1]
                else GradeWithReason("unchecked", "the reference has other outputs")
            )
        else:
            outputs = enumerate(zip(*filter(None, found)))
            graded.outputs = [
                self._output(number, tensors, present, graded.phase) for number, tensors in outputs
            ]
            graded.ruling = worst(graded.outputs)
        return True

    def _output(
        self, number: int, tensors: tuple[Tensor, ...], calls: list[ReplayedCall], phase: Phase
    ) -> GradedOutput:
        base, other, *reference = tensors
        types = type_name(base.dtype, base.shape), type_name(other.dtype, other.shape)
        graded = GradedOutput(number, GradeWithReason("pass"), *types)
        kinds = [(family(tensor.dtype), tensor.shape) for tensor in tensors]
        if kinds[0] != kinds[1]:
            graded.ruling = GradeWithReason("error", f"{graded.base_type} became {graded.other_type}", None)
        elif kinds[0] != kinds[-1]:
            graded.ruling = GradeWithReason("unchecked", "the reference has another type")
        elif base.size:
            # Take the sensitivity from the reference or the base. A wrong kernel might report a large one,
            # and so excuse its own error.
            trusted = 2 if reference else 0
            known = calls[trusted].outcomes[phase].sensitivity[number : number + 1]
            pairs = [
                OutputPair(
                    tensors[trusted],
                    tensors[side],
                    coarsest((calls[trusted].dtype, calls[side].dtype)),
                    sum(known),
                )
                for side in ((0, 1) if reference else (1,))
            ]
            graded.metrics = pairs[-1].metrics
            if reference:
                graded.ratios = standards.ratios(*(vars(pair.metrics) for pair in pairs))
            graded.ruling = self._rule(pairs, calls[0].api, any(call.random for call in calls))
        return graded

    def _rule(self, pairs: list[OutputPair], api: str, random: bool) -> GradeWithReason:
        pair, is_dropout = pairs[-1], "dropout" in api and pairs[-1].metrics.rmse is not None
        if not self._apex:
            three_way = len(pairs) > 1
            ruling = (
                standards.default_three_way(pairs[0], pair, self._tolerance)
                if three_way
                else standards.default(pair, self._tolerance)
            )
        elif len(pairs) > 1:
            return standards.apex_three_way(pair.other.dtype, vars(pairs[0].metrics), vars(pair.metrics))
        else:
            return standards.dropout(pair.metrics, strict=True) if is_dropout else standards.apex(pair)
        if not random or ruling.grade == "pass":
            return ruling
        if pair.metrics.not_finite_unequal and pair.metrics.not_finite_unequal == pair.metrics.not_finite:
            return ruling  # other random numbers do not explain a NaN
        if is_dropout and pair.metrics.moved_zeros:
            return standards.dropout(pair.metrics, strict=False)
        if is_dropout and api.endswith(".dropout") and pair.metrics.base_zeros:
            return ruling  # the masks are the same, so the values must be
        return GradeWithReason("unchecked", "it draws random numbers, which differ between the two sides")


def _obstacle(calls: list[ReplayedCall | None], outcomes: list[Outcome | None]) -> GradeWithReason | None:
    """Say why there are no outputs to compare. Only a failure where the base ran is the other's fault."""
    for side in (0, *range(2, len(calls)), 1):
        call, outcome = calls[side], outcomes[side]
        if call is None:
            return GradeWithReason("unchecked", f"{_SIDES[side]} lacks this call")
        if outcome is None:
            forward = call.outcomes.get("forward")
            if forward is not None and forward.state != "ran":
                return GradeWithReason("unchecked", f"{forward.state} in {_SIDES[side]}: {forward.message}")
            if side == 1 and forward is not None and forward.inputs:
                return GradeWithReason("error", "it gives no gradient, while the base does", None)
            return GradeWithReason("unchecked", f"it was not run in {_SIDES[side]}")
        if side == 1 and outcome.state in ("failed", "crashed"):
            return GradeWithReason("error", f"it {outcome.state}, and the base ran: {outcome.message}", None)
        if outcome.state != "ran":
            return GradeWithReason("unchecked", f"{outcome.state} in {_SIDES[side]}: {outcome.message}")
    if len({outcome.inputs for outcome in outcomes if outcome and outcome.inputs}) > 1:
        return GradeWithReason(
            "unchecked", "the replays had different inputs: another trace, --round-to or --statistics"
        )
    return None
