"""The one spot at which a program goes to the compiler, whichever compiler that is."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import paddle

from ..pir import ir
from ..pir.patching import wrap
from ..recording.recorder import Recorder
from . import cinn
from .capture import Capture
from .compilers import Compiler


class Handover:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._settings = recorder, recorder.settings
        self._compiler = Compiler(recorder.settings, recorder.status)
        self._capture: Capture | None = None
        self.compiles = self._settings.compiler != "none"
        if self._compiler.absent and self.compiles:
            recorder.notice(
                f"this Paddle lacks these passes, so they did not run: {', '.join(self._compiler.absent)}"
            )

    def install(self) -> None:
        # `to_static` looks the function up at each call; the Executor has imported it by name.
        wrap(ir.pir, "apply_cinn_pass", self._apply_cinn_pass)
        wrap(paddle.base.executor, "apply_cinn_pass", self._apply_cinn_pass)

    @contextlib.contextmanager
    def watching(self, capture: Capture) -> Iterator[None]:
        """Within this block, what Paddle gives to CINN belongs to ``capture``."""
        self._capture = capture
        try:
            yield
        finally:
            self._capture = None

    def _apply_cinn_pass(self, original: Any, program: Any) -> None:
        capture = self._capture if self._settings.cinn_backend else None
        if capture is not None:
            with self._recorder.status.own_work():
                capture.before_compiling(program)
        if self._settings.compiler == "cinn":
            with self._recorder.status.doing("compiling with CINN"):
                cinn.compile_program(original, program, capture, self._recorder)
        elif capture is not None:
            self._compiler(program, training=True)

    def compile(self, capture: Capture, programs: list[Any], training: bool) -> bool:
        """Run the compiler, unless Paddle has. Return whether there is anything to record."""
        if self._settings.cinn_backend:
            if not capture.seen:
                self._recorder.leave_out(
                    "Paddle did not choose CINN for some programs, so they were not recorded"
                )
            return capture.seen
        for program in programs:
            with self._recorder.status.own_work():
                capture.before_compiling(program)
            self._compiler(program, training)
        return True
