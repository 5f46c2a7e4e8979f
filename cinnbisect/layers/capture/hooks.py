"""Record the calls of a running model: the tensors that enter and leave, and their gradients."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cinnbisect.layers import layouts
from cinnbisect.layers.capture import nests
from cinnbisect.layers.capture.api_hooks import watching_apis
from cinnbisect.layers.capture.follow_base import BaseFollower
from cinnbisect.layers.capture.frameworks import Paddle, patched
from cinnbisect.layers.capture.inventory import Inventory, caller, tracking_variances
from cinnbisect.layers.match_layers import CallScope
from cinnbisect.layers.trace import LayerCall, Slot, counterparts_of, input_counterparts, plain_kind
from cinnbisect.model.tensor import DTYPES, Array, ArrayTensor, Tensor
from cinnbisect.numerics.identical import identical

Function = Callable[..., Any]


@dataclass(eq=False)
class _LiveTensor:
    """A framework's tensor and what we recorded of it. Holding it keeps its ``id`` from being reused."""

    tensor: Any
    version: int  # a write in place changes it, and makes `value` stale
    value: Tensor
    swapped: bool  # `value` has the time and batch axes swapped
    is_alias: bool = False
    # The slots that wait for its gradient, each with its counterpart in the base.
    slots: list[tuple[Slot, Slot | None]] = field(default_factory=list)


@dataclass
class _Frame:
    """A layer's call that is still running."""

    call: LayerCall
    scope: CallScope | None
    shows_apis: bool


@dataclass
class _CallTraits:
    """What a call needs besides the usual recording."""

    in_place: bool = False
    swapped_inputs: int = 0  # how many leading inputs are time major; the first output then is too
    first_output_only: bool = False


def _swap_time_and_batch(array: Array, swapped: bool) -> Array:
    return array.swapaxes(0, 1) if swapped else array


