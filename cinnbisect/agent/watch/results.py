"""Judge a call's results, and follow up a symptom while the call's inputs are still at hand."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..common.agreement import Copy
from ..common.compare import Comparison, Tolerance, compare_arrays, identical
from ..common.labels import EARLIER, GRAD, OUTPUT, STATE, describe_label
from ..common.rounding import Difference, Experiments
from ..common.watch import Overwrite, Symptom
from ..pir import ir
from ..pir.taps import LONG_PROGRAM
from ..recording.recorder import Recorder
from .call import WatchedCall
from .execution import Results
from .failing_call import FailingCall
from .log import WatchLog
from .overwrites import find_overwrites
from .program import WatchedProgram

# A difference within the tolerance may yet turn out to be rounding, so the watch goes on after it. A later
# one takes its place if that is this many times further beyond what rounding explains.
WORSE = 4


def _completed(expected: Results, actual: Results) -> tuple[Results, Results]:
    """Give both sides the same labels. A gradient that one side lacks counts as zero."""
    left, right = {}, {}
    for label, (array, dtype) in {**expected, **actual}.items():
        if label in expected and label in actual:
            left[label], right[label] = expected[label], actual[label]
        elif not label.startswith(STATE):  # that is a large parameter, which one side has only as a checksum
            absent = np.zeros(array.shape if label.startswith(GRAD) else (0,), array.dtype), dtype
            left[label], right[label] = expected.get(label, absent), actual.get(label, absent)
    return left, right


class ResultJudge:
    def __init__(self, recorder: Recorder, log: WatchLog) -> None:
        self._recorder, self._log = recorder, log
        self.tolerance = Tolerance(recorder.settings.rtol, recorder.settings.atol)
        self.failing: FailingCall | None = None
        self.put_off: WatchedCall | None = None  # a call that has not been searched for overwrites
        self._searched: set[WatchedProgram] = set()  # for overwrites
        self._excess = 0.0  # of a symptom that is within the tolerance

    @property
    def is_settled(self) -> bool:
        """Say whether a symptom is certain and its call recorded, so that no later call can add to it."""
        symptom = self._log.symptom
        return symptom is not None and not symptom.within_tolerance and symptom.call is not None

    def judge(self, call: WatchedCall, expected: Results, actual: Results) -> bool:
        """Return whether the results are right, as far as the tolerance and rounding allow to say."""
        program, log = call.program, self._log
        expected, actual = _completed(expected, actual)
        experiments = program.experiments(call.snapshot, expected, self.tolerance)
        experiments.thrifty |= self._recorder.was_too_large(program.captured)  # by its activations
        differences = experiments.differences(actual)
        for label in [label for label in differences if self._only_the_reference_wrote(call, label, actual)]:
            del differences[label], experiments.gaps[label]
        sizable = {label for label, found in differences.items() if not found.within_tolerance}
        error = experiments.largest_error()
        first = next((label for label in expected if label.startswith(OUTPUT)), None)
        log.add_point(call.step, error, (expected[first], actual[first]) if first else None)
        if self.is_settled:  # the results then only go into the curve, which is not worth an experiment
            return not sizable
        if sizable and not program.given.redraws_alike:
            name = program.captured.name
            log.undecided = f"the results of {name} differ, but the compiler draws its own random numbers"
            return False
        wrong = experiments.explain(actual, differences)
        certain = {label: found for label, found in wrong.items() if not found.within_tolerance}
        if wrong:
            self._follow(call, certain or wrong, actual, experiments)
        if not certain and any(experiments.gaps.values()):
            log.rounded += not call.differs
            log.amplified += not call.differs and any(label.startswith(OUTPUT) for label in sizable)
            log.add_rounding(error if math.isfinite(error) else 0.0)
            call.differs = True
        return not certain

    def _only_the_reference_wrote(self, call: WatchedCall, label: str, actual: Results) -> bool:
        """Without the compiler, Paddle may reuse the buffer of a detached input, which no op is to write."""
        name = label.removeprefix(STATE)
        if name == label or name not in call.program.only_detached or name not in call.snapshot.inputs:
            return False
        before = ir.read_eager(call.snapshot.inputs[name])
        if is_intact := bool(before and identical(before, actual[label])):
            self._recorder.notice(
                f"without the compiler, {call.program.captured.name} overwrites {describe_label(name)}, "
                "which is a fault of to_static. --profile static compares with eager mode (untried)"
            )
        return is_intact

    def _follow(
        self, call: WatchedCall, wrong: dict[str, Difference], actual: Results, experiments: Experiments
    ) -> None:
        expected = experiments.expected = {label: _own(experiments.expected[label]) for label in wrong}
        # A loss says more to the user than a gradient does, so outputs come first, and the smallest of them.
        label = min(wrong, key=lambda name: (not name.startswith(OUTPUT), actual[name][0].size > 1))
        within, excess = wrong[label].within_tolerance, max(found.excess for found in wrong.values())
        if within:
            experiments.pass_from_now_on(wrong)
            if self._log.symptom is not None and not (
                self._log.symptom.within_tolerance and excess > WORSE * self._excess
            ):
                return
            self._excess = excess
        labels = list(wrong)

        def are_wrong(results: Results) -> bool:
            found = _completed(expected, {name: results[name] for name in labels if name in results})[1]
            return bool(experiments.unexplained(found))

        shown = experiments.describe(label, actual[label], wrong[label])
        self.report(call, label, shown, are_wrong, others=len(wrong) - 1, within_tolerance=within)

    def check_other_writes(self, call: WatchedCall) -> None:
        """Look at what the call should not have touched, and what the reference has no copy of."""
        for label in call.written_parameters()[:1]:
            self.report(call, STATE + label, None, lambda _: True)
        for label, (tensor, before) in call.earlier.items():
            after = ir.read_eager(tensor)
            is_argument = any(tensor._is_shared_buffer_with(given) for given in call.inputs.values())
            if (
                after
                and not is_argument
                and not (change := compare_arrays(before, after, self.tolerance)).agrees
            ):
                self._note_reused_buffer(call, label, tensor, change)
                self.report(call, EARLIER + label, change, lambda _: True)

    def _note_reused_buffer(self, call: WatchedCall, label: str, tensor: Any, change: Comparison) -> None:
        """If one of this call's outputs lies in the earlier one's memory, its kernel has put it there."""
        graph, key = call.program.graph, call.program.captured.key
        sharing = (name for name, found in call.outputs.items() if found.data_ptr() == tensor.data_ptr())
        values = {graph["outputs"].get(name) for name in sharing}
        for index, node in enumerate(graph["nodes"]):
            if not self.is_settled and values.intersection(node.get("outputs", ())):
                self._log.overwrites.append(
                    Overwrite(key, call.step, index, graph["outputs"][label], change, True)
                )

    def report(
        self,
        call: WatchedCall,
        label: str,
        output: Comparison | None,
        are_wrong: Callable[[Results], bool],
        **fields: Any,
    ) -> None:
        """Note a symptom, and gather what the command needs to find its cause."""
        earlier, writer, recorder = self._log.symptom, call.writer, self._recorder
        # A symptom that could not be repeated gives way only to a call that was recorded as it went wrong.
        is_repeat = earlier is not None and not earlier.within_tolerance
        if self.is_settled or (is_repeat and writer is None):
            return
        backward = (call.snapshot.gradients is not None or label.startswith(GRAD)) and not label.startswith(
            OUTPUT
        )
        captured, phase = call.program.captured, "backward" if backward else "forward"
        symptom = Symptom(call.step, call.turn, phase, captured.name, captured.key, label, output, **fields)  # type: ignore[arg-type]
        if writer is not None:
            writer.save()  # it may still be on its way to the disk
            symptom.call = writer.number
        self._log.symptom = symptom
        self.failing = FailingCall(symptom, call.program, call.snapshot, are_wrong, writer, recorder)
        recorder.save()  # at once, since running the call again may crash
        if earlier is not None and is_repeat:
            recorder.notice(
                f"a result was wrong at step {earlier.step} already, in a call that was not recorded"
            )
        if not symptom.within_tolerance:
            recorder.status.update(following=True)
            self.failing.record()
            if symptom.call is None:  # the fault depends on what ran before, so the script must make the call
                recorder.record_next_steps()
            # The search copies every value twice, so in a big program it waits until the command asks.
            is_costly = recorder.was_too_large(captured) or len(call.program.graph["nodes"]) > LONG_PROGRAM
            is_put_off = recorder.settings.holds and is_costly
            self.put_off = call if is_put_off else None
            if not (symptom.error or is_put_off):
                self.look_for_overwrites(call)
            recorder.save()
            recorder.status.update(following=False)

    def look_for_overwrites(self, call: WatchedCall) -> None:
        if call.program not in self._searched:
            self._searched.add(call.program)
            self._log.overwrites += find_overwrites(call.program, call.snapshot, call.step)


def _own(copy: Copy) -> Copy:
    """A large result shares its memory with a tensor that a later run may write."""
    return copy[0].copy(), copy[1]
