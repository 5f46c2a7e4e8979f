"""Put the ops of some kernels back in their place, and see whether a call's symptom goes.

The command has worked out which ops each kernel stands for. The script is run again up to the failing
call, because only there does the compiled program exist.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from ..pir import ir
from ..pir.graph import Json
from .execution import CannotRun, Snapshot, Variant
from .program import EditableCopy, WatchedProgram

MAX_TRIALS = 64  # one kernel among a thousand takes eleven

Symptomatic = Callable[[Variant], bool]


def search(program: WatchedProgram, snapshot: Snapshot, request: Json, shows_symptom: Symptomatic) -> Json:
    """Answer a ``cinnbisect.model.watch.CureRequest`` with the fields of ``CureTrials``."""
    replacements = {entry["kernels"][-1]: entry for entry in request["replacements"]}
    impossible = _apply(program, program.editable(), list(replacements.values()))
    trials: dict[tuple[int, ...], bool] = {}

    def cures(kernels: list[int]) -> bool:
        chosen = tuple(sorted(kernels))
        if chosen not in trials and len(trials) < MAX_TRIALS:
            copy = program.editable()
            _apply(program, copy, [replacements[kernel] for kernel in chosen])
            try:
                trials[chosen] = not shows_symptom(program.load(copy.halves))
            except CannotRun:
                return False
        return trials.get(chosen, False)

    possible = [kernel for kernel in replacements if kernel not in impossible]
    if cures([]):  # a fresh copy of the program is right, so no replacement could prove anything
        return {"repeats": False}
    suspects = [kernels for kernels in request["suspects"] if set(kernels) <= set(possible)]
    together = sorted({kernel for kernels in suspects for kernel in kernels})
    found = [kernels for kernels in suspects if cures(kernels)][:1] or filter(cures, [together, possible])
    enough = next(iter(found), None)
    minimal = enough if enough is None or enough in suspects else _minimal(enough, cures)
    if len(trials) >= MAX_TRIALS:  # the search then took untried sets for ones that do not cure
        minimal = None
    listed = [{"kernels": list(kernels), "cures": cured} for kernels, cured in trials.items() if kernels]
    return {"repeats": True, "trials": listed, "minimal": minimal}


def _minimal(kernels: list[int], cures: Callable[[list[int]], bool]) -> list[int]:
    """Shrink a set that cures. The shortest prefix that cures ends in a kernel that is needed."""
    needed: list[int] = []
    while kernels and not cures(needed):
        too_few, enough = 0, len(kernels)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            too_few, enough = (too_few, middle) if cures(needed + kernels[:middle]) else (middle, enough)
        needed, kernels = [*needed, kernels[enough - 1]], kernels[: enough - 1]
    return sorted(needed)


def _apply(program: WatchedProgram, copy: EditableCopy, replacements: list[Json]) -> list[int]:
    """Edit the copy. Return the kernels whose ops cannot be put in."""
    impossible, replaced = [], set()
    for entry in replacements:
        if _replace(program, copy, entry):
            replaced.update(entry["kernels"])
        else:
            impossible.append(entry["kernels"][-1])
    # A kernel that still ran could still overwrite what is not its own.
    for index in sorted(replaced, reverse=True):
        _remove_if_unused(copy.ops[index])
    return impossible


def _replace(program: WatchedProgram, copy: EditableCopy, entry: Json) -> bool:
    index = entry["kernels"][-1]
    half = program.graph["nodes"][index]["block"].partition("/")[0]
    values, flat = copy.values[half], program.captured.flat
    feeds, outputs = entry["feeds"], entry["outputs"]
    ops = flat.ops_between([base for _, base, _ in feeds], [base for _, base, _ in outputs])
    if ops is None or not all(value in values for value, _, _ in (*feeds, *outputs)):
        return False
    writes_in_place = any(op.name().endswith("_") for op in ops)
    mapping = ir.pir.IrMapping()
    with ir.editing(copy.halves[half]):
        ir.pir.set_insertion_point(copy.ops[index])
        for value, base, negated in feeds:
            # Paddle may reuse an op's input as its output. If that is the fault, a copy cures it.
            own = values[value] if writes_in_place else _copy_of(values[value])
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
