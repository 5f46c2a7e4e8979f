"""Attach the recorder to a Paddle that has just been imported."""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any

import paddle

from .settings import Settings
from .status import Refusal, Status

OLDEST, NEWEST = (3, 0), (3, 3)


def _release() -> tuple[int, int] | None:
    """A build from source calls itself 0.0.0, and is taken at its word by each hook's own check."""
    major, minor = (int(part) for part in paddle.__version__.split(".")[:2])
    return (major, minor) if major else None


def check_supported() -> None:
    if (_release() or OLDEST) < OLDEST:
        raise Refusal(
            f"Paddle {paddle.__version__} is not supported, because it lacks PIR. Use 3.0 or later."
        )
    if not paddle.base.framework.use_pir_api():
        raise Refusal("the script runs without PIR, which cinnbisect needs. Remove FLAGS_enable_pir_api=0.")


def install(settings: Settings, status: Status, rank: int | None) -> None:
    check_supported()
    from . import cinn, ir, origins, sot
    from .dy2static import Dy2Static
    from .executor import StaticExecutor
    from .handover import Handover
    from .recorder import Recorder
    from .steps import Steps

    if settings.cinn_backend and (reason := cinn.why_unavailable()):
        status.quit(no_cinn=reason)
    recorder = Recorder(settings, status)
    if (_release() or NEWEST) > NEWEST:
        recorder.notice(
            f"Paddle {paddle.__version__} is newer than any tested release; run `cinnbisect doctor`"
        )
    if settings.prim:
        ir.core._set_prim_all_enabled(True)
    if not settings.eager:
        handover = Handover(recorder)
        origins.install()
        sot.install()
        for part in (handover, Dy2Static(recorder, handover), StaticExecutor(recorder, handover)):
            part.install()
    if settings.eager or settings.base == "eager":
        from .eager import Functions

        Functions(recorder).install()
    Steps(recorder).install()
    report_the_ending(status, recorder.close)
    status.update(paddle=paddle.__version__, rank=rank)


def report_the_ending(status: Status, close: Any) -> None:
    """A shell script may hide its Python's exit status, so each process reports its own."""
    previous = sys.excepthook

    def excepthook(kind: Any, error: BaseException, traceback: Any) -> None:
        status.update(error=f"{kind.__name__}: {error}"[-4000:], error_type=kind.__name__)
        previous(kind, error, traceback)

    def at_exit() -> None:
        if os.getpid() == status.pid:
            close()
            status.update(exited=True)

    sys.excepthook = excepthook
    atexit.register(at_exit)