def _in_declared_order(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Order the arguments as the function declares them, since two models may name them differently."""
    names = []
    if len(kwargs) > 1:
        with contextlib.suppress(TypeError, ValueError):
            names = [name for name in inspect.signature(function).parameters if name in kwargs]
    return [*args, *(kwargs[name] for name in dict.fromkeys([*names, *kwargs]))]


class LayerRecorder:
    """Records one step. The model is changed only while it is being called."""

    def __init__(self, inventory: Inventory, follower: BaseFollower | None, apis: bool) -> None:
        self.inventory, self.follower, self.calls = inventory, follower, list[LayerCall]()
        self._framework, self._apis = inventory.framework, apis
        self._patches = contextlib.ExitStack()
        self._stack: list[_Frame] = []
        self._seen: dict[int, _LiveTensor] = {}
        self._watched: list[_LiveTensor] = []
        self._last_gradient: Tensor | None = None
        self.ran_opaque_code = False  # a compiled function, or one with a backward pass of its own
        self._busy = False  # API calls are not recorded now: they are ours, or inside a recorded one

    def run(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call the model, or one of its methods."""
        try:
            self._patch()
            return self._layer_call("", function, args, kwargs)
        finally:
            self._patches.close()
            self._forget_tensors()

    def _patch(self) -> None:
        enter = self._patches.enter_context
        enter(tracking_variances(self.inventory))
        for path in self.inventory.watched:
            live = self.inventory.objects[path]
            enter(patched(live, "forward", self._watching(path, live.forward)))
        if isinstance(self._framework, Paddle):
            compiled = self._framework.compiled_function
            enter(patched(compiled, "__call__", self._unwatched(compiled.__call__)))
        custom = self._framework.custom_function
        enter(patched(custom, "apply", self._applying(inspect.getattr_static(custom, "apply"))))
        if self._apis:
            own = [self.inventory.objects[path] for path, x in self.inventory.layers.items() if x.source]
            enter(watching_apis(self._framework, own, self._api_call))

    def _watching(self, path: str, forward: Function) -> Function:
        def watched(*args: Any, **kwargs: Any) -> Any:
            return self._layer_call(path, forward, args, kwargs)

        return watched if self.inventory.layers[path].compiled else functools.wraps(forward)(watched)

    def _applying(self, apply: Any) -> Any:
        def applied(kind: type, *args: Any, **kwargs: Any) -> Any:
            self.ran_opaque_code = True
            return self._api_call(kind.__name__, apply.__get__(None, kind), args, kwargs)

        return classmethod(applied)

    def _unwatched(self, function: Function) -> Function:
        """Take our hooks out while a compiled function runs, or its compiler would trace them too."""

        def unwatched(*args: Any, **kwargs: Any) -> Any:
            self.ran_opaque_code = True
            self._patches.close()
            try:
                return function(*args, **kwargs)
            finally:
                self._patch()

        return unwatched

    @contextlib.contextmanager
    def _busy_set_to(self, busy: bool) -> Iterator[None]:
        before, self._busy = self._busy, busy
        try:
            yield
        finally:
            self._busy = before

    def _layer_call(self, path: str, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        layer, live = self.inventory.layers[path], self.inventory.objects[path]
        call = LayerCall(path, caller() if path else layer.source, random=layouts.draws(layer.family, live))
        counterpart, scope = self._counterpart(path), self._stack[-1].scope if self._stack else None
        (self._stack[-1].call.children if self._stack else self.calls).append(call)
        if counterpart is not None and self.follower is not None:
            scope = CallScope(self.follower.matcher, counterpart)
        attention = plain_kind(layer.family) == layouts.ATTENTION and layer.source is None
        traits = _CallTraits(getattr(live, "inplace", False) is True, 0, attention)
        self.ran_opaque_code |= layer.compiled
        if layer.swaps_axes:
            traits.swapped_inputs = 3 if attention else 1
        shows_apis = self._apis and layer.source is not None and not layer.compiled
        self._stack.append(_Frame(call, scope, shows_apis))
        try:
            with self._busy_set_to(True):
                args, kwargs, aliases = self._enter(call, counterpart, live.forward, args, kwargs, traits)
                with self._busy_set_to(False):
                    output = function(*args, **kwargs)
                for tensor, seen in aliases:
                    if self._framework.version(seen.tensor) != seen.version:  # it was written in place
                        if isinstance(self._framework, Paddle):  # torch does this by itself
                            self._framework.adopt(tensor, seen.tensor)
                        output = nests.substitute(output, {id(seen.tensor): tensor})
                return self._leave(call, counterpart, output, traits)
        finally:
            self._stack.pop()

    def _counterpart(self, path: str) -> LayerCall | None:
        if self._stack:
            scope = self._stack[-1].scope
            return scope.counterpart_of(path) if scope else None
        roots = self.follower.base.calls[len(self.calls) :] if self.follower else []
        return roots[0] if roots else None

    def _api_call(self, name: str, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._busy or not self._stack or not self._stack[-1].shows_apis:
            return function(*args, **kwargs)
        call = LayerCall(name, caller())
        traits = _CallTraits(in_place=name.endswith("_") or bool(kwargs.get("inplace")))
        with self._busy_set_to(True):
            args, kwargs, _ = self._enter(call, None, function, args, kwargs, traits)
            output = self._leave(call, None, function(*args, **kwargs), traits)
        if call.outputs:
            self._stack[-1].call.apis.append(call)
        return output

    def _enter(
        self,
        call: LayerCall,
        counterpart: LayerCall | None,
        function: Function,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        traits: _CallTraits,
    ) -> tuple[Sequence[Any], dict[str, Any], list[tuple[Any, _LiveTensor]]]:
        """Record the inputs. Return the new arguments, and each replaced tensor with its stand-in."""
        framework, call.finished, swaps = self._framework, False, []
        found = nests.leaves(_in_declared_order(function, args, kwargs), framework.is_tensor)
        distinct = list({id(tensor): (label, tensor) for label, tensor in found}.values())
        labels = [label for label, _ in distinct]
        counterparts = input_counterparts(labels, counterpart.inputs if counterpart else [])
        # One model may pass the same tensor as query, key and value, and the other three equal ones.
        # Their input gradients then differ with good reason, so they are not made to follow the base's.
        comparable = counterpart is not None and len(counterpart.inputs) == len(distinct)
        for number, ((label, tensor), base) in enumerate(zip(distinct, counterparts)):
            swapped = number < traits.swapped_inputs and tensor.ndim == 3
            slot, seen = self._observe(label, tensor, base, swapped, False)
            call.inputs.append(slot)
            if framework.tracked(seen.tensor):
                if not traits.in_place:
                    seen = self._aliased(seen)
                agrees = self.follower and base and self.follower.rules.agree(base.value, slot.value)
                self._watch(seen, slot, base if comparable and agrees else None)
            if seen.tensor is not tensor:
                swaps.append((tensor, seen))
        args, kwargs = nests.substitute((args, kwargs), {id(tensor): seen.tensor for tensor, seen in swaps})
        return args, kwargs, swaps

    def _leave(self, call: LayerCall, counterpart: LayerCall | None, output: Any, traits: _CallTraits) -> Any:
        framework, swaps = self._framework, dict[int, Any]()
        is_model = len(self._stack) == 1 and self._stack[0].call is call
        found = list(nests.leaves(output, self._is_result if is_model else framework.is_tensor))
        found = found[:1] if traits.first_output_only else found
        counterparts = counterparts_of([key for key, _ in found], counterpart.outputs if counterpart else [])
        for number, ((label, tensor), base) in enumerate(zip(found, counterparts)):
            if not framework.is_tensor(tensor):
                call.outputs.append(Slot(label, ArrayTensor(np.array(tensor))))
                continue
            swapped = bool(traits.swapped_inputs) and number == 0 and tensor.ndim == 3
            slot, seen = self._observe(label, swaps.get(id(tensor), tensor), base, swapped, True)
            call.outputs.append(slot)
            if framework.tracked(seen.tensor):
                if seen.tensor.is_leaf:  # it may be a weight, on which our hook would stay after this step
                    seen = self._aliased(seen)
                self._watch(seen, slot, base)
            if seen.tensor is not tensor:
                swaps[id(tensor)] = seen.tensor
        call.finished = True
        return nests.substitute(output, swaps)

    def _is_result(self, thing: Any) -> bool:
        if isinstance(thing, (np.ndarray, np.generic, int, float)):
            return np.asarray(thing).dtype.name in DTYPES
        return self._framework.is_tensor(thing)

    def _observe(
        self, label: str, tensor: Any, base: Slot | None, swapped: bool, is_output: bool
    ) -> tuple[Slot, _LiveTensor]:
        """Record a tensor's elements. The second result holds the tensor that the model continues with."""
        framework, seen = self._framework, self._seen.get(id(tensor))
        if seen and (seen.version, seen.swapped) != (framework.version(tensor), swapped):
            seen = None
        # A write through `.data` or NumPy leaves the version as it was, so outputs are always read again.
        if seen and not is_output:
            return Slot(label, seen.value), seen
        array = _swap_time_and_batch(framework.host(tensor), swapped)
        if seen and identical(seen.value, ArrayTensor(array)) and (base is None or base.value is seen.value):
            return Slot(label, seen.value), seen
        if base is None or self.follower is None:
            slot = Slot(label, ArrayTensor(array.copy()))
        else:
            value, replaced = self.follower.reconcile(base.value, array, is_output)
            slot = Slot(label, value, passed=base.value if replaced and value is not base.value else None)
            if replaced:
                # Other tensors may share this memory. Overwrite it only with a change as small as rounding,
                # and never if it may be a weight; otherwise continue with a copy.
                if slot.passed or not tensor.is_contiguous() or (tensor.is_leaf and is_output):
                    tensor, seen = tensor.contiguous().clone(), None
                framework.overwrite(tensor, _swap_time_and_batch(base.value.array(), swapped))
        seen = seen or _LiveTensor(tensor, framework.version(tensor), slot.value, swapped)
        seen.value, self._seen[id(tensor)] = slot.passed or slot.value, seen
        return slot, seen

    def _aliased(self, seen: _LiveTensor) -> _LiveTensor:
        alias = self._framework.alias(seen.tensor)
        version = self._framework.version(alias)
        self._seen[id(alias)] = _LiveTensor(alias, version, seen.value, seen.swapped, is_alias=True)
        return self._seen[id(alias)]

    def _watch(self, seen: _LiveTensor, slot: Slot, counterpart: Slot | None) -> None:
        slot.tracked = True
        if not seen.slots:
            seen.tensor.register_hook(functools.partial(self._on_gradient, seen.slots, seen.swapped))
            self._watched.append(seen)
        seen.slots.append((slot, counterpart))

    def _on_gradient(self, slots: list[tuple[Slot, Slot | None]], swapped: bool, grad: Any) -> Any:
        if not slots or grad is None or not self._framework.is_tensor(grad):
            return None
        array = _swap_time_and_batch(self._framework.host(grad), swapped)
        base = next((theirs.grad for _, theirs in reversed(slots) if theirs and theirs.grad), None)
        replaced, last = False, self._last_gradient
        if earlier := slots[0][0].grad:  # a second backward pass through a graph that was kept
            value: Tensor = ArrayTensor(earlier.array() + array)
        elif base is not None and self.follower is not None:
            value, replaced = self.follower.reconcile(base, array, True)
        else:
            value = last if last and identical(last, ArrayTensor(array)) else ArrayTensor(array.copy())
        self._last_gradient = value
        for slot, _ in slots:
            slot.grad, slot.grad_passed = value, base if replaced and value is not base else None
        if base is None or not replaced:
            return None
        return self._framework.like(grad, _swap_time_and_batch(base.array(), swapped))

    def _forget_tensors(self) -> None:
        """Let go of the step's tensors, and give up on the gradients of views that were written in place.

        Such a write takes a view out of the backward graph, so its hook would get only part of the gradient.
        """
        for seen in self._watched:
            is_view = seen.is_alias or getattr(seen.tensor, "_base", None) is not None
            if is_view and self._framework.version(seen.tensor) != seen.version:
                for slot, _ in seen.slots:
                    slot.tracked = False
                seen.slots.clear()
        self._seen, self._watched = {}, []
