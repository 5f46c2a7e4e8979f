"""Find the stage that brings a fault in and, within a compiler, the passes or op types that it takes."""

from __future__ import annotations

from collections.abc import Callable

from cinnbisect.agent.common.minimize import FLAKY_RUNS, Choice, Needed, Oracle, needed_steps
from cinnbisect.model.errors import ReplayError
from cinnbisect.model.result import Result
from cinnbisect.runner.profiles import Profile, load_profile
from cinnbisect.search.bisect.denials import find_avoidance, note_avoidance
from cinnbisect.search.bisect.passes import PassList, Remedy, needed_by_replay, remedies
from cinnbisect.search.bisect.profile_files import reference_to, references_for, runs_alike
from cinnbisect.search.bisect.script_trials import ScriptTrials
from cinnbisect.search.bisect.stages import Ladder, RungResult, stage_of
from cinnbisect.search.bisect.summary import Bisection, Rung
from cinnbisect.search.journal import Journal, TrialOutcome
from cinnbisect.search.replay_trials import decomposes

# Makes a command line for the script from a profile and a base. The flag says that it only records.
Command = Callable[[str, str | None, bool], str]


def bisect(
    ladder: Ladder, journal: Journal, command: Command, known: Result | None = None
) -> tuple[Result, Bisection]:
    """Return the result of the first rung that fails, or else of the one that decides the verdict.

    With a ``known`` result, its fault is the one that is searched, whether or not it comes back.
    """
    _settle_profile(ladder, journal) if known is None else ladder.adopt(known)
    step = ladder.climb()
    result, answer = step.result, Bisection()
    if step.fails and step.profile.compiler == "cinn":
        answer.part = ladder.part_of_cinn(step)
    answer.ladder = [
        Rung(s.profile.name, s.reference.name, s.result.verdict, s.result.reason) for s in ladder.steps
    ]
    names = [rung.name for rung in ladder.rungs]
    answer.untried = names[names.index(ladder.steps[-1].profile.name) + 1 :]
    result.notices += [
        f"{rung.name} could not be checked against {rung.base}: {rung.reason}"
        for rung, other in zip(answer.ladder, ladder.steps)
        if rung.verdict == "inconclusive" and other is not step
    ]
    if step.fails:
        result.stage = stage_of(step.profile)
        if answer.untried:
            result.notices.append(f"to look for another fault above this one, add --base {step.profile.name}")
        _StageSearch(ladder, step, journal, answer, command).run()
    answer.trials, result.remark = journal.file.trials, ladder.env.remark
    result.details["bisect"] = answer.as_json()
    return result, answer


def _settle_profile(ladder: Ladder, journal: Journal) -> None:
    """A resumed search keeps the profile that was chosen for it."""
    env, kept = ladder.env, journal.file
    if kept.profile and kept.profile != env.profile.reference:
        env.profile, env.remark = load_profile(kept.profile), kept.remark
    ladder.settle_profile()
    if env.remark:
        kept.profile, kept.remark = env.profile.reference, env.remark
        journal.save()


def bisect_recording(
    result: Result, profile: Profile, python: str, journal: Journal, timeout: float | None
) -> Bisection:
    """Search with the recorded program alone, for a result whose script may not be run."""
    answer = Bisection([Rung(result.profile, result.base.profile, result.verdict, result.reason)])
    decomposed = [decomposes(info) for info in (result.base, result.other)]
    # Unless the two runs differ by one stage alone, only the script could tell which is to blame.
    if result.base.settings.get("eager"):
        result.stage = "static" if stage_of(profile) == "static" else None
    elif decomposed[0] == decomposed[1] or profile.compiler == "none":
        result.stage = stage_of(profile)
    if result.stage == "compiler" and profile.compiler == "passes":
        try:
            needed, answer.flaky = needed_by_replay(PassList(profile), result, python, journal, timeout)
            _note_passes(PassList(profile), needed, result, answer)
        except ReplayError as error:
            result.notices.append(f"no pass is named, because replay does not show the fault: {error}")
    answer.trials = journal.file.trials
    result.details["bisect"] = answer.as_json()
    return answer


def _note_passes(passes: PassList, needed: Needed, result: Result, answer: Bisection) -> None:
    result.passes = answer.passes = passes.named(needed.steps)
    answer.culprit, answer.unsure = answer.passes[-1], passes.named(needed.unsure)


