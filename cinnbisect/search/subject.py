"""What is being reduced: a cut of a recorded program, a function under ``to_static``, or a saved model.

Each kind finds its first failing case and has its own ways to shrink it. How a trial is run and judged is
the same for all, and is here. ``reduce.py`` drives them.
"""

from __future__ import annotations

import re
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from cinnbisect.agent.common.agreement import DEFAULT_RTOL
from cinnbisect.agent.common.compare import Comparison, Tolerance
from cinnbisect.agent.common.error_text import error_class, error_line
from cinnbisect.agent.common.minimize import FLAKY_RUNS
from cinnbisect.model.errors import ReplayError
from cinnbisect.model.result import Result
from cinnbisect.model.tensor import DTYPES, ArrayTensor, Tensor
from cinnbisect.runner import cinn_log
from cinnbisect.runner.worker import Reply
from cinnbisect.search.journal import CRASHES, Journal, Kind, TrialOutcome, crash_cause
from cinnbisect.search.reproducer import SCRIPT, FaultCheck, Reproducer, Spelling
from cinnbisect.search.worker import TrialWorker

# A smaller case may have a smaller error, since some of its ops get other inputs. One that is smaller by
# more than this factor is taken for rounding, and not for the fault.
MAX_ERROR_RATIO = 100
# A trial of a small function takes a fraction of a second, but one of a whole model can take a minute. The
# edits that gain the most come first, so the case is useful when the time is up.
MAX_SECONDS = 600
MAX_RESULTS = 6  # that a reproducer compares; the wrong ones come first
BASE_NOT_FINITE = "the reference is not finite"
_ERROR_CHARACTERS = 200  # of an error in a trial's line of progress


class Subject(ABC):
    def __init__(
        self, result: Result, worker: TrialWorker, journal: Journal, scratch: Path, timeout: float
    ) -> None:
        self.result, self.worker, self.journal, self.scratch = result, worker, journal, scratch
        self.timeout, self.tolerance = timeout, result.tolerance
        # Beside a crash, the findings are other faults.
        self.finding = result.findings[0] if result.findings and result.verdict != "crash" else None
        self.crashes = result.verdict == "crash" or bool(self.finding and self.finding.kind == "raises")
        self.flaky = self._is_subtle = False
        self.failure: TrialOutcome | None = None  # once set, a trial is bad only if it fails in this way
        self.least_error = 0.0
        self.check, self.error = FaultCheck(), 0.0  # of the last trial that was bad
        self.paddle = ""
        self.notes: list[tuple[str, str]] = []  # labelled lines for the answer
        self.workaround = (self.finding or result).workaround.splitlines()
        self._deadline = time.monotonic() + MAX_SECONDS

    @abstractmethod
    def shrink(self) -> list[Reproducer]:
        """Return the smallest case in its most readable form, then the forms to fall back on.

        Raise ``ReplayError`` if nothing shows the fault.
        """

    def aim_at(self, seen: Comparison | None) -> None:
        """Take the size of the error that is sought. It may be within the tolerance, yet no rounding."""
        if seen is not None:
            self.least_error = min(seen.error, 1.0) / MAX_ERROR_RATIO
            if self.tolerance.is_default and 0 < seen.error < DEFAULT_RTOL.get(seen.dtype, 0):
                self.tolerance, self._is_subtle = Tolerance(float(f"{seen.error / 4:.1g}")), True

    def is_sought(self, outcome: TrialOutcome) -> bool:
        """Say whether a failure may be the result's own."""
        return (outcome.kind in CRASHES) == self.crashes

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    def ask(self, task: str, request: dict[str, Any], env: Mapping[str, str]) -> Reply:
        """For the tasks that only read or write a program."""
        reply = self.worker.ask(task, request, env)
        if not reply.done:
            why = error_line(reply.error, _ERROR_CHARACTERS)
            raise ReplayError(why or "Paddle crashed or hung while it read the program")
        return reply

    def spell(self, request: dict[str, Any], env: Mapping[str, str]) -> Spelling | None:
        """Have a program's ops turned into Python, if each of them has such a form."""
        reply = self.worker.ask("spell", request, env)
        if not (reply.done and reply.fields["code"]):
            return None
        return Spelling(reply.fields["code"], {f"c{n}": tensor for n, tensor in tensors_of(reply).items()})

    def shows(self, reproducer: Reproducer, label: str) -> bool:
        trials = (self.trial(reproducer, label) for _ in range(FLAKY_RUNS if self.flaky else 1))
        return any(outcome.answer == "bad" for outcome in trials)

    def trial(self, reproducer: Reproducer, label: str) -> TrialOutcome:
        """Each of these is run anew: the journal only counts and shows them."""
        key = str(len(self.journal.file.trials))
        return self.journal.run("replay", key, label, lambda: self.run_script(reproducer))

    def larger(self) -> Iterator[Reproducer]:
        """Yield cases that were less reduced. The smallest may fail only with the heap of the trials."""
        return iter(())

    def run_script(self, reproducer: Reproducer) -> TrialOutcome:
        reproducer.write(self.scratch, FaultCheck())
        log = self.scratch / "trial.log"
        log.write_bytes(b"")
        request = {
            "script": str(self.scratch / SCRIPT),
            "template": reproducer.template,
            "log": str(log),
            "judged": [] if self.crashes else reproducer.judged,
            "tolerance": vars(self.tolerance),
            "tests_rounding": reproducer.tests_rounding or self._is_subtle,
        }
        reply = self.worker.ask("run", request, reproducer.env, timeout=self.timeout)
        self.paddle = reply.fields.get("paddle", self.paddle)
        results = sorted(reply.fields.get("results", []), key=lambda result: -result["error"])
        if reply.done:
            outcome = self._compared([r for r in results if r["error"] and r["error"] >= self.least_error])
        else:
            outcome = _crashed(reply, cinn_log.cause(log.read_text(errors="replace")))
        outcome = self.weigh(outcome, reply, reproducer)
        if outcome.answer == "bad":
            bfloat16 = any(result.get("bfloat16") for result in results)
            self.check = FaultCheck(outcome, _tolerances(results), bfloat16, self.timeout)
            self.error = results[0]["error"] if results else 0.0
        return outcome

    @staticmethod
    def _compared(wrong: list[dict[str, Any]]) -> TrialOutcome:
        if not wrong:
            return TrialOutcome("good", text="both sides give the same")
        cause = BASE_NOT_FINITE if all(result.get("base_not_finite") for result in wrong) else ""
        return TrialOutcome("bad", wrong[0]["kind"], cause, f"{wrong[0]['name']} differs")

    def weigh(self, outcome: TrialOutcome, reply: Reply, reproducer: Reproducer) -> TrialOutcome:
        """Count a failure only if it is the one that is sought. Any other may hide it, and cannot tell."""
        sought = self.failure or outcome
        same = (outcome.kind, outcome.cause) == (sought.kind, sought.cause)
        if outcome.answer != "bad" or (same and self.is_sought(outcome)):
            return outcome
        return TrialOutcome("cannot tell", text=f"it fails in another way: {outcome.text}")


