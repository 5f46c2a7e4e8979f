"""Put the ops of some kernels back in their place, and see whether a call then comes out right.

The command has worked out which ops each kernel stands for.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import paddle

from ..common.minimize import smallest_cure
from ..common.watch import CureRequest, CureTrial, CureTrials, Replacement
from ..pir import ir
from .execution import CannotRun, Variant
from .program import EditableCopy, WatchedProgram

MAX_TRIALS = 48  # one kernel among a thousand takes eleven


def search(program: WatchedProgram, plan: CureRequest, is_right: Callable[[Variant], bool]) -> CureTrials:
    replacements = {entry.kernels[-1]: entry for entry in plan.replacements}
    impossible = _apply(program, program.editable(), plan.replacements)
    # A finding's kernels are replaced together, so each finding is one item of the search.
    suspects = [tuple(kernels) for kernels in plan.suspects if set(kernels).isdisjoint(impossible)]
    taken = {*impossible, *(kernel for kernels in suspects for kernel in kernels)}
    items = [*dict.fromkeys(suspects), *((kernel,) for kernel in replacements if kernel not in taken)]

    @functools.cache
    def cures(*kernels: int) -> bool:
        copy = program.editable()
        _apply(program, copy, [replacements[kernel] for kernel in kernels])
        try:
            return is_right(program.load(copy.halves))
        except CannotRun:
            return False

    found = smallest_cure(
        items, lambda chosen: cures(*_kernels(chosen)), [*([item] for item in suspects), suspects], MAX_TRIALS
    )
    trials = [CureTrial(_kernels(chosen), cured) for chosen, cured in found.trials.items()]
    return CureTrials(True, trials, _kernels(found.items) if found.items and found.complete else None)


def _kernels(items: Iterable[tuple[int, ...]]) -> list[int]:
    return sorted({kernel for item in items for kernel in item})


def _apply(program: WatchedProgram, copy: EditableCopy, replacements: list[Replacement]) -> list[int]:
    """Edit the copy. Return the kernels whose ops cannot be put in."""
    impossible, replaced = [], set()
    for entry in replacements:
        if _replace(program, copy, entry):
            replaced.update(entry.kernels)
        else:
            impossible.append(entry.kernels[-1])
    # A kernel that still ran could still overwrite what is not its own.
    for index in sorted(replaced, reverse=True):
        _remove_if_unused(copy.ops[index])
    return impossible


def _replace(program: WatchedProgram, copy: EditableCopy, entry: Replacement) -> bool:
    index = entry.kernels[-1]
    half = program.graph["nodes"][index]["block"].partition("/")[0]
    values, flat = copy.values[half], program.captured.flat
    feeds, outputs = entry.feeds, entry.outputs
    ops = flat.ops_between([base for _, base, _ in feeds], [base for _, base, _ in outputs])
    if ops is None or not all(value in values for value, _, _ in (*feeds, *outputs)):
        return False
    writes_in_place = any(op.name().endswith("_") for op in ops)
    mapping = ir.pir.IrMapping()
    with ir.editing(copy.halves[half]):
        ir.pir.set_insertion_point(copy.ops[index])
        for value, base, negated in feeds:
            # Paddle may reuse an op's input as its output. If that is the fault, a copy cures it.
            # It never does so with a parameter, and a batch norm must update the very one.
            is_kept = writes_in_place or value in program.graph["inputs"].values()
            own = values[value] if is_kept else _copy_of(values[value])
            mapping.add(flat.value(base), _converted(own, flat.value(base), negated))
        for op in ops:
            op.clone(mapping, ir.pir.CloneOptions(False, True, True))
        for value, base, negated in outputs:
            new = _converted(mapping.look_up(flat.value(base)), values[value], negated)
            values[value].replace_all_uses_with(new)
            values[value] = new
    return True


def _copy_of(value: Any) -> Any:
    """Paddle would run an `assign` in place too. It has no such form of `stack`."""
    return paddle._C_ops.squeeze(paddle._C_ops.stack([value], 0), [0])


def _converted(value: Any, like: Any, negated: bool) -> Any:
    """A compiler may pass a value between its kernels in another shape, or with the other sign."""
    if list(value.shape) != list(like.shape) and list(like.shape).count(-1) <= 1:
        value = paddle._C_ops.reshape(value, list(like.shape))
    return paddle._C_ops.scale(value, -1.0, 0.0, True) if negated else value


def _remove_if_unused(op: Any) -> None:
    results = [value for value in op.results() if ir.exists(value)]
    for reader in [reader for value in results for reader in value.all_used_ops()]:
        if reader.name() in ("builtin.split", "builtin.slice"):
            _remove_if_unused(reader)
    if all(value.use_empty() for value in results):
        op.get_parent_block().remove_op(op)
