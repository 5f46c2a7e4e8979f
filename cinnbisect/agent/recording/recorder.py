"""Count steps, decide which calls to record, and stop when the last step is done."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Protocol

import paddle
from numpy.typing import NDArray

from ..common.settings import Settings, current_rank, ranks_on_this_machine
from ..common.status import Status
from ..common.store import TensorStore
from ..pir import ir
from . import environment
from .allowance import Allowance
from .captured import Captured
from .writer import CallWriter, HeldCall, ProcessWriter

# Of each program. The watch checks the results of the other calls, but cannot compare them with eager
# mode, so more are recorded for that comparison.
CALLS_PER_STEP, CALLS_PER_STEP_BESIDE_EAGER = 3, 32
LONG_STEP_CALLS = 100  # from here on, progress says that the step has not ended
# The tapped program has an executor of its own, and some kernels go wrong only once theirs has
# cached something. So it also runs, unrecorded, for this many steps before a recorded one.
WARM_UP_STEPS = 2

Read = Callable[[str], "tuple[NDArray[Any], str] | None"]  # a parameter, by name


@dataclass(eq=False)
class OpenCall:
    """A call whose backward half may be yet to run. Without a writer, its taps are only emptied."""

    captured: Captured
    scope: Any
    writer: CallWriter | None
    tapped: bool = True  # otherwise the call ran a copy that lacks the taps on inner values
    after_backward: Callable[[dict[int, ir.Copy]], None] | None = None  # is given what the taps copied


class CallWatcher(Protocol):
    @property
    def has_symptom(self) -> bool:
        """Say whether the answer is known, so that the script need not go on."""

    def save(self) -> None: ...

    def close(self) -> None: ...


class Recorder:
    def __init__(self, settings: Settings, status: Status) -> None:
        self.settings, self.status = settings, status
        self.has_optimizer = False
        self.watchers: list[CallWatcher] = []
        self.on_fork: list[Callable[[], None]] = []  # each forgets what the parent process saw
        self.on_test: list[Callable[[], None]] = []  # called between unit tests
        self.before_ending: list[Callable[[], None]] = []  # once all is saved
        beside_eager = settings.eager or settings.base == "eager"
        self.calls_per_step = CALLS_PER_STEP_BESIDE_EAGER if beside_eager else CALLS_PER_STEP
        self.is_apart = False
        self.in_function = False  # a `to_static` function is running
        self.backward_error: BaseException | None = (
            None  # while the calls of a failed backward pass are seen to
        )
        self._asked = [list(steps) for steps in settings.steps]
        self._too_large: dict[Captured, bool] = {}
        self.runs_to_its_end = False
        self._start()

    def _start(self) -> None:
        self.step = 0
        self.turn = 0  # counts the compiled calls of this step
        self.counts: Counter[str] = Counter()  # see `cinnbisect.formats.run_files.ProcessFile`
        self.allowance = Allowance(self.settings)
        self.is_child = False  # whoever started it may end it without a word, so it saves after each call
        self._notices = list(self.status.notices)
        self._writer: ProcessWriter | None = None
        self._programs: dict[Captured, int] = {}
        self._calls_this_step: Counter[Captured] = Counter()
        self._awaiting_backward: list[OpenCall] = []
        self._last_update, self._is_closed = 0.0, False

    def enter_process(self) -> None:
        """A forked process becomes one of the run's when it first reaches compiled code."""
        if os.getpid() != self.status.pid:
            self.runs_to_its_end |= self.has_joined  # its parent is the one to be stopped
            self.status.start()
            self.settings.steps = [list(steps) for steps in self._asked]
            self._start()
            self.is_child = True
            for forget in self.on_fork:
                forget()
        self.status.reach_compiler()

    @property
    def writer(self) -> ProcessWriter:
        """A process joins the run when it first has something to say, so a launcher never does."""
        if self._writer is None:
            settings, run = self.settings, Path(self.settings.run)
            rank = current_rank()  # `distributed.spawn` sets it after Paddle is imported
            sibling = Path(settings.sibling, "tensors") if settings.sibling else None
            share = settings.budget / ranks_on_this_machine()
            self._writer = ProcessWriter(run, rank or 0, TensorStore(run / "tensors", share, sibling))
            self._writer.facts.update(environment.describe(), counts=self.counts, notices=self._notices)
            self._writer.save_facts()
            self.is_child |= multiprocessing.current_process().daemon  # a pool's worker
            name, variables = self._writer.directory.name, environment.for_replay()
            self.status.update(directory=name, rank=rank, environment=variables, is_child=self.is_child)
        return self._writer

    @property
    def has_joined(self) -> bool:
        return self._writer is not None

    @property
    def rank(self) -> int:
        return current_rank() or 0

    @property
    def recording(self) -> bool:
        return self.settings.records(self.step)

    @property
    def tapping(self) -> bool:
        return any(self.settings.records(self.step + ahead) for ahead in range(WARM_UP_STEPS + 1))

    def is_sampled(self, step: int) -> bool:
        """Say whether a step is only on the way to one that was asked for."""
        return step < self.settings.last_step and not self.settings.records(step)

    def record_next_steps(self) -> None:
        self.settings.steps.append([self.step + 1, self.step + 2 + WARM_UP_STEPS])
        self.status.update(done=False)

    def begin_test(self) -> None:
        """Each unit test is a script of its own, with its own first steps and its own faults."""
        if not self.settings.bounded and os.getpid() == self.status.pid:
            if self.turn:
                self.end_step()
            self.has_optimizer, self.runs_to_its_end = False, True
            for action in self.on_test:
                action()
            own = ([self.step + first, self.step + last] for first, last in self._asked)
            self.settings.steps += [steps for steps in own if steps not in self.settings.steps]

    @contextlib.contextmanager
    def apart(self, activity: str) -> Iterator[None]:
        """Within this block, backward passes are the agent's own and not the script's."""
        was_apart, self.is_apart, doing = self.is_apart, True, self.status.doing(activity)
        try:
            with ir.counting_kernels(False), ir.rounding_to_nearest(), self.allowance.running(), doing:
                yield
        finally:
            self.is_apart = was_apart

    def notice(self, text: str) -> None:
        if text not in self._notices:
            self._notices.append(text)
            if self._writer is not None:
                self._writer.save_facts()

    def leave_out(self, why: str) -> None:
        """Note that some programs run unrecorded. If all of them do, this explains the empty run."""
        self.notice(why)
        self.status.update(unrecorded=why)

    def is_too_large(self, captured: Captured, open_size: int) -> bool:
        """Say whether a program's tensors are too many to keep. ``open_size`` stands for a size of -1."""
        if captured not in self._too_large:
            steps = sum(last - first + 1 for first, last in self._asked)
            self._too_large[captured] = steps * _bytes_of(captured.ops, open_size) > self.settings.whole_bytes
        return self._too_large[captured]

    def was_too_large(self, captured: Captured) -> bool:
        return self._too_large.get(captured, False)

    def end_early(self) -> None:
        """Stop the base run of a large model, whose uncompiled program the compiled run executes anyway.

        Ranks may hold programs of different sizes, and must stop together, so they all go on.
        """
        if current_rank() is None and not self.runs_to_its_end:
            self.counts["ended_early"] = 1
            self.stop()

    def skip(self) -> None:
        """Count a call that is not recorded, although its step may be."""
        self.turn += 1

    def begin(self, captured: Captured, read: Read, held: bool = False) -> CallWriter | None:
        """Start to record a call, if it is one of those asked for. A ``held`` one is judged in memory."""
        turn, self.turn = self.turn, self.turn + 1
        if not self.recording:
            return None
        self._calls_this_step[captured] += 1
        if (
            self._calls_this_step[captured] > self.calls_per_step
            and [self.step, turn] not in self.settings.focus
        ):
            self.counts["skipped_calls"] += 1
            if self._calls_this_step[captured] % LONG_STEP_CALLS == 0:
                self.status.update(long_step=[self.step, self._calls_this_step[captured]])
            return None
        call = self.start_call(captured, self.step, held)
        if held:
            self.notice(
                "the model is large, so its tensors were compared in memory and only the suspects' were "
                "kept. A larger --budget keeps them all"
            )
        else:
            call.add_all(_read_all(captured.parameters, read))
        self.counts["compiled_ops"] += sum(node["kind"] != "constant" for node in _forward_ops(captured))
        return call

    def start_call(self, captured: Captured, step: int, held: bool = False) -> CallWriter:
        return self.writer.start_call(self._number_of(captured), step, held)

    def _number_of(self, captured: Captured) -> int:
        if captured not in self._programs:
            program: dict[str, Any] = {"key": captured.key, "name": captured.name, "ops": captured.ops}
            program["kernels"] = captured.kernels
            try:
                program["replay_values"] = captured.flat.save(self.writer.next_replay_path)
            except (ValueError, RuntimeError, NotImplementedError) as error:
                self.writer.next_replay_path.unlink(missing_ok=True)
                self.notice(f"Paddle could not save {captured.name} for replay: {str(error).strip()[:200]}")
            self._programs[captured] = self.writer.add_program(program, captured.dumps)
        return self._programs[captured]

    def forward_done(self, call: OpenCall, read: Read) -> dict[str, ir.Copy]:
        """Return what the taps copied of the program's outputs."""
        if isinstance(call.writer, HeldCall):  # the watch sees a stray write to the other parameters
            states = _read_all(call.captured.states, read)
            call.writer.held.update({value: (array.copy(), dtype) for value, array, dtype in states})
        elif call.writer is not None:
            captured = call.captured
            before = {value: captured.parameters[name] for name, value in captured.watched.items()}
            call.writer.add_all(_read_all(captured.states | captured.watched, read), unless_like=before)
        copies = self._drain(call, "forward")
        if "backward" in call.captured.taps and (call.tapped or call.after_backward):
            self._awaiting_backward.append(call)
        graph = call.captured.kernels or call.captured.ops
        return {k: copies[v] for k, v in graph["outputs"].items() if k.startswith("output:") and v in copies}

    def collect(self, everything: bool = False) -> None:
        """Take the gradients of the calls that are over: Paddle then offers their scopes for reuse."""
        for call in [c for c in self._awaiting_backward if everything or c.scope._can_reused]:
            self._awaiting_backward.remove(call)
            copies = self._drain(call, "backward")
            if call.after_backward is not None:
                call.after_backward(copies)

    def _drain(self, call: OpenCall, half: str) -> dict[int, ir.Copy]:
        wanted = call.writer is not None or (half == "backward" and call.after_backward is not None)
        copies = call.captured.taps[half].read(call.scope, wanted) if call.tapped else {}
        if call.writer is not None:
            call.writer.add_and_save(copies)
        return copies

    def backward_failed(self, error: BaseException) -> None:
        self.backward_error = error
        with self.status.keeping_activity():
            self.collect(everything=True)
        self.backward_error = None

    def end_step(self) -> None:
        self.collect()
        was_recorded = self.recording
        self.step, self.turn = self.step + 1, 0
        self.status.step = self.step
        self._calls_this_step.clear()
        self.allowance.end_step(counts=self.step > self.settings.last_step + 1)
        is_first_late = self.step == self.settings.last_step + 2
        if was_recorded or is_first_late or time.monotonic() - self._last_update > 0.5:
            self._last_update = time.monotonic()
            self.save()
            # Without an optimizer, the last step's backward call may be yet to come.
            done = self.step > self.settings.last_step + (not self.has_optimizer)
            watching = self.step > self.settings.last_step and self._goes_on()
            self.status.update(step=self.step, done=done, watching=watching, watch_used=self.allowance.used)

    def save(self) -> None:
        for watcher in self.watchers:
            watcher.save()
        if self._writer is not None:
            self._writer.save_facts()

    def _goes_on(self) -> bool:
        """Say whether to run a step that comes after the last recorded one."""
        if self.runs_to_its_end:
            return True
        watches = bool(self.settings.watch) or self.settings.eager_watch
        return watches and not any(w.has_symptom for w in self.watchers) and self.allowance.admits(self.step)

    def stop_if_done(self) -> None:
        """This is asked only where a step starts, so the script is never stopped as it saves or cleans up."""
        late = self.step > self.settings.last_step
        if late and not self.turn and os.getpid() == self.status.pid and not self._goes_on():
            self.stop()

    def stop(self) -> NoReturn:
        """Wait here to be ended. Ranks stop together, so the runner decides when."""
        if not self.has_optimizer:
            self.notice(
                "the script had made no optimizer when it was stopped, so each call counted as a step"
            )
        self.close()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        paddle.disable_signal_handler()  # or the log would end with a fatal error
        self.status.update(done=True, waiting=True, watching=False)
        while os.path.isdir(self.settings.status):
            time.sleep(0.1)
        self.status.quit()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        with self.status.own_work(), self.status.keeping_activity(), ir.eager_mode():
            self.status.update(following=True)  # or the runner would not wait for the last checks
            self.collect(everything=True)
            for watcher in self.watchers:
                watcher.close()
            self.save()
            self.status.update(step=self.step, counts=self.counts, watching=False, following=False)
            for action in self.before_ending:
                action()


def _bytes_of(graph: dict[str, Any], open_size: int) -> float:
    def width(dtype: str) -> float:
        bits = re.search(r"\d+", dtype)
        return int(bits[0]) / 8 if bits else 1

    sizes = ((dtype, [open_size if size < 0 else size for size in shape]) for dtype, shape in graph["values"])
    return sum(width(dtype) * math.prod(shape) for dtype, shape in sizes)


def _forward_ops(captured: Captured) -> list[dict[str, Any]]:
    return [node for node in captured.ops["nodes"] if node["phase"] == "forward"]


def _read_all(values: dict[str, int], read: Read) -> Iterator[tuple[int, NDArray[Any], str]]:
    for name, value in values.items():
        found = read(name)
        if found is not None:
            yield value, *found
