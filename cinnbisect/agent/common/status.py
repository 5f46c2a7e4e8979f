"""How a process tells the runner what it is doing, even if it dies a moment later."""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import json
import os
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from .error_source import source_of_error
from .error_text import is_device_fault
from .frames import library_directories
from .sealed import write_atomically
from .stacks import keep_stacks

# An empty file of the runner's. A process that cannot write adds the error's number to its name.
ALARM = "alarm"
COMPILING, COMPILING_WITH_CINN = "compiling", "compiling with CINN"  # activities that the runner knows
RUNNING_BACKWARD = "running the backward pass"
ACTIVITY_BYTES = 400  # the size of PID.activity: the step, what is running, and spaces
REQUEST = "request"  # PID.request is what the command asks of a process that holds a failing call

_exit = os._exit  # the script gets one that first closes the recording


class Refusal(Exception):
    """The request cannot be met, through no fault of the compiler. The message says what to try."""


class Status:
    """The fields are those of ``cinnbisect.runner.status.ProcessStatus``."""

    def __init__(self, directory: str) -> None:
        self.directory = Path(directory)
        self.notices: list[str] = []  # from before there was a recorder
        self._fields: dict[str, Any] = {}
        self.start()

    def start(self) -> None:
        """Speak for this process from now on. A forked one keeps only what is true of its Python."""
        self.pid = os.getpid()
        self._path = self.directory / f"{self.pid}.json"
        kept = {name: self._fields[name] for name in ("paddle", "libraries") if name in self._fields}
        self._fields = kept | {"pid": self.pid, "python": sys.executable}
        self.step, self._activity, self._activity_file = 0, "", -1

    def update(self, **fields: Any) -> None:
        if os.getpid() != self.pid:  # a forked worker speaks for nobody
            return
        self._fields.update(fields)
        try:
            write_atomically(self._path, json.dumps(self._fields).encode())
        except FileNotFoundError:  # the runner has gone
            pass
        except OSError as error:
            # Raised into the script, this would pass for a crash. Renaming needs no room on the disk.
            with contextlib.suppress(FileNotFoundError):  # another process came first
                os.rename(self._path.with_name(ALARM), self._path.with_name(f"{ALARM}.{error.errno}"))
            _exit(2)

    def reach_compiler(self) -> None:
        """From here on, a failure may be the compiler's."""
        if "reached_compiler" not in self._fields:
            self.update(reached_compiler=True)

    def quit(self, **fields: Any) -> NoReturn:
        """End the process at once, because the script might catch an exception and train on."""
        try:
            self.update(**fields)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            _exit(2)

    @contextlib.contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        """Name what is running, for the report of a crash. An exception leaves the name in place."""
        self._set_activity(activity)
        yield
        self._set_activity("")

    @contextlib.contextmanager
    def keeping_activity(self) -> Iterator[None]:
        """An exception is on its way to the script, and the report should still say where it arose."""
        activity = self._activity
        yield
        self._set_activity(activity)

    def requests(self) -> Iterator[dict[str, Any]]:
        """Yield what the command asks, until it asks for nothing. A request is deleted once it is done."""
        path = self._path.with_suffix(f".{REQUEST}")
        self.update(holding=True)
        with self.keeping_activity():
            while self.directory.is_dir():
                if not path.exists():
                    time.sleep(0.02)
                elif request := json.loads(path.read_bytes()):
                    yield request
                    path.unlink()
                else:
                    break
        self.update(holding=False)
        path.unlink(missing_ok=True)

    def _set_activity(self, activity: str) -> None:
        """This changes several times in each call, so it is one write to an open file."""
        self._activity = activity
        if os.getpid() == self.pid:
            with contextlib.suppress(OSError):  # a full disk shows at the next `update`
                if self._activity_file < 0:
                    self._activity_file = os.open(
                        self._path.with_suffix(".activity"), os.O_WRONLY | os.O_CREAT
                    )
                text = f"{self.step} {activity}".encode(errors="replace")[:ACTIVITY_BYTES]
                os.pwrite(self._activity_file, text.ljust(ACTIVITY_BYTES), 0)

    @property
    def has_failed(self) -> bool:
        return "error" in self._fields

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """Keep the recorder's failures from passing for the script's or the compiler's."""
        try:
            yield
        except Refusal as refusal:
            self.quit(refusal=str(refusal))
        except Exception as error:
            kind, text = type(error).__name__, f"{type(error).__name__}: {error}"
            if isinstance(error, OSError) and error.errno:  # Paddle's own have no number
                advice = "Free some space, or use --budget or --out."
                self.quit(refusal=f"cannot write the recording: {error}. {advice}")
            traceback.print_exc()
            if is_device_fault(
                text
            ):  # kernels run on their own, so their faults surface in whoever waits next
                self.quit(error=text[-4000:], error_type=kind, error_source=source_of_error(error))
            self.quit(fault=text)


def report_errors(status: Status) -> None:
    """Tell the runner of an exception that the script does not catch."""
    previous = sys.excepthook

    def excepthook(kind: Any, error: BaseException, traceback: Any) -> None:
        status.update(error=f"{kind.__name__}: {error}"[-4000:], error_type=kind.__name__)
        status.update(error_source=source_of_error(error))
        # In the wrong environment, the import that fails first is often NumPy's.
        if isinstance(error, ModuleNotFoundError) and "paddle" not in sys.modules:
            status.update(no_paddle=importlib.util.find_spec("paddle") is None)
        previous(kind, error, traceback)

    sys.excepthook = excepthook


def report_the_ending(status: Status, close: Any) -> None:
    """A shell script may hide its Python's exit status, so each process reports its own."""

    def at_exit() -> None:
        if os.getpid() == status.pid:
            close()
            status.update(exited=True)

    def exit_at_once(code: int) -> NoReturn:
        """This is how a forked process ends."""
        at_exit()
        _exit(code)

    report_errors(status)  # again, as a library may have replaced the hook since the process started
    atexit.register(at_exit)
    os._exit = exit_at_once  # type: ignore[assignment]
    keep_stacks(status.directory)
    status.update(libraries=library_directories())
