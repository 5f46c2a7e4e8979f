"""Trace the API calls of a script that knows nothing of it."""

from __future__ import annotations

import json
import os

import paddle

from ..common.api_options import TraceOptions
from ..common.settings import API_TRACE, Settings
from ..common.status import Status, report_the_ending
from ..pir.patching import wrap
from ..pir.versions import check_supported
from ..recording.recorder import Recorder
from ..recording.steps import Steps
from .hooks import ApiHooks


class _ApiRecorder(Recorder):
    """Counts steps and stops the script as the recorder of programs does."""

    def __init__(self, settings: Settings, status: Status, rank: int, hooks: ApiHooks) -> None:
        super().__init__(settings, status)
        self._hooks = hooks
        hooks.on_first_call = lambda: status.update(directory=f"rank-{rank}")
        if self.recording:
            hooks.begin(0)

    def end_step(self) -> None:
        self._hooks.end(gradients_may_follow=not self.has_optimizer)
        super().end_step()
        if self.recording:
            self._hooks.begin(self.step)

    def close(self) -> None:
        with self.status.own_work():
            self._hooks.end()
        super().close()


def install(settings: Settings, status: Status, rank: int | None) -> None:
    check_supported()
    with open(settings.env[API_TRACE], encoding="utf-8") as file:
        options = TraceOptions(**json.load(file))
    options.budget /= int(os.environ.get("PADDLE_LOCAL_SIZE") or 1)
    hooks = ApiHooks(options, rank or 0)
    hooks.install()
    hooks.allow_to_static(False)
    wrap(paddle.jit, "enable_to_static", lambda original, *_, **__: original(False))
    recorder = _ApiRecorder(settings, status, rank or 0, hooks)
    Steps(recorder).install()
    report_the_ending(status, recorder.close)
    status.update(paddle=paddle.__version__, rank=rank)
