"""Name the op, and the user's line, on which Paddle fails to decompose or differentiate a program."""

from __future__ import annotations

from typing import Any, NoReturn

from ..common import error_source
from ..common.error_source import DECOMPOSING
from ..common.status import Status
from ..pir import ir
from ..pir.origins import source_of
from ..pir.patching import wrap


def _op_at_work() -> Any:
    """Paddle builds an op's parts just before that op, so the insertion point shows where it stopped."""
    try:
        return ir.pir.get_current_insertion_point().get_operation()
    except (ValueError, RuntimeError):  # it is at the end of a block
        return None


def install(status: Status) -> None:
    def blame(error: Exception, op: Any, activity: str) -> NoReturn:
        if source := source_of(op):
            error_source.mark(error, [f'  File "{source["file"]}", line {source["line"]}'])
        with status.doing(f"{activity} {op.name()}"):
            raise error

    def decompose(original: Any, program: Any, *args: Any) -> Any:
        with status.doing(DECOMPOSING):
            try:
                return original(program, *args)
            except Exception as error:
                op = _op_at_work()
                if op is None:
                    raise
                blame(error, op, DECOMPOSING)

    def differentiate(original: Any, op: Any, *args: Any) -> Any:
        try:
            return original(op, *args)
        except Exception as error:
            if not ir.core._is_bwd_prim_enabled():
                raise
            blame(error, op, f"{DECOMPOSING} the gradient of")

    wrap(ir.core, "sinking_decomp", decompose)
    wrap(ir.core, "call_vjp", differentiate)
