"""Know which unit test is running, under ``unittest`` or ``pytest``, and tell the runner how each ends.

A test adds a line to ``PID.tests`` as it starts and another as it ends, so one that kills the process is
known too. The lines have the fields of ``cinnbisect.model.unit_test.UnitTest``.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

from .common.error_source import source_of_error
from .common.error_text import error_line
from .common.status import Status


class RunningTests:
    def __init__(self, status: Status) -> None:
        self._status = status
        self._test: dict[str, Any] | None = None
        self._action: Callable[[], None] = lambda: None

    def call_between_tests(self, action: Callable[[], None]) -> None:
        """Paddle may be imported inside a test, which has then begun already."""
        self._action = action
        if self._test is not None:
            self._between_tests()

    def _between_tests(self) -> None:
        with self._status.own_work():
            self._action()

    def _write(self) -> None:
        if os.getpid() == self._status.pid:
            path = self._status.directory / f"{self._status.pid}.tests"
            with contextlib.suppress(FileNotFoundError), open(path, "a", encoding="utf-8") as file:
                file.write(json.dumps(self._test) + "\n")

    def begin(self, name: str) -> None:
        self._between_tests()
        name = name.encode(errors="replace").decode()
        self._test = {"name": name, "outcome": "running", "first_step": self._status.step}
        self._write()

    def note(self, outcome: str, error: BaseException | None = None) -> None:
        """Of several errors, as from subtests, the first is kept."""
        test = self._test
        if test is None or "error" in test:
            return
        test["outcome"] = outcome
        if error is not None:
            text = error_line(f"{type(error).__name__}: {error}")
            test.update(error=text.encode(errors="replace").decode(), source=source_of_error(error))
            test.update(_gap_of(error), asserted=isinstance(error, AssertionError))

    def end(self) -> None:
        if self._test is not None:
            self._between_tests()
            if self._test["outcome"] == "running":
                self._test["outcome"] = "green"
            self._test["end_step"] = self._status.step
            self._write()
            self._test = None

    def hook_unittest(self, unittest: Any) -> None:
        """Runners derive their results from ``TestResult``. That of pytest does not, and has its own hook."""

        def failed(test: Any, error: Any) -> None:
            alone = self._test is None  # as when setUpClass fails
            if alone:
                self.begin(_name_of(test))
            self.note("red", error and error[1])
            if alone:
                self.end()

        listeners: dict[str, Callable[..., object]] = {
            "startTest": lambda test: self.begin(_name_of(test)),
            "stopTest": lambda test: self.end(),
            "addError": failed,
            "addFailure": failed,
            "addUnexpectedSuccess": lambda test: failed(test, None),
            "addSubTest": lambda test, subtest, err: failed(test, err) if err else None,
            "addSkip": lambda test, reason: self.note("skipped"),
        }
        for name, listener in listeners.items():
            _listen(unittest.TestResult, name, listener)

    def hook_pytest(self, config: Any) -> None:
        make = config.PytestPluginManager.__init__

        def with_our_plugin(manager: Any) -> None:
            make(manager)
            manager.register(_PytestPlugin(self))

        config.PytestPluginManager.__init__ = with_our_plugin


def _listen(owner: Any, name: str, listener: Callable[..., object]) -> None:
    original = getattr(owner, name)

    def method(result: Any, *args: Any, **kwargs: Any) -> Any:
        listener(*args, *kwargs.values())
        return original(result, *args, **kwargs)

    setattr(owner, name, method)


def _name_of(test: Any) -> str:
    return str(test.id()).removeprefix("__main__.")


class _PytestPlugin:
    def __init__(self, tests: RunningTests) -> None:
        self._tests = tests

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._tests.begin(nodeid)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if not report.passed:
            self._tests.note("red" if report.failed else "skipped")

    def pytest_exception_interact(self, call: Any) -> None:
        self._tests.note("red", call.excinfo.value)

    def pytest_runtest_logfinish(self) -> None:
        self._tests.end()


def _gap_of(error: BaseException) -> dict[str, float]:
    """If NumPy's ``assert_allclose`` has failed, say by how much, and with which ``atol`` it would not."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "assert_allclose" and "numpy" in frame.f_globals.get("__name__", ""):
            np, given = sys.modules["numpy"], frame.f_locals
            with contextlib.suppress(ValueError, TypeError, KeyError), np.errstate(all="ignore"):
                desired = np.asarray(given["desired"], "float64")
                gap = np.abs(np.asarray(given["actual"], "float64") - desired)
                needed = float(np.max(gap - given["rtol"] * np.abs(desired)))
                if np.isfinite(gap).all():
                    return {
                        "gap": float(gap.max()),
                        "needed_atol": needed,
                        "scale": float(np.abs(desired).max()),
                    }
    return {}
