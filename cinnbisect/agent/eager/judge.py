"""Judge what a ``to_static`` function gave the script, against what it gives in eager mode.

What the script got is judged wherever it can be compared. It cannot where Paddle's executor has drawn
independent random numbers in another order, or where a gradient is a sum to which other code adds. Then
the function runs under ``to_static`` once more, in the sandbox and in the order of its ops, and that
run's results take the place of the script's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from ..common import agreement
from ..common.compare import Comparison, Tolerance, compare_arrays, identical
from ..common.eager_format import IN_ORDER_FLAG
from ..common.error_text import error_line
from ..common.labels import GRAD, OUTPUT, STATE
from ..common.rounding import Experiments, Nudge
from ..common.watch import ALL_NAN
from ..pir import ir
from ..pir.ir import Copy
from ..recording.writer import Json
from .passes import Pass, node_of
from .reachable import copy_of, is_tensor, made_dense
from .sandbox import NotTwice, Sandbox, SandboxRun, Things

Results = dict[str, Copy]
Wrong = dict[str, Comparison]  # by label

LARGE_MODEL = 1 << 22  # elements of its tensors; from here on a run is dear
# A difference within the tolerance is a fault only if it is this many times what rounding was seen to do.
MIN_EXCESS = 10


@dataclass(eq=False)
class CheckedCall:
    """One call that the script made."""

    name: str
    step: int
    turn: int  # counts the function's calls in the step
    site: Json | None
    sandbox: Sandbox
    eagerly: Callable[[], Any]
    statically: Callable[[], Any]
    shown: dict[str, float]  # see `Experiments`; all calls of a function share it
    held: SandboxRun | None = None  # the eager run, while it waits for the backward pass
    ran_programs: bool = False  # SOT may leave all to eager mode
    half: bool = False  # some value has half precision
    no_gradient: tuple[str, Json | None] | None = None  # why a program had no backward half, and the line
    output_nodes: dict[str, int] = field(default_factory=dict)
    was_replaced: bool = False  # its forward results could not be compared
    # It draws, and its outputs were close to eager mode's but not equal. Other draws can do that to a loss.
    may_have_other_draws: bool = False
    lost_gradients: bool = False  # none of its outputs had one, where eager mode's have
    is_covered: bool = True

    @functools.cached_property
    def size(self) -> int:
        return sum(given.value._numel() for given in self.sandbox.inputs.values())

    def run(self, eager: bool, nudge: Nudge | None = None) -> SandboxRun:
        if eager:
            with ir.without_decomposition():
                return self.sandbox.run_again(self.eagerly, True, nudge)
        with ir.flag_set(IN_ORDER_FLAG, True):
            run = self.sandbox.run_again(self.statically, False)
        if run.error is not None:
            raise NotTwice(f"failed when it was run again: {error_line(str(run.error))}")
        return run

    def gradients(self, run: SandboxRun, incoming: Things, eager: bool) -> Things:
        try:
            with ir.without_decomposition(), ir.flag_set(IN_ORDER_FLAG, True):
                return self.sandbox.backward(run, incoming)
        except (ValueError, RuntimeError, OSError, MemoryError, NotImplementedError) as error:
            how = "in eager mode" if eager else "when it was run again"
            raise NotTwice(f"failed in its backward pass {how}: {error_line(str(error))}") from None


def _read(thing: Any) -> Copy | None:
    if type(thing) is np.ndarray and thing.dtype.kind in "biufc":
        return thing, thing.dtype.name
    if not is_tensor(thing):
        return copy_of(thing)
    if thing._is_initialized() and not thing.is_dense() and not thing.is_selected_rows():
        raise NotTwice("returns something other than dense tensors")
    return ir.read_eager(thing) or copy_of(thing)


def _read_all(things: Things) -> Results:
    return {label: copy for label, thing in things.items() if (copy := _read(thing)) is not None}


def _zeros_like(copy: Copy) -> Copy:
    return np.zeros(copy[0].shape, copy[0].dtype), copy[1]


def _side_by_side(eager: Things, static: Things) -> tuple[Results, Results]:
    """Read the results of two forward runs, and keep the labels that can be compared."""
    expected, actual = _read_all(eager), _read_all(static)
    for label in expected.keys() ^ actual.keys():
        having, lacking = (expected, actual) if label in expected else (actual, expected)
        if label.startswith(STATE + GRAD):
            lacking[label] = _zeros_like(having[label])
        elif label.startswith(OUTPUT) and not (label in eager and label in static):
            lacking[label] = np.zeros(0, having[label][0].dtype), having[label][1]
        else:  # such as an attribute in which tracing has left a symbolic value
            del having[label]
    for label, (number, dtype) in expected.items():
        if type(eager.get(label)) in (bool, int, float) and actual[label][0].size == 1:
            # `to_static` may have made a tensor of the number.
            actual[label] = agreement.numbers(actual[label]).astype(number.dtype).reshape(()), dtype
    return expected, actual


def _unexplained(
    calls: list[CheckedCall],
    expected: Results,
    actual: Results,
    run: Callable[[Nudge | None], Results],
    tolerance: Tolerance,
) -> Wrong:
    differing = {label: copy for label, copy in actual.items() if not identical(expected[label], copy)}
    if any(call.sandbox.talks for call in calls):  # all ranks would have to make the same experiments
        differing = _beyond_tolerance(expected, differing, tolerance)
    if not differing:
        return {}
    given = [given.value for call in calls for given in call.sandbox.inputs.values()]
    half = any(call.half or call.sandbox.casts_to_half for call in calls)
    half |= any(tensor.dtype in (paddle.float16, paddle.bfloat16) for tensor in given)
    large = sum(call.size for call in calls) > LARGE_MODEL
    experiments = Experiments(expected, run, tolerance, half=half, thrifty=large, shown=calls[0].shown)
    left = experiments.unexplained(differing)
    wrong = [k for k, found in left.items() if not found.within_tolerance or found.excess > MIN_EXCESS]
    again = run(None) if wrong else {}
    for label in wrong:
        if label in again and not compare_arrays(expected[label], again[label], tolerance).agrees:
            raise NotTwice("gives other results each time that it runs in eager mode")
    return {label: compare_arrays(expected[label], actual[label], tolerance) for label in wrong}


def _beyond_tolerance(expected: Results, actual: Results, tolerance: Tolerance) -> Results:
    return {k: copy for k, copy in actual.items() if not compare_arrays(expected[k], copy, tolerance).agrees}


def judge_forward(
    call: CheckedCall, eager: SandboxRun, got: Things, tolerance: Tolerance, comparable: bool
) -> Wrong:
    """Unless the script's results are ``comparable``, those of a second static run are judged."""
    expected, actual = _side_by_side(eager.results, got)
    may_differ = call.sandbox.draws or _writes_to_a_view(call.sandbox)
    if not comparable or (may_differ and _beyond_tolerance(expected, actual, tolerance)):
        call.was_replaced = True
        expected, actual = _side_by_side(eager.results, call.run(eager=False).results)
    elif call.sandbox.draws:
        call.may_have_other_draws = not all(identical(expected[k], copy) for k, copy in actual.items())
    wrong = _unexplained([call], expected, actual, lambda n: _read_all(call.run(True, n).results), tolerance)
    outputs = [agreement.numbers(copy) for label, copy in expected.items() if label.startswith(OUTPUT)]
    inexact = [array for array in outputs if array.dtype.kind in "fc" and array.size]
    if not wrong and inexact and all(np.isnan(array.flat[0]) and np.isnan(array).all() for array in inexact):
        raise NotTwice(f"cannot be judged, as {ALL_NAN}")
    return wrong


