"""One job at a time on another thread.

This is a plain thread, because a pool refuses work once the interpreter has begun to exit, and the last
call is written only then.
"""

from __future__ import annotations

import threading
from collections.abc import Callable


class Background:
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def start(self, job: Callable[[], object]) -> None:
        def work() -> None:
            try:
                job()
            except Exception as error:
                self._error = error

        self.wait()
        self._thread = threading.Thread(target=work)
        try:
            self._thread.start()
        except RuntimeError:  # from Python 3.12 on, a thread cannot start during the exit either
            self._thread = None
            job()

    def wait(self) -> None:
        """Wait for the job, unless this is the job, and raise its error here."""
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()
            self._thread, error, self._error = None, self._error, None
            if error is not None:
                raise error
