"""Search a wrong Predictor's own pass list, with ``config.delete_pass``, for the cause and for a cure."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from msgspec import Struct

from cinnbisect.agent.common.minimize import FLAKY_RUNS, Choice, Needed, Oracle, needed_steps
from cinnbisect.agent.common.predictor_config import DEVICE_METHODS, Setting
from cinnbisect.probe.judge import Answer, PredictorJudge
from cinnbisect.probe.predictor import Prediction, deleting
from cinnbisect.search.journal import Journal, TrialOutcome

CURE_RUNS = 2  # a fault that reads stale memory can hide once, so a cure must hold in a second Predictor
# Deleting this takes every remaining op away from oneDNN, which costs more speed than any other pass.
_COSTLIEST = "onednn_placement_pass"


class Cause(Struct):
    searched: list[str] = []  # the passes that the Predictor runs and an unoptimised one does not
    passes: list[str] = []  # a minimal set of them that shows the fault, in their order
    unsure: list[str] = []  # without one of these, the Predictor failed in another way
    flaky: bool = False
    delete_passes: list[str] = []  # with these deleted, the Predictor was right
    other_cure: str = ""  # a change of settings that made it right, where deleting passes does not

    @property
    def innocent(self) -> list[str]:
        return [name for name in self.searched if name not in self.passes]


class PassSearch:
    def __init__(
        self, judge: PredictorJudge, first: Prediction, sought: Answer, journal: Journal, key: str
    ) -> None:
        """``first`` is the wrong Predictor. ``key`` tells this model's trials from others in the journal."""
        self._judge, self._sought, self._journal, self._key = judge, sought, journal, key
        self._names = self._deletable(self._complete_list(first))
        self._shows = Oracle(lambda kept: self._trial_without(self._others(kept)).answer)

    def run(self) -> Cause:
        needed = self._needed()
        cause = Cause(self._names, self._named(needed.steps), self._named(needed.unsure), self._shows.flaky)
        cause.delete_passes = self._passes_to_delete(cause.passes)
        if not cause.delete_passes:
            cures = (text for text, settings in self._other_settings() if self._cures(settings, text))
            cause.other_cure = next(cures, "")
        return cause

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

    def _named(self, choice: Choice) -> list[str]:
        return [self._names[position] for position in choice]

    def _others(self, kept: Choice) -> list[str]:
        return [name for position, name in enumerate(self._names) if position not in kept]

    def _trial_without(self, passes: list[str]) -> TrialOutcome:
        label = f"{len(self._names) - len(passes)} of {len(self._names)} passes"
        return self._trial([*self._judge.case.settings, *deleting(passes)], label)

    def _trial(self, settings: Sequence[Setting], label: str) -> TrialOutcome:
        def trial() -> TrialOutcome:
            return self._judge.trial(settings).as_trial_of(self._sought)

        return self._journal.run("predictor", f"{self._key} {settings}", label, trial)

    def _needed(self) -> Needed:
        if not self._names or self._shows(()) == "bad":
            return Needed((), ())
        suspects = tuple(range(len(self._names)))
        self._shows.note(suspects, "bad")
        self._shows.again(suspects)  # to learn whether the fault comes and goes
        # Most of the list is fusions, and any of several may only serve to bring a oneDNN kernel in. A
        # fault that needs none of them has a simpler explanation.
        unfused = tuple(n for n in suspects if not self._names[n].endswith("_fuse_pass"))
        suspects = unfused if self._shows(unfused) == "bad" else suspects
        within = Oracle(lambda choice: self._shows(tuple(suspects[n] for n in choice)))
        found = needed_steps(len(suspects), within)
        return Needed(*(tuple(suspects[n] for n in part) for part in (found.steps, found.unsure)))

    def _cures(self, settings: Sequence[Setting], label: str) -> bool:
        runs = FLAKY_RUNS if self._shows.flaky else CURE_RUNS
        return all(self._trial(settings, label).answer == "good" for _ in range(runs))

    def _passes_to_delete(self, guilty: list[str]) -> list[str]:
        """Deleting a guilty pass may not cure: another may do the same harm, or need the deleted one."""

        @functools.cache
        def cures(*passes: str) -> bool:
            label = f"without {passes[0] if len(passes) == 1 else f'{len(passes)} passes'}"
            return self._cures([*self._judge.case.settings, *deleting(passes)], label)

        # The last guilty pass does the harm, and the others prepare for it, so it is tried first.
        for name in sorted(guilty, key=lambda name: (name == _COSTLIEST, -guilty.index(name))):
            if cures(name):
                return [name]
        if not guilty or not cures(*self._names):
            return []
        # The search prefers early items, and keeps what is "bad". Here that stands for a deletion that cures.
        order = sorted(self._names, key=lambda name: name == _COSTLIEST)
        curing = Oracle(lambda deleted: "bad" if cures(*(order[n] for n in deleted)) else "good")
        deleted = {order[n] for n in needed_steps(len(order), curing).steps}
        return [name for name in self._names if name in deleted]

    def _other_settings(self) -> Iterator[tuple[str, list[Setting]]]:
        settings = list(self._judge.case.settings)
        for setting in reversed(settings):
            if setting.method not in (*DEVICE_METHODS, "delete_pass"):
                yield f"leave out {setting.as_python()}", [other for other in settings if other != setting]
        plain = Setting("disable_mkldnn")
        yield plain.as_python(), [*settings, plain]


def _respelled(name: str) -> str:
    """Some passes were renamed, and still log their old names."""
    return name.replace("mkldnn", "onednn")
