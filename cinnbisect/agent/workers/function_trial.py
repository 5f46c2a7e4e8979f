"""The trials that reduce a fault of ``to_static``. Each is given a whole reproducer, and imports it."""

from __future__ import annotations

import importlib.util
import sys
from typing import Any

import paddle

from ..common import wire
from ..common.eager_format import CUT_HOOK
from ..eager import snapshot
from ..eager.speller import Mentions
from ..recording import environment
from .serve import Json, Say


class _ReachedCut(BaseException):
    """Ends a run, even through the user's ``except Exception``."""


def _load(path: str) -> Any:
    paddle.disable_static()
    spec = importlib.util.spec_from_file_location("repro", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules["repro"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_function(request: Json, _: wire.Arrays, say: Say) -> None:
    """Run both sides. A failure is ``to_static``'s only between the two messages about it."""
    script = _load(request["script"])
    expected = script.run(False)
    say({"wrote_inputs": any(tensor.inplace_version for tensor in script.TENSORS.values())})
    say({"in_static": True, "paddle": environment.describe()["paddle"]})
    actual = script.run(True)
    say({"in_static": False})
    differing = [] if request["crash"] else list(script.differences(expected, actual))
    if differing and script.differences(expected, script.run(False)):
        raise RuntimeError("two eager runs differ from each other")
    say({"differing": differing})


def cut_function(request: Json, _: wire.Arrays, say: Say) -> None:
    """Run eagerly as far as the call of ``CUT_HOOK``, and take a snapshot of the call that it describes."""

    def hook(function: Any, *args: Any) -> None:
        function.__name__ = request["name"]
        taken, data = snapshot.take(function, args, {}, Mentions())
        copies = {name: copy for name, thing in data.items() if (copy := snapshot.copy_of_data(thing))}
        taken["data"] = {name: number for number, name in enumerate(copies)}
        say({"snapshot": taken}, dict(enumerate(copies.values())))
        raise _ReachedCut

    script = _load(request["script"])
    setattr(script, CUT_HOOK, hook)
    try:
        script.run(False)
    except _ReachedCut:
        return
