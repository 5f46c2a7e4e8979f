"""Find a call that shows a result's fault, shrink it, and hand it over as a verified script."""

from __future__ import annotations

import ast
import itertools
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from cinnbisect.agent.common.error_text import error_line, lines_after_error
from cinnbisect.analysis.eager.locate_line import IN_ORDER_FLAG
from cinnbisect.analysis.eager.match_tensors import is_function
from cinnbisect.formats.run_dir import StoredRun, open_run, verify_runs
from cinnbisect.formats.snapshot_file import FunctionSnapshot, read_snapshot, was_recorded_here
from cinnbisect.model.errors import InconclusiveError, InputError
from cinnbisect.model.result import Result
from cinnbisect.model.run import Call
from cinnbisect.numerics.compare import type_name
from cinnbisect.pipeline.out_dir import claim
from cinnbisect.report import wording
from cinnbisect.runner.compilers import compiler_of
from cinnbisect.runner.launch import Progress
from cinnbisect.search.handover import DIRECTORY, check_room, run_reproducer, surroundings
from cinnbisect.search.journal import Journal, Kind
from cinnbisect.search.replay_trials import decomposes, switches
from cinnbisect.search.reproducer import SCRIPT, TEMPLATES
from cinnbisect.search.static.case import FunctionCase, build_case, functions_of, statements_at, statements_in
from cinnbisect.search.static.shrink import CaseShrinker
from cinnbisect.search.static.trials import FunctionTrials, Judged, Setup, script_text, write_data
from cinnbisect.search.worker import TrialWorker, on_the_runs_card, switches_a_stage

# A crash in the backward pass does not say which call is at fault, so the last few are tried.
MAX_SUSPECT_CALLS = 4
# A trial may take ten times as long as the whole eager run, as the script's own second run may.
SLOWDOWN, MIN_TRIAL_SECONDS = 10, 30
_SOT_SWITCH = re.compile(r"MIN_GRAPH_SIZE=\d+|(SOT_ALLOW_DYNAMIC_SHAPE|STRICT_MODE)=\w+")


@dataclass
class FunctionReduction:
    directory: Path
    title: str
    code: list[str]  # the lines of the user's functions that are left
    statements: tuple[int, int]  # before and after
    calls: int
    output: list[str]  # what the script printed in a fresh process
    trials: int
    out_of_time: bool


def is_against_eager(result: Result) -> bool:
    return bool(result.base.settings.get("eager")) and (result.verdict == "crash" or bool(result.findings))


def reduce_function(
    path: Path,
    result: Result,
    python: str,
    timeout: float | None,
    force: bool,
    trust: bool,
    progress: Progress,
) -> FunctionReduction:
    with claim(path, keep=True) as out, tempfile.TemporaryDirectory(prefix="cinnbisect-") as scratch:
        check_room(out, force)
        python = on_the_runs_card(python, result.base)
        journal, directory = Journal(progress), Path(scratch, DIRECTORY)
        with TrialWorker(python) as worker:
            trials = FunctionTrials(worker, journal, Path(scratch))
            case, setup, snapshot = _Search(result, timeout, trust).reproduce(trials)
            blamed = statements_at(snapshot, result.sources_of_fault)
            shrinker = CaseShrinker(trials, case, setup, blamed, snapshot.full_graph)
            shrinker.run()
        progress("verifying the reproducer in a fresh process")
        directory.mkdir()
        best, output = _verified(shrinker.history, setup, python, directory)
        _write_report(
            directory, best, setup, output, surroundings(result, python) | {"paddle": trials.paddle}
        )
        shutil.move(directory, out.renew(DIRECTORY))
        out.note_checksums(DIRECTORY)
    code = [line for function in functions_of(best.tree()) for line in ast.unparse(function).splitlines()]
    return FunctionReduction(
        path / DIRECTORY,
        setup.title,
        code,
        (_statements(case), _statements(best)),
        best.calls,
        output,
        len(journal.file.trials),
        shrinker.out_of_time,
    )


def _statements(case: FunctionCase) -> int:
    return sum(len(statements_in(function)) for function in functions_of(case.tree()))


def _moment(call: Call) -> tuple[int, int, int, str]:
    return call.rank, call.process, call.step, call.program.key


def _draws_random_numbers(call: Call) -> bool:
    graph = call.program.ops
    ends = graph.inputs.get("generator", -1), graph.outputs.get("state:generator", -1)
    return len({call.tensors[end].digest for end in ends if end in call.tensors}) > 1


