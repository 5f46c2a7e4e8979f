"""The one spot at which a program goes to the compiler, whichever compiler that is."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

import paddle

from ..common import variables
from ..common.frames import is_library_frame
from ..common.status import COMPILING_WITH_CINN
from ..pir import ir
from ..pir.patching import wrap
from ..recording.recorder import Recorder
from . import cinn, cinn_kernels
from .capture import Capture
from .compilers import Compiler


class Handover:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._settings = recorder, recorder.settings
        self._compiler = Compiler(recorder.settings, recorder.status)
        self._capture: Capture | None = None
        self._beside_the_card = False  # the program is for an Executor on the CPU, in a process with a GPU
        self.compiles = self._settings.compiler != "none"
        if self._compiler.absent and self.compiles:
            recorder.notice(
                f"this Paddle lacks these passes, so they did not run: {', '.join(self._compiler.absent)}"
            )

    def install(self) -> None:
        # `to_static` looks the function up at each call; the Executor has imported it by name.
        wrap(ir.pir, "apply_cinn_pass", self._apply_cinn_pass)
        wrap(paddle.base.executor, "apply_cinn_pass", self._apply_cinn_pass)
        forced = variables.same("1", self._settings.env.get("FLAGS_use_cinn"))
        if forced and hasattr(paddle.jit.api, "infer_use_cinn_backend"):  # since 3.1
            wrap(paddle.jit.api, "infer_use_cinn_backend", self._choose_backend)

    def _choose_backend(self, original: Any, backend: Any, build_strategy: Any) -> Any:
        chosen = original(backend, build_strategy)
        if chosen and not backend.is_cinn() and not build_strategy.build_cinn_pass and not _is_saving():
            self._recorder.notice(
                "the script keeps a function off CINN with backend=None, and the profile compiles it all the "
                "same. To leave it alone, set `FLAGS_use_cinn: 0` in a profile that extends this one"
            )
        return chosen

    @contextlib.contextmanager
    def watching(self, capture: Capture, place: Any = None) -> Iterator[None]:
        """Within this block, what Paddle gives to CINN belongs to ``capture``. Executors give a place."""
        self._capture, self._beside_the_card = capture, _is_cpu(place) and not _is_cpu(ir.current_place())
        try:
            yield
        finally:
            self._capture, self._beside_the_card = None, False

    def _apply_cinn_pass(self, original: Any, program: Any) -> None:
        # FLAGS_use_cinn makes Paddle hand over programs for the CPU too, which no user compiles.
        if self._settings.cinn_backend and (self._beside_the_card or cinn.why_unavailable()):
            return
        capture = self._capture if self._settings.cinn_backend else None
        if capture is not None:
            with self._recorder.status.own_work():
                capture.before_compiling(program)
        if self._settings.compiler == "cinn":
            if capture is not None and self._settings.mark_sources:
                cinn.mark_sources(program, capture)
            with self._recorder.status.doing(COMPILING_WITH_CINN), cinn.same_rounding(self._recorder):
                dumping = None if self._settings.skip_dump else capture
                cinn_kernels.compile_program(original, program, dumping, self._recorder)
            cinn.warn_of_stranded_ops(program, self._recorder)
        elif capture is not None:
            cinn.infer_shapes(program)
            capture.renamed |= self._compiler(program, training=True)

    def compile(self, capture: Capture, programs: list[Any], training: bool) -> bool:
        """Run the compiler, unless Paddle has. Return whether there is anything to record."""
        if self._settings.cinn_backend:
            if not capture.seen:
                self._recorder.leave_out(
                    "Paddle did not choose CINN for some programs, so they were not recorded"
                )
                self._recorder.status.update(no_card=cinn.why_unavailable() or "")
            return capture.seen
        for program in programs:
            with self._recorder.status.own_work():
                capture.before_compiling(program)
            capture.renamed |= self._compiler(program, training)
        return True


def _is_cpu(place: Any) -> bool:
    return isinstance(place, ir.core.CPUPlace) or (type(place) is ir.core.Place and place.is_cpu_place())


def _is_saving() -> bool:
    """``paddle.jit.save`` asks for no backend, whatever the script does."""
    return any(
        frame.name == "save" and is_library_frame(frame.filename) for frame in traceback.extract_stack()
    )
