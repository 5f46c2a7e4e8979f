"""See each compiled call through: take its inputs, and run the uncompiled program on them too."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from ..common.error_text import error_line
from ..common.sealed import write_sealed
from ..common.settings import WATCH_FILE
from ..recording.captured import Captured
from ..recording.held_tensors import return_free_memory
from ..recording.recorder import Recorder
from ..recording.writer import HeldCall
from .call import WatchedCall
from .differences import compare_all, identical
from .execution import CannotRun, CopyLoader, Results, Snapshot, Tensors, checksum, read_all
from .inner_values import InnerValues
from .log import WatchLog
from .program import WatchedProgram
from .results import ResultJudge
from .schedule import Schedule


class Watcher:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._settings = recorder, recorder.settings
        self._limits = self._settings.rtol, self._settings.atol
        self._schedule, self._log = Schedule(self._settings), WatchLog()
        self._last_outputs: dict[WatchedProgram, dict[str, Any]] = {}  # weak references
        # Taps can hide a fault in how buffers are reused. Here is each program's last call, until the
        # program has been checked without them.
        self._seen_only_tapped: dict[WatchedProgram, WatchedCall | None] = {}
        self._results = ResultJudge(recorder, self._log, self.save)
        recorder.watcher = self

    @property
    def _finished(self) -> bool:
        return not self._settings.watch or self._results.has_cured

    @property
    def covers_reuse(self) -> bool:
        """Say whether a reused buffer is either seen by the watch, or of no interest, as in a base run."""
        is_base = self._settings.compiler == "none" and self._settings.base is None
        return bool(self._settings.watch) or is_base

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
                self._results.look_for_overwrites(call)
            sampled = call.comparable and self._schedule.is_sampled(call.step)
            jumped = sampled and self._schedule.jumps(program, call.outputs)
            if call.chosen or jumped:
                self._check_forward(call, gradients)
        if call.inner is not None:
            call.inner.keep_suspects(last="backward" not in program.captured.taps)
            call.inner.make_room({})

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
            self._results.judge(call, reference.results, program.rerun(program.untapped, snapshot).results)
            call.after_forward = {}
        elif not self._results.judge(call, expected, actual) and call.inner is None:
            return
        self._results.check_other_writes(call)
        call.reference = reference if call.chosen and "backward" in program.captured.taps else None

    def backward_done(self, call: WatchedCall, gradients: Results) -> None:
        """``gradients`` holds those that went in and those that came out, and is empty if none did."""
        incoming = {label: found for label, found in gradients.items() if label.startswith("grad:output:")}
        if call.reference is not None and incoming:
            call.snapshot.gradients = incoming
            for label in incoming:
                del gradients[label]
            with self._apart(call):
                self._check_backward(call, gradients)
        call.reference = None
        if call.inner is not None:
            call.inner.keep_suspects(last=True)
            return_free_memory()
        call.inputs, call.outputs, call.after_forward, call.earlier = {}, {}, {}, {}

    def _check_backward(self, call: WatchedCall, actual: Results) -> None:
        program, snapshot, inner = call.program, call.snapshot, call.inner
        assert call.reference is not None and snapshot.gradients is not None
        if inner is not None:
            inner.make_room(actual)
        expected = call.reference.backward(snapshot.gradients)
        if inner is not None:
            inner.compare_with(call.reference, expected)
            actual = inner.gradients(expected) | actual
            inner.keep_suspects(last=True)
        # The program still computes the gradient of a parameter that was frozen after tracing, for nobody.
        frozen = {f"grad:{label}" for label, tensor in snapshot.inputs.items() if tensor.stop_gradient}
        actual = {label: found for label, found in actual.items() if label not in frozen}
        expected_forward, call.reference = call.reference.results, None
        now = call.read()
        same = bool(call.after_forward) and not call.written_parameters()
        if not (same and all(identical(found, now[label]) for label, found in call.after_forward.items())):
            # Either the script or a backward kernel has written to an input or an output. Apart from the
            # script, only the kernel can.
            self._check_untapped(call, program.expected(snapshot))
        elif (
            self._results.judge(call, expected, actual)
            and inner is not None
            and self._seen_only_tapped[program]
        ):
            # Later the optimizer's state will fill the memory, and the reference would have to run again.
            self._seen_only_tapped[program] = call.writer = None
            self._check_untapped(call, expected_forward | expected)
            program.untapped.parameters.clear()
            del program.untapped

    def _check_untapped(self, call: WatchedCall, expected: Results) -> None:
        program = call.program
        try:
            actual = program.rerun(program.untapped, call.snapshot).results
        except CannotRun as error:  # the uncompiled program has just run on the same inputs
            self._log.undecided = f"without taps, {program.captured.name} fails: {error_line(str(error))}"
            raise
        self._results.judge(call, expected, actual)

    @contextlib.contextmanager
    def _apart(self, call: WatchedCall) -> Iterator[None]:
        """Run copies of the program. The script goes on if Paddle cannot."""
        known = self._log.symptom, len(self._log.overwrites), self._log.undecided
        try:
            with self._recorder.apart(f"checking {call.program.captured.name}"):
                yield
        except CannotRun as error:
            if call.writer is not None and self._log.symptom is None:
                call.writer.note(watched=False)
                call.writer.save()
            self._skip(f"{call.program.captured.name} failed when it was run again: {error_line(str(error))}")
        if known != (self._log.symptom, len(self._log.overwrites), self._log.undecided):
            self.save()
            self._recorder.status.update(following=False)

    def goes_on(self, step: int) -> bool:
        return not self._finished and self._log.symptom is None and self._schedule.goes_on(step)

    def close(self) -> None:
        """Run once without taps each program that has so far run only with them."""
        for program, call in self._seen_only_tapped.items():
            if call is not None and self._log.symptom is None:
                call.writer = call.inner = None  # that recording does not show what is found here
                with self._apart(call):
                    self._check_untapped(call, program.expected(call.snapshot))
        self._seen_only_tapped.clear()
        self.save()

    def save(self) -> None:
        has_news = self._log.symptom is not None or bool(self._log.overwrites)
        if has_news or (self._settings.watch and self._recorder.has_joined):
            write_sealed(
                self._recorder.writer.directory / WATCH_FILE,
                self._log.as_json() | {"compares": bool(self._settings.watch)},
            )
