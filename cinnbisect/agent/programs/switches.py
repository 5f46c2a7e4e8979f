"""Hold Paddle's switches as the profile has them, whatever the script sets.

Public CINN launchers export ``FLAGS_prim_all=true``. That would decompose the base run too, and a fault
of the decomposition would be in both runs, which would then match.
"""

from __future__ import annotations

import paddle

from ..common import variables
from ..pir import ir
from ..recording.recorder import Recorder

_PRIM_VARIABLES = ("FLAGS_prim_all", "FLAGS_prim_forward", "FLAGS_prim_backward")


class Switches:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._settings = recorder, recorder.settings
        known = {
            name: value
            for name, value in variables.wanted(self._settings).items()
            if name.startswith("FLAGS_")
        }
        self._flags = {name: ir.flag(name) for name in known if ir.flag(name) is not None}
        if self._settings.prim:
            ir.core._set_prim_all_enabled(True)
        # A profile may also switch on one direction alone, with a variable.
        by_variable = any(name in self._settings.env for name in _PRIM_VARIABLES)
        self._prim = self._prim_now() if by_variable else (self._settings.prim, self._settings.prim)

    @staticmethod
    def _prim_now() -> tuple[bool, bool]:
        return bool(ir.core._is_fwd_prim_enabled()), bool(ir.core._is_bwd_prim_enabled())

    def restore(self) -> None:
        """Call this wherever Paddle may be about to build a program."""
        for notice in variables.restore(self._settings):
            self._recorder.notice(notice)
        for name, value in self._flags.items():
            if (found := ir.core.globals()[name]) != value:
                self._recorder.notice(variables.overruled(name, str(value), found))
                paddle.set_flags({name: value})
        # CINN's front end decomposes in both runs, whatever these switches say.
        if self._prim_now() != self._prim and not self._settings.cinn_backend:
            ir.core._set_prim_forward_enabled(self._prim[0])
            ir.core._set_prim_backward_enabled(self._prim[1])
            self._recorder.notice(
                f"the script switches decomposition {'off' if self._settings.prim else 'on'}, "
                "but each run follows its profile's `prim`"
            )
