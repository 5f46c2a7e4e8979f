"""How a process tells the runner what it is doing, even if it dies a moment later."""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import json
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from .error_source import source_of_error
from .frames import library_directories
from .sealed import write_atomically
from .stacks import keep_stacks

# An empty file of the runner's. A process that cannot write adds the error's number to its name.
ALARM = "alarm"
COMPILING, COMPILING_WITH_CINN = "compiling", "compiling with CINN"  # activities that the runner knows
ACTIVITY_BYTES = 400  # the size of PID.activity: the step, what is running, and spaces


class Refusal(Exception):
    """The request cannot be met, through no fault of the compiler. The message says what to try."""


class Status:
    """The fields are those of ``cinnbisect.runner.status.ProcessStatus``."""

    def __init__(self, directory: str) -> None:
        self.pid = os.getpid()
        self.directory = Path(directory)
        self._path = self.directory / f"{self.pid}.json"
        self._fields: dict[str, Any] = {"pid": self.pid, "python": sys.executable}
        self.step, self._activity_file = 0, -1
        self.notices: list[str] = []  # from before there was a recorder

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
            os._exit(2)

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
            os._exit(2)

    @contextlib.contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        """Name what is running, for the report of a crash. An exception leaves the name in place."""
        self._set_activity(activity)
        yield
        self._set_activity("")

    def _set_activity(self, activity: str) -> None:
        """This changes several times in each call, so it is one write to an open file."""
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
        except OSError as error:
            self.quit(
                refusal=f"cannot write the recording: {error}. Free some space, or use --budget or --out."
            )
        except Exception as error:
            traceback.print_exc()
            self.quit(fault=f"{type(error).__name__}: {error}")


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

    report_errors(status)  # again, as a library may have replaced the hook since the process started
    atexit.register(at_exit)
    keep_stacks(status.directory)
    status.update(libraries=library_directories())
