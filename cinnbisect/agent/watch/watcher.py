"""See each compiled call through: take its inputs, and run the uncompiled program on them too."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..common.agreement import numbers
from ..common.compare import identical
from ..common.error_text import error_line, is_device_fault
from ..common.labels import GRAD, OUTPUT
from ..common.sealed import write_sealed
from ..common.settings import WATCH_FILE
from ..common.watch import ALL_NAN, Symptom
from ..pir import generators, ir
from ..recording.captured import Captured
from ..recording.held_tensors import return_free_memory
from ..recording.recorder import Recorder
from ..recording.writer import HeldCall
from .call import WatchedCall
from .execution import GOT, CannotRun, CopyLoader, Results, Snapshot, Tensors, checksum, read_all
from .given import Given, only_computes
from .inner_values import InnerValues
from .log import WatchLog
from .program import WatchedProgram
from .results import ResultJudge
from .schedule import Schedule


class Watcher:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._settings = recorder, recorder.settings
        recorder.watchers.append(self)
        recorder.on_fork.append(self._start)
        recorder.before_ending.append(self._wait_for_questions)
        self._start()

    def _start(self) -> None:
        self._schedule, self._log = Schedule(), WatchLog(covered=0, compares=bool(self._settings.watch))
        self._results = ResultJudge(self._recorder, self._log)
        self._programs: dict[Captured, WatchedProgram] = {}
        self._last_outputs: dict[WatchedProgram, dict[str, Any]] = {}  # weak references
        # Taps can hide a fault in how buffers are reused. Here is each program's last call, until the
        # program has been checked without them.
        self._seen_only_tapped: dict[WatchedProgram, WatchedCall | None] = {}
        # By program and half: the calls whose results were all NaN, and whether any was finite.
        self._void: Counter[tuple[WatchedProgram, bool]] = Counter()
        self._was_finite: set[tuple[WatchedProgram, bool]] = set()

    @property
    def has_symptom(self) -> bool:
        return self._log.symptom is not None and not self._log.symptom.within_tolerance

    @property
    def covers_reuse(self) -> bool:
        """Say whether a reused buffer is either seen by the watch, or of no interest, as in a base run."""
        is_base = self._settings.compiler == "none" and self._settings.base is None
        return bool(self._settings.watch) or is_base

    def known_program(self, captured: Captured) -> WatchedProgram | None:
        return self._programs.get(captured)

    def add_program(self, captured: Captured, loader: CopyLoader, given: Given) -> WatchedProgram:
        self._programs[captured] = WatchedProgram(
            captured, loader, self._settings.watch == "undecomposed", given
        )
        return self._programs[captured]

    def will_compare(self, captured: Captured) -> bool:
        """A program that the compiler left as it was has nothing to be compared with."""
        return self._settings.watch == "undecomposed" or (bool(self._settings.watch) and captured.changed)

    def judges_in_memory(self, program: WatchedProgram, inputs: Tensors | None) -> bool:
        """Both runs decide this, and must decide alike. So it depends on the uncompiled program alone."""
        if inputs is None or not all(tensor.is_dense() for tensor in inputs.values()):
            return False
        large = self._recorder.is_too_large(program.captured, program.smallest_open_size(inputs))
        return large and only_computes(program.captured.ops)

    def begin(
        self, program: WatchedProgram, inputs: Tensors | None, with_gradients: bool, large: bool = False
    ) -> WatchedCall | None:
        """Enter a call in the ledger, and take its inputs unless nothing will be asked about it."""
        recorder, log, name = self._recorder, self._log, program.captured.name
        step, compares = recorder.step, self.will_compare(program.captured)
        is_due = not recorder.is_sampled(step)
        log.calls += 1
        recorder.counts["due_calls"] += is_due
        dense = inputs is not None and all(tensor.is_dense() for tensor in inputs.values())
        obstacle = program.why_incomparable or ("" if dense else "an input is not a dense tensor")
        if self._settings.watch and not compares:
            log.unchanged += 1
            log.cover(is_due)
        elif compares and obstacle and is_due:
            self._skip(f"in {name}, {obstacle}")
        if inputs is None or program.given.obstacle or not dense:
            return None
        if large and (not self._settings.watch or self._results.is_settled):
            return None
        # A large program is compared even if the compiler left it alone, since its tensors are not kept.
        wanted = recorder.recording or not self.has_symptom
        comparable = (compares and wanted and not obstacle) or (large and recorder.recording)
        # Without a reference, a recorded call can still be searched for a value that gets overwritten.
        if not (comparable or (recorder.recording and not program.given.ops)):
            return None
        chosen = comparable and (is_due or self._schedule.wants(step, program, inputs))
        snapshot = Snapshot(inputs, program.written, with_gradients, thorough=chosen)
        call = WatchedCall(
            program, step, recorder.turn, inputs, snapshot, comparable, chosen, is_due and compares
        )
        if chosen:
            call.checksums = {label: checksum(inputs[label]) for label in snapshot.shared}
            alive = {label: found() for label, found in self._last_outputs.get(program, {}).items()}
            for label, (array, dtype) in read_all({k: t for k, t in alive.items() if t is not None}).items():
                call.earlier[label] = alive[label], (array.copy(), dtype)
        return call

    def is_accounted_for(self, captured: Captured, call: WatchedCall | None) -> bool:
        """Say whether the ledger answers for a call, so that its groups need not all be judged."""
        return bool(self._settings.watch) and (not self.will_compare(captured) or bool(call and call.chosen))

    def _skip(self, reason: str) -> None:
        is_news = reason not in self._log.unwatched
        self._log.skip(reason)
        if is_news:
            self._recorder.save()

    @contextlib.contextmanager
    def drawing(self, program: WatchedProgram) -> Iterator[None]:
        """Where the reference must draw the call's numbers again, nothing may come between the draws."""
        with contextlib.ExitStack() as stack:
            if program.given.redraws and self.will_compare(program.captured):
                stack.enter_context(generators.reserved())
                stack.enter_context(program.ordering())
            yield

    @contextlib.contextmanager
    def running(self, call: WatchedCall | None, activity: str) -> Iterator[None]:
        """The script may catch what its compiled call raises, and go on. So that is noted here."""
        try:
            with self._recorder.status.doing(activity), self._recorder.allowance.running():
                yield
        except Exception as error:
            if call is not None:
                with self._recorder.status.own_work(), ir.eager_mode():
                    self._raised(call, error)
            raise

    def forward_done(self, call: WatchedCall, outputs: Tensors, others: Results, tapped: Results) -> None:
        """``others`` are the results that only taps show. ``tapped`` holds the outputs as first written."""
        program = call.program
        self._last_outputs[program] = {label: weakref.ref(tensor) for label, tensor in outputs.items()}
        call.outputs = {label: tensor.detach() for label, tensor in outputs.items()}
        call.snapshot.fed = _take(others, GOT)
        if isinstance(call.writer, HeldCall):
            call.inner = InnerValues(call.writer, program, call.snapshot, self._results.tolerance)
        with self._apart(call):
            returned = read_all({label: outputs[label] for label in tapped if label in outputs})
            if any(not identical(tapped[label], found) for label, found in returned.items()):
                self._results.look_for_overwrites(call)
            sampled = call.comparable and self._recorder.is_sampled(call.step)
            if (sampled and self._schedule.jumps(program, call.outputs)) or call.chosen:
                self._check_forward(call, others)
        if call.inner is not None:
            call.inner.keep_suspects(last="backward" not in program.captured.taps)
            call.inner.make_room({})

    def _check_forward(self, call: WatchedCall, others: Results) -> None:
        program, snapshot = call.program, call.snapshot
        if call.inner is not None:
            call.inner.make_room({})
        reference = program.start_reference(snapshot, tapped=call.inner is not None)
        if call.inner is not None:
            call.inner.compare_with(reference, {})
        self._log.add_call(call.step, self._recorder.is_sampled(call.step))
        if not self._recorder.tapping:
            self._seen_only_tapped[program] = None
        elif self._seen_only_tapped.get(program, call) is not None:
            self._seen_only_tapped[program] = call
        call.after_forward = {label: (array.copy(), dtype) for label, (array, dtype) in call.read().items()}
        expected, actual = reference.results, call.after_forward | others
        if not call.chosen:  # the script's call had no taps on its gradients
            expected = {label: found for label, found in expected.items() if label in actual}
        is_right = self._results.judge(call, expected, actual)
        if is_right:
            self._account(call, expected, backward=False)
            self._repeat(call, expected)
        if is_right or call.inner is not None:
            self._results.check_other_writes(call)
            call.reference = reference if call.chosen and "backward" in program.captured.taps else None

    def _account(self, call: WatchedCall, expected: Results, backward: bool) -> None:
        """NaN agrees with NaN, whatever a kernel does, so a call whose results are all NaN covers nothing.

        A loss scaler skips such steps, and so may a script. They are let off once another call has shown the
        program to be right: any call for the backward half, and a later one for the forward half.
        """
        if not call.is_due:
            return
        key, log = (call.program, backward), self._log
        reason = f"in {call.program.captured.name}, {ALL_NAN}"
        if not _is_void(expected, GRAD) and not _is_void(expected, OUTPUT):
            self._was_finite.add(key)
            forgiven = self._void.pop(key, 0)
            log.cover(forgiven + (not backward))
            log.skip(reason, -forgiven)
        elif not (backward and key in self._was_finite):
            self._void[key] += 1
            call.is_due = False  # it must not be counted again in its backward half
            log.cover(-backward)
            self._skip(reason)

    def backward_done(self, call: WatchedCall, results: Results) -> None:
        """``results`` holds the gradients that went in and those that came out, and is empty if none did."""
        incoming = _take(results, GRAD + OUTPUT)
        call.snapshot.fed |= _take(results, GOT)
        if call.reference is not None and incoming:
            call.snapshot.gradients = incoming
            with self._apart(call):
                self._check_backward(call, results)
        call.reference = None
        if call.inner is not None:
            call.inner.keep_suspects(last=True)
            return_free_memory()
        call.inputs, call.outputs, call.after_forward, call.earlier = {}, {}, {}, {}

    def _check_backward(self, call: WatchedCall, actual: Results) -> None:
        program, snapshot, inner, reference = call.program, call.snapshot, call.inner, call.reference
        assert reference is not None
        if (error := self._recorder.backward_error) and self._raises_again(call):
            self._raised(call, error)
            return
        now = call.read()
        changed = {k: now[k] for k, before in call.after_forward.items() if not identical(before, now[k])}
        if changed or call.written_parameters():
            # An input or an output has changed since the forward call. If it also changes when the compiled
            # program runs alone, a backward kernel wrote to it. If not, the script did, as by a second call
            # that updates a batch norm. The reference then gets the same writes.
            if not self._check_untapped(call, program.start_reference(snapshot).finish()):
                return
            snapshot.later = {label: (array.copy(), dtype) for label, (array, dtype) in changed.items()}
        if inner is not None:
            inner.make_room(actual)
        expected, call.reference = reference.backward(), None
        if inner is not None:
            inner.compare_with(reference, expected)
            actual = inner.gradients(expected) | actual
            inner.keep_suspects(last=True)
        # The program still computes the gradient of a parameter that was frozen after tracing, for nobody.
        frozen = {GRAD + label for label, tensor in snapshot.inputs.items() if tensor.stop_gradient}
        if self._results.judge(call, expected, {k: found for k, found in actual.items() if k not in frozen}):
            self._account(call, expected, backward=True)
            self._repeat(call, reference.results | snapshot.later | expected)
            if inner is not None and self._seen_only_tapped[program]:
                # Later the optimizer's state will fill the memory, and the reference would have to run again.
                self._seen_only_tapped[program] = call.writer = None
                self._check_untapped(call, reference.results | snapshot.later | expected)
                program.untapped.parameters.clear()

    def _repeat(self, call: WatchedCall, expected: Results) -> None:
        if [call.step, call.turn] in self._settings.focus:
            runs = (self._check_untapped(call, expected) for _ in range(self._settings.repeats))
            self._log.repeated = sum(itertools.takewhile(bool, runs))

    def _raises_again(self, call: WatchedCall) -> bool:
        """The script's backward pass has raised, in this call or anywhere else."""
        return bool(call.program.rerun(call.program.untapped, call.snapshot, may_raise=True).error)

    def _check_untapped(self, call: WatchedCall, expected: Results) -> bool:
        return self._results.judge(
            call, expected, call.program.rerun(call.program.untapped, call.snapshot).results
        )

    def _raised(self, call: WatchedCall, error: BaseException) -> None:
        text = error_line(f"{type(error).__name__}: {error}")
        if not call.comparable or is_device_fault(text) or isinstance(error, MemoryError):
            if call.is_due:
                self._skip(f"{call.program.captured.name} raised {text}")
            return
        is_forward = call.snapshot.gradients is None
        if is_forward:
            call.program = call.program.with_own_draws()
        call.writer = call.inner = None
        with self._recorder.status.keeping_activity(), self._apart(call):
            try:
                call.program.start_reference(call.snapshot).finish()
            except CannotRun:
                if call.program.given.ops:  # it may merely lack what those would have given
                    raise
                self._log.cover(call.is_due and is_forward)
                return
            self._results.report(call, "", None, lambda _: False, error=text)

    @contextlib.contextmanager
    def compiling(self, name: str, key: str) -> Iterator[None]:
        """If the compiler raises, the script may catch that too, and go on without the call."""
        recorder = self._recorder
        recorder.allowance.note_compiling()
        try:
            yield
        except Exception as error:
            if self._settings.watch and not self.has_symptom and recorder.has_joined:
                text = error_line(f"{type(error).__name__}: {error}")
                self._log.symptom = Symptom(
                    recorder.step, recorder.turn, "forward", name, key, "", error=text
                )
                self._results.failing = None
                recorder.save()
            raise

    @contextlib.contextmanager
    def _apart(self, call: WatchedCall) -> Iterator[None]:
        """Run copies of the program. If Paddle cannot, the script goes on, but there will be no match."""
        name, known = call.program.captured.name, (len(self._log.overwrites), self._log.undecided)
        try:
            with self._recorder.apart(f"checking {name}"):
                yield
        except CannotRun as error:
            self._recorder.status.update(following=False)
            if call.comparable:
                self._log.undecided = (
                    f"{name} could not be checked at step {call.step}, as its copy raised {error}"
                )
        if self._recorder.is_child or known != (len(self._log.overwrites), self._log.undecided):
            self._recorder.save()

    def close(self) -> None:
        """Run once without taps each program that has so far run only with them."""
        for program, call in self._seen_only_tapped.items():
            if call is not None and not self.has_symptom and not self._recorder.status.has_failed:
                call.writer = call.inner = None  # that recording does not show what is found here
                with self._apart(call):
                    self._check_untapped(call, program.start_reference(call.snapshot).finish())
        self._seen_only_tapped.clear()
        failing = self._results.failing
        if failing is not None and failing.symptom.within_tolerance:
            with self._recorder.apart("recording a call again"), contextlib.suppress(CannotRun):
                failing.record()

    def _wait_for_questions(self) -> None:
        failing = self._results.failing
        if self._settings.holds and failing is not None and failing.symptom.call is not None:
            for request in self._recorder.status.requests():
                with self._recorder.apart("running the failing call again"):
                    if "overwrites" not in request:
                        failing.answer(request)
                    elif self._results.put_off is not None:
                        with contextlib.suppress(CannotRun):
                            self._results.look_for_overwrites(self._results.put_off)
                self._recorder.save()

    def save(self) -> None:
        has_news = self._log.symptom is not None or bool(self._log.overwrites)
        if has_news or (self._settings.watch and self._recorder.has_joined):
            write_sealed(self._recorder.writer.directory / WATCH_FILE, self._log)


def _take(results: Results, prefix: str) -> Results:
    return {label: results.pop(label) for label in list(results) if label.startswith(prefix)}


def _is_void(results: Results, prefix: str) -> bool:
    """Say whether most of some results are mostly NaN. An overflow also leaves infinite gradients."""
    is_void = (lambda array: ~np.isfinite(array)) if prefix == GRAD else np.isnan
    found = [copy for label, copy in results.items() if label.startswith(prefix) and "float" in copy[1]]
    samples = (numbers((np.asarray(array.flat[:: array.size // 16 | 1]), dtype)) for array, dtype in found)
    return 2 * sum(2 * int(np.count_nonzero(is_void(sample))) > sample.size for sample in samples) > len(
        found
    )
