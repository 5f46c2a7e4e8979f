"""Search a wrong Predictor's own pass list, with ``config.delete_pass``, for a fault's cause and its cure."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from cinnbisect.agent.common.minimize import FLAKY_RUNS, Choice, Oracle, needed_steps, smallest_cure
from cinnbisect.agent.common.predictor_config import DEVICE_METHODS, Setting
from cinnbisect.probe.judge import Answer, PredictorJudge
from cinnbisect.probe.predictor import PLACEMENT, Prediction, deleting
from cinnbisect.search.journal import Journal, TrialOutcome, digest

CURE_RUNS = 2  # a fault that reads stale memory can hide once, so a cure must hold in a second Predictor


class GuiltyPasses(Struct):
    searched: list[str] = []  # the passes that the Predictor runs and an unoptimised one does not
    passes: list[str] = []  # a minimal set of them that shows the fault, in their order
    unsure: list[str] = []  # without one of these, the Predictor failed in another way
    flaky: bool = False
    delete_passes: list[str] = []  # those of `passes` that were deleted to get past this fault

    @property
    def innocent(self) -> list[str]:
        return [name for name in self.searched if name not in self.passes]


class PassSearch:
    """``sought`` is the fault, as ``judge`` saw it."""

    def __init__(self, judge: PredictorJudge, sought: Answer, journal: Journal) -> None:
        self._judge, self._sought, self._journal = judge, sought, journal
        self._flaky = False

    def cause(self, wrong: Prediction) -> GuiltyPasses:
        names = self._deletable(self._complete_list(wrong))

        def trial(kept: Choice) -> TrialOutcome:
            others = deleting(name for position, name in enumerate(names) if position not in kept)
            label = f"{len(kept)} of {len(names)} passes"
            return self._trial(self._judge, [*self._judge.case.settings, *others], label)

        shows, everything = Oracle(lambda kept: trial(kept).answer), tuple(range(len(names)))
        if not names or shows(()) == "bad":
            return GuiltyPasses(names)
        shows.note(everything, "bad")
        shows.again(everything)  # to learn whether the fault comes and goes
        # Most of the list is fusions, and any of several may only serve to bring a oneDNN kernel in. A
        # fault that needs none of them has a simpler explanation.
        unfused = tuple(n for n in everything if not names[n].endswith("_fuse_pass"))
        suspects = unfused if shows(unfused) == "bad" else everything
        needed = needed_steps(len(suspects), Oracle(lambda some: shows(tuple(suspects[n] for n in some))))
        guilty, unsure = ([names[suspects[n]] for n in part] for part in (needed.steps, needed.unsure))
        self._flaky = shows.flaky
        return GuiltyPasses(names, guilty, unsure, shows.flaky)

    def _complete_list(self, found: Prediction) -> list[str]:
        """A pass that crashes ends the log. The passes after it show once it is deleted."""
        names, fatal = found.passes, list[str]()
        while not found.created and found.passes and found.passes[-1] not in fatal:
            fatal += [found.passes[-1], _respelled(found.passes[-1])]
            found = self._judge.predict(deleting(fatal))
            names += [name for name in found.passes if name not in names]
        # Those that even the unoptimised Predictor runs are the ones that it cannot work without.
        return [name for name in names if name not in self._judge.reference.passes]

    def _deletable(self, logged: list[str]) -> list[str]:
        """Return the names that ``delete_pass`` obeys. It ignores any other in silence, so each is tried."""
        left = self._judge.predict(deleting(logged)).passes
        names = {name: _respelled(name) if name in left else name for name in logged}
        if list(names.values()) != logged:
            left = self._judge.predict(deleting(names.values())).passes
        return [obeyed for name, obeyed in names.items() if name not in left]

    def _trial(self, judge: PredictorJudge, settings: Sequence[Setting], label: str) -> TrialOutcome:
        key = f"{digest(judge.case.model.program.text.hex(), ())} {settings}"
        return self._journal.run(
            "predictor", key, label, lambda: judge.trial(settings).as_trial_of(self._sought)
        )

    def _is_right(self, judge: PredictorJudge, settings: Sequence[Setting], label: str) -> bool:
        runs = FLAKY_RUNS if self._flaky else CURE_RUNS
        return all(self._trial(judge, settings, label).answer == "good" for _ in range(runs))

    def cure(self, judge: PredictorJudge, passes: Sequence[str]) -> list[str]:
        """Return the fewest of some passes without which ``judge``'s model is right, or none."""

        def cures(deleted: tuple[str, ...]) -> bool:
            label = f"without {deleted[0] if len(deleted) == 1 else f'{len(deleted)} passes'}"
            return self._is_right(judge, [*judge.case.settings, *deleting(deleted)], label)

        order = best_to_delete(passes)
        deleted = smallest_cure(order, cures, likely=[[name] for name in order]).items or ()
        return [name for name in passes if name in deleted]

    def other_cure(self) -> str:
        """Return a change of settings that makes the Predictor right, in words for the user."""
        settings, plain = self._judge.case.settings, Setting("disable_mkldnn")
        changes = {
            f"leave out {setting.as_python()}": [other for other in settings if other != setting]
            for setting in reversed(settings)
            if setting.method not in (*DEVICE_METHODS, "delete_pass")
        }
        changes[plain.as_python()] = [*settings, plain]
        return next((text for text, new in changes.items() if self._is_right(self._judge, new, text)), "")


def best_to_delete(passes: Sequence[str]) -> list[str]:
    """The last guilty pass does the harm, and the others prepare for it. The placement costs most speed."""
    return sorted(passes, key=lambda name: (name == PLACEMENT, -passes.index(name)))


def _respelled(name: str) -> str:
    """Some passes were renamed, and still log their old names."""
    return name.replace("mkldnn", "onednn")
