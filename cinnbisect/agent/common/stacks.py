"""Have a process write its Python stacks to a file: as a fatal signal arrives, and on request.

Both work in a process that is deadlocked, because ``faulthandler`` takes no lock and allocates nothing.
"""

from __future__ import annotations

import faulthandler
import os
import signal
from pathlib import Path

# The runner sends this to ask for the stacks. A process that does not listen for it ignores it.
STACK_SIGNAL = signal.SIGURG


def stack_file(directory: Path, pid: int) -> Path:
    return directory / f"{pid}.stack"


def keep_stacks(directory: Path) -> None:
    """Call this once Paddle has set its own handlers. A fatal signal is then passed on to those."""
    file = os.open(stack_file(directory, os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.register(STACK_SIGNAL, file, chain=True)
    if not faulthandler.is_enabled():  # or the user has asked to see these stacks in the log
        faulthandler.enable(file)
        # A data loader's worker shares the file, and its death must not pass for this process's.
        os.register_at_fork(after_in_child=faulthandler.disable)
