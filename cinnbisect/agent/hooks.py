"""Attach the recorder to a Paddle that has just been imported."""

from __future__ import annotations

import paddle

from .settings import Settings
from .status import Status, report_the_ending
from .versions import NEWEST, check_supported, release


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
    if (release() or NEWEST) > NEWEST:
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
