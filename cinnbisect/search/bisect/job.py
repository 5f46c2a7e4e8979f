"""Given a fault, find the stage that brings it in, the passes that it takes, and a setting that avoids it."""

from __future__ import annotations

from collections.abc import Callable

from cinnbisect.agent.common.eager_format import FUNCTION_KEY
from cinnbisect.agent.common.minimize import FLAKY_RUNS, Choice, Oracle, needed_steps
from cinnbisect.model.errors import ReplayError
from cinnbisect.model.result import Result
from cinnbisect.runner.profiles import Profile, stage_of, stages_between
from cinnbisect.search.bisect import remedies
from cinnbisect.search.bisect.remedies import Advice, Remedies, Trial
from cinnbisect.search.bisect.summary import Bisection, reference_to, references_for, runs_alike
from cinnbisect.search.bisect.trials import Script, saved_call
from cinnbisect.search.journal import Journal, TrialOutcome
from cinnbisect.search.replay_trials import decomposes

# Makes a command line for the script from a profile and a base. The flag says that it only records.
Command = Callable[[str, str | None, bool], str]

_PARTS = {"bad": "graph rewrites", "good": "generated kernels"}  # by the trial without kernels


def search_saved_call(
    result: Result, profile: Profile, python: str, journal: Journal, timeout: float | None
) -> Bisection:
    """Find the stage and the passes of the first fault without the script, and so without advice."""
    answer = Bisection()
    # Unless the two runs differ by one stage alone, only the script could tell which is to blame.
    if result.base.settings.get("eager"):
        result.stage = "static" if stage_of(profile) == "static" else result.stage
    elif decomposes(result.base) == decomposes(result.other) or not profile.kind.compiles:
        result.stage = result.stage or stage_of(profile)
    if result.stage == "compiler" and profile.kind.has_passes:
        try:
            with saved_call(result, profile, python, journal, timeout) as saved:
                _find_passes(result, answer, saved.profile, saved.run)
        except ReplayError as error:
            result.notices.append(f"no pass is named, because replay does not show the fault: {error}")
    answer.trials = journal.file.trials
    return answer


def _keeping(profile: Profile, choice: Choice) -> Profile:
    return profile.with_passes([profile.passes[position] for position in choice])


def _find_passes(result: Result, answer: Bisection, profile: Profile, trial: Trial) -> None:
    count = len(profile.passes)
    oracle = Oracle(
        lambda choice: trial(_keeping(profile, choice), f"{len(choice)} of {count} passes").answer
    )
    oracle.note(tuple(range(count)), "bad")
    needed = needed_steps(count, oracle)
    result.passes = answer.passes = list(_keeping(profile, needed.steps).passes)
    answer.culprit, answer.unsure = answer.passes[-1], list(_keeping(profile, needed.unsure).passes)
    answer.flaky |= oracle.flaky
    for finding in result.findings[:1]:
        finding.passes = answer.passes


class Search:
    """The whole search for a result's first fault."""

    def __init__(self, script: Script, command: Command) -> None:
        self._script, self._command, self._result = script, command, script.result
        self._answer = Bisection(flaky=bool(script.clean_calls))

    def run(self) -> Bisection:
        script, result, answer = self._script, self._result, self._answer
        against_eager = result.symptom is not None and result.symptom.key.startswith(FUNCTION_KEY)
        if against_eager and result.verdict == "mismatch" and not script.base.eager:
            return answer  # it differs from eager mode, so no trial against this base could show it
        for lower in stages_between(script.base, script.profile):
            if result.stage == stage_of(script.profile):
                break
            if not result.stage and script.run(lower, f"the {lower.name} stage alone").answer != "bad":
                break
            script.profile = lower
        result.stage = stage_of(script.profile)
        advice = self._on_saved_call() if result.stage == "compiler" else None
        if advice is None or advice.outcome.moved:
            advice = self._on_script() or advice
        self._note(advice)
        answer.trials = script.journal.file.trials
        return answer

    def _remedies(self) -> Remedies:
        script = self._script
        if script.profile.kind.has_passes:
            return remedies.leaving_out(script.profile, self._answer.passes)
        if script.profile.runs_cinn:
            return remedies.denying(self._result, script.profile, script.base_run)
        return remedies.paddles_flags(self._result)

    def _narrow(self, profile: Profile, trial: Trial) -> Advice | None:
        """Search within the compiler, in the same way on the saved call and on the script."""
        script = self._script
        if profile.kind.has_passes:
            script.launches = 1  # this search repeats its own trials
            _find_passes(self._result, self._answer, profile, trial)
            script.launches = FLAKY_RUNS if self._answer.flaky and not script.clean_calls else 1
        elif (flag := profile.kind.unfused_flag) and not self._answer.part:
            # Unfolding the kernels has faults of its own, so it counts only if it shows this very fault.
            seen = (
                TrialOutcome("bad") if profile.is_unfused else trial(*remedies.setting(profile, {flag: "1"}))
            )
            self._answer.part = _PARTS.get(seen.answer, "")
        return remedies.search(self._remedies(), profile, trial)

    def _on_saved_call(self) -> Advice | None:
        script, answer = self._script, self._answer
        try:
            with saved_call(
                self._result, script.profile, script.python, script.journal, script.env.timeout
            ) as saved:
                script.has_repeated, winner = True, self._narrow(saved.profile, saved.run)
        except ReplayError as error:
            answer.without_replay = f"replay does not show the fault: {error}"
            return None
        advice = winner and remedies.try_on_script(self._remedies(), winner, script)
        if advice is None or advice.outcome.moved:
            answer.without_replay = "replay found no setting that cures the script"
        return advice

    def _on_script(self) -> Advice | None:
        script = self._script
        # A search for passes takes the fault for granted. Any other has few trials, and may well meet it.
        if script.profile.kind.has_passes and not script.repeats():
            return None
        return self._narrow(script.profile, script.run)

    def _note(self, advice: Advice | None) -> None:
        script, answer, out = self._script, self._answer, self._script.out
        bad, good, avoiding = script.profile, script.base, script.base
        if not script.repeats():
            answer.flaky, answer.avoid = True, remedies.NOT_REPEATED
        elif advice is None:
            answer.avoid = f"nothing narrower was found than to stay at the {stage_of(script.base)} stage"
        else:
            avoiding, change = self._remedies().apply(script.profile, advice.names)
            answer.avoid = f"{change} ({advice.remark(script.clean_calls)})"
            answer.op_types = [
                n for n in advice.names if script.profile.runs_cinn and not n.startswith("FLAGS_")
            ]
            good = script.base if advice.outcome.moved else avoiding
        if script.profile.runs_cinn:
            remedies.note_advice(self._result, answer.avoid)
        if answer.passes:
            bad = script.profile.with_passes(answer.passes)
            good = script.base if answer.culprit in answer.unsure else bad.with_passes(answer.passes[:-1])
        answer.avoid_profile = reference_to(avoiding, out, "avoid")
        answer.first_bad = self._command(*references_for(bad, script.base, out, "first-bad"), False)
        if runs_alike(good, script.base):
            answer.last_good = self._command(reference_to(good, out, "last-good"), None, True)
        else:
            answer.last_good = self._command(*references_for(good, script.base, out, "last-good"), False)
