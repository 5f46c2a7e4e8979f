"""How long the watch goes on after the last recorded step."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from ..common.settings import Settings


class Allowance:
    """A time that the user gave runs on the clock. The default is used up only by running and checking calls.

    Loading data and compiling do not count. They can take minutes, which would leave nothing for the watch.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._seconds = self._this_step = 0.0
        self._is_running = self._has_compiled = False
        self._started: float | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        was_running, self._is_running, start = self._is_running, True, time.monotonic()
        try:
            yield
        finally:
            self._is_running = was_running
            self._this_step += 0 if was_running else time.monotonic() - start

    def note_compiling(self) -> None:
        self._has_compiled = True

    def end_step(self, counts: bool) -> None:
        self._seconds += self._this_step if counts and not self._has_compiled else 0
        self._this_step, self._has_compiled = 0.0, False

    @property
    def used(self) -> float:
        """Return the share of the time that is used up."""
        on_the_clock = time.monotonic() - self._started if self._started else 0.0
        limit = self._settings.watch_seconds
        return (on_the_clock if self._settings.bounded else self._seconds) / limit if limit else 1.0

    def admits(self, step: int) -> bool:
        self._started = self._started or time.monotonic()
        return step <= self._settings.last_step + self._settings.watch_steps and self.used < 1
