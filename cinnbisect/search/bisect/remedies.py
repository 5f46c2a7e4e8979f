"""The settings that may avoid a fault, and the search for the smallest one that does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from cinnbisect.agent.common.minimize import smallest_cure
from cinnbisect.model.errors import ReplayError
from cinnbisect.model.result import Result
from cinnbisect.model.run import Run
from cinnbisect.pipeline.advice import Denials, guilty_ops
from cinnbisect.runner.compilers import CINN
from cinnbisect.runner.profiles import Profile
from cinnbisect.search.bisect.trials import Script, saved_call
from cinnbisect.search.journal import TrialOutcome

# The likeliest item alone, all of the likely ones, and bisections for two among 16 of them.
MAX_TRIALS = 13
NOT_REPEATED = "the fault did not come back, so no setting can be shown to avoid it"

Names = tuple[str, ...]
Trial = Callable[[Profile, str], TrialOutcome]


@dataclass
class Remedies:
    """What can be switched to avoid one fault."""

    apply: Callable[
        [Profile, Names], tuple[Profile, str]
    ]  # gives the changed profile, and the change in words
    likely: Sequence[str]  # the likeliest comes first
    others: Sequence[str] = ()  # tried only if all of the likely ones together do not help


@dataclass
class Advice:
    names: Names
    outcome: TrialOutcome
    smallest: bool = True

    def remark(self, clean_calls: int) -> str:
        if self.outcome.moved:
            what = "this fault goes, but another group is then wrong"
        elif self.outcome.text:
            what = "this fault goes, and the other wrong groups stay"
        else:
            what = "the runs then match" + (f", in {clean_calls} repeats of the call" if clean_calls else "")
        return f"tried: {what}{'' if self.smallest else '; less may do'}"


def setting(profile: Profile, variables: dict[str, str]) -> tuple[Profile, str]:
    return profile.with_env(variables), " ".join(f"{name}='{value}'" for name, value in variables.items())


def leaving_out(profile: Profile, guilty: Sequence[str]) -> Remedies:
    """The last of the ``guilty`` passes does the harm, and the others prepare for it."""

    def apply(profile: Profile, names: Names) -> tuple[Profile, str]:
        kept = [name for name in profile.passes if name not in names]
        return profile.with_passes(kept), f"leave out {' and '.join(names)}"

    others = dict.fromkeys(name for name in profile.passes if name not in guilty)
    return Remedies(apply, list(dict.fromkeys(reversed(guilty))), list(others))


def denying(result: Result, profile: Profile, base: Run) -> Remedies:
    """Denying an op changes how all its neighbours are fused, so it may cure a fault or merely move it."""
    denials, ops = Denials(base, profile.env), guilty_ops(result)

    def apply(profile: Profile, names: Names) -> tuple[Profile, str]:
        types = [name for name in names if name not in CINN.switches]
        switched = {name: "0" for name in names if name in CINN.switches}
        return setting(profile, switched | (denials.variables(types) if types else {}))

    rewritten = [op for finding in result.findings[:1] if finding.kind == "rewrite" for op in finding.ops]
    likely = [flag for flag, op in CINN.switches.items() if op in rewritten] + denials.safe(ops)
    return Remedies(apply, likely, [name for name in denials.safe(denials.all_ops) if name not in likely])


def paddles_flags(result: Result) -> Remedies:
    """For a fault of ``to_static`` or of the decomposition. A plugin has nothing to switch."""
    flags = {}
    ops = dict.fromkeys(result.findings[0].ops if result.findings else result.other.failed_group)
    if result.stage == "static":
        flags = {"FLAGS_enable_cse_in_dy2st": "0", "FLAGS_pir_apply_inplace_pass": "0"}
    elif result.stage == "prim" and ops:
        flags["FLAGS_prim_forward_blacklist"] = ";".join(
            dict.fromkeys(op.removesuffix("_grad") for op in ops)
        )
        if any(op.endswith("_grad") for op in ops):
            flags["FLAGS_prim_backward_blacklist"] = ";".join(ops)
    return Remedies(lambda profile, names: setting(profile, {n: flags[n] for n in names}), list(flags))


def search(remedies: Remedies, profile: Profile, trial: Trial) -> Advice | None:
    """Return the smallest cure, or else the smallest setting that only moves the fault."""
    outcomes: dict[Names, TrialOutcome] = {}
    likely = tuple(remedies.likely)

    def cures(names: Names) -> bool:
        outcomes[names] = trial(*remedies.apply(profile, names))
        return outcomes[names].answer == "good" and not outcomes[names].moved

    def first_tries() -> Iterator[Names]:
        yield from (likely[:1], likely)
        # With all of them the program may fail in some new way, where one alone would do.
        if likely and outcomes[likely].answer != "bad":
            yield from ((name,) for name in likely)

    cure = smallest_cure([*likely, *remedies.others], cures, first_tries(), MAX_TRIALS)
    gone = [names for names, outcome in outcomes.items() if outcome.answer == "good"]
    names = cure.items or min(gone, key=len, default=None)
    return Advice(names, outcomes[names], cure.complete or len(names) == 1) if names else None


def try_on_script(remedies: Remedies, winner: Advice, script: Script) -> Advice | None:
    outcome = script.run(*remedies.apply(script.profile, winner.names))
    return Advice(winner.names, outcome, winner.smallest) if outcome.answer == "good" else None


def note_advice(result: Result, text: str) -> None:
    """Replace the untried advice of the first fault."""
    if result.verdict == "crash":
        result.workaround = text
    for finding in result.findings[:1]:
        finding.workaround = text


def advise(script: Script) -> None:
    """For ``run``: search the guilty group's own op types on the saved call, and launch the script once.

    A crash that names no kernel, as after a write past the end of a buffer, leaves all types to search.
    """
    result, env = script.result, script.env
    remedies = denying(result, script.profile, script.base_run)
    if remedies.likely:
        remedies.others = ()
    elif (result.verdict, result.stage) != ("crash", "compiler") or result.other.ending == "timeout":
        return
    env.progress("looking for a setting that avoids the fault\n")
    try:
        with saved_call(result, script.profile, script.python, script.journal, env.timeout) as saved:
            script.has_repeated, winner = True, search(remedies, saved.profile, saved.run)
    except ReplayError:
        if not remedies.likely:
            return
        script.has_repeated = result.verdict == "crash"  # naming its group took a launch that crashed too
        winner = Advice(tuple(remedies.likely), TrialOutcome("cannot tell"), len(remedies.likely) == 1)
    advice = winner and try_on_script(remedies, winner, script)
    if advice is None:
        note_advice(result, "no setting that was tried helps. `cinnbisect bisect` tries more")
    elif not script.repeats():
        note_advice(result, NOT_REPEATED)
    else:
        change = remedies.apply(script.profile, advice.names)[1]
        note_advice(result, f"{change} ({advice.remark(script.clean_calls)})")
