"""Grade each call of one replay against another's, directly or through a more exact reference."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.formats.api_trace import Outcome, Replay, ReplayedCall
from cinnbisect.model.graph import Phase
from cinnbisect.model.tensor import Tensor
from cinnbisect.numerics.compare import type_name
from cinnbisect.ops import standards
from cinnbisect.ops.draw_inputs import coarsest
from cinnbisect.ops.metrics import Metrics, family
from cinnbisect.ops.standards import BY_SEVERITY, PASS, OutputPair, StandardRuling

PHASES: tuple[Phase, ...] = ("forward", "backward")
_SIDES = ("the base", "the other replay", "the reference")


@dataclass
class GradedOutput:
    number: int
    ruling: StandardRuling
    base_type: str = ""
    other_type: str = ""
    metrics: Metrics = field(default_factory=Metrics)  # against the reference, if there is one
    ratios: dict[str, float] = field(default_factory=dict)


@dataclass
class Graded:
    """One direction of one call."""

    call: ReplayedCall
    phase: Phase
    ruling: StandardRuling
    outputs: list[GradedOutput] = field(default_factory=list)
    base: Outcome | None = None
    other: Outcome | None = None


def worst(outputs: list[GradedOutput]) -> StandardRuling:
    found = max(outputs, key=lambda out: (BY_SEVERITY.index(out.ruling.grade), out.ruling.error or 0))
    lead = f"output {found.number}: " if len(outputs) > 1 and found.ruling.message else ""
    return found.ruling._replace(message=lead + found.ruling.message)


def grade(replays: list[Replay], apex: bool, tolerance: Tolerance) -> Iterator[Graded]:
    """``replays`` are the base, the other, and perhaps the reference."""
    by_name = [{call.name: call for call in replay.content.calls} for replay in replays]
    for (name, call), phase in itertools.product((by_name[1] | by_name[0]).items(), PHASES):
        calls = [found.get(name) for found in by_name]
        outcomes = [found.outcomes.get(phase) if found else None for found in calls]
        if not any(outcomes[:2]):
            continue
        ruling, outputs = _obstacle(calls, outcomes), []
        if ruling is None:
            present = list(filter(None, calls))
            tensors = [replay.outputs(found, phase) or [] for replay, found in zip(replays, present)]
            if phase == "backward" and not any(tensors[:2]):  # neither side has a gradient to give
                continue
            if (ruling := _unequal_counts(list(map(len, tensors)))) is None:
                sides = enumerate(zip(*tensors))
                outputs = [_output(n, found, present, phase, apex, tolerance) for n, found in sides]
        yield Graded(call, phase, ruling or worst(outputs), outputs, *outcomes[:2])


def _unequal_counts(counts: list[int]) -> StandardRuling | None:
    if not counts[0]:
        return StandardRuling("unchecked", "it gave no tensor in the base")
    if counts[0] != counts[1]:
        return StandardRuling("error", f"{counts[0]} outputs became {counts[1]}", None)
    return StandardRuling("unchecked", "the reference has other outputs") if counts[0] != counts[-1] else None


def _output(
    n: int, tensors: Sequence[Tensor], calls: list[ReplayedCall], phase: Phase, apex: bool, limit: Tolerance
) -> GradedOutput:
    base_type, other_type = (type_name(tensor.dtype, tensor.shape) for tensor in tensors[:2])
    graded = GradedOutput(n, PASS, base_type, other_type)
    kinds = [(family(tensor.dtype), tensor.shape) for tensor in tensors]
    if kinds[0] != kinds[1]:
        graded.ruling = StandardRuling("error", f"{base_type} became {other_type}", None)
    elif kinds[0] != kinds[-1]:
        graded.ruling = StandardRuling("unchecked", "the reference has another type")
    elif tensors[0].size:
        # Take the sensitivity from the reference or the base. A wrong kernel might report a large one,
        # and so excuse its own error.
        trusted, judged = (2, (0, 1)) if len(tensors) > 2 else (0, (1,))
        known, pairs = sum(calls[trusted].outcomes[phase].sensitivity[n : n + 1]), []
        for side in judged:
            dtype = coarsest((calls[trusted].dtype, calls[side].dtype))
            pairs.append(OutputPair(tensors[trusted], tensors[side], dtype, known))
        graded.metrics = pairs[-1].metrics
        graded.ratios = standards.ratios(*(vars(pair.metrics) for pair in pairs)) if trusted else {}
        graded.ruling = _by_apex(pairs, calls[0].api) if apex else _by_default(pairs, calls, limit)
    return graded


def _by_apex(pairs: list[OutputPair], api: str) -> StandardRuling:
    if len(pairs) > 1:
        return standards.apex_three_way(pairs[1].other.dtype, *(vars(pair.metrics) for pair in pairs))
    if "dropout" in api and pairs[0].metrics.rmse is not None:
        return standards.dropout(pairs[0].metrics, strict=True)
    return standards.apex(pairs[0])


def _by_default(pairs: list[OutputPair], calls: list[ReplayedCall], tolerance: Tolerance) -> StandardRuling:
    if len(pairs) > 1:
        ruling = standards.default_three_way(pairs[0], pairs[1], tolerance)
    else:
        ruling = standards.default(pairs[0], tolerance)
    metrics, api = pairs[-1].metrics, calls[0].api
    if ruling.grade == "pass" or not any(call.random for call in calls):
        return ruling
    if metrics.not_finite_unequal and metrics.not_finite_unequal == metrics.not_finite:
        return ruling  # other random numbers do not explain a NaN
    if "dropout" in api and metrics.moved_zeros:
        return standards.dropout(metrics, strict=False)
    if api.endswith(".dropout") and metrics.base_zeros:
        return ruling  # the masks are the same, so the values must be
    return StandardRuling("unchecked", "it draws random numbers, which differ between the two sides")


def _obstacle(calls: list[ReplayedCall | None], outcomes: list[Outcome | None]) -> StandardRuling | None:
    """Say why there are no outputs to compare. Only a failure where the base ran is the other's fault."""
    for side in (0, *range(2, len(calls)), 1):
        call, outcome = calls[side], outcomes[side]
        if call is None:
            return StandardRuling("unchecked", f"{_SIDES[side]} lacks this call")
        if outcome is None:
            forward = call.outcomes.get("forward")
            if forward is not None and forward.state != "ran":
                return StandardRuling("unchecked", f"{forward.state} in {_SIDES[side]}: {forward.message}")
            if side == 1 and forward is not None and forward.inputs:
                return StandardRuling("error", "it gives no gradient, while the base does", None)
            return StandardRuling("unchecked", f"it was not run in {_SIDES[side]}")
        if side == 1 and outcome.state in ("failed", "crashed"):
            return StandardRuling("error", f"it {outcome.state}, and the base ran: {outcome.message}", None)
        if outcome.state != "ran":
            return StandardRuling("unchecked", f"{outcome.state} in {_SIDES[side]}: {outcome.message}")
    if len({outcome.inputs for outcome in outcomes if outcome and outcome.inputs}) > 1:
        return StandardRuling("unchecked", "the inputs differ, by another trace, --round-to or --statistics")
    return None
