"""What marks a function's record in a run. The readers need this too, so it does not import Paddle."""

from pathlib import Path

FUNCTION_KEY = "function:"  # starts the key of a program that stands for a whole `to_static` function
PARTLY_EAGER = "partly eager"  # on its last forward node: the call's programs do not hold all that it did
GRADIENT_OF = "gradient of "  # starts the name of a gradient's node
STOPPED = "stop_gradient"  # on the node of a gradient that eager mode would never compute
EAGER_WATCH_FILE = "eager-watch.json"  # in the directory of a process
IN_ORDER_FLAG = "FLAGS_new_executor_sequential_run"  # has an executor run ops in the program's order

SNAPSHOT_FILE = "function-{}.json"  # in the directory of an eager run's process, by the number of its call
STAMPED_FILE = "program-0.json"  # beside it; written once, before any snapshot
CUT_HOOK = "__cut__"  # the name under which a reduction's trial can ask for a new snapshot


def stamp_of(directory: Path, file: str = STAMPED_FILE) -> str:
    """Return what tells a process's directory from any copy of it.

    A snapshot is code, and code from elsewhere must not run unasked. No archive or copy can choose a file's
    inode or its change time, so a snapshot with the right stamp was recorded right here.
    """
    found = (directory / file).stat()
    return f"{found.st_uid}:{found.st_ino}:{found.st_ctime_ns}"