def _writes_to_a_view(sandbox: Sandbox) -> bool:
    """In the sandbox, a write to one tensor does not show in another that shares its memory."""
    tensors = {
        label: given.tensor for label, given in sandbox.inputs.items() if given.tensor._is_initialized()
    }
    written = [tensors[label] for label in sandbox.written if label in tensors]
    return any(
        one is not other and one._is_shared_buffer_with(other)
        for one in written
        for other in tensors.values()
    )


class BackwardJudge:
    """Judges one backward pass. The calls that it went through are judged together, since those that use
    the same tensor add to one gradient.
    """

    def __init__(self, seen: Pass, calls: list[CheckedCall], tolerance: Tolerance) -> None:
        self._pass, self._calls, self._tolerance = seen, calls, tolerance
        self.at_fault = calls[0]
        self._incoming = {
            call: {k: seen.gradients[call, k] for k in call.output_nodes if (call, k) in seen.gradients}
            for call in calls
        }
        # Each tensor gets one label: that of the first call to use it, followed by that call's number.
        self._users: dict[str, list[tuple[CheckedCall, str]]] = {}
        self._tensors: Things = {}
        self._got: Things = {}
        labels: dict[int, str] = {}
        for number, call in enumerate(calls):
            for label, given in call.sandbox.inputs.items():
                got = seen.gradients.get(id(given.tensor) if given.is_leaf else (call, label))
                asked = seen.targets is None or any(given.tensor is target for target in seen.targets)
                if not (given.stop_gradient or given.tensor.stop_gradient) and (asked or got is not None):
                    ours = labels.setdefault(id(given.tensor), f"{GRAD}{label}#{number}")
                    self._users.setdefault(ours, []).append((call, GRAD + label))
                    self._tensors[ours], self._got[ours] = given.tensor, got

    def wrong(self, comparable: bool) -> Wrong:
        """Return the wrong gradients of one call, which becomes ``at_fault``. See ``judge_forward``."""
        shares = {}
        for call in self._calls:
            run, call.held = call.held or call.run(eager=True), None
            shares[call] = call.gradients(run, self._incoming[call], eager=True)
            del run
        expected = self._sums(shares)
        actual = {label: copy for label, got in self._got.items() if (copy := self._read(label, got))}
        _fill_with_zeros(expected, actual)
        differing = {label for label in expected if not identical(expected[label], actual[label])}
        if differing and (unsure := differing - self._from_the_calls_alone() if comparable else differing):
            again = self._sums({call: self._shares(call, eager=False) for call in self._calls})
            actual |= {label: again.get(label) or _zeros_like(expected[label]) for label in unsure}
        wrong = _unexplained(self._calls, expected, actual, self._experiment, self._tolerance)
        if wrong and comparable and any(call.may_have_other_draws for call in self._calls):
            return self.wrong(comparable=False)
        if wrong:
            self.at_fault = self._culprit(next(iter(wrong)), shares)
        users = ((k, user, own) for k, found in self._users.items() if k in wrong for user, own in found)
        return {own: wrong[label] for label, user, own in users if user is self.at_fault}

    def _shares(self, call: CheckedCall, eager: bool, nudge: Nudge | None = None) -> Things:
        incoming = dict(self._incoming[call])
        for label, gradient in incoming.items():
            if nudge and (found := ir.read_eager(gradient)):
                incoming[label] = ir.eager_like(gradient, nudge(found)[0])
        return call.gradients(call.run(eager, nudge), incoming, eager)

    def _experiment(self, nudge: Nudge | None) -> Results:
        return self._sums({call: self._shares(call, True, nudge) for call in self._calls})

    def _read(self, label: str, gradient: Any) -> Copy | None:
        return made_dense(gradient, self._tensors[label].shape) or _read(gradient)

    def _sums(self, shares: dict[CheckedCall, Things]) -> Results:
        sums = {}
        for label, users in self._users.items():
            parts = [
                copy
                for call, own in reversed(users)
                if (copy := self._read(label, shares.get(call, {}).get(own)))
            ]
            if len(parts) > 1:
                total = functools.reduce(np.add, map(agreement.numbers, parts))
                parts = [(agreement.as_stored(np.asarray(total), *parts[0]), parts[0][1])]
            if parts:
                sums[label] = parts[0]
        return sums

    def _from_the_calls_alone(self) -> set[str]:
        """Return the labels of the gradients that the calls should have computed from what came into them."""
        for call, incoming in self._incoming.items():
            # If one output is computed from another, the other's hook has seen that share too.
            nodes = {call.output_nodes[label] for label in incoming}
            if len(nodes) > 1 or call.was_replaced or self._pass.has_inner_pass:
                return set()
        outputs = {node for call in self._calls for node in call.output_nodes.values()}
        outside = self._pass.reached_from_outside(outputs, self._tensors.values())
        return {label for label, tensor in self._tensors.items() if node_of(tensor) not in outside}

    def _culprit(self, label: str, eager: dict[CheckedCall, Things]) -> CheckedCall:
        """Of several calls that add to a wrong gradient, return the first whose own share is wrong."""
        users = [call for call, _ in self._users[label]]
        for call in users if len(users) > 1 else ():
            expected = self._sums({call: eager[call]})
            actual = self._sums({call: self._shares(call, eager=False)})
            _fill_with_zeros(expected, actual)
            if label in _beyond_tolerance(expected, actual, self._tolerance):
                return call
        return users[0]


def _fill_with_zeros(expected: Results, actual: Results) -> None:
    """A gradient that one side lacks counts as zero."""
    for label in expected.keys() ^ actual.keys():
        having, lacking = (expected, actual) if label in expected else (actual, expected)
        lacking[label] = _zeros_like(having[label])