class _Search:
    """Looks for the calls, and the way of running them, that show the fault outside the script."""

    def __init__(self, result: Result, timeout: float | None, trust: bool) -> None:
        self._result, self._trust = result, trust
        self._eager: StoredRun = open_run(Path(result.base.path))
        verify_runs(self._eager)
        self._timeout = timeout or max(SLOWDOWN * result.base.seconds, MIN_TRIAL_SECONDS)

    def reproduce(self, trials: FunctionTrials) -> tuple[FunctionCase, Setup, FunctionSnapshot]:
        reasons = []
        for calls in (calls for suspect in self._suspects() for calls in self._histories(suspect)):
            snapshots = [self._snapshot(call) for call in calls]
            case = self._case(calls, snapshots)
            for setup in self._setups(snapshots[-1], self._eager.calls[calls[-1]]):
                outcome = trials.run(case, setup, self._eager.calls[calls[-1]].program.name)
                if outcome.answer == "bad":
                    return case, replace(setup, may_write_inputs=trials.wrote_inputs), snapshots[-1]
                lost = wording.listed(snapshots[-1].left_out)
                reasons.append(outcome.text + (f" (these could not be copied: {lost})" if lost else ""))
        compiles = compiler_of(self._result.other).compiles
        advice = (
            "It may be the compiler's, and not to_static's: `cinnbisect bisect` finds the stage"
            if compiles
            else "Check that --python and the environment are those of the run"
        )
        why = reasons[0] if reasons else "the eager run recorded no call of the function"
        raise InconclusiveError(f"nothing reproduces the fault outside the script: {why}. {advice}.")

    def _suspects(self) -> list[int]:
        """Return positions in the eager run's calls."""
        calls = self._eager.calls
        if self._result.verdict != "crash":
            blamed = self._result.findings[0].base_call
            return [blamed] if blamed is not None and 0 <= blamed < len(calls) else []
        # A call that crashed left no record in the static run, so it is the first that only eager mode has.
        finished = [
            _moment(call) for call in open_run(Path(self._result.other.path)).calls if is_function(call)
        ]
        suspects = len(calls)
        for position, call in enumerate(calls):
            if _moment(call) not in finished:
                suspects = position + 1
                break
            finished.remove(_moment(call))
        return list(reversed(range(suspects)))[:MAX_SUSPECT_CALLS]

    def _histories(self, suspect: int) -> list[list[int]]:
        """A call may go wrong only because ``to_static`` reuses what it built for an earlier one."""
        calls, own = self._eager.calls, self._eager.calls[suspect]
        earlier = [
            n
            for n, call in enumerate(calls[:suspect])
            if (call.rank, call.process, call.program.key) == (own.rank, own.process, own.program.key)
        ]
        # The call that built the program may have come before the recorded steps, so the same one stands in.
        firsts = dict.fromkeys([*earlier[:1], *earlier[-1:], suspect])
        return [[suspect], *([first, suspect] for first in firsts)]

    def _snapshot(self, call: int) -> FunctionSnapshot:
        snapshot = read_snapshot(self._eager, call)
        if snapshot.error:
            name = self._eager.calls[call].program.name
            raise InconclusiveError(f"{name} cannot be taken out of the script: {snapshot.error}.")
        if not (self._trust or was_recorded_here(self._eager, call, snapshot)):
            raise InputError(
                f"{self._eager.info.path} was copied, or recorded by someone else. Reducing it runs the "
                "Python code that it holds, which is never done unasked. If you trust it, add --trust."
            )
        return snapshot

    def _case(self, calls: list[int], snapshots: list[FunctionSnapshot]) -> FunctionCase:
        try:
            case = build_case([(s, self._eager.calls[call].tensors) for s, call in zip(snapshots, calls)])
        except (SyntaxError, ValueError, IndexError) as error:
            raise InconclusiveError(
                f"cannot read the copy of the function in the eager run: {error}."
            ) from error
        if not all(tensor.stored for tensor in case.data.values()):
            raise InconclusiveError(
                "the function's inputs did not fit the disk budget. Record it again with a larger --budget."
            )
        return case

    def _setups(self, snapshot: FunctionSnapshot, call: Call) -> Iterator[Setup]:
        result = self._result
        env = {name: value for name, value in switches(snapshot.env).items() if not switches_a_stage(name)}
        env |= {
            name: value for name, value in snapshot.env.items() if _SOT_SWITCH.fullmatch(f"{name}={value}")
        }
        # These keep a smaller case honest: SOT would run it eagerly, and random ops could swap their draws.
        steady = {} if snapshot.full_graph else {"MIN_GRAPH_SIZE": "0"}
        steady |= {IN_ORDER_FLAG: "1"} if _draws_random_numbers(call) else {}
        judged: tuple[Judged, ...] = ("outputs", "gradients")
        if result.verdict != "crash":
            judged = ("outputs", "state") if result.findings[0].phase == "forward" else ("gradients",)
        kind, error = _kind_of(result)
        first = Setup(kind, "outputs", result.base.device or "cpu", result.tolerance, self._timeout, error)
        envs, prims = [env | steady, env][: 1 + bool(steady)], sorted({False, decomposes(result.other)})
        for variables, prim, what in itertools.product(envs, prims, judged):
            yield replace(first, env=variables, prim=prim, judged=what)


def _kind_of(result: Result) -> tuple[Kind, str]:
    if result.verdict != "crash":
        return "values", ""
    if result.other.ending == "timeout":
        return "hang", ""
    return ("error", result.other.error) if result.other.error else ("signal", "")


def _verified(
    history: list[FunctionCase], setup: Setup, python: str, directory: Path
) -> tuple[FunctionCase, list[str]]:
    """Write the smallest case. Should a fresh process disagree with the trials, fall back on the first."""
    for case in history[-1:] + history[:-1][:1]:
        write_data(directory, case.used_data())
        (directory / SCRIPT).write_text(script_text(case, setup), "utf-8")
        status, output = run_reproducer(python, directory, setup.timeout)
        shown = status == 1 and (output or setup.kind == "hang")
        if shown and run_reproducer(python, directory, setup.timeout, "--no-compile")[0] == 0:
            if setup.kind == "error":  # without Paddle's frames
                text = "\n".join(output)
                output = [error_line(text), *lines_after_error(text).splitlines()]
            return case, output or [f"It is still running after {setup.timeout:.0f} s."]
    raise InconclusiveError(
        "the fault shows in the trials, but not in a fresh process. It may come and go; run `reduce` again."
    )


def _write_report(
    directory: Path, case: FunctionCase, setup: Setup, output: list[str], facts: dict[str, str]
) -> None:
    text = TEMPLATES.get_template("static_report.md.jinja").render(
        facts,
        title=setup.title,
        device=setup.device,
        code=case.code,
        inputs=[(name, type_name(tensor.dtype, tensor.shape)) for name, tensor in case.used_data().items()],
        env=", ".join(f"`{name}={value}`" for name, value in setup.env.items()),
        output=output,
    )
    (directory / "report.md").write_text(text, "utf-8")
