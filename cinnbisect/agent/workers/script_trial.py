"""The trials that are given a whole reproducer. Each imports it, and calls its ``run``."""

from __future__ import annotations

import importlib.util
import os
import sys
import tempfile
from typing import Any

import paddle

from ..common import wire
from ..common.compare import Tolerance
from ..common.eager_format import CUT_HOOK
from ..common.rounding import Experiments, Nudge, Results
from ..common.trial_results import compare_results
from ..eager import snapshot
from ..eager.speller import Mentions
from ..pir.patching import wrap
from ..recording import environment
from .serve import Json, Say


class _ReachedCut(BaseException):
    """Ends a run, even through the user's ``except Exception``."""


def _load(path: str) -> Any:
    paddle.disable_static()
    tempfile.tempdir = os.path.dirname(path)  # a script that crashes leaves its temporary files
    spec = importlib.util.spec_from_file_location("repro", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules["repro"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_script(request: Json, _: wire.Arrays, say: Say) -> None:
    """Run both sides. A failure is the compiler's only while this says what it is doing."""
    script, tolerance = _load(request["script"]), Tolerance(**request["tolerance"])

    def run(compiled: bool) -> Results:
        return {
            f"call {call}, {name}": wire.with_dtype(array)
            for call, results in enumerate(script.run(compiled))
            for name, array in results.items()
            if request["judged"] is None or name in request["judged"]
        }

    def run_nudged(nudge: Nudge) -> Results:
        script.DATA = {name: nudge(wire.with_dtype(array))[0] for name, array in data.items()}
        return run(False)

    expected, data = run(False), script.DATA
    if request["template"] == "to_static":
        say({"wrote_inputs": any(tensor.inplace_version for tensor in script.TENSORS.values())})
    elif request["template"] == "executor":
        _tell_each_stage(say)
    with open(request["log"], "wb") as log:  # CINN only logs why it fails
        os.dup2(log.fileno(), 2)
    say({"doing": "compiling", "paddle": environment.describe()["paddle"]})
    actual = run(True)
    say({"doing": ""})
    results = list(compare_results(expected, actual, tolerance))
    wrong = [result["name"] for result in results if result["error"]]
    # The user's code may read a clock or a counter.
    again = run(False) if wrong and request["template"] == "to_static" else expected
    if any(result["error"] for result in compare_results(expected, again, tolerance)):
        raise RuntimeError("two eager runs differ from each other")
    if wrong and request["tests_rounding"] and expected.keys() == actual.keys():
        half = any(array.itemsize == 2 for array in data.values())
        experiments = Experiments(expected, run_nudged, tolerance, half=half, thrifty=True)
        results = results if experiments.unexplained({name: actual[name] for name in wrong}) else []
    say({"doing": "", "results": results})


def _tell_each_stage(say: Say) -> None:
    def add_pass(original: Any, manager: Any, name: str, *rest: Any) -> Any:
        say({"doing": f"running {name}"})
        return original(manager, name, *rest)

    def set_device(original: Any, device: str) -> Any:  # the script's first call after it has compiled
        say({"doing": "running the compiled program"})
        return original(device)

    wrap(paddle.pir.PassManager, "add_pass", add_pass)
    wrap(paddle, "set_device", set_device)


def cut_function(request: Json, _: wire.Arrays, say: Say) -> None:
    """Run eagerly as far as the call of ``CUT_HOOK``, and take a snapshot of the call that it describes."""

    def hook(function: Any, *args: Any) -> None:
        function.__name__ = "model"
        taken, data = snapshot.take(function, args, {}, Mentions())
        copies = {name: copy for name, thing in data.items() if (copy := snapshot.copy_of_data(thing))}
        taken["data"] = {name: number for number, name in enumerate(copies)}
        say({"snapshot": taken}, dict(enumerate(copies.values())))
        raise _ReachedCut

    script = _load(request["script"])
    setattr(script, CUT_HOOK, hook)
    try:
        list(script.run(False))
    except _ReachedCut:
        return
