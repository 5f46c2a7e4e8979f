"""Attach the recorder to a Paddle that has just been imported."""

from __future__ import annotations

import paddle

from .common.settings import Settings
from .common.status import Status, report_the_ending
from .pir.versions import NEWEST, check_supported, release
from .unit_tests import RunningTests


def install(settings: Settings, status: Status, rank: int | None, tests: RunningTests) -> None:
    check_supported()
    from .eager import functions
    from .pir import origins
    from .programs import cinn, decomposition, sot
    from .programs.executor import StaticExecutor
    from .programs.exports import Exports
    from .programs.handover import Handover
    from .programs.named_layer import NamedLayer
    from .programs.predictors import Predictors
    from .programs.switches import Switches
    from .programs.to_static import Dy2Static
    from .recording.recorder import Recorder
    from .recording.steps import Steps
    from .watch.watcher import Watcher

    # Whether this process has a card matters only once it has a program: it may merely prepare the data.
    if settings.cinn_backend and (reason := cinn.why_not_built()):
        status.quit(no_cinn=reason, device=paddle.get_device())
    recorder = Recorder(settings, status)
    if (release() or NEWEST) > NEWEST:
        recorder.notice(
            f"Paddle {paddle.__version__} is newer than any tested release; run `cinnbisect doctor`"
        )
    switches = Switches(recorder)
    if not settings.eager:
        handover, watcher = Handover(recorder), Watcher(recorder)
        origins.install()
        sot.install()
        decomposition.install(status)
        handover.install()
        Dy2Static(recorder, handover, watcher).install()
        StaticExecutor(recorder, handover, watcher, switches).install()
    if settings.to_static:
        NamedLayer(recorder).install()
    Steps(recorder, switches.restore).install()
    functions.install(recorder)
    predictors = Predictors(recorder)
    predictors.install()
    Exports(predictors).install()
    tests.call_between_tests(recorder.begin_test)
    report_the_ending(status, recorder.close)
    status.update(paddle=paddle.__version__, rank=rank)