class _StageSearch:
    """Searches within the stage that has failed."""

    def __init__(
        self, ladder: Ladder, step: RungResult, journal: Journal, answer: Bisection, command: Command
    ) -> None:
        self._ladder, self._step, self._journal = ladder, step, journal
        self._answer, self._command = answer, command
        self._script = ScriptTrials(ladder, step, journal)

    def run(self) -> None:
        step, answer = self._step, self._answer
        good, bad = None, step.profile
        if step.profile.compiler == "cinn":
            good = self._search_denials()
        elif step.profile.compiler == "passes":
            good, bad = self._search_passes(PassList(step.profile))
        else:  # with nothing to switch off, it remains to see whether the fault comes back
            answer.flaky = self._script.run(step.profile, f"{step.profile.name} again").answer == "good"
            self._find_remedy([])
        answer.last_good = self._last_good(good)
        answer.first_bad = self._comparing(bad, step.reference, "first-bad")

    def _search_denials(self) -> Profile | None:
        found, answer = find_avoidance(self._script, self._step, thorough=True), self._answer
        note_avoidance(self._step.result, found)
        answer.op_types, answer.flaky = list(found.denied), found.flaky
        if found.profile is None:
            self._stay_below()
        else:
            answer.avoid, answer.avoid_profile = (
                found.text,
                reference_to(found.profile, self._ladder.out, "avoid"),
            )
        return None if found.moved else found.profile

    def _search_passes(self, passes: PassList) -> tuple[Profile | None, Profile]:
        """Return the last good profile, if one is known, and the first bad one."""
        needed = self._needed(passes)
        if needed is None:
            self._stay_below()
            return None, passes.profile
        _note_passes(passes, needed, self._step.result, self._answer)
        self._find_remedy(self._answer.passes)
        good = None if needed.steps[-1] in needed.unsure else passes.keeping(needed.steps[:-1])
        return good, passes.keeping(needed.steps)

    def _needed(self, passes: PassList) -> Needed | None:
        result, answer = self._step.result, self._answer
        script = Oracle(lambda choice: self._script.run(passes.keeping(choice), passes.label(choice)).answer)
        script.note(passes.everything, "bad")
        # With every pass left out, the profile is the reference. Otherwise that has to be tried.
        if not runs_alike(passes.keeping(()), self._step.reference) and script(()) == "bad":
            result.notices.append(f"the fault stays with {passes.label(())}, so none of them is to blame")
            return None
        try:
            timeout = self._ladder.env.timeout
            needed, flaky = needed_by_replay(passes, result, self._ladder.python, self._journal, timeout)
            script.flaky |= flaky
            if self._holds(needed.steps, script):
                answer.flaky = script.flaky
                return needed
        except ReplayError as error:
            answer.without_replay = f"replay does not show the fault: {error}"
        if not self._script.repeats():
            answer.flaky = True
            result.notices.append("no pass is named, because the fault did not come back")
            return None
        needed = needed_steps(len(passes.everything), script)
        answer.flaky = script.flaky
        return needed

    def _holds(self, steps: Choice, script: Oracle) -> bool:
        """Replay ran only a cut. Try the two profiles that will be printed on the script itself."""
        if script(steps) == "bad" and (len(steps) == 1 or script(steps[:-1]) == "good"):
            return True
        self._answer.without_replay = "the script did not bear out what replay had found"
        return False

    def _find_remedy(self, guilty: list[str]) -> None:
        step, answer = self._step, self._answer
        for remedy in remedies(step.profile, step.result, guilty):
            outcome = self._try(remedy)
            if outcome.answer == "good":
                answer.avoid = f"{remedy.text} ({outcome.text})" if outcome.text else remedy.text
                answer.avoid_profile = reference_to(remedy.profile, self._ladder.out, "avoid")
                return
        self._stay_below()

    def _stay_below(self) -> None:
        good = [step.profile for step in self._ladder.steps[:-1] if step.result.verdict == "match"]
        below = good[-1] if good else self._step.reference
        self._answer.avoid = f"nothing narrower was found than to stay at the {below.name} stage"
        self._answer.avoid_profile = reference_to(below, self._ladder.out, "avoid")

    def _try(self, remedy: Remedy) -> TrialOutcome:
        outcome = TrialOutcome("good")
        if not runs_alike(remedy.profile, self._step.reference):
            for _ in range(FLAKY_RUNS if self._answer.flaky else 1):
                outcome = self._script.run(remedy.profile, remedy.text)
                if outcome.answer != "good":
                    break
        return outcome

    def _last_good(self, profile: Profile | None) -> str:
        step, steps = self._step, self._ladder.steps
        if profile is not None and not runs_alike(profile, step.reference):
            return self._comparing(profile, step.reference, "last-good")
        if len(steps) > 1 and steps[-2].result.verdict == "match":
            return self._comparing(steps[-2].profile, steps[-2].reference, "last-good")
        return self._command(reference_to(step.reference, self._ladder.out, "last-good"), None, True)

    def _comparing(self, profile: Profile, base: Profile, stem: str) -> str:
        return self._command(*references_for(profile, base, self._ladder.out, stem), False)
