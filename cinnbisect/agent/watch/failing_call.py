"""The call that went wrong, kept so that it can be recorded, asked for tensors and cured.

Another launch could not take its place. A real job takes minutes to get there, a flaky fault may not come
back, and CINN numbers its values anew each time. So before it ends, the script's process waits for the
command, which walks the recording and then asks for what it still lacks.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator

from ..common.agreement import Copy
from ..common.compare import Tolerance, identical
from ..common.labels import STATE
from ..common.minimize import clean_calls_needed
from ..common.sealed import write_sealed
from ..common.settings import CURE_FILE
from ..common.watch import CureRequest, CureTrials, Replacement, Symptom
from ..pir.graph import Json
from ..recording.recorder import WARM_UP_STEPS, Recorder
from ..recording.writer import CallWriter, HeldCall
from . import cure
from .execution import CannotRun, Results, Snapshot, Variant, read_all
from .inner_values import InnerValues
from .program import Rerun, WatchedProgram

# Some kernels go wrong only once their executor has cached something, so a call gets this many runs at least.
FEWEST_RUNS = WARM_UP_STEPS + 1
# A race may show once in many runs. A fault of one call in ten stays away for 64 runs once in 1,000 times.
MOST_RUNS, SECONDS_OF_RUNS = 64, 5
RUNS_FOR_A_RATE, SECONDS_FOR_A_RATE = 16, 1  # if every run is wrong, either is enough to say so


class FailingCall:
    def __init__(
        self,
        symptom: Symptom,
        program: WatchedProgram,
        snapshot: Snapshot,
        are_wrong: Callable[[Results], bool],
        writer: CallWriter | None,
        recorder: Recorder,
    ) -> None:
        """``writer`` has recorded the script's own call, if anything has."""
        self.symptom, self._program, self._snapshot, self._are_wrong = symptom, program, snapshot, are_wrong
        self._writer, self._recorder = writer, recorder
        snapshot.outlive_the_step()

    def _runs(self, variant: Variant, fewest: int, most: int) -> Iterator[Rerun | None]:
        """Run the call again and again. Yield each run that goes wrong, and None for each that does not."""
        deadline = None
        for number in itertools.count():
            if number >= most or (number >= fewest and deadline and time.monotonic() > deadline):
                return
            rerun = self._program.rerun(variant, self._snapshot, may_raise=bool(self.symptom.error))
            deadline = deadline or time.monotonic() + SECONDS_OF_RUNS  # the first run builds the executor
            yield (
                rerun if rerun.error or (not self.symptom.error and self._are_wrong(rerun.results)) else None
            )

    @functools.cached_property
    def _tapped(self) -> Variant:
        copy = self._program.editable()
        wanted = {value for taps in self._program.captured.taps.values() for value in taps.keys}
        return self._program.load(copy.halves, copy.tap(wanted), sequential=bool(self.symptom.error))

    def _wrong_tensors(self) -> dict[int, Copy] | None:
        """Return all tensors of a run with taps that goes wrong, by value. None if no run does."""
        program, graph = self._program, self._program.graph
        rerun = next(filter(None, self._runs(self._tapped, FEWEST_RUNS, MOST_RUNS)), None)
        if rerun is None:
            return None
        tensors = dict(rerun.tapped)
        if rerun.error:
            self.symptom.kernel = self._first_that_did_not_run(tensors)
        for label, before in read_all(self._snapshot.inputs).items():
            if label in graph["inputs"]:
                tensors.setdefault(graph["inputs"][label], before)
            state, after = graph["outputs"].get(STATE + label), rerun.results.get(STATE + label)
            if state is not None and after and (label in program.written or not identical(before, after)):
                tensors[state] = after
        return tensors

    def _first_that_did_not_run(self, tensors: dict[int, Copy]) -> int | None:
        """The kernels ran one after the other, each followed by its taps."""
        tapped = {value for taps in self._tapped.taps.values() for value in taps.keys}
        for index, node in enumerate(self._program.graph["nodes"]):
            due = tapped.intersection(node.get("outputs", ()))
            if due and "/" not in node["block"] and due.isdisjoint(tensors):
                return index
        return None

    def record(self) -> None:
        """Unless the script's own call was recorded, run it again with taps, and store that."""
        program, snapshot, recorder = self._program, self._snapshot, self._recorder
        if self._writer is not None or (tensors := self._wrong_tensors()) is None:
            return
        held = recorder.was_too_large(program.captured) and not self.symptom.error
        call = self._writer = recorder.start_call(program.captured, self.symptom.step, held)
        call.note(watched=True, rerun=True)
        call.add_and_save(tensors)
        if isinstance(call, HeldCall):
            tensors.clear()
            inner = InnerValues(
                call, program, snapshot, Tolerance(recorder.settings.rtol, recorder.settings.atol)
            )
            reference = program.start_reference(snapshot, tapped=True)
            inner.compare_with(reference, reference.backward() if snapshot.gradients else {})
            inner.keep_suspects(last=True)
        call.save()
        self.symptom.call = call.number

    def answer(self, request: Json) -> None:
        """Do what the command asks. It finds the answer in the run directory."""
        with contextlib.suppress(CannotRun):
            if "fetch" in request:
                self._fetch(request["fetch"], request["room"])
            else:
                plan = CureRequest(request["suspects"], [Replacement(**r) for r in request["replacements"]])
                write_sealed(self._recorder.writer.directory / CURE_FILE, self._cure(plan))

    def _fetch(self, values: list[int], room: float) -> None:
        if self._writer is not None and (tensors := self._wrong_tensors()):
            self._writer.add_suspects({value: tensors[value] for value in values if value in tensors}, room)

    def _cure(self, plan: CureRequest) -> CureTrials:
        symptom = self.symptom
        if not (runs_to_fail := self._measure_rate()):  # then no replacement could prove anything
            return CureTrials(repeats=False)
        flaky = symptom.wrong_calls < symptom.calls
        clean = clean_calls_needed(symptom.wrong_calls, symptom.calls) if flaky else runs_to_fail
        trials = itertools.count(1)

        def is_right(variant: Variant) -> bool:
            with self._recorder.status.doing(f"trying a cure, trial {next(trials)}"):
                return not any(self._runs(variant, clean, clean))

        return cure.search(self._program, plan, is_right)

    def _measure_rate(self) -> int:
        """Count how often a fresh copy of the program goes wrong. Return the runs that this takes, or 0."""
        wrong: list[bool] = []
        start = time.process_time()
        for rerun in self._runs(self._program.untapped, 1, MOST_RUNS):
            wrong.append(rerun is not None)
            warm = wrong[min(wrong.index(True), WARM_UP_STEPS) :] if any(wrong) else wrong
            is_slow = len(warm) >= FEWEST_RUNS and time.process_time() - start > SECONDS_FOR_A_RATE
            if all(warm) and (len(warm) == RUNS_FOR_A_RATE or is_slow or self._snapshot.is_large):
                break
        self.symptom.wrong_calls, self.symptom.calls = 1 + sum(warm), 1 + len(warm)
        return wrong.index(True) + 1 if any(warm) else 0
