"""Judge a large call's inner values while they are in memory, so that only the suspects need be stored.

The uncompiled program runs on the same inputs anyway, for the watch. With taps of its own it gives the
base value for each kernel's output, free of the drift between two runs. The comparisons are stored in
place of the tensors, and the walk reads them as it would read its own.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..common import agreement
from ..common.agreement import numbers
from ..common.compare import PIECE, Comparison, Tolerance, compare_arrays, same_type
from ..common.labels import GRAD, INPUT, OUTPUT, PARAM
from ..pir.graph import Json
from ..pir.ir import Copy
from ..recording.writer import HeldCall
from .execution import Results, Snapshot, read_all
from .program import Rerun, WatchedProgram

SAMPLE = 32  # elements by which the candidates for a value are chosen
SAMPLE_TOLERANCE = 0.1  # wider than any default `rtol`; the whole tensors are compared afterwards
MAX_CANDIDATES = 8
MANY_DOUBTFUL = 4
# The first suspects are kept, up to this size. The command can ask for others, but later ones mostly inherit.
KEPT_BYTES = 400e6
FEW_STEPS = 2e-6  # as an error in float32, which is rounding without any experiment


def pairs_by_structure(ops: Json, kernels: Json) -> dict[int, set[int]]:
    """Return the base values that each compiled value may have to equal. The walk picks from them."""
    pairs = defaultdict(set)
    for side in ("inputs", "outputs"):
        for label in kernels[side].keys() & ops[side].keys():
            pairs[kernels[side][label]].add(ops[side][label])
        for node in (node for node in kernels["nodes"] if "op" in node or "was" in node):
            op = ops["nodes"][node.get("op", node.get("was"))]
            for value, base_value in zip(node.get(side, ()), op.get(side, ())):
                pairs[value].add(base_value)
    return dict(pairs)


class InnerValues:
    """One call's comparisons, made half by half."""

    def __init__(
        self, held: HeldCall, program: WatchedProgram, snapshot: Snapshot, tolerance: Tolerance
    ) -> None:
        self._held, self._tolerance = held, tolerance
        self._ops, self._kernels = program.captured.ops, program.graph
        self._pairs = pairs_by_structure(self._ops, self._kernels)
        self._doubtful: set[int] = set()
        self._unpaired: set[int] = set()
        self._equal: set[tuple[int, int]] = set()  # but for a few rounding steps
        # Both programs are given these very tensors.
        given = {k: found for k, found in read_all(snapshot.inputs).items() if k in self._kernels["inputs"]}
        held.held.update({self._kernels["inputs"][label]: found for label, found in given.items()})
        for label, found in given.items():
            held.add_comparison(
                self._kernels["inputs"][label], self._compare(found, {self._ops["inputs"][label]: found})
            )

    def compare_with(self, reference: Rerun, gradients: Results) -> None:
        """Compare the half that the reference has just run, and free its taps."""
        outputs = self._ops["outputs"]
        self._judge(reference.tapped | {outputs[k]: found for k, found in gradients.items() if k in outputs})
        reference.tapped.clear()

    def make_room(self, gradients: Results) -> None:
        """Move the call's own values out of memory, and out of ``gradients``, before the reference runs."""
        for label in [label for label in gradients if self._kernels["outputs"].get(label) in self._held.held]:
            del gradients[label]
        inputs = self._kernels["inputs"].items()
        self._held.held.move_to_file(but={value for label, value in inputs if label.startswith(PARAM)})

    def gradients(self, expected: Results) -> Results:
        """Return the call's gradients. To spare memory, the expected one stands in for an equal one."""
        found, held = {}, self._held.held
        for label, value in self._kernels["outputs"].items():
            if label.startswith(GRAD) and value in held:
                equal = label in expected and (value, self._ops["outputs"].get(label)) in self._equal
                found[label] = expected[label] if equal else held[value]
        return found

    def keep_suspects(self, last: bool) -> None:
        """After the ``last`` half, the tensors leave memory."""
        self._judge(None)
        ends = (*self._kernels["inputs"].items(), *self._kernels["outputs"].items())
        suspects = [value for value in self._suspects() if value in self._held.held]
        sizes = itertools.accumulate(self._held.held.size_of(value) for value in suspects)
        suspects = [value for value, total in zip(suspects, sizes) if total <= KEPT_BYTES]
        self._held.keep([*suspects, *(v for k, v in ends if k.startswith((INPUT, OUTPUT)))])
        if last:
            self._held.held.clear()

    def _judge(self, expected: dict[int, Copy] | None) -> None:
        """Compare the values that have come since the last time. With None, all of them are suspects."""
        candidates = _Candidates(expected or {})
        for value in self._held.not_compared():
            found = self._held.held[value]
            due = [base for base in self._pairs.get(value, ()) if expected and base in expected]
            entry = self._compare(
                found, {base: (expected or {})[base] for base in due} or candidates.like(found)
            )
            self._equal.update((value, base) for base, error in entry["agrees"].items() if error < FEW_STEPS)
            if not entry["agrees"]:
                (self._doubtful if due or expected is None else self._unpaired).add(value)
            self._held.add_comparison(value, entry if due else entry | {"differs": {}})

    def _compare(self, found: Copy, expected: dict[int, Copy]) -> Json:
        array, dtype = found
        entry: Json = {"dtype": dtype, "shape": list(array.shape), "agrees": {}, "differs": {}}
        entry["rms"] = agreement.rms_of(numbers(found))
        for base_value, other in expected.items():
            seen = self._far_off(other, found) or compare_arrays(other, found, self._tolerance)
            if seen.agrees:
                entry["agrees"][base_value] = min(seen.error, 1e308)
            else:
                entry["differs"][base_value] = seen
        return entry

    def _far_off(self, expected: Copy, found: Copy) -> Comparison | None:
        """Behind a fault most values are wrong, and counting each one's wrong elements would take long."""
        if len(self._doubtful) < MANY_DOUBTFUL or not same_type(expected, found):
            return None
        samples = (
            (array.reshape(-1)[:: array.size // PIECE | 1], dtype) for array, dtype in (expected, found)
        )
        seen = compare_arrays(next(samples), next(samples), self._tolerance)
        return (
            None
            if seen.agrees
            else Comparison(False, found[1], found[0].shape, seen.needed_rtol, summarized=True, off=seen.off)
        )

    def _suspects(self) -> list[int]:
        """Return what replay needs for the kernels with a doubtful output, in order of execution."""
        nodes = self._kernels["nodes"]
        writers = {value: node for node in nodes for value in node.get("outputs", ())}
        wanted: dict[int, None] = {}
        for node in (node for node in nodes if self._doubtful.intersection(node.get("outputs", ()))):
            stack = [*node.get("inputs", ()), *node["outputs"]]
            while stack:
                value = stack.pop()
                # A value without a counterpart is judged together with its reader, from its writer's inputs.
                if value not in wanted and value in self._unpaired and value in writers:
                    stack += [*writers[value].get("inputs", ()), *writers[value]["outputs"]]
                wanted[value] = None
        # The reference has no tap on a constant, so one that another kernel now makes is left to replay.
        constants = (value for value in self._unpaired if not writers.get(value, {}).get("inputs"))
        return [*wanted, *(self._doubtful - wanted.keys()), *constants]


def _sample(found: Copy) -> NDArray[Any]:
    flat = found[0].reshape(-1)
    picked = flat[np.linspace(0, flat.size - 1, SAMPLE, dtype=np.int64)] if flat.size else flat
    return np.asarray(np.nan_to_num(agreement.widen(numbers((picked, found[1]))).real))


class _Candidates:
    """Finds by its numbers the base values that a value between two fused kernels may stand for."""

    def __init__(self, expected: dict[int, Copy]) -> None:
        self._expected = expected
        self._samples: dict[tuple[str, int], tuple[list[int], NDArray[Any]]] = {}

    def like(self, found: Copy) -> dict[int, Copy]:
        array, dtype = found
        if (dtype, array.size) not in self._samples:
            values = [
                v for v, (other, kind) in self._expected.items() if (kind, other.size) == (dtype, array.size)
            ]
            self._samples[dtype, array.size] = values, np.array([_sample(self._expected[v]) for v in values])
        (values, samples), own = self._samples[dtype, array.size], _sample(found)
        if not values or not array.size:
            return {}
        with np.errstate(all="ignore"):
            gaps = np.abs(samples - own).max(axis=1)
        near = [
            at for at in np.argsort(gaps)[:MAX_CANDIDATES] if gaps[at] <= SAMPLE_TOLERANCE * np.abs(own).max()
        ]
        return {values[at]: (self._expected[values[at]][0].reshape(array.shape), dtype) for at in near}
