"""Judge a call's results, and follow up the first symptom while the call's inputs are still at hand."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..common.sealed import write_sealed
from ..common.settings import CURE_FILE
from ..pir import ir
from ..pir.graph import Json
from ..recording.recorder import Recorder
from . import cure
from .call import WatchedCall
from .differences import Difference, compare, compare_all
from .execution import CannotRun, Results, Variant
from .follow import record_again, repeat_symptom
from .log import WatchLog
from .overwrites import find_overwrites
from .program import WatchedProgram
from .rounding import Rounding

_OTHER_DRAWS = "the compiler draws its own random numbers"


class ResultJudge:
    def __init__(self, recorder: Recorder, log: WatchLog, save: Callable[[], None]) -> None:
        """``save`` writes the log to the run directory."""
        self._recorder, self._settings, self._log, self._save = recorder, recorder.settings, log, save
        self._limits = self._settings.rtol, self._settings.atol
        self._searched: set[WatchedProgram] = set()  # for overwrites
        self.has_cured = False  # this launch was made to try a cure, and has done so

    def check_other_writes(self, call: WatchedCall) -> None:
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

    def judge(self, call: WatchedCall, expected: Results, actual: Results) -> bool:
        """Return whether the results are right, but for rounding."""
        program, log = call.program, self._log
        errors, differences = compare_all(expected, actual, self._limits)
        if differences and not program.draws_alike:
            log.undecided = f"the results of {program.captured.name} differ, but {_OTHER_DRAWS}"
            return False
        rounding = Rounding(program, call.snapshot, expected)
        # After the first symptom the results only go into the curve, which is not worth an experiment.
        # Nor is a large call's tiny gradient, whose kernel is stored as a suspect and judged by replay.
        sizable = rounding.sizable(differences)
        tested = sizable if call.inner is not None else differences
        try:
            wrong = rounding.unexplained(tested) if log.symptom is None else sizable
        except CannotRun:
            what = f"the results of {program.captured.name} differ at step {call.step}"
            log.undecided = f"{what}, and the test of whether rounding explains that could not run"
            raise
        noise = (program.residues | (differences.keys() - sizable.keys())) - wrong.keys()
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
            self.has_cured = True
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
        if call.writer is not None:
            call.writer.save()  # it may still be on its way to the disk
        self._save()  # at once, since running the call again may crash
        self._recorder.status.update(following=True)
        if call.writer is None:
            symptom["call"] = record_again(program, call.snapshot, call.step, is_wrong, self._recorder)
        self.look_for_overwrites(call)

    def look_for_overwrites(self, call: WatchedCall) -> None:
        if call.program not in self._searched:
            self._searched.add(call.program)
            found = find_overwrites(call.program, call.snapshot)
            self._log.overwrites += [entry | _place(call) for entry in found]


def _place(call: WatchedCall) -> Json:
    return {"key": call.program.captured.key, "step": call.step}
