"""Follow a running script, until it ends or has to be ended."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from cinnbisect.runner import status as statuses
from cinnbisect.runner.hangs import Hang, HangFinder
from cinnbisect.runner.held import Held
from cinnbisect.runner.processes import ProcessTree, is_alive
from cinnbisect.runner.status import ProcessStatus

_START_UP_SECONDS = 30  # for what a script left in the background to import Paddle
_POLL_SECONDS = 0.03  # short beside the second that Paddle takes to start, and long beside one poll


@dataclass
class LaunchOutcome:
    code: int | None  # None if the script did not end by itself
    statuses: list[ProcessStatus]  # from before anything was stopped
    hang: Hang | None = None


@dataclass
class Supervisor:
    tree: ProcessTree
    scratch: Path
    finder: HangFinder
    clock: Callable[[], float]
    progress: Callable[[str], None]
    on_hold: Callable[[Sequence[Held]], None] | None
    whole_limit: float | None  # the user's, for the whole launch
    step_limit: float | None  # one derived from the base run, which cannot know how many steps are watched

    def follow(self) -> LaunchOutcome:
        started = stepped_at = self.clock()
        shown, steps = "", list[int]()
        while True:
            now, code, seen = self.clock(), self.tree.root.poll(), statuses.read_statuses(self.scratch)
            if steps != (steps := [status.step for status in seen if status.directory]):
                stepped_at = now
            if any(status.refusal or status.no_cinn or status.fault for status in seen):
                return LaunchOutcome(code, seen)
            if code or (code == 0 and not self._left_in_background(seen, now - started)):
                return LaunchOutcome(code, statuses.read_statuses(self.scratch))
            if statuses.all_waiting(seen):
                if not self._answer_holders(seen):
                    return _stopped(seen)
                started, stepped_at = started + self.clock() - now, self.clock()
            elif hang := self.finder.check(now, seen):
                return LaunchOutcome(None, seen, hang)
            elif outcome := self._out_of_time(seen, now - started, now - stepped_at):
                return outcome
            if (state := statuses.progress_of(seen)) != shown:
                self.progress(shown := state)
            time.sleep(_POLL_SECONDS)

    def _answer_holders(self, seen: list[ProcessStatus]) -> bool:
        """Return whether the script goes on. One that died of an experiment must not pass for a crash."""
        holders = [Held(self.scratch, s, self.progress) for s in seen if s.holding and is_alive(s.pid)]
        if holders and self.on_hold is not None:
            self.on_hold(holders)
        if not holders or not all(held.is_alive for held in holders):
            return False
        for held in holders:
            held.release()
        return True

    def _out_of_time(self, seen: list[ProcessStatus], age: float, step_age: float) -> LaunchOutcome | None:
        recorders = [status for status in seen if status.directory]
        done = bool(recorders) and all(status.done for status in recorders)
        in_a_call = any(status.activity for status in recorders if statuses.is_running(status))
        # After its recorded steps a script may take any time to save or to evaluate in eager mode.
        hangs = self.step_limit is not None and step_age > self.step_limit and (in_a_call or not done)
        if self.whole_limit is not None and age > self.whole_limit:
            if done and not (in_a_call and step_age > self.whole_limit / 2):
                return _stopped(seen)
            hangs = True
        return LaunchOutcome(None, seen, self.finder.out_of_time(seen)) if hangs else None

    def _left_in_background(self, seen: list[ProcessStatus], age: float) -> bool:
        """`nohup python train.py &` ends the script at once, and the training goes on."""
        alive = self.tree.member_ids()
        training = any(status.pid in alive and status.paddle and not status.exited for status in seen)
        return training or (bool(alive) and not any(s.paddle for s in seen) and age < _START_UP_SECONDS)


def _stopped(seen: list[ProcessStatus]) -> LaunchOutcome:
    """Whatever still runs is about to be ended, which is no failure of its own."""
    for status in seen:
        status.waiting |= (status.holding or is_alive(status.pid)) and not status.error
    return LaunchOutcome(None, seen)
