"""Find the fewest op types whose denial cures a fault of CINN. Each trial runs the script."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from cinnbisect.agent.common.minimize import smallest_cure
from cinnbisect.formats.run_dir import open_run
from cinnbisect.model.result import Result
from cinnbisect.pipeline import advice
from cinnbisect.runner.profiles import Profile
from cinnbisect.search.bisect.script_trials import ScriptTrials
from cinnbisect.search.bisect.stages import Ladder, RungResult
from cinnbisect.search.journal import Journal, TrialOutcome

# Each trial compiles the model again. The likeliest type alone, all of a kernel's types, and a bisection
# among up to 16 of them take 7 trials, and one more may be needed to see the fault come back.
TRIALS_IN_RUN = 7
TRIALS_IN_BISECT = 11

_MERGE_MATMULS = "FLAGS_enable_fuse_parallel_matmul_pass"

Names = tuple[str, ...]


class _OutOfTrials(Exception):
    pass


class DenialSearch:
    """Denying an op changes how all its neighbours are fused, so it may cure a fault or merely move it."""

    def __init__(self, trial: Callable[[Names], TrialOutcome], limit: int) -> None:
        self._trial, self._limit = trial, limit
        self.tried: dict[Names, TrialOutcome] = {}
        self.complete = True  # otherwise the trials ran out, and fewer types might do

    def run(self, suspects: Sequence[str], others: Sequence[str] = ()) -> Names | None:
        """Return the best denial. ``others`` are the model's other types, which may shape the group."""
        try:
            self._search(tuple(suspects), tuple(others))
        except _OutOfTrials:
            self.complete = False
        gone = [names for names, outcome in self.tried.items() if outcome.answer == "good"]
        return min(gone, key=lambda names: (self.tried[names].moved, len(names)), default=None)

    def _search(self, suspects: Names, others: Names) -> None:
        if suspects and self._cures(suspects[:1]):
            return
        for pool in filter(None, (suspects, suspects + others)):
            if self._cures(pool):
                self._shrink(pool)
                return
        # With all of them denied the program may fail in some new way, where one alone would do.
        if suspects and self.tried[suspects].answer != "bad":
            any(self._cures((name,)) for name in suspects)

    def _shrink(self, pool: Names) -> None:
        smallest_cure(pool, self._cures)

    def _cures(self, names: Names) -> bool:
        if names not in self.tried:
            if len(self.tried) >= self._limit:
                raise _OutOfTrials
            self.tried[names] = self._trial(names)
        return self.tried[names].answer == "good" and not self.tried[names].moved


@dataclass
class Avoidance:
    """What the search found. Without a ``profile``, nothing that was tried helps."""

    text: str
    profile: Profile | None = None
    denied: Names = ()
    flaky: bool = False
    moved: bool = False


def find_avoidance(script: ScriptTrials, step: RungResult, thorough: bool) -> Avoidance:
    result, profile = step.result, step.profile
    counts, ops = advice.op_counts(open_run(Path(result.base.path))), _guilty_ops(result)
    already, outcomes = advice.already_denied(profile, result.base), []

    def setting(name: str, value: str) -> tuple[Profile, str]:
        return profile.replace(env=profile.env | {name: value}), f"{name}='{value}'"

    def denying(names: Names) -> tuple[Profile, str]:
        return setting(advice.DENY, advice.deny_list(names, counts, already))

    def trial(changed: Profile, label: str) -> TrialOutcome:
        outcomes.append(script.run(changed, label))
        return outcomes[-1]

    def found(
        changed: Profile, label: str, outcome: TrialOutcome, denied: Names = (), more: str = ""
    ) -> Avoidance:
        # Only a fault that is known to come back can be said to be cured.
        # A search that starts from a result may run in other surroundings, so it has to see that itself.
        seen = any(earlier.answer == "bad" for earlier in outcomes) or (
            _was_repeated(result) and not thorough
        )
        if not seen and not script.repeats():
            return Avoidance(
                "the fault did not come back, so no setting can be shown to avoid it", flaky=True
            )
        return Avoidance(f"{label} ({_remark(outcome)}{more})", changed, denied, moved=outcome.moved)

    # No denial stops CINN from merging matmuls, which it does before it looks at the list.
    if any(finding.kind == "rewrite" and "pd_op.matmul" in finding.ops for finding in result.findings[:1]):
        outcome = trial(*setting(_MERGE_MATMULS, "0"))
        if outcome.answer == "good" and not outcome.moved:
            return found(*setting(_MERGE_MATMULS, "0"), outcome)
    suspects = advice.deniable(ops, counts)
    others = [
        name for name in advice.deniable((f"pd_op.{name}" for name in counts), counts) if name not in suspects
    ]
    limit = TRIALS_IN_BISECT if thorough else TRIALS_IN_RUN
    search = DenialSearch(lambda names: trial(*denying(names)), limit - len(outcomes))
    names = search.run(suspects, others if thorough else ())
    if names is None:
        return Avoidance(f"none of the {len(outcomes)} settings that were tried helps" if outcomes else "")
    smaller = "" if search.complete or len(names) == 1 else "; fewer types may do"
    return found(*denying(names), search.tried[names], names, smaller)


def _guilty_ops(result: Result) -> list[str]:
    if result.verdict == "crash":
        return result.other.failed_group
    return [name for finding in result.findings[:1] for name in advice.ops_of(finding, result.groups)]


def _was_repeated(result: Result) -> bool:
    """Naming a crash's group, and trying a cure, each take a second launch that shows the fault."""
    return bool(result.other.failed_group) or any(
        finding.cured is not None for finding in result.findings[:1]
    )


def _remark(outcome: TrialOutcome) -> str:
    if outcome.moved:
        return "tried: this fault goes, but another group is then wrong"
    return (
        "tried: this fault goes, and the other wrong groups stay"
        if outcome.text
        else "tried: the runs then match"
    )


def note_avoidance(result: Result, avoidance: Avoidance) -> None:
    """Replace the untried advice of the first fault."""
    if result.verdict == "crash":
        result.workaround = avoidance.text
    elif result.findings:
        result.findings[0].workaround = avoidance.text


def try_advice(ladder: Ladder, result: Result) -> None:
    """For ``run``: search among the guilty group's own types alone."""
    if (
        ladder.env.profile.compiler == "cinn"
        and result.verdict in ("mismatch", "crash")
        and _guilty_ops(result)
    ):
        step = ladder.adopt(result)
        ladder.env.progress("looking for a setting that avoids the fault\n")
        script = ScriptTrials(ladder, step, Journal(ladder.env.progress))
        note_avoidance(result, find_avoidance(script, step, thorough=False))
