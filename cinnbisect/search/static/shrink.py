"""Keep the smallest case that still shows the fault."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable

from cinnbisect.agent.common.minimize import Answer, Choice, Oracle, smallest_subset
from cinnbisect.search.static import edits
from cinnbisect.search.static.case import FunctionCase, header
from cinnbisect.search.static.trials import FunctionTrials, Setup

# A trial of a small function takes a fraction of a second, but one of a whole model can take a minute. The
# edits that gain the most come first, so the case is useful when the time is up.
MAX_SECONDS = 600


class CaseShrinker:
    """One of the ``blamed`` statements always stays, so that the search cannot slip to another fault."""

    def __init__(
        self,
        trials: FunctionTrials,
        case: FunctionCase,
        setup: Setup,
        blamed: Collection[str],
        full_graph: bool,
    ) -> None:
        self._trials, self._setup, self._blamed, self._full_graph = trials, setup, blamed, full_graph
        self.history = [case]  # each is smaller than the one before
        self._refused: set[str] = set()
        self._dead_from_the_start = {header(node) for node in edits.dead_assignments(case.tree())}
        self._prunes = True  # it drops the definitions and attributes that a case no longer mentions
        self._deadline = time.monotonic() + MAX_SECONDS

    @property
    def best(self) -> FunctionCase:
        return self.history[-1]

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    def run(self) -> None:
        # Code that computes a name for `getattr` needs things that it never mentions.
        self._prunes = self._accept(self.best) or not self._refused
        known = 0
        while known < len(self.history):
            known = len(self.history)
            # A snapshot holds one call, so a case that needs two cannot start late.
            if self.best.calls == 1:
                self._accept_first(self._late_starts())
            self._accept_first(edits.early_returns(self.best, self._blamed))
            self._drop_statements()
            self._simplify()

    def _accept(self, case: FunctionCase) -> bool:
        case = edits.without_dead_assignments(case, self._dead_from_the_start)
        if self._prunes:
            case = edits.without_unused(case)
        lost_the_blamed = self._blamed and case.headers.isdisjoint(self._blamed)
        if lost_the_blamed or case.size >= self.best.size or case.code in self._refused or self.out_of_time:
            return False
        if self._trials.run(case, self._setup, f"{len(case.code.splitlines())} lines").answer != "bad":
            self._refused.add(case.code)
            return False
        self.history.append(case)
        return True

    def _accept_first(self, cases: Iterable[FunctionCase]) -> None:
        for case in cases:
            if self.out_of_time or self._accept(case):
                return

    def _late_starts(self) -> Iterable[FunctionCase]:
        for hooked in edits.late_starts(self.best, self._blamed):
            if (case := self._trials.cut(hooked, self._setup, self._full_graph)) is not None:
                yield case
                yield edits.on_copies(case)

    def _drop_statements(self) -> None:
        start = self.best

        def trial(kept: Choice) -> Answer:
            return "bad" if not self.out_of_time and self._accept(edits.keeping(start, set(kept))) else "good"

        smallest_subset(tuple(range(edits.count_droppable(start))), Oracle(trial))

    def _simplify(self) -> None:
        place = 0
        while place < len(ways := edits.simplifications(self.best)) and not self.out_of_time:
            place += not self._accept(ways[place]())
