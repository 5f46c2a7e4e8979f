"""Give the ops that SOT builds their source lines.

SOT first simulates the user's bytecode into statements, and builds ops from those later, when the
user's frames are gone. So each statement remembers the simulated frames, and hands them to its ops.
"""

from __future__ import annotations

from typing import Any

import paddle
from paddle.jit.sot.opcode_translator.executor.opcode_executor import OpcodeExecutorBase
from paddle.jit.sot.symbolic import interpreter, statement_ir

from .patching import wrap


def _frames() -> list[str]:
    frames = []
    for executor in OpcodeExecutorBase.call_stack:
        code = getattr(executor, "vframe", executor).__dict__.get("code") or getattr(executor, "_code", None)
        if code is not None:
            line = executor._current_line if executor._current_line > 0 else code.co_firstlineno
            # Paddle wants two entries a frame: the place, and the line's text.
            frames += [f'  File "{code.co_filename}", line {line}, in {code.co_name}', "    ..."]
    return frames


def _new_statement(original: Any, statement: Any, *args: Any, **kwargs: Any) -> None:
    original(statement, *args, **kwargs)
    statement.cinnbisect_frames = _frames()


def _run_statement(original: Any, runner: Any, statement: Any, inputs: Any) -> Any:
    frames = getattr(statement, "cinnbisect_frames", None)
    if not frames or paddle.in_dynamic_mode():
        return original(runner, statement, inputs)
    block = paddle.static.default_main_program().global_block()
    before = {op.id() for op in block.ops}  # parameters go in at the front, so a count would not do
    result = original(runner, statement, inputs)
    for op in block.ops:
        if op.id() not in before and op.has_attr("op_callstack"):
            stack = op.callstack
            ours = max((i for i, entry in enumerate(stack) if __file__ in entry), default=len(stack))
            op.callstack = frames + stack[ours:]
    return result


def install() -> None:
    wrap(statement_ir.Statement, "__init__", _new_statement)
    for name in ("api", "method", "layer", "AST"):
        if hasattr(interpreter.Interpreter, name):
            wrap(interpreter.Interpreter, name, _run_statement)
