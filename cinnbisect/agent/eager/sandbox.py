"""Run a function again, on what one call of it was given, and leave no trace in the script.

Each tensor that the function can reach keeps its Python object, but holds a stand-in for as long as the
run lasts: ``reconstruct_from_`` swaps both the data and the place in the autograd graph. So writes,
gradients and gradient hooks, DataParallel's among them, never touch the script's own tensors. Python state
and the random generators are put back afterwards, and what the function prints or saves is dropped.
"""

from __future__ import annotations

import builtins
import contextlib
import io
import logging
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import paddle

from ..common.compare import identical
from ..common.frames import is_the_users, package_directory
from ..common.labels import GRAD, INPUT, OUTPUT, PARAM, STATE
from ..common.rounding import Nudge
from ..common.settings import current_rank
from ..pir import generators, ir
from . import python_state
from .lines import tracing
from .passes import node_of
from .python_state import EagerMemory
from .reachable import (
    PLAIN,
    Holder,
    Reachable,
    generator_state,
    is_layer,
    is_tensor,
    joined,
    leaves,
    tensors_in,
)

Tensor = ir.core.eager.Tensor
Things = dict[str, Any]  # tensors and Python numbers, by label

NUDGED_ELEMENTS = 1 << 18  # moving a larger parameter is dear, and moving the others is enough
_USES_GRADIENTS = {"backward", "step", "minimize", "grad"}  # code that names one may read or write `.grad`
_TALKING = ("process_group", "c_", "_c_", "mp_allreduce", "sync_batch_norm")  # names in Paddle's own code
_ONE_SIDED = ("send", "recv", "isend", "irecv")
_METHODS = ("forward", "step", "__init__")  # their `self` is looked at in every call
_TAKING = ("__iter__", "__next__", "next", "send", "read", "seek", "close", "get", "put")
_USES_UP = "uses an iterator, a queue or an open file, which cannot be done twice"

_thread = threading.local()


class NotTwice(BaseException):
    """The call cannot be checked. This is no ``Exception``, so that the function does not catch it."""


class _Guarded:
    """Takes the place of a file, an iterator or a queue. Other threads can still use it as ever.

    What the function writes to it is dropped. What it would take from it could not be put back.
    """

    def __init__(self, thing: Any) -> None:
        self._thing = thing

    def __getattr__(self, name: str) -> Any:
        if _is_inside() and name.startswith("write"):
            return lambda *_: 0
        if _is_inside() and name.startswith(_TAKING):
            raise NotTwice(_USES_UP)
        return getattr(self._thing, name)

    def __iter__(self) -> Any:
        return self.__getattr__("__iter__")()

    def __next__(self) -> Any:
        return self.__getattr__("__next__")()


def _is_inside() -> bool:
    return getattr(_thread, "is_inside", False)


def _is_used_up(thing: Any) -> bool:
    return type(thing) not in PLAIN and issubclass(
        type(thing), (Iterator, queue.Queue, queue.SimpleQueue)
    )  # files are iterators too


