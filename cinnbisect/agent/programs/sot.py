"""Give the ops that SOT builds their source lines.

SOT first simulates the user's bytecode into statements, and builds ops from those later, when the
user's frames are gone. So each statement remembers the simulated frames, and hands them to its ops.
"""

from __future__ import annotations

import sys
from typing import Any

import paddle
from paddle.jit.sot.opcode_translator.executor import pycode_generator
from paddle.jit.sot.opcode_translator.executor.opcode_executor import OpcodeExecutorBase
from paddle.jit.sot.symbolic import interpreter, statement_ir

from ..common import error_source
from ..pir.patching import wrap


def _frames() -> list[str]:
    frames = []
    for executor in OpcodeExecutorBase.call_stack:
        frame = getattr(executor, "vframe", None)  # since 3.1
        code, position = (frame.code, frame.lasti) if frame else (executor._code, executor._lasti)
        # After a graph break the simulation resumes in the middle of a line, and has not seen its start.
        starts = (instruction.starts_line for instruction in reversed(executor._instructions[:position]))
        line = next(filter(None, starts), code.co_firstlineno)
        # Paddle wants two entries a frame: the place, and the line's text.
        frames += [f'  File "{code.co_filename}", line {line}, in {code.co_name}', "    ..."]
    return frames


def _varint(number: int) -> list[int]:
    return [number] if number < 64 else [64 | number & 63, *_varint(number >> 6)]


def _assemble(original: Any, instructions: list[Any], first_line: int) -> tuple[bytes, bytes]:
    """SOT's own line table is one instruction out, so code after a graph break has the wrong lines."""
    table, line = [], first_line
    for instruction in instructions:
        step = (instruction.starts_line or line) - line
        line += step
        for left in range(pycode_generator.get_instruction_size(instruction) // 2, 0, -8):
            # CPython's entry for "a line without columns", which covers up to eight code units.
            table += [0x80 | 13 << 3 | min(left, 8) - 1, *_varint(-step << 1 | 1 if step < 0 else step << 1)]
            step = 0
    return original(instructions, first_line)[0], bytes(table)


def _new_statement(original: Any, statement: Any, *args: Any, **kwargs: Any) -> None:
    original(statement, *args, **kwargs)
    statement.cinnbisect_frames = _frames()


def _run_statement(original: Any, runner: Any, statement: Any, inputs: Any) -> Any:
    frames = getattr(statement, "cinnbisect_frames", None)
    if not frames or paddle.in_dynamic_mode():
        return original(runner, statement, inputs)
    block = paddle.static.default_main_program().global_block()
    before = {op.id() for op in block.ops}  # parameters go in at the front, so a count would not do
    try:
        result = original(runner, statement, inputs)
    except Exception as error:
        error_source.mark(error, frames)
        raise
    for op in block.ops:
        if op.id() not in before and op.has_attr("op_callstack"):
            stack = op.callstack
            ours = max((i for i, entry in enumerate(stack) if __file__ in entry), default=len(stack))
            op.callstack = frames + stack[ours:]
    return result


def install() -> None:
    if sys.version_info >= (3, 11):
        wrap(pycode_generator, "assemble", _assemble)
    wrap(statement_ir.Statement, "__init__", _new_statement)
    for name in ("api", "method", "layer", "AST"):
        if hasattr(interpreter.Interpreter, name):
            wrap(interpreter.Interpreter, name, _run_statement)