def _tolerances(results: list[dict[str, Any]]) -> dict[str, tuple[float, float]]:
    """Return the limits of the first few results, for all calls: next time another call may go wrong."""
    if any("rtol" not in result for result in results):
        return {}  # one side lacks a result, so the script compares only their names
    found: dict[str, tuple[float, float]] = {}
    for result in results:
        name, limits = result["name"].partition(", ")[2], (result["rtol"], float(f"{result['atol']:.3g}"))
        found[name] = max(limits, found.get(name, limits))
    return dict(list(found.items())[:MAX_RESULTS])


def tensors_of(reply: Reply) -> dict[int, Tensor]:
    return {n: ArrayTensor(array.view(DTYPES[dtype])) for n, (array, dtype) in reply.arrays.items()}


def error_cause(text: str) -> str:
    """Paddle's messages name files, variables and sizes, all of which a smaller case changes."""
    return " ".join(re.sub(r"\S*[/_]\S*|\[.*?\]", "", crash_cause(text)).split()[:20])


def _crashed(reply: Reply, logged: str) -> TrialOutcome:
    kind: Kind = "hang" if reply.timed_out else "signal" if reply.status < 0 and not reply.error else "error"
    what = "it hangs" if reply.timed_out else error_line(reply.error) or reply.death
    doing, short = reply.fields.get("doing", ""), (logged or what)[:_ERROR_CHARACTERS]
    # While the worker does not say what it is doing, it runs the reference. SIGKILL comes from outside.
    if not doing or (reply.status == -signal.SIGKILL and not reply.timed_out):
        return TrialOutcome("cannot tell", text=f"{short}, while {doing or 'running the reference'}")
    cause = f"{error_cause(logged or what)}, while {doing}"
    text = f"{short}, while {doing}"
    return TrialOutcome("bad", kind, cause, text, logged=logged, error_class=error_class(reply.error))
