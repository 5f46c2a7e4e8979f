"""Attach the recorder to a Paddle that has just been imported."""

from __future__ import annotations

import paddle

from .common.settings import Settings
from .common.status import Status, report_the_ending
from .pir.versions import NEWEST, check_supported, release


def install(settings: Settings, status: Status, rank: int | None) -> None:
    check_supported()
    from .pir import ir, origins
    from .programs import cinn, sot
    from .programs.executor import StaticExecutor
    from .programs.handover import Handover
    from .programs.to_static import Dy2Static
    from .recording.recorder import Recorder
    from .recording.steps import Steps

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
        from .eager.functions import Functions

        Functions(recorder).install()
    Steps(recorder).install()
    report_the_ending(status, recorder.close)
    status.update(paddle=paddle.__version__, rank=rank)
