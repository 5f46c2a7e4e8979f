"""Count steps, decide which calls to record, and stop when the last step is done."""

from __future__ import annotations

import contextlib
import math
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
    def goes_on(self, step: int) -> bool:
        """Say whether the script should run a step that comes after the last recorded one."""

    def save(self) -> None: ...

    def close(self) -> None: ...


class Recorder:
    def __init__(self, settings: Settings, status: Status) -> None:
        self.settings, self.status = settings, status
        self.step = 0
        self.turn = 0  # counts the compiled calls of this step
        self.has_optimizer = False
        self.watcher: CallWatcher | None = None
        beside_eager = settings.eager or settings.base == "eager"
        self.calls_per_step = CALLS_PER_STEP_BESIDE_EAGER if beside_eager else CALLS_PER_STEP
        self.is_apart = False
        self.in_function = False  # a `to_static` function is running
        self.counts: Counter[str] = Counter()  # see `cinnbisect.formats.run_files.ProcessFile`
        self._notices = list(status.notices)
        self._writer: ProcessWriter | None = None
        self._programs: dict[Captured, int] = {}
        self._too_large: dict[Captured, bool] = {}
        self._calls_this_step: Counter[Captured] = Counter()
        self._awaiting_backward: list[OpenCall] = []
        self._last_update = 0.0

    @property
    def writer(self) -> ProcessWriter:
        """A process joins the run when it first has something to say, so a launcher never does."""
        if self._writer is None:
            settings, run = self.settings, Path(self.settings.run)
            rank = current_rank()  # `distributed.spawn` sets it after Paddle is imported
            sibling = Path(settings.sibling, "tensors") if settings.sibling else None
            share = settings.budget / ranks_on_this_machine()
            self._writer = ProcessWriter(
                run, rank or 0, TensorStore(run / "tensors", share, sibling), settings.keep
            )
            self._writer.facts.update(environment.describe(), counts=self.counts, notices=self._notices)
            self._writer.save_facts()
            self.status.update(
                directory=self._writer.directory.name, rank=rank, environment=environment.for_replay()
            )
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

    @contextlib.contextmanager
    def apart(self, activity: str) -> Iterator[None]:
        """Within this block, backward passes are the agent's own and not the script's."""
        self.is_apart = True
        try:
            with ir.counting_kernels(False), ir.rounding_to_nearest(), self.status.doing(activity):
                yield
        finally:
            self.is_apart = False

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
            steps = sum(last - first + 1 for first, last in self.settings.steps)
            self._too_large[captured] = steps * _bytes_of(captured.ops, open_size) > self.settings.whole_bytes
        return self._too_large[captured]

    def was_too_large(self, captured: Captured) -> bool:
        return self._too_large.get(captured, False)

    def end_early(self) -> None:
        """Stop the base run of a large model, whose uncompiled program the compiled run executes anyway.

        Ranks may hold programs of different sizes, and must stop together, so they all go on.
        """
        if current_rank() is None:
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

    def end_step(self) -> None:
        self.collect()
        was_recorded = self.recording
        self.step, self.turn = self.step + 1, 0
        self.status.step = self.step
        self._calls_this_step.clear()
        if was_recorded and self._writer is not None:
            self._writer.save_facts()
        if (
            was_recorded
            or self.step == self.settings.last_step + 2
            or time.monotonic() - self._last_update > 0.5
        ):
            self._last_update = time.monotonic()
            if self.watcher is not None:
                self.watcher.save()
            # Without an optimizer, the last step's backward call may be yet to come.
            done = self.step > self.settings.last_step + (not self.has_optimizer)
            self.status.update(step=self.step, done=done, watching=self._is_watching_on())

    def _is_watching_on(self) -> bool:
        late = self.step > self.settings.last_step
        return late and self.watcher is not None and self.watcher.goes_on(self.step)

    def stop_if_done(self) -> None:
        late = self.step > self.settings.last_step
        if late and os.getpid() == self.status.pid and not self._is_watching_on():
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
        os._exit(0)

    def close(self) -> None:
        with self.status.own_work():
            self.collect(everything=True)
            if self.watcher is not None and self.status.has_failed:
                self.watcher.save()
            elif self.watcher is not None:
                self.status.update(watching=True)  # or the runner would not wait for the last checks
                self.watcher.close()
                self.status.update(watching=False)
            if self._writer is not None:
                self._writer.save_facts()
            self.status.update(step=self.step, counts=self.counts)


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
