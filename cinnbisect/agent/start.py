"""The agent's entry point. A process that never imports Paddle gets only a seed and the file hooks."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import importlib.util
import os
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .common import file_journal, variables
from .common.settings import API_TRACE, SOURCE_FLAG, VARIABLE, Settings, current_rank
from .common.status import Status, report_errors
from .files import outside_python
from .files.hooks import Hooks
from .files.keeper import Keeper
from .unit_tests import RunningTests


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(
        self,
        name: str,
        action: Callable[[Any], None],
        before: Callable[[], None] = lambda: None,
        if_absent: Callable[[], None] = lambda: None,
    ) -> None:
        self._before, self._if_absent = before, if_absent
        self._name, self._action, self._searching = name, action, False

    def find_spec(
        self, name: str, path: Any = None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        # Libraries look Paddle up without importing it, so this finder must outlast a search.
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None:
            self._if_absent()
        elif spec.loader is not None:
            self._wrap(spec.loader)
        return spec

    def _wrap(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: Any) -> None:
            self._before()
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._action(module)

        loader.exec_module = exec_module


def _is_launcher() -> bool:
    """Paddle's launcher draws its node's name from ``random``, and equal names would never all meet."""
    words = getattr(sys, "orig_argv", None) or Path("/proc/self/cmdline").read_text(errors="replace").split(
        "\0"
    )
    return any(word.endswith(("paddle.distributed.launch", "fleetrun")) for word in words[:4])


def _after_import(name: str, action: Callable[[Any], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


def _keep_files(journal: str) -> None:
    try:
        hooks = Hooks(Keeper(journal))
    except OSError as error:  # the launch is over, or this process runs as another user
        print(f"cinnbisect: cannot keep the files that this process changes: {error}", file=sys.stderr)
        os._exit(2)
    hooks.install()
    outside_python.install(hooks, _after_import)


def start() -> None:
    if os.environ.get(file_journal.VARIABLE):
        _keep_files(os.environ[file_journal.VARIABLE])
    if os.environ.get(VARIABLE):
        _record()


def _record() -> None:
    try:
        settings = Settings.load()
    except FileNotFoundError:  # the variable outlived its recording
        return
    status = Status(settings.status)
    status.update(rank=current_rank())
    report_errors(status)
    tests = RunningTests(status)
    _after_import("unittest", tests.hook_unittest)
    _after_import("_pytest.config", tests.hook_pytest)
    # Each generator is seeded before the script can reach it, so the script's own seeds win.
    seed = settings.seed + (current_rank() or 0)
    if not _is_launcher():
        random.seed(seed)

    def seed_numpy(module: Any) -> None:
        module.seed(seed)
        module.bit_generator.randbits = random.Random(seed).getrandbits  # for `default_rng()`

    def before_paddle() -> None:
        if API_TRACE not in settings.env:
            status.notices += variables.restore(settings)
        if os.path.dirname(os.environ.get(SOURCE_FLAG, "")) == settings.status:
            # Each process empties the file as it starts to write, so each needs its own.
            os.environ[SOURCE_FLAG] = os.path.join(settings.status, f"{status.pid}.cu")

    def attach(paddle: Any) -> None:
        with status.own_work():
            paddle.seed(seed)
            if API_TRACE in settings.env:
                from .api import script

                script.install(settings, status, current_rank())
            else:
                from .install import install

                install(settings, status, current_rank(), tests)

    sys.meta_path[:0] = [
        _AfterImport("numpy.random", seed_numpy),
        _AfterImport("paddle", attach, before_paddle, lambda: status.update(no_paddle=True)),
    ]
