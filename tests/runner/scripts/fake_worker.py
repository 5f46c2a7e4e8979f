"""A worker that does what each request says."""

import os
import signal
import time

from ..common.status import Refusal
from .serve import serve


def _task(request, arrays, say):
    say({"pid": os.getpid(), "card": os.environ.get("CUDA_VISIBLE_DEVICES")}, arrays)
    if "raise" in request:
        raise OSError(request["raise"])
    if "refuse" in request:
        raise Refusal(request["refuse"])
    if "die" in request:
        os.kill(os.getpid(), signal.SIGKILL)
    if "hang" in request:
        time.sleep(3600)


def main(answers, forks):
    serve(answers, lambda: None, _task, forks)