def _guard(holder: Holder, saved: Any) -> None:
    """Keep the function away from what could not be put back."""
    for key, value in saved.items() if type(saved) is dict else ():
        if _is_used_up(value):
            python_state.assign(holder.thing, key, _Guarded(value))
        elif value is True and key == "grad_need_sync":  # as in DataParallel's `no_sync`
            python_state.assign(holder.thing, key, False)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    real_open, handle = open, logging.Logger.handle

    def open_nothing(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        writes = _is_inside() and set(mode) & set("wax")
        return real_open(*((os.devnull, mode.replace("x", "w")) if writes else (file, mode)), *args, **kwargs)

    def log_nothing(logger: logging.Logger, record: logging.LogRecord) -> None:
        if not _is_inside():
            handle(logger, record)

    _thread.is_inside = False
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in (
            (_thread, "is_inside", True),
            (sys, "stdout", _Guarded(sys.stdout)),
            (sys, "stderr", _Guarded(sys.stderr)),
            (builtins, "open", open_nothing),
            (io, "open", open_nothing),
            (logging.Logger, "handle", log_nothing),
        ):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield


def _amp_state() -> tuple[Any, ...]:
    amp, tracer = ir.core._get_amp_attrs(), paddle.base.framework._dygraph_tracer()
    return amp._amp_level, amp._amp_dtype, amp._use_promote, tracer._get_amp_op_list()


def _set_amp_state(state: tuple[Any, ...]) -> None:
    amp = ir.core._get_amp_attrs()
    amp._amp_level, amp._amp_dtype, amp._use_promote, lists = state
    paddle.base.framework._dygraph_tracer()._set_amp_op_list(*lists)


def passed_on(tensor: Any) -> Any:
    """Return a copy through which gradients flow, whatever ``no_grad`` and ``auto_cast`` say."""
    amp = ir.core._get_amp_attrs()
    level, amp._amp_level = amp._amp_level, ir.core.AmpLevel.O0
    try:
        with paddle.set_grad_enabled(True):
            return paddle._C_ops.assign(tensor)
    finally:
        amp._amp_level = level


def _alias(tensor: Any) -> Any:
    """Return a second Python object for a tensor, which keeps it when the first is given another."""
    alias = Tensor()
    alias.reconstruct_from_(tensor)
    return alias


def own_copy(tensor: Any) -> Any:
    # A parameter's own method also copies its Python attributes, which takes ten times as long.
    return (
        Tensor._copy_to(tensor, tensor.place, True).detach() if tensor._is_initialized() else tensor.detach()
    )


def _is_in_an_import(frame: FrameType | None, outermost: FrameType) -> bool:
    while frame is not None and frame is not outermost and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame is not outermost


def _same(first: Any, second: Any) -> bool:
    left, right = ir.read_eager(first), ir.read_eager(second)
    return identical(left, right) if left and right else left is right


@dataclass
class SandboxRun:
    """One run in the sandbox, whose backward pass may follow."""

    results: Things = field(default_factory=dict)
    error: Exception | None = None
    leaves: Things = field(default_factory=dict)  # where the gradients of the stand-ins arrive
    stand_ins: Things = field(default_factory=dict)


@dataclass
class _ScriptTensor:
    """A tensor of the script, as it was when the call began."""

    tensor: Any
    value: Any  # shares the tensor's memory, unless that was about to change
    stop_gradient: bool
    is_leaf: bool
    node: int
    gradient: Any = None  # its `.grad`, if the function may use that


class Sandbox:
    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any], memory: EagerMemory) -> None:
        self._reachable, self._memory = Reachable(function, (args, kwargs)), memory
        if any(_is_used_up(argument) for argument in (*args, *kwargs.values())):
            raise NotTwice(_USES_UP)
        if threading.active_count() == 1:  # otherwise only if the function mentions them
            self._reachable.add_generators()
        self.inputs: dict[str, _ScriptTensor] = {}
        self._saved: list[tuple[Holder, Any]] = []
        self._recalled: list[tuple[Any, Any, Any]] = []
        self._eager_changes: list[tuple[Holder, dict[Any, Any]]] = []
        self._generators, self._amp, self.with_gradients = (
            generators.states(),
            _amp_state(),
            paddle.is_grad_enabled(),
        )
        self._uses_gradients = False
        self.written: list[str] = []  # the labels of the tensors that eager mode changes
        self.draws = False  # from Paddle's generator
        self.talks = False  # to other ranks

    @property
    def casts_to_half(self) -> bool:
        return bool(self._amp[0] != ir.core.AmpLevel.O0)

    def run_first(self, perform: Callable[[], Any]) -> SandboxRun:
        """Run eagerly, before the script's call. What the function reaches is learned while it runs."""
        run, known, importing, outermost = SandboxRun(), set[int](), False, sys._getframe()

        def on_call(frame: FrameType, *_: Any) -> None:
            nonlocal importing
            code = frame.f_code
            if importing or code.co_name == "<module>":
                # What an import does must stay, since Python will not repeat it for the script.
                importing = _is_in_an_import(frame, outermost)
            if importing:
                return
            if code.co_name in _METHODS:
                self._learn_from_method(frame)
                self._take_new(run, undo)
            if id(code) not in known:
                known.add(id(code))
                self._learn_from_code(frame, run)
                self._take_new(run, undo)

        with self._entered(run, eager=True) as undo:
            self._take_new(run, undo)
            before = generator_state()
            with tracing(on_call):
                returned = self._call(run, perform)
            self.draws = not identical(before, generator_state())
            found = ((holder, python_state.changes(holder, saved)) for holder, saved in self._saved)
            self._eager_changes = [(holder, changed) for holder, changed in found if changed]
            run.results = self.results(returned)
        self.written = [
            label for label, given in self.inputs.items() if not _same(run.stand_ins[label], given.value)
        ]
        for label, given in self.inputs.items():
            # The script's call may write to any tensor. A stand-in that is as it was serves as the copy.
            given.gradient = given.gradient if self._uses_gradients else None
            given.value = own_copy(given.value) if label in self.written else run.stand_ins[label].detach()
        return run

    def after_the_scripts_call(self) -> None:
        # A layer moves an attribute among its buffers when that is set to a tensor, but not while traced.
        last = {(holder.path, k): v for holder, changed in self._eager_changes for k, v in changed.items()}
        for holder, changed in self._eager_changes:
            self._memory.note(holder, {key: last[holder.path, key] for key in changed})
        self._eager_changes = []
        for label, given in self.inputs.items():  # a copy for each call would fill the memory
            if label.startswith(PARAM) and label not in self.written:
                given.value = given.tensor.detach()

    def release(self) -> None:
        """A layer that keeps its last loss keeps that call alive, which would keep all those before it."""
        self.inputs, self._saved, self._recalled = {}, [], []
        del self._reachable

    def run_again(self, perform: Callable[[], Any], eager: bool, nudge: Nudge | None = None) -> SandboxRun:
        if not hasattr(self, "_reachable"):
            raise NotTwice("gets a second backward pass long after its first")
        if self.talks:
            raise NotTwice("talks to other processes, so it cannot be run again to settle a difference")
        run = SandboxRun()
        for label in self.inputs:
            self._make_stand_in(run, label, nudge)
        with self._entered(run, eager):
            run.results = self.results(self._call(run, perform))
        return run

    def backward(self, run: SandboxRun, incoming: Things) -> Things:
        """Return the gradients of the inputs, from those of the results. A run serves only once."""
        seeded = [label for label in incoming if is_tensor(run.results.get(label))]
        seeded = [label for label in seeded if not run.results[label].stop_gradient]
        wanted = {label: leaf for label, leaf in run.leaves.items() if not leaf.stop_gradient}
        if not seeded or not wanted:
            return {}
        for leaf in wanted.values():
            leaf.clear_gradient(False)
        roots = [passed_on(run.results[label]) for label in seeded]  # Paddle refuses one tensor twice
        seeds = [own_copy(incoming[label]) for label in seeded]
        with self._entered(run, eager=False):
            # Unlike `backward`, this adds to no `.grad`, not even that of a tensor which was overlooked.
            found = paddle.grad(roots, list(wanted.values()), seeds, allow_unused=True)
        gradients = {}
        for (label, leaf), gradient in zip(wanted.items(), found):
            # `recompute` runs a backward pass of its own, whose gradients arrive in `.grad`.
            parts = [part for part in (gradient, leaf.grad) if part is not None]
            if parts:
                gradients[GRAD + label] = parts[0] if len(parts) == 1 else parts[0] + parts[1]
        return gradients

    def results(self, returned: Any) -> Things:
        """Label all that a call has just handed to the script. This serves the script's own call too."""
        found: Things = {STATE + label: given.tensor for label, given in self.inputs.items()}
        if self._uses_gradients:
            own = {label: given.tensor for label, given in self.inputs.items() if given.is_leaf}
            found |= {STATE + GRAD + label: tensor.grad for label, tensor in own.items()}
        for holder, saved in self._saved:
            for key, value in python_state.changes(holder, saved).items():
                label, stored = STATE + PARAM + joined(holder.path, key), tensors_in(value)
                found[label] = stored[0] if len(stored) == 1 else None
                found |= {f"{label}.{n}": tensor for n, tensor in enumerate(stored) if len(stored) > 1}
        outputs = enumerate(leaf for leaf in leaves(returned) if leaf is not None)
        found |= {f"{OUTPUT}{number}": leaf for number, leaf in outputs}
        return found

    def _call(self, run: SandboxRun, perform: Callable[[], Any]) -> Any:
        amp = _amp_state()
        _set_amp_state(self._amp)
        try:
            with paddle.set_grad_enabled(self.with_gradients):
                return perform()
        except (Exception, SystemExit) as error:
            run.error = error if isinstance(error, Exception) else RuntimeError("it ends the script")
            run.error.__traceback__ = None
            return None
        finally:
            _set_amp_state(amp)

    @contextlib.contextmanager
    def _entered(self, run: SandboxRun, eager: bool) -> Iterator[contextlib.ExitStack]:
        """Put the script as it was when the call began, and afterwards as it is now."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(generators.at(self._generators))
            undo.enter_context(paddle.utils.unique_name.guard())  # or later layers would get other names
            undo.enter_context(_silenced())
            for holder, saved in self._saved:
                undo.callback(python_state.put_back, holder, python_state.contents(holder))
                python_state.put_back(holder, saved)
                _guard(holder, saved)
            for thing, key, value in self._recalled if eager else ():
                python_state.assign(thing, key, value)
            for label in run.stand_ins:
                self._swap(run, label, undo)
            yield undo
            # These objects are about to hold the script's tensors again.
            run.results = {k: _alias(v) if is_tensor(v) else v for k, v in run.results.items()}

    def _swap(self, run: SandboxRun, label: str, undo: contextlib.ExitStack) -> None:
        tensor = self.inputs[label].tensor
        own = _alias(tensor)

        def swap_back() -> None:
            run.stand_ins[label] = _alias(tensor)
            tensor.reconstruct_from_(own)

        undo.callback(swap_back)
        tensor.reconstruct_from_(run.stand_ins[label])

    def _make_stand_in(self, run: SandboxRun, label: str, nudge: Nudge | None = None) -> None:
        given = self.inputs[label]
        is_moved = nudge and (label.startswith(INPUT) or given.value._numel() <= NUDGED_ELEMENTS)
        found = ir.read_eager(given.value) if is_moved else None
        leaf = ir.eager_like(given.value, nudge(found)[0]) if nudge and found else own_copy(given.value)
        leaf.stop_gradient, leaf.persistable = given.stop_gradient, given.tensor.persistable
        self._lend_gradient(given, leaf)
        # Paddle forbids writing to a leaf that needs a gradient, and allows it for any other tensor.
        run.leaves[label], run.stand_ins[label] = leaf, leaf if given.is_leaf else passed_on(leaf)

    def _lend_gradient(self, given: _ScriptTensor, leaf: Any) -> None:
        if self._uses_gradients and given.gradient is not None and not leaf.stop_gradient:
            given.gradient = own_copy(given.gradient)  # the script's call may add to the original
            leaf.grad = given.gradient

    def _take_new(self, run: SandboxRun, undo: contextlib.ExitStack) -> None:
        """Save what has been found to be reachable since this was last called, before it is used."""
        for holder in self._reachable.holders[len(self._saved) :]:
            saved = python_state.contents(holder)
            self._saved.append((holder, saved))
            undo.callback(python_state.put_back, holder, saved)
            _guard(holder, saved)
            for key, value in self._memory.recall(holder, saved):
                self._recalled.append((holder.thing, key, value))
                python_state.assign(holder.thing, key, value)
        if len(self._reachable.tensors) > len(self.inputs):
            for label, tensor in list(self._reachable.tensors.items())[len(self.inputs) :]:
                if tensor._is_initialized() and not tensor.is_dense():
                    raise NotTwice("takes something other than dense tensors")
                is_leaf = tensor.is_leaf or tensor.stop_gradient
                self.inputs[label] = _ScriptTensor(
                    tensor, tensor.detach(), tensor.stop_gradient, is_leaf, node_of(tensor)
                )
                self.inputs[label].gradient = tensor.grad if tensor.is_leaf else None
                self._make_stand_in(run, label)
                self._swap(run, label, undo)

    def _learn_from_method(self, frame: FrameType) -> None:
        owner = frame.f_locals.get("self")
        if frame.f_code.co_name == "__init__":  # the function has made this object itself
            self._reachable.leave_out(owner)
        elif is_layer(owner) or issubclass(type(owner), paddle.optimizer.Optimizer):
            self._reachable.add(type(owner).__name__, owner)

    def _learn_from_code(self, frame: FrameType, run: SandboxRun) -> None:
        code = frame.f_code
        if is_the_users(code.co_filename):
            self._reachable.add_globals(code, frame.f_globals)
            if not self._uses_gradients and _USES_GRADIENTS.intersection(code.co_names):
                self._uses_gradients = True
                for label, given in self.inputs.items():
                    self._lend_gradient(given, run.leaves[label])
        elif code.co_filename.startswith(package_directory("paddle")) and current_rank() is not None:
            if code.co_name in _ONE_SIDED:  # the other rank may receive outside any to_static function
                raise NotTwice("sends to another process, which cannot be done twice")
            self.talks |= any(name.startswith(_TALKING) for name in code.co_names)
