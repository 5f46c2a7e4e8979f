"""A log does not say where a step ends, so steps are counted from the optimizer's rows."""

from __future__ import annotations

from cinnbisect.formats.foreign.nan_log import LogRow


class StepCounter:
    """A step is a forward pass, a backward pass and the optimizer's rows, in that order."""

    def __init__(self) -> None:
        self._step, self._in_backward, self._updating = 0, False, False

    def advance(self, row: LogRow) -> None:
        if self._updating and not row.header.optimizer:
            self._step, self._updating = self._step + 1, False
        if self._in_backward and row.header.optimizer:
            self._in_backward, self._updating = False, True
        self._in_backward = self._in_backward or row.header.gradient

    def step_of(self, row: LogRow) -> int:
        """Return the step of the latest row."""
        # Other ops may run between two updates. An update before any gradient is still the last step's.
        is_late_update = row.header.optimizer and not self._updating and self._step > 0
        return self._step - is_late_update
