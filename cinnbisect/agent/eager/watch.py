"""Check each call of a ``to_static`` function against the plain Python function.

Just before the script's call, the function runs eagerly in a sandbox, on the same inputs, parameters and
generator state. After each of the script's backward passes, the eager run gets the same incoming gradients.
Both sides start each call from the same numbers, so nothing drifts, and any step can be checked.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer
from paddle.jit.dy2static.program_translator import ASTStaticFunction

from ..common import agreement
from ..common.compare import Tolerance
from ..common.eager_format import EAGER_WATCH_FILE, FUNCTION_KEY
from ..common.error_source import source_of_error
from ..common.error_text import error_line
from ..common.frames import path_in_package
from ..common.labels import INPUT, OUTPUT
from ..common.sealed import write_sealed
from ..common.settings import current_rank
from ..common.watch import Symptom
from ..pir import generators, ir
from ..pir.patching import untraced, wrap
from ..recording.recorder import Recorder
from ..watch.log import WatchLog
from ..watch.schedule import Schedule
from .judge import LARGE_MODEL, BackwardJudge, CheckedCall, Wrong, judge_forward
from .lines import blocks_around, call_site
from .passes import Pass, node_of, observe
from .python_state import EagerMemory
from .reachable import is_tensor, tensors_in
from .sandbox import NotTwice, Sandbox, SandboxRun, Things, own_copy, passed_on
from .static_functions import name_of, wrap_calls

# So many eager runs keep their graphs for the backward pass. An older one is run again if that comes.
HELD_RUNS = 16


class EagerWatch:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._tolerance = Tolerance(recorder.settings.rtol, recorder.settings.atol)
        self._memory = EagerMemory()
        self._shown: defaultdict[str, dict[str, float]] = defaultdict(dict)
        self._lock = threading.RLock()  # while a layer holds stand-ins, no other thread may call it
        self._script_has_hooks = False
        self._start()

    def _start(self) -> None:
        self._ledger, self._schedule = WatchLog(), Schedule()
        self._wrong: set[str] = set()  # the functions that need no more checking
        self._step = 0
        self._turns: Counter[str] = Counter()  # the calls of this step that returned, by function
        self._running: CheckedCall | None = None  # the script's call, while it is under way
        self._is_in_a_call = self._is_eager = False
        # A call lives for as long as a hook on one of its outputs does, so as long as a gradient may come.
        self._waiting: weakref.WeakSet[CheckedCall] = weakref.WeakSet()
        self._held: list[weakref.ref[CheckedCall]] = []
        self._finished: list[CheckedCall] = []  # Paddle has freed their graphs
        self._passes: list[Pass] = []

    def install(self) -> None:
        self._recorder.watchers.append(self)
        wrap_calls(self._perform_call)
        wrap(ir.core.eager, "run_backward", untraced(functools.partial(self._run_backward, False)))
        wrap(ir.core.eager, "run_partial_grad", untraced(functools.partial(self._run_backward, True)))
        wrap(ir.core.eager.Tensor, "_register_grad_hook", self._register_hook)
        wrap(PartialProgramLayer, "__init__", self._new_program)
        for name in ("__call__", "sot_call"):
            wrap(PartialProgramLayer, name, self._run_program)
        self._recorder.on_fork.append(self._start)
        self._recorder.on_test.append(lambda: self._wrong.clear())  # each unit test gets its own verdict
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def _perform_call(self, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return self._call(original, function, args, kwargs)

    def _call(self, original: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if self._is_eager:
            return function._call_dygraph_function(*args, **kwargs)
        if self._is_in_a_call or self._recorder.is_apart:
            return original(function, *args, **kwargs)
        name = name_of(function)
        with contextlib.ExitStack() as drawing:
            drawing.enter_context(generators.reserved())
            with self._recorder.status.own_work():
                call = self._begin(name, original, function, args, kwargs)
            if call is None or not call.sandbox.draws:  # the function might be waiting for a loader's thread
                drawing.close()
            self._running, self._is_in_a_call = call, True
            try:
                with self._leaving_to_the_compilers_watch(lambda: [name]):
                    result = original(function, *args, **kwargs)
            except Exception as error:
                if call is not None and call.held is not None and call.held.error is None:
                    self._report(call, "forward", {}, error)
                raise
            finally:
                self._running, self._is_in_a_call = None, False
        self._turns[name] += 1
        if call is not None:
            with self._recorder.status.own_work(), self._apart(call):
                self._finish(call, result)
        if self._recorder.is_child:
            self.save()
        return result

    def _begin(self, name: str, original: Any, function: Any, args: Any, kwargs: Any) -> CheckedCall | None:
        """Run the function eagerly, unless this call is not to be watched."""
        step, ledger = self._recorder.step, self._ledger
        if step != self._step:
            self._step, self._turns = step, Counter()
        while self._finished:
            self._finished.pop().sandbox.release()
        ledger.calls += 1
        # If the function talks to other ranks, all of them must run it twice, whatever each has seen.
        if current_rank() is None and (name in self._wrong or not self._is_wanted(name, (args, kwargs))):
            return None
        given = _with_tensors(args) if isinstance(function, ASTStaticFunction) else args
        eagerly = functools.partial(self._eagerly, function.dygraph_function, given, kwargs)
        statically = functools.partial(original, function, *args, **kwargs)
        try:
            sandbox = Sandbox(function.dygraph_function, given, kwargs, self._memory)
        except NotTwice as refusal:
            self._ledger.skip(f"{name} {refusal}")
            return None
        call = CheckedCall(
            name, step, self._turns[name], call_site(), sandbox, eagerly, statically, self._shown[name]
        )
        ledger.add_call(step, self._recorder.is_sampled(step))
        with self._apart(call), ir.without_decomposition():
            call.held = sandbox.run_first(eagerly)
        for label, found in sandbox.inputs.items():
            if call.held is not None and not found.is_leaf:  # now, since the call may write to it
                observe(found.tensor, functools.partial(self._take, weakref.ref(call), label))
        return None if call.held is None else call

    def _is_wanted(self, name: str, arguments: Any) -> bool:
        inputs = {f"{INPUT}{number}": tensor for number, tensor in enumerate(tensors_in(arguments))}
        is_sampled = self._recorder.is_sampled(self._step) and not self._memory.counts_calls
        return not is_sampled or self._schedule.wants(self._step, name, inputs)

    def _eagerly(self, function: Any, args: Any, kwargs: Any) -> Any:
        self._is_eager = True
        try:
            return function(*args, **kwargs)
        finally:
            self._is_eager = False

    def _finish(self, call: CheckedCall, result: Any) -> None:
        eager, call.held, sandbox = call.held, None, call.sandbox
        assert eager is not None
        if eager.error is not None:
            self._ledger.eager_error = _text_of(eager.error)
            raise NotTwice(f"fails in eager mode: {self._ledger.eager_error}")
        got = sandbox.results(result)
        self._await_gradients(call, eager, got)
        try:
            judge = functools.partial(judge_forward, call, eager, got, self._tolerance)
            wrong = {} if call.name in self._wrong else self._settled(judge, comparable=True)
        finally:
            sandbox.after_the_scripts_call()
        if wrong:
            self._report(call, "forward", wrong)

    def _settled(self, judge: Callable[[bool], Wrong], comparable: bool) -> Wrong:
        """A small difference may be the compiler's, whose own watch has a better test for it."""
        wrong = judge(comparable)
        is_small = wrong and all(comparison.agrees for comparison in wrong.values())
        return judge(False) if is_small and self._recorder.settings.compiler != "none" else wrong

    def _await_gradients(self, call: CheckedCall, eager: SandboxRun, got: Things) -> None:
        lost = 0
        older = {given.node for given in call.sandbox.inputs.values()}
        # A tensor that is returned twice has one gradient. Outputs come last, so theirs is the label kept.
        for label, tensor in {id(thing): (label, thing) for label, thing in got.items()}.values():
            if not is_tensor(tensor) or not agreement.is_inexact(ir.dtype_name(tensor.dtype)):
                continue
            expected = eager.results.get(label)
            if tensor.stop_gradient and label.startswith(OUTPUT) and _is_computed(expected):
                _let_gradients_come(tensor)
                lost += 1
            if _is_computed(tensor) and node_of(tensor) not in older:
                call.output_nodes[label] = node_of(tensor)
                observe(tensor, functools.partial(self._take_incoming, call, label))
        if call.output_nodes:
            call.lost_gradients = lost == len(call.output_nodes)
            self._waiting.add(call)
            self._hold(call, eager)

    def _hold(self, call: CheckedCall, eager: SandboxRun) -> None:
        """Each eager run holds a copy of the parameters, so of a large model only the last is kept."""
        call.held, size = eager, call.size
        others = [other for found in self._held if (other := found()) and other.held]
        for number, other in enumerate(others, 1):
            size += other.size
            if (size > LARGE_MODEL or number >= HELD_RUNS) and not other.sandbox.talks:
                other.held = None
        self._held = [weakref.ref(kept) for kept in (call, *others) if kept.held]

    def _take_incoming(self, call: CheckedCall, label: str, gradient: Any) -> None:
        if self._passes:
            self._passes[-1].calls[call] = None
            self._passes[-1].gradients[call, label] = own_copy(gradient)

    def _take(self, call: weakref.ref[CheckedCall], label: str, gradient: Any) -> None:
        if self._passes:
            self._passes[-1].gradients[call(), label] = own_copy(gradient)

    def _take_of_leaf(self, seen: Pass, key: int, gradient: Any) -> None:
        # The copy would be as large as the model. But DataParallel averages a gradient during the pass.
        seen.gradients[key] = gradient if current_rank() is None else own_copy(gradient)

    def _run_backward(self, is_partial: bool, original: Any, *args: Any) -> Any:
        if self._recorder.is_apart:
            return original(*args)
        seen = Pass(args[0], args[1], args[3], args[4]) if is_partial else Pass(args[0], None, args[2], False)
        if self._passes:
            self._passes[-1].has_inner_pass = True
        inputs = (given for call in self._waiting for given in call.sandbox.inputs.values() if given.is_leaf)
        leaves = {id(given.tensor): given.tensor for given in inputs if not given.tensor.stop_gradient}
        hooks = [
            (t, observe(t, functools.partial(self._take_of_leaf, seen, key))) for key, t in leaves.items()
        ]
        self._passes.append(seen)
        try:
            with self._leaving_to_the_compilers_watch(lambda: [call.name for call in seen.calls]):
                result = original(*args)
        except Exception as error:
            for call in seen.calls:
                self._uncover(call, f"raised in its backward pass: {_text_of(error)}")
            raise
        finally:
            self._passes.pop()
            for tensor, hook in hooks:
                tensor._remove_grad_hook(hook)
        # No hook fires on a leaf that `paddle.grad` was asked for.
        seen.gradients |= dict(zip(map(id, seen.targets or ()), result or ()))
        with self._recorder.status.own_work(), self._lock:
            self._judge_backward(seen)
        return result

    def _judge_backward(self, seen: Pass) -> None:
        calls = [call for call in reversed(seen.calls) if call.sandbox.talks or call.name not in self._wrong]
        if not calls:
            return
        # A step of the optimizer in between has changed what the backward pass reads.
        stepped = self._recorder.has_optimizer and calls[0].step != self._recorder.step
        with self._apart(*calls):
            judge = BackwardJudge(seen, calls, self._tolerance)
            if wrong := self._settled(judge.wrong, comparable=not (self._script_has_hooks or stepped)):
                self._report(judge.at_fault, "backward", wrong)
        for call in calls:
            if not seen.retains_graph and call in self._waiting:
                self._finished.append(call)
                self._waiting.remove(call)
            if seen.creates_graph and call.ran_programs:
                self._uncover(call, "is differentiated twice, and second derivatives are not compared")

    def _register_hook(self, original: Any, *args: Any) -> Any:
        self._script_has_hooks = True
        return original(*args)

    def _new_program(self, original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        if self._running is not None and not self._running.sandbox.with_gradients:
            layer.cinnbisect_built_at = self._running.site

    def _run_program(self, original: Any, layer: Any, inputs: Any) -> Any:
        if self._running is not None and not self._recorder.is_apart:
            self._note_program(self._running, layer)
        elif self._recorder.is_apart and layer.training and paddle.is_grad_enabled():
            # Paddle's backward pass fails on a stand-in that has not been told the type of its gradient.
            layer._set_grad_type(layer._params, layer.program)
        return original(layer, inputs)

    def _note_program(self, call: CheckedCall, layer: Any) -> None:
        call.ran_programs = True
        if not hasattr(layer, "cinnbisect_half"):
            values = (value for op in layer._origin_main_program.global_block().ops for value in op.results())
            dtypes = (ir.type_of(value)[0] for value in values if ir.exists(value))
            layer.cinnbisect_half = any(dtype in ("float16", "bfloat16") for dtype in dtypes)
        call.half |= layer.cinnbisect_half
        if site := getattr(layer, "cinnbisect_built_at", None):
            place = f"{path_in_package(site['file'])}:{site['line']}"
            call.no_gradient = f"it reuses the program that the call at {place} built under no_grad", site
        elif not layer.training:
            call.no_gradient = "to_static builds no backward program in evaluation mode", call.site

    @contextlib.contextmanager
    def _apart(self, *calls: CheckedCall) -> Iterator[None]:
        try:
            with self._recorder.apart(f"checking {calls[0].name} against eager mode"):
                yield
        except NotTwice as refusal:
            for call in calls:
                self._uncover(call, str(refusal))

    def _uncover(self, call: CheckedCall, why: str) -> None:
        if call.is_covered:
            call.is_covered = False
            self._ledger.watched -= 1
            self._ledger.skip(f"{call.name} {why}")

    def _compiler_is_wrong(self) -> bool:
        return any(watcher.has_symptom for watcher in self._recorder.watchers if watcher is not self)

    @contextlib.contextmanager
    def _leaving_to_the_compilers_watch(self, names: Callable[[], list[str]]) -> Iterator[None]:
        """A wrong kernel differs from eager mode too. Showing that again would only cost experiments."""
        was_wrong = self._compiler_is_wrong()
        yield
        if self._compiler_is_wrong() and not was_wrong:
            self._wrong.update(names())

    def _report(self, call: CheckedCall, phase: Any, wrong: Wrong, error: Exception | None = None) -> None:
        if call.name in self._wrong:
            return
        # A loss says more to the user than a gradient does, so outputs come first, and the smallest of them.
        label = min(
            wrong, key=lambda name: (not name.startswith(OUTPUT), bool(wrong[name].shape)), default=""
        )
        symptom = Symptom(
            call.step, call.turn, phase, call.name, FUNCTION_KEY + call.name, label, wrong.get(label)
        )
        symptom.wrong, symptom.others, site = list(wrong), max(len(wrong) - 1, 0), call.site
        if error is not None:
            symptom.error, site = _text_of(error), source_of_error(error) or site
        if phase == "backward" and call.lost_gradients:
            why, site = call.no_gradient or ("", site)
            symptom.cause = f"the call gives no gradient{': ' * bool(why)}{why}"
        symptom.sources = [site] if site else []
        if symptom.cause and site is not None and site is not call.site:
            symptom.sources[:0] = blocks_around(site, "no_grad")
        self._ledger.symptoms.append(symptom)
        self._wrong.add(call.name)
        self.save()

    @property
    def has_symptom(self) -> bool:
        return bool(self._ledger.symptoms)

    def save(self) -> None:
        if self._ledger.calls:
            write_sealed(self._recorder.writer.directory / EAGER_WATCH_FILE, self._ledger)

    close = save


def _text_of(error: Exception) -> str:
    return error_line(f"{type(error).__name__}: {error}")


def _with_tensors(args: Any) -> Any:
    """With ``full_graph=True``, Paddle makes a tensor of each NumPy array among the arguments."""
    return tuple(paddle.to_tensor(given) if type(given) is np.ndarray else given for given in args)


def _is_computed(thing: Any) -> bool:
    return is_tensor(thing) and not thing.stop_gradient and not thing.is_leaf


def _let_gradients_come(output: Any) -> None:
    """Make an output differentiable, as it is in eager mode. Its gradient goes no further than a hook.

    That the output has no gradient is a fault only if the script wants one. Evaluation without ``no_grad``
    is common and harmless, and nothing but a backward pass that arrives here tells the two apart.
    """
    end = output.detach()
    end.stop_gradient = False
    output.reconstruct_from_(passed_on(end))
