"""Tie every decomposed and backward op to the traced op behind it, and so to a source line.

Decomposition and differentiation hand ``chunk_id`` on to the ops that they build, and nothing else.
Only pipeline parallelism reads that field, so it is borrowed, and erased before compilation.
"""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import paddle
from paddle.jit.dy2static import origin_info

from ..common.frames import is_the_users, source_at
from . import ir
from .patching import wrap

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_ROLES = ("", ".grad", ".sum")
_FIRST_LABEL = 3 << 20  # far above any real pipeline chunk, and a multiple of len(_ROLES)


@dataclass
class TracedOp:
    """A traced op."""

    description: str
    source: dict[str, Any] | None
    layer: str


_sites: list[TracedOp] = []


@dataclass
class Origin:
    number: int  # the same in both runs
    role: str
    site: TracedOp


def source_of(op: Any) -> dict[str, Any] | None:
    """Return the op's innermost frame outside Paddle."""
    for entry in reversed(op.callstack if op.has_attr("op_callstack") else []):
        frame = _FRAME.search(entry)
        if frame is None:
            continue
        file, line = frame[1], int(frame[2])
        # Paddle maps its rewritten code back to the user's only for forward ops.
        if written := origin_info.global_origin_info_map.get((file, line)):
            file, line = written.as_frame()[:2]
        if is_the_users(file) and "to_static_tmp" not in file:  # that is where the rewritten code lies
            return source_at(file, line)
    return None


def _label_of(op: Any) -> int | None:
    label = op.chunk_id if op.has_attr("chunk_id") else -1
    return label - _FIRST_LABEL if label >= _FIRST_LABEL else None


def _describe(op: Any) -> str:
    types = [ir.type_of(value) for value in op.results() if ir.exists(value)]
    return f"{op.name()} {types} {ir.attribute_text(op)}"


def label(program: Any) -> None:
    """Give an origin to each op that has none."""
    for op in ir.all_ops(program.global_block()):
        # A labelled parameter cannot be serialized.
        if op.name().startswith("pd_op.") and not (op.has_attr("chunk_id") and op.chunk_id >= 0):
            op.chunk_id = _FIRST_LABEL + len(_ROLES) * len(_sites)
            layer = op.str_attr("struct_name") if op.has_attr("struct_name") else ""
            _sites.append(TracedOp(_describe(op), source_of(op), layer))


class TracedProgram:
    """The traced ops of one program."""

    def __init__(self, program: Any, mode: str) -> None:
        label(program)
        labels = (_label_of(op) for op in ir.all_ops(program.global_block()))
        indices = sorted({found // len(_ROLES) for found in labels if found is not None})
        self._numbers = {index: number for number, index in enumerate(indices)}
        content = "\n".join([mode, *(_sites[index].description for index in indices)])
        self.names = [op.name() for op in ir.all_ops(program.global_block())]
        self.key = hashlib.sha256(content.encode(errors="replace")).hexdigest()[:16]

    def take_origins(self, program: Any) -> dict[int, Origin]:
        """Erase a program's labels, and return what they said by op id."""
        origins = {}
        for op in ir.all_ops(program.global_block()):
            found = _label_of(op)
            if found is not None:
                op.erase_attr("chunk_id")
                index, role = divmod(found, len(_ROLES))
                if index in self._numbers:
                    site = _sites[index]
                    if role and site.description.startswith("pd_op.pylayer") and not op.num_regions():
                        site = replace(
                            site, source=source_of(op) or site.source
                        )  # the user wrote this gradient
                    origins[op.id()] = Origin(self._numbers[index], _ROLES[role], site)
        return origins


@contextlib.contextmanager
def _building_for(op: Any, role: str) -> Iterator[None]:
    found, before = _label_of(op), ir.pir.get_chunk_id()
    if found is not None:
        ir.pir.set_chunk_id(_FIRST_LABEL + found - found % len(_ROLES) + _ROLES.index(role))
    try:
        yield
    finally:
        ir.pir.set_chunk_id(before)


def install() -> None:
    backward = paddle.autograd.ir_backward

    def call_vjp(original: Any, op: Any, *args: Any) -> Any:
        with _building_for(op, ".grad"):
            return original(op, *args)

    def append_add_n(original: Any, op: Any, value: Any, *args: Any) -> Any:
        # A parameter has no label, so its sum goes by its first reader.
        owners = [value.get_defining_op(), *reversed(value.all_used_ops()), op]
        owner = next((o for o in owners if o is not None and _label_of(o) is not None), op)
        with _building_for(owner, ".sum"):
            return original(op, value, *args)

    def calc_gradient_helper(original: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        # A static-graph script differentiates before any hook has seen its program.
        program = paddle.utils.flatten(outputs)[0].get_defining_op().get_parent_block().program
        if not any(_label_of(op) is not None for op in program.global_block().ops):
            label(program)
        return original(outputs, *args, **kwargs)

    wrap(ir.core, "call_vjp", call_vjp)
    wrap(backward, "append_add_n", append_add_n)
    wrap(backward, "calc_gradient_helper", calc_gradient_helper)
