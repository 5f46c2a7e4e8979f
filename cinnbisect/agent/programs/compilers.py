"""The compilers that run on any build: a list of Paddle's passes, or the engineer's own function."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

import paddle

from ..common.frames import PLUGIN_MODULE
from ..common.settings import Settings
from ..common.status import COMPILING, Refusal, Status
from ..pir import ir

_OPTIMIZATION_LEVEL = 4  # the highest: a pass that the user names must run


def pass_exists(name: str) -> bool:
    try:
        paddle.pir.PassManager(_OPTIMIZATION_LEVEL).add_pass(name, {})
    except (ValueError, RuntimeError, OSError):
        return False
    return True


def run_pass(name: str, program: Any) -> None:
    manager = paddle.pir.PassManager(_OPTIMIZATION_LEVEL)
    manager.add_pass(name, {})
    manager.run(program)


def load_plugin(reference: str) -> Callable[[Any], object]:
    path, _, name = reference.rpartition(":")
    spec = importlib.util.spec_from_file_location(PLUGIN_MODULE, path)
    assert spec is not None and spec.loader is not None  # the profile's reader checked the suffix
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(os.path.dirname(path))  # last, so that its neighbours hide nothing of the script's
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise Refusal(f"cannot load the compiler {path}: {type(error).__name__}: {error}") from error
    function: Callable[[Any], object] | None = getattr(module, name, None)
    if not callable(function):
        raise Refusal(f"{path} has no function {name!r}. Correct `compiler:` in the profile.")
    return function


class Compiler:
    """Everything but CINN, which Paddle calls itself."""

    def __init__(self, settings: Settings, status: Status) -> None:
        self._settings, self._status = settings, status
        # The base run checks the names too, so that a typo does not cost a whole run.
        self.absent = [name for name in dict.fromkeys(settings.passes) if not pass_exists(name)]
        unknown = [name for name in self.absent if name not in settings.optional_passes]
        if unknown:
            raise Refusal(
                f"Paddle {paddle.__version__} has no pass {unknown[0]!r}. Correct `passes:` in the profile, "
                "or list it under `optional_passes:`."
            )
        self._plugin = load_plugin(settings.compiler) if ":" in settings.compiler else None

    def __call__(self, program: Any, training: bool) -> dict[int, int]:
        """Return the ids of the ops that merely took another's place, each with the id of that op."""
        renamed: dict[int, int] = {}
        if self._plugin is not None:
            with self._status.doing(COMPILING), ir.editing(program):
                self._plugin(program)
        elif self._settings.compiler == "passes":
            ir.register_onednn()
            skipped, before = (
                [*self.absent, *(self._settings.skip_in_training if training else [])],
                _ops(program),
            )
            for name in (name for name in self._settings.passes if name not in skipped):
                with self._status.doing(f"running {name}"):
                    run_pass(name, program)
                after = _ops(program)
                renamed |= {new: renamed.get(old, old) for new, old in _one_for_one(before, after)}
                before = after
            _guard_outputs(program)
        return renamed


def _guard_outputs(program: Any) -> None:
    """Paddle frees a oneDNN op that has no kernel for its dtype, while ``to_static`` points at its result.

    A Predictor holds no such pointer, so that crash would be one of our imitation alone. A copy stays alive.
    """
    for end in [op for op in program.global_block().ops if op.name() == "builtin.shadow_output"]:
        value = end.operand_source(0)
        maker = value.get_defining_op()
        if maker is not None and maker.name().startswith("onednn_op.") and ir.is_dense(value):
            values = (value, *(v for v in maker.operands_source()[:1] if ir.exists(v) and ir.is_dense(v)))
            if any(found.dtype != paddle.float32 for found in values):
                with ir.editing(program):
                    ir.pir.set_insertion_point_after(maker)
                    end.operand(0).set_source(paddle._C_ops.assign(value))


def _ops(program: Any) -> list[tuple[int, str]]:
    return [(op.id(), op.name().partition(".")[2]) for op in program.global_block().ops]


def _one_for_one(before: list[tuple[int, str]], after: list[tuple[int, str]]) -> list[tuple[int, int]]:
    """A pass may give ops another kernel and fuse nothing, as oneDNN's placement does."""
    if len(before) != len(after) or not all(old.endswith(new) for (_, old), (_, new) in zip(before, after)):
        return []
    return [(new, old) for (old, _), (new, _) in zip(before, after) if new != old]
