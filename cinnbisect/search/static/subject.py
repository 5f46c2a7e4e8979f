"""The subject for a fault of ``to_static``: find a call that shows it, and shrink that call's source."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from cinnbisect.agent.common.eager_format import IN_ORDER_FLAG
from cinnbisect.agent.common.minimize import Answer, Choice, Oracle, smallest_subset
from cinnbisect.agent.common.trial_results import GRADIENT
from cinnbisect.formats.run_dir import open_run, verify_runs
from cinnbisect.formats.snapshot_file import FunctionSnapshot, read_snapshot, was_recorded_here
from cinnbisect.model import secrets
from cinnbisect.model.errors import InconclusiveError, InputError, ReplayError
from cinnbisect.model.result import Result
from cinnbisect.model.run import Call
from cinnbisect.report.wording import listed, plural
from cinnbisect.runner.compilers import compiler_of
from cinnbisect.runner.env import SLOWDOWN
from cinnbisect.runner.profiles import switches_a_stage
from cinnbisect.runner.worker import Reply
from cinnbisect.search.inputs import fewest_kept, of_calls
from cinnbisect.search.journal import Journal, TrialOutcome
from cinnbisect.search.replay_trials import decomposes, switches
from cinnbisect.search.reproducer import SCRIPT, FaultCheck, Reproducer
from cinnbisect.search.static import edits
from cinnbisect.search.static.case import FunctionCase, build_case, functions_of, header, statements_at
from cinnbisect.search.subject import Subject, error_cause, tensors_of
from cinnbisect.search.worker import TrialWorker

# A crash in the backward pass does not say which call is at fault, so the last few are tried.
MAX_SUSPECT_CALLS = 4
MIN_TRIAL_SECONDS = 30
_SOT_SWITCH = re.compile(r"MIN_GRAPH_SIZE=\d+|(SOT_ALLOW_DYNAMIC_SHAPE|STRICT_MODE)=\w+")


class FunctionSubject(Subject):
    def __init__(
        self,
        result: Result,
        worker: TrialWorker,
        journal: Journal,
        scratch: Path,
        timeout: float | None,
        trust: bool,
    ) -> None:
        limit = timeout or max(SLOWDOWN * result.base.seconds, MIN_TRIAL_SECONDS)
        super().__init__(result, worker, journal, scratch, limit)
        self._eager, self._trust = open_run(Path(result.base.path)), trust
        verify_runs(self._eager)
        secrets.learn_from_launch(self._eager.info.command)
        self._setup: dict[str, Any] = {}  # the way of running a case that shows the fault
        # Writing to an argument in place has faults of its own under to_static. A smaller case must not take
        # that up, as it would if a local variable became an argument.
        self._may_write_inputs, self._wrote_inputs = True, False

    def shrink(self) -> list[Reproducer]:
        first, snapshot = self._reproduce()
        self._may_write_inputs = self._wrote_inputs
        self.flaky = not self.shows(self.reproducer(first), "the same again")
        blamed = statements_at(snapshot, self.result.sources_of_fault)
        best = _Shrinker(self, first, blamed, snapshot.full_graph).run()
        self.notes.append(("kept", f"{best.statements} of {plural(first.statements, 'statement')}"))
        self.notes.append(("note", "time ran out, so a smaller one may exist" if self.out_of_time else ""))
        best, first = edits.without_secrets(best), edits.without_secrets(first)

        def shows(kept: Choice) -> bool:
            return self.shows(
                self.reproducer(edits.with_plain_literals(best, kept)), "other numbers and text"
            )

        plain = edits.with_plain_literals(best, fewest_kept(len(edits.literals(best.tree())), shows))
        return [self.reproducer(case) for case in (plain, first)]

    def reproducer(self, case: FunctionCase) -> Reproducer:
        tree, setup = case.tree(), self._setup
        imports = [node for node in tree.body if isinstance(node, (ast.Import, ast.ImportFrom))]
        texts = (ast.unparse(node) for node in tree.body if node not in imports)
        # The function may write to an array, and the other side must not see that.
        texts = (re.sub(r"\bDATA\['\w+'\]", r"\g<0>.copy()", text) for text in texts)
        uses = {name: f"{name}(" in case.code for name in ("make", "tensor", "parameter")}
        fields = {
            **setup,
            "device": self.result.base.device or "cpu",
            "imports": [ast.unparse(node) for node in imports],
            "definitions": [re.sub(r"(?m)^(class .*:)\n\n", r"\1\n", text) for text in texts],
            "uses": uses | {"random": re.search(r"(import|from) random\b", case.code)},
        }
        what = "the gradients of a function" if setup["judged"] == "gradients" else "a function"
        return Reproducer(
            "to_static",
            fields,
            f"{what} under to_static{' with prim decomposition' * setup['prim']}, compared with eager mode",
            of_calls([case.used_data()]),
            setup["env"],
            case.calls,
            [line for function in functions_of(tree) for line in ast.unparse(function).splitlines()],
            literals=["numbers or text in its function calls"] if edits.literals(tree) else [],
        )

    def weigh(self, outcome: TrialOutcome, reply: Reply, reproducer: Reproducer) -> TrialOutcome:
        self._wrote_inputs = bool(reply.fields.get("wrote_inputs"))
        if self._wrote_inputs and not self._may_write_inputs:
            return TrialOutcome("good", text="it writes to an argument")
        # Gradients that follow from wrong outputs are another fault than gradients that are wrong alone.
        wrong = [result["name"] for result in reply.fields.get("results", ()) if result["error"]]
        if self._setup["judged"] == "gradients" and not all(GRADIENT in name for name in wrong):
            return TrialOutcome("good", text="the outputs differ too")
        return super().weigh(outcome, reply, reproducer)

    def is_sought(self, outcome: TrialOutcome) -> bool:
        other = self.result.other
        if not self.crashes:
            return super().is_sought(outcome)
        if other.ending == "timeout" or not other.error:
            return outcome.kind == ("hang" if other.ending == "timeout" else "signal")
        return outcome.kind == "error" and outcome.cause.startswith(error_cause(other.error))

    def cut(self, hooked: FunctionCase, full_graph: bool) -> FunctionCase | None:
        """Return the case that starts where ``hooked`` calls its hook, if it gets that far."""
        self.reproducer(hooked).write(self.scratch, FaultCheck())
        request = {"script": str(self.scratch / SCRIPT)}
        reply = self.worker.ask("cut_function", request, self._setup["env"], timeout=self.timeout)
        if "snapshot" not in reply.fields:
            return None
        snapshot = msgspec.convert(reply.fields["snapshot"] | {"full_graph": full_graph}, FunctionSnapshot)
        return build_case([(snapshot, tensors_of(reply))])

    def _reproduce(self) -> tuple[FunctionCase, FunctionSnapshot]:
        """Look for the calls, and the way of running them, that show the fault outside the script."""
        reasons = []
        for calls in (calls for suspect in self._suspects() for calls in self._histories(suspect)):
            snapshots, last = [self._snapshot(call) for call in calls], self._eager.calls[calls[-1]]
            case = self._case(calls, snapshots)
            for setup in self._setups(snapshots[-1], last):
                self._setup = setup
                outcome = self.trial(self.reproducer(case), last.program.name)
                if outcome.answer == "bad":
                    return case, snapshots[-1]
                lost = listed(snapshots[-1].left_out)
                reasons.append(outcome.text + (f" (these could not be copied: {lost})" if lost else ""))
        why = reasons[0] if reasons else "the eager run recorded no call of the function"
        compiles = compiler_of(self.result.other).compiles
        raise ReplayError(why + ". It may be the compiler's, and not to_static's" * compiles)

    def _suspects(self) -> list[int]:
        """Return positions in the eager run's calls."""
        calls = self._eager.calls
        if not self.crashes:
            blamed = self.result.findings[0].base_call
            return [blamed] if blamed is not None and 0 <= blamed < len(calls) else []
        # A call that crashed left no record in the static run, so it is the first that only eager mode has.
        finished = [
            _moment(call) for call in open_run(Path(self.result.other.path)).calls if call.is_function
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

    def _setups(self, snapshot: FunctionSnapshot, call: Call) -> Iterator[dict[str, Any]]:
        result = self.result
        env = {name: value for name, value in switches(snapshot.env).items() if not switches_a_stage(name)}
        env |= {
            name: value for name, value in snapshot.env.items() if _SOT_SWITCH.fullmatch(f"{name}={value}")
        }
        # These keep a smaller case honest: SOT would run it eagerly, and random ops could swap their draws.
        steady = {} if snapshot.full_graph else {"MIN_GRAPH_SIZE": "0"}
        steady |= {IN_ORDER_FLAG: "1"} if _draws_random_numbers(call) else {}
        judged: tuple[str, ...] = ("outputs", "gradients")  # what the script compares besides the outputs
        if result.verdict != "crash":
            judged = ("outputs", "state") if result.findings[0].phase == "forward" else ("gradients",)
        envs, prims = [env | steady, env][: 1 + bool(steady)], sorted({False, decomposes(result.other)})
        for variables, prim, what in itertools.product(envs, prims, judged):
            yield {"env": variables, "prim": prim, "judged": what}


def _moment(call: Call) -> tuple[int, int, int, str]:
    return call.rank, call.process, call.step, call.program.key


def _draws_random_numbers(call: Call) -> bool:
    graph = call.program.ops
    ends = graph.inputs.get("generator", -1), graph.outputs.get("state:generator", -1)
    return len({call.tensors[end].digest for end in ends if end in call.tensors}) > 1


class _Shrinker:
    """One of the ``blamed`` statements always stays, so that the search cannot slip to another fault."""

    def __init__(
        self, subject: FunctionSubject, case: FunctionCase, blamed: set[str], full_graph: bool
    ) -> None:
        self._subject, self._best, self._blamed, self._full_graph = subject, case, blamed, full_graph
        self._refused: set[str] = set()
        self._dead_from_the_start = {header(node) for node in edits.dead_assignments(case.tree())}
        self._prunes = True  # it drops the definitions and attributes that a case no longer mentions

    def run(self) -> FunctionCase:
        # Code that computes a name for `getattr` needs things that it never mentions.
        self._prunes = self._accept(self._best) or not self._refused
        before = None
        while before is not self._best:
            before = self._best
            # A snapshot holds one call, so a case that needs two cannot start late.
            if self._best.calls == 1:
                self._accept_first(self._late_starts())
            self._accept_first(edits.early_returns(self._best, self._blamed))
            self._drop_statements()
            self._simplify()
        return self._best

    def _accept(self, case: FunctionCase) -> bool:
        case = edits.without_dead_assignments(case, self._dead_from_the_start)
        case = edits.without_unused(case) if self._prunes else case
        lost_the_blamed = self._blamed and case.headers.isdisjoint(self._blamed)
        if lost_the_blamed or case.size >= self._best.size or case.code in self._refused:
            return False
        subject, label = self._subject, f"{len(case.code.splitlines())} lines"
        if subject.out_of_time or not subject.shows(subject.reproducer(case), label):
            self._refused.add(case.code)
            return False
        self._best = case
        return True

    def _accept_first(self, cases: Iterable[FunctionCase]) -> None:
        for case in cases:
            if self._subject.out_of_time or self._accept(case):
                return

    def _late_starts(self) -> Iterable[FunctionCase]:
        for hooked in edits.late_starts(self._best, self._blamed):
            if (case := self._subject.cut(hooked, self._full_graph)) is not None:
                yield case
                yield edits.on_copies(case)

    def _drop_statements(self) -> None:
        start = self._best

        def trial(kept: Choice) -> Answer:
            return "bad" if self._accept(edits.keeping(start, set(kept))) else "good"

        smallest_subset(tuple(range(edits.count_droppable(start))), Oracle(trial))

    def _simplify(self) -> None:
        place = 0
        while place < len(ways := edits.simplifications(self._best)) and not self._subject.out_of_time:
            place += not self._accept(ways[place]())
