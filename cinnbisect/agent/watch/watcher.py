"""See each compiled call through: take its inputs, check its results, and follow up the first symptom."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..common.error_text import error_line
from ..common.sealed import write_sealed
from ..common.settings import CURE_FILE, WATCH_FILE
from ..pir import ir
from ..pir.graph import Json
from ..recording.captured import Captured
from ..recording.recorder import Recorder
from ..recording.writer import CallWriter, HeldCall
from . import cure
from .differences import Difference, compare, compare_all, identical
from .execution import CannotRun, CopyLoader, Results, Snapshot, Tensors, Variant, checksum, read_all
from .follow import record_again, repeat_symptom
from .inner_values import InnerValues
from .log import WatchLog
from .overwrites import find_overwrites
from .program import Rerun, WatchedProgram
from .rounding import Rounding
from .schedule import Schedule

_OTHER_DRAWS = "the compiler draws its own random numbers"


@dataclass(eq=False)
class WatchedCall:
    program: WatchedProgram
    step: int
    turn: int  # counts the compiled calls of a step
    inputs: Tensors  # the script's own
    snapshot: Snapshot
    comparable: bool
    chosen: bool  # otherwise it is checked only if its results jump
    writer: CallWriter | None = None  # if it is recorded
    checksums: dict[str, int] = field(default_factory=dict)  # of the tensors that the snapshot shares
    earlier: dict[str, tuple[Any, ir.Copy]] = field(default_factory=dict)  # the last call's outputs
    outputs: Tensors = field(default_factory=dict)
    after_forward: Results = field(default_factory=dict)
    reference: Rerun | None = None  # waits for the backward pass
    inner: InnerValues | None = None  # if its tensors are too large to keep
    differs: bool = False  # in any bit

    def read(self) -> Results:
        """Return the outputs, and what the call has left in its inputs."""
        own = {label: tensor for label, tensor in self.inputs.items() if label not in self.snapshot.shared}
        return read_all(self.outputs) | read_all(own, "state:")

    def written_parameters(self) -> list[str]:
        return [label for label, known in self.checksums.items() if checksum(self.inputs[label]) != known]


class Watcher:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._settings = recorder, recorder.settings
        self._limits = self._settings.rtol, self._settings.atol
        self._schedule, self._log = Schedule(self._settings), WatchLog()
        self._last_outputs: dict[WatchedProgram, dict[str, Any]] = {}  # weak references
        # Taps can hide a fault in how buffers are reused. Here is each program's last call, until the
        # program has been checked without them.
        self._seen_only_tapped: dict[WatchedProgram, WatchedCall | None] = {}
        self._searched: set[WatchedProgram] = set()  # for overwrites
        self._finished = not self._settings.watch
        recorder.watcher = self

    def program(self, captured: Captured, loader: CopyLoader) -> WatchedProgram:
        return WatchedProgram(captured, loader, self._settings.watch == "undecomposed")

    def will_compare(self, captured: Captured) -> bool:
        """A program that the compiler left as it was has nothing to be compared with."""
        return self._settings.watch == "undecomposed" or (bool(self._settings.watch) and captured.changed)

    def judges_in_memory(self, program: WatchedProgram, inputs: Tensors | None) -> bool:
        """Both runs decide this, and must decide alike. So it depends on the uncompiled program alone."""
        if program.why_unsafe or inputs is None or not all(tensor.is_dense() for tensor in inputs.values()):
            return False
        return self._recorder.is_too_large(program.captured, program.smallest_open_size(inputs))

    def begin(
        self, program: WatchedProgram, inputs: Tensors | None, with_gradients: bool, large: bool = False
    ) -> WatchedCall | None:
        """Take a call's inputs, unless nothing will be asked about it."""
        recorder, step = self._recorder, self._recorder.step
        self._log.calls += 1
        if large and (self._finished or self._log.symptom is not None):
            return None
        # Even a program that the compiler left alone is then compared, since its tensors are not kept.
        forced = large and recorder.recording
        if not self.will_compare(program.captured):
            self._log.unchanged += 1
        elif program.why_incomparable:
            self._skip(f"in {program.captured.name}, {program.why_incomparable}")
        comparable = forced or self._is_comparable(program, step)
        # Without a reference, a recorded call can still be searched for a value that gets overwritten.
        if program.why_unsafe or not (comparable or recorder.recording):
            return None
        if inputs is None or not all(tensor.is_dense() for tensor in inputs.values()):
            if comparable:
                self._skip(f"{program.captured.name} takes something other than dense tensors")
            return None
        chosen = comparable and (bool(self._settings.cure) or self._schedule.wants(step, program, inputs))
        snapshot = Snapshot(inputs, program.written, with_gradients, thorough=chosen)
        call = WatchedCall(program, step, recorder.turn, inputs, snapshot, comparable, chosen)
        if chosen:
            call.checksums = {label: checksum(inputs[label]) for label in snapshot.shared}
            alive = {label: found() for label, found in self._last_outputs.get(program, {}).items()}
            for label, (array, dtype) in read_all({k: t for k, t in alive.items() if t is not None}).items():
                call.earlier[label] = alive[label], (array.copy(), dtype)
        return call

    def _is_comparable(self, program: WatchedProgram, step: int) -> bool:
        if self._finished or program.why_incomparable or not self.will_compare(program.captured):
            return False
        if (request := self._settings.cure) is not None:
            here = self._recorder.rank, step, self._recorder.turn, program.captured.key
            return here == (request["rank"], request["step"], request["turn"], request["key"])
        return self._log.symptom is None or self._recorder.recording

    def _skip(self, reason: str) -> None:
        if not self._finished:
            self._log.unwatched[reason] += 1

    def forward_done(self, call: WatchedCall, outputs: Tensors, gradients: Results, tapped: Results) -> None:
        """An Executor program has its ``gradients`` by now. ``tapped`` holds the outputs as first written."""
        program = call.program
        self._last_outputs[program] = {label: weakref.ref(tensor) for label, tensor in outputs.items()}
        call.outputs = {label: tensor.detach() for label, tensor in outputs.items()}
        if isinstance(call.writer, HeldCall):
            call.inner = InnerValues(call.writer, program, call.snapshot, self._limits)
        with self._apart(call):
            returned = read_all({label: outputs[label] for label in tapped if label in outputs})
            if any(not identical(tapped[label], found) for label, found in returned.items()):
                self._look_for_overwrites(call)
            sampled = call.comparable and self._schedule.is_sampled(call.step)
            jumped = sampled and self._schedule.jumps(program, call.outputs)
            if call.chosen or jumped:
                self._check_forward(call, gradients)
        if call.inner is not None:
            call.inner.keep_suspects(last="backward" not in program.captured.taps)

    def _check_forward(self, call: WatchedCall, gradients: Results) -> None:
        program, snapshot = call.program, call.snapshot
        reference = program.start_reference(snapshot, tapped=call.inner is not None)
        if call.inner is not None:
            call.inner.compare_with(reference, {})
        self._log.add_call(call.step, self._schedule.is_sampled(call.step))
        if not self._recorder.tapping:
            self._seen_only_tapped[program] = None
        elif self._seen_only_tapped.get(program, call) is not None:
            self._seen_only_tapped[program] = call
        call.after_forward = {label: (array.copy(), dtype) for label, (array, dtype) in call.read().items()}
        expected, actual = reference.results, call.after_forward | gradients
        if not call.chosen:  # the script's call had no taps on its gradients
            expected = {label: found for label, found in expected.items() if label in actual}
        if program.draws_race and compare_all(expected, actual, self._limits)[1]:
            # The script's call may have drawn its numbers in another order. Both run in a fixed one.
            self._judge(call, reference.results, program.rerun(program.untapped, snapshot).results)
            call.after_forward = {}
        elif not self._judge(call, expected, actual) and call.inner is None:
            return
        self._check_other_writes(call)
        call.reference = reference if call.chosen and "backward" in program.captured.taps else None

    def _check_other_writes(self, call: WatchedCall) -> None:
        """Look at what the call should not have touched, and what the reference has no copy of."""
        for label in call.written_parameters()[:1]:
            self._report(call, f"state:{label}", None, lambda _: True)
        for label, (tensor, before) in call.earlier.items():
            after = ir.read_eager(tensor)
            is_argument = any(tensor._is_shared_buffer_with(given) for given in call.inputs.values())
            if after and not is_argument and (difference := compare(before, after, self._limits)[1]):
                self._note_reused_buffer(call, label, tensor, difference)
                self._report(call, f"earlier:{label}", difference, lambda _: True)

    def _note_reused_buffer(self, call: WatchedCall, label: str, tensor: Any, difference: Difference) -> None:
        """If one of this call's outputs lies in the earlier one's memory, its kernel has put it there."""
        graph = call.program.graph
        sharing = (name for name, found in call.outputs.items() if found.data_ptr() == tensor.data_ptr())
        values = {graph["outputs"].get(name) for name in sharing}
        for index, node in enumerate(graph["nodes"]):
            if self._log.symptom is None and values.intersection(node.get("outputs", ())):
                found = {"writer": index, "value": graph["outputs"][label], "change": difference.describe()}
                self._log.overwrites.append(found | _place(call) | {"earlier": True})

    def backward_done(self, call: WatchedCall, gradients: Results) -> None:
        """``gradients`` holds those that went in and those that came out, and is empty if none did."""
        reference, call.reference = call.reference, None
        incoming = {label: found for label, found in gradients.items() if label.startswith("grad:output:")}
        if reference is not None and incoming:
            program, snapshot = call.program, call.snapshot
            snapshot.gradients = incoming
            with self._apart(call):
                expected = reference.backward(incoming)
                if call.inner is not None:
                    call.inner.compare_with(reference, expected)
                    call.inner.keep_suspects(last=True)
                del reference
                now = call.read()
                same = bool(call.after_forward) and not call.written_parameters()
                if same and all(identical(found, now[label]) for label, found in call.after_forward.items()):
                    actual = {label: found for label, found in gradients.items() if label not in incoming}
                    self._judge(call, expected, actual)
                else:
                    # Either the script or a backward kernel has written to an input or an output. Apart
                    # from the script, only the kernel can.
                    self._judge(
                        call, program.expected(snapshot), program.rerun(program.untapped, snapshot).results
                    )
        if call.inner is not None:
            call.inner.keep_suspects(last=True)
        call.inputs, call.outputs, call.after_forward, call.earlier = {}, {}, {}, {}

    def _judge(self, call: WatchedCall, expected: Results, actual: Results) -> bool:
        """Return whether the results are right, but for rounding."""
        program, log = call.program, self._log
        errors, differences = compare_all(expected, actual, self._limits)
        if differences and not program.draws_alike:
            log.undecided = f"the results of {program.captured.name} differ, but {_OTHER_DRAWS}"
            return False
        rounding = Rounding(program, call.snapshot, expected)
        # After the first symptom the results only go into the curve, which is not worth an experiment.
        wrong = rounding.unexplained(differences) if log.symptom is None else rounding.sizable(differences)
        noise = (program.residues | differences.keys() - rounding.sizable(differences).keys()) - wrong.keys()
        error = max((e for label, e in errors.items() if label not in noise), default=0.0)
        first = next((label for label in expected if label.startswith("output:") and label in actual), None)
        log.add_point(call.step, error, (expected[first], actual[first]) if first else None)
        if wrong:
            self._follow(call, wrong, expected, rounding)
        elif any(errors.values()):
            log.rounded += not call.differs
            log.amplified += any(label.startswith("output:") for label in differences)
            log.add_rounding(error if math.isfinite(error) else 0.0)
            call.differs = True
        return not wrong

    def _follow(
        self, call: WatchedCall, wrong: dict[str, Difference], expected: Results, rounding: Rounding
    ) -> None:
        program, snapshot = call.program, call.snapshot
        judged = {label: expected[label] for label in wrong if label in expected}

        def is_wrong(results: Results) -> bool:
            found = {label: results[label] for label in wrong if label in results}
            return bool(rounding.unexplained(compare_all(judged, found, self._limits)[1]))

        if (request := self._settings.cure) is not None:

            def shows_symptom(variant: Variant) -> bool:
                return repeat_symptom(program, variant, snapshot, is_wrong) is not None

            trials = cure.search(program, snapshot, request, shows_symptom)
            write_sealed(self._recorder.writer.directory / CURE_FILE, trials)
            self._finished = True
            self._recorder.stop()
        # A loss says more to the user than a gradient does, so outputs come first, and the smallest of them.
        label = min(wrong, key=lambda name: (not name.startswith("output:"), wrong[name].actual[0].size > 1))
        self._report(call, label, wrong[label], is_wrong, others=len(wrong) - 1)

    def _report(
        self,
        call: WatchedCall,
        label: str,
        difference: Difference | None,
        is_wrong: Callable[[Results], bool],
        others: int = 0,
    ) -> None:
        """Note the first symptom, and gather what the command needs to find its cause."""
        if self._log.symptom is not None or self._settings.cure is not None:
            return
        program, captured = call.program, call.program.captured
        backward = call.snapshot.gradients is not None or label.startswith("grad:")
        symptom = self._log.symptom = {
            "step": call.step,
            "turn": call.turn,
            "phase": "backward" if backward and not label.startswith("output:") else "forward",
            "program": captured.name,
            "key": captured.key,
            "result": label,
            "output": difference.describe() if difference else None,
            "others": others,
            "call": call.writer.number if call.writer else None,
        }
        self.save()  # at once, since running the call again may crash
        self._recorder.status.update(following=True)
        if call.writer is None:
            symptom["call"] = record_again(program, call.snapshot, call.step, is_wrong, self._recorder)
        self._look_for_overwrites(call)

    def _look_for_overwrites(self, call: WatchedCall) -> None:
        if call.program not in self._searched:
            self._searched.add(call.program)
            found = find_overwrites(call.program, call.snapshot)
            self._log.overwrites += [entry | _place(call) for entry in found]

    @contextlib.contextmanager
    def _apart(self, call: WatchedCall) -> Iterator[None]:
        """Run copies of the program. The script goes on if Paddle cannot."""
        known = self._log.symptom, len(self._log.overwrites)
        try:
            with self._recorder.apart(f"checking {call.program.captured.name}"):
                yield
        except CannotRun as error:
            if call.writer is not None and self._log.symptom is None:
                call.writer.note(watched=False)
                call.writer.save()
            self._skip(f"{call.program.captured.name} failed when it was run again: {error_line(str(error))}")
        if known != (self._log.symptom, len(self._log.overwrites)):
            self.save()
            self._recorder.status.update(following=False)

    def goes_on(self, step: int) -> bool:
        return not self._finished and self._log.symptom is None and self._schedule.goes_on(step)

    def close(self, script_failed: bool) -> None:
        for program, call in self._seen_only_tapped.items():
            if call is not None and self._log.symptom is None and not script_failed:
                call.writer = None  # that recording does not show what is found here
                with self._apart(call):
                    actual = program.rerun(program.untapped, call.snapshot).results
                    self._judge(call, program.expected(call.snapshot), actual)
        self._seen_only_tapped.clear()
        self.save()

    def save(self) -> None:
        has_news = self._log.symptom is not None or bool(self._log.overwrites)
        if has_news or (self._settings.watch and self._recorder.has_joined):
            write_sealed(
                self._recorder.writer.directory / WATCH_FILE,
                self._log.as_json() | {"compares": bool(self._settings.watch)},
            )


def _place(call: WatchedCall) -> Json:
    return {"key": call.program.captured.key, "step": call.step}
