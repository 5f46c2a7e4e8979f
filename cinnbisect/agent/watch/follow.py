"""Record a call after the fact, once its results have turned out wrong."""

from __future__ import annotations

from collections.abc import Callable

from ..pir import ir
from ..pir.taps import Taps
from ..recording.recorder import WARM_UP_STEPS, Recorder
from ..recording.writer import HeldCall
from .differences import identical
from .execution import Results, Snapshot, Variant, read_all
from .inner_values import InnerValues
from .program import Rerun, WatchedProgram


def repeat_symptom(
    program: WatchedProgram, variant: Variant, snapshot: Snapshot, is_wrong: Callable[[Results], bool]
) -> Rerun | None:
    """Run a variant until it goes wrong. Some kernels do so only once their executor has cached something."""
    reruns = (program.rerun(variant, snapshot) for _ in range(WARM_UP_STEPS + 1))
    return next((rerun for rerun in reruns if is_wrong(rerun.results)), None)


def record_again(
    program: WatchedProgram,
    snapshot: Snapshot,
    step: int,
    is_wrong: Callable[[Results], bool],
    recorder: Recorder,
) -> int | None:
    """Run the call again with taps, and store it. Return its number, or None if it came out right."""
    copy, captured = program.editable(), program.captured
    taps = {
        half: Taps(copy.halves[half], {n: copy.builder.points[n] for n in usual.keys}, ir.current_place())
        for half, usual in captured.taps.items()
    }
    variant = program.load(copy.halves)
    variant.taps = dict(taps)
    rerun = repeat_symptom(program, variant, snapshot, is_wrong)
    if rerun is None:
        return None
    graph, tensors = program.graph, dict(rerun.tapped)
    for label, before in read_all(snapshot.inputs).items():
        if label in graph["inputs"]:
            tensors.setdefault(graph["inputs"][label], before)
        state, after = graph["outputs"].get(f"state:{label}"), rerun.results[f"state:{label}"]
        if state is not None and (label in program.written or not identical(before, after)):
            tensors[state] = after
    call = recorder.start_call(captured, step, held=recorder.was_too_large(captured))
    call.note(watched=True, rerun=True)
    if isinstance(call, HeldCall):
        call.add_and_save(tensors)
        inner = InnerValues(call, program, snapshot, (recorder.settings.rtol, recorder.settings.atol))
        reference = program.start_reference(snapshot, tapped=True)
        inner.compare_with(reference, reference.backward(snapshot.gradients) if snapshot.gradients else {})
        inner.keep_suspects(last=True)
        return call.number
    call.add_all((value, *found) for value, found in sorted(tensors.items()))
    call.save()
    return call.number
