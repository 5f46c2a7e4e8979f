"""Find the stage that brings a fault in and, within a compiler, the passes or op types that it takes."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

from cinnbisect.formats.run_dir import open_run
from cinnbisect.model.errors import ReplayError
from cinnbisect.model.result import Result
from cinnbisect.runner.profiles import Profile, load_profile
from cinnbisect.search.bisect.profile_files import reference_to, references_for, runs_alike
from cinnbisect.search.bisect.script_trials import ScriptTrials
from cinnbisect.search.bisect.stages import REWRITES, Ladder, Step, level_of, stage_of
from cinnbisect.search.bisect.summary import Bisection, Rung
from cinnbisect.search.bisect.switches import Knobs, Remedy, knobs_of, remedies
from cinnbisect.search.journal import Journal, Outcome
from cinnbisect.search.minimize import Needed, needed_steps
from cinnbisect.search.oracle import FLAKY_RUNS, Answer, Choice, Oracle
from cinnbisect.search.replay_trials import ReplayTrials
from cinnbisect.search.worker import TrialWorker

# Makes a command line for the script from a profile and a base. The flag says that it only records.
Command = Callable[[str, str | None, bool], str]


def bisect(ladder: Ladder, journal: Journal, command: Command) -> tuple[Result, Bisection]:
    """Return the result of the first rung that fails, or else of the one that decides the verdict."""
    env, kept = ladder.env, journal.file
    if kept.profile and kept.profile != env.profile.reference:
        env.profile, env.remark = load_profile(kept.profile), kept.remark
    ladder.settle_profile()
    if env.remark:
        kept.profile, kept.remark = env.profile.reference, env.remark
        journal.save()
    step = ladder.climb()
    result, answer = step.result, Bisection()
    answer.ladder = [
        Rung(s.profile.name, s.reference.name, s.result.verdict, s.result.reason) for s in ladder.steps
    ]
    answer.untried = [rung.name for rung in ladder.rungs[len(ladder.steps) + 1 :]]
    result.notices += [
        f"{rung.name} could not be checked against {rung.base}: {rung.reason}"
        for rung, other in zip(answer.ladder, ladder.steps)
        if rung.verdict == "inconclusive" and other is not step
    ]
    if step.fails:
        result.stage = stage_of(step.profile)
        if answer.untried:
            result.notices.append(f"to look for another fault above this one, add --base {step.profile.name}")
        _Search(ladder, step, journal, answer, command).run()
    answer.trials, result.remark = kept.trials, env.remark
    result.details["bisect"] = answer.as_json()
    return result, answer


class _Search:
    def __init__(
        self, ladder: Ladder, step: Step, journal: Journal, answer: Bisection, command: Command
    ) -> None:
        self._ladder, self._step, self._journal = ladder, step, journal
        self._answer, self._command = answer, command
        self._script = ScriptTrials(ladder, step, journal)

    def run(self) -> None:
        step, answer = self._step, self._answer
        knobs = knobs_of(step.profile, step.result, open_run(Path(step.result.base.path)))
        if step.profile.compiler == "cinn":
            answer.part = "graph rewrites" if level_of(step.profile) == REWRITES else "generated kernels"
        needed = self._repeat() if knobs is None else self._needed(knobs)
        guilty = knobs.named(needed.steps) if knobs else []
        good, bad = None, step.profile
        if knobs and guilty:
            answer.culprit, answer.unsure = guilty[-1], knobs.named(needed.unsure)
            step.result.passes, answer.op_types = (guilty, []) if knobs.are_passes else (None, guilty)
            answer.passes = step.result.passes or []
            good, bad = knobs.keeping(needed.steps[:-1]), knobs.keeping(needed.steps)
            good = None if needed.steps[-1] in needed.unsure else good
        elif knobs:
            step.result.notices.append(f"the fault stays with {knobs.label(())}, so none of them is to blame")
        answer.last_good = self._last_good(good)
        answer.first_bad = self._comparing(bad, step.reference, "first-bad")
        self._find_remedy(knobs, guilty)

    def _repeat(self) -> Needed:
        """With nothing to switch off, it remains to see whether the fault comes back."""
        profile = self._step.profile
        self._answer.flaky = self._script.run(profile, f"{profile.name} again").answer == "good"
        return Needed((), ())

    def _needed(self, knobs: Knobs) -> Needed:
        script = Oracle(lambda choice: self._script.run(knobs.keeping(choice), knobs.label(choice)).answer)
        script.note(tuple(range(len(knobs.names))), "bad")
        # With every pass left out, the profile is the reference. Otherwise that has to be tried.
        if not runs_alike(knobs.keeping(()), self._step.reference) and script(()) == "bad":
            return Needed((), ())
        needed = self._by_replay(knobs, script)
        if needed is None or not self._holds(needed.steps, script):
            needed = needed_steps(len(knobs.names), script)
        self._answer.flaky = script.flaky
        return needed

    def _by_replay(self, knobs: Knobs, script: Oracle) -> Needed | None:
        result, env = self._step.result, self._ladder.env
        with (
            TrialWorker(self._ladder.python) as worker,
            tempfile.TemporaryDirectory(prefix="cinnbisect-") as scratch,
        ):
            trials = ReplayTrials(result, worker, self._journal, Path(scratch), env.timeout)
            try:
                start = trials.reproduce(knobs.profile)
            except ReplayError as error:
                self._answer.without_replay = f"replay does not show the fault: {error}"
                return None

            def trial(choice: Choice) -> Answer:
                return trials.run(start.replace(profile=knobs.keeping(choice)), knobs.label(choice)).answer

            replay = Oracle(trial)
            replay.note(tuple(range(len(knobs.names))), "bad")
            needed = needed_steps(len(knobs.names), replay)
        script.flaky |= replay.flaky
        return needed

    def _holds(self, steps: Choice, script: Oracle) -> bool:
        """A cut is not the script, so both commands that will be printed are tried on the script itself."""
        if script(steps) == "bad" and (len(steps) == 1 or script(steps[:-1]) == "good"):
            return True
        self._answer.without_replay = "the script did not bear out what replay had found"
        return False

    def _find_remedy(self, knobs: Knobs | None, guilty: list[str]) -> None:
        step, answer = self._step, self._answer
        for remedy in remedies(step.profile, step.result, knobs, guilty):
            outcome = self._try(remedy)
            if outcome.answer == "good":
                answer.avoid = f"{remedy.text} ({outcome.text})" if outcome.text else remedy.text
                answer.avoid_profile = reference_to(remedy.profile, self._ladder.out, "avoid")
                return
        below = self._ladder.steps[-2].profile if len(self._ladder.steps) > 1 else step.reference
        answer.avoid = f"nothing narrower was found than to stay at the {below.name} stage"
        answer.avoid_profile = reference_to(below, self._ladder.out, "avoid")

    def _try(self, remedy: Remedy) -> Outcome:
        outcome = Outcome("good")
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
