"""Run two models side by side in this process, and compare them step by step."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cinnbisect.analysis.verdict import Assessment, conclude
from cinnbisect.layers import layouts
from cinnbisect.layers.capture import nests
from cinnbisect.layers.capture.copy_weights import SPECIAL_INITS, copy_weights, share_gradients, write_paired
from cinnbisect.layers.capture.follow_base import BaseFollower
from cinnbisect.layers.capture.frameworks import is_differentiable
from cinnbisect.layers.capture.hooks import LayerRecorder
from cinnbisect.layers.compare import explain
from cinnbisect.layers.compare.judge_step import is_match, judge_step, merge_steps, unpairable
from cinnbisect.layers.dumps.locate import read_trace, require_dumps
from cinnbisect.layers.dumps.padiff import drop_unpaired_statistics
from cinnbisect.layers.match_layers import LayerPairing, pair_layers
from cinnbisect.layers.older_calls import apply_layer_map, current_options
from cinnbisect.layers.options import (
    BACKWARD,
    FORWARD,
    GRADS,
    PHASES,
    WEIGHTS,
    LayerRules,
    choice,
    count,
    rules_of,
)
from cinnbisect.layers.proxy import ProxyModel, create_model
from cinnbisect.layers.trace import STATISTICS, ModelTrace, plain_kind
from cinnbisect.model.errors import InputError
from cinnbisect.model.tensor import ArrayTensor
from cinnbisect.pipeline.out_dir import claim
from cinnbisect.pipeline.publish import publish
from cinnbisect.report.terminal import Screen, print_result

_OPTIONS = ("auto_init", "diff_phase", "single_step", "steps", "api", "out", "layer_map")


class ModelRunner:
    """One of the two models, with what it takes to run a step of it."""

    def __init__(self, model: Any, inputs: Any = (), loss_fn: Any = None, optimizer: Any = None) -> None:
        self.proxy: ProxyModel = create_model(model)
        self.framework, self.inventory = self.proxy._framework, self.proxy._inventory()
        self._inputs, self._loss_fn, self.optimizer = inputs, loss_fn, optimizer
        # Whether the latest run may have hidden a fault: by making inputs need a gradient, or by following.
        self.tracking_mattered = self.removed_an_error = False

    def empty_trace(self, step: int = 0) -> ModelTrace:
        return replace(self.proxy._empty_trace(self.inventory), step=step)

    def run(self, trace: ModelTrace, follower: BaseFollower | None, plan: StepPlan) -> None:
        """Run one step into ``trace``. If the model raises, the trace holds the calls up to that point."""
        recorder = LayerRecorder(self.inventory, follower, plan.api or self.proxy._api)
        trace.calls, trace.followed, trace.live = recorder.calls, follower is not None, plan.backward
        trace.before = self.inventory.weights(copy=self.optimizer is not None)
        output = recorder.run(self.proxy.model, *self._arguments(plan))
        self.removed_an_error = follower is not None and follower.removed_an_error
        if not plan.backward:
            return
        opaque = recorder.ran_opaque_code or self.inventory.asks_about_gradients()
        self.tracking_mattered = opaque and bool(self.inventory.all_weights())
        self.clear_gradients()
        loss = self._loss(output, plan) if self._loss_fn is None else self._loss_fn(output)
        if self._loss_fn is not None:
            if not self.framework.is_tensor(loss):
                raise InputError(f"the loss function of {trace.name} returned {loss!r:.60}, not a tensor.")
            trace.loss = ArrayTensor(self.framework.host(loss).reshape(-1).copy())
        if loss is not None and self.framework.tracked(loss):
            (loss.sum() if loss.ndim else loss).backward()
        trace.grads = self.inventory.gradients(copy=plan.keep_gradients)

    def _arguments(self, plan: StepPlan) -> tuple[Sequence[Any], dict[str, Any]]:
        """Copy the inputs, since a model may write to them, and have their gradients computed too."""
        framework, copies = self.framework, {}
        for _, tensor in nests.leaves(self._inputs, framework.is_tensor):
            leaf = tensor.detach()
            if plan.backward and (framework.tracked(tensor) if plan.as_given else is_differentiable(leaf)):
                framework.track(leaf)
            copies[id(tensor)] = leaf.clone()
        inputs = nests.substitute(self._inputs, copies)
        if isinstance(inputs, Mapping):
            return (), dict(inputs)
        return (inputs if isinstance(inputs, (list, tuple)) else (inputs,)), {}

    def _loss(self, output: Any, plan: StepPlan) -> Any:
        """Return the default loss: a mean of the outputs, with fixed random weights from 0.5 to 1.5.

        The plain mean of a softmax's or a norm's output is a constant. Every gradient would then be
        zero, and a wrong backward pass would go unnoticed.
        """
        framework, means = self.framework, []
        found = [tensor for _, tensor in nests.leaves(output, framework.is_tensor)]
        attention = plain_kind(self.inventory.layers[""].family) == layouts.ATTENTION
        for tensor in filter(framework.tracked, found[:1] if attention else found):
            if plan.uneven_loss:
                spread = np.random.default_rng(0).random(tuple(tensor.shape), np.float32) + 0.5
                tensor = tensor * framework.like(tensor, np.asarray(spread))
            if 0 not in tensor.shape:
                means.append(framework.widened(tensor.abs() if tensor.is_complex() else tensor).mean())
        return sum(means[1:], means[0]) / len(means) if means else None

    def clear_gradients(self) -> None:
        for weight in self.inventory.all_weights():
            self.framework.clear_gradient(weight)

    def finish(self, trace: ModelTrace, optimize: bool) -> None:
        """Step the optimizer and record the new weights. Without one, only running statistics can change."""
        if optimize := optimize and self.optimizer is not None:
            getattr(self.optimizer, "step", self.optimizer)()
        trace.after = {
            path: {name: weight for name, weight in own.items() if optimize or name in STATISTICS}
            for path, own in self.inventory.weights(copy=False).items()
        }
        if self.optimizer is not None:
            self.clear_gradients()


@dataclass
class StepPlan:
    rules: LayerRules
    api: bool
    keep_gradients: bool  # copy them, since an optimizer or the other model will overwrite them
    uneven_loss: bool  # the default loss may give each element a weight of its own
    pairing: LayerPairing
    optimize: bool = True
    follow: bool = True  # each layer of the other model gets the base's tensors
    as_given: bool = False  # only those inputs get a gradient that need one already

    @property
    def backward(self) -> bool:
        return BACKWARD in self.rules.parts


def _map_special_layers(base: ProxyModel, other: ProxyModel) -> None:
    """Unless the user gave a layer map, map the classes for which ``add_special_init`` was called."""
    keys = [key for key in SPECIAL_INITS if (key[0], key[2]) == (base.framework, other.framework)]
    kinds = [{layer.kind for layer in proxy._inventory().layers.values()} for proxy in (base, other)]
    keys = [key for key in keys if key[1] in kinds[0] and key[3] in kinds[1]]
    if not (base._selection.mapped or other._selection.mapped):
        base._map_classes({key[1] for key in keys})
        other._map_classes({key[3] for key in keys})


def _copy(base: ModelRunner, other: ModelRunner) -> str:
    source = replace(base.empty_trace(), before=base.inventory.weights(copy=False))
    return copy_weights(source, base.inventory.objects, other.empty_trace(), other.inventory)


def assign_weight(base_model: Any, raw_model: Any, layer_map: Any = None) -> bool:
    """Copy the base's weights into the other model. The base may be a dump, which gives its first step's.

    If the two cannot be paired, this says why, copies nothing and returns False.
    """
    raw = create_model(raw_model)
    if isinstance(base_model, (str, os.PathLike)):
        places = require_dumps(Path(base_model))
        apply_layer_map(layer_map, [raw])
        mine = [place for place in places if place[1] in (-1, raw._framework.rank())]
        trace, other = read_trace(places[min(mine or places)]), ModelRunner(raw)
        trace.before, trace.calls, target = trace.before or trace.after, [], other.empty_trace()
        drop_unpaired_statistics(trace, target)
        if trace.before is None:
            raise InputError(f"{base_model} holds no weights. Write it with try_dump or dump_weights.")
        problem = copy_weights(trace, {}, target, other.inventory)
    else:
        base = create_model(base_model)
        apply_layer_map(layer_map, [base, raw])
        _map_special_layers(base, raw)
        problem = _copy(ModelRunner(base), ModelRunner(raw))
    if problem:
        Screen().labelled("No weight was copied: ", problem, "red")
    return not problem


def _two(name: str, given: Any) -> Sequence[Any]:
    if not isinstance(given, (list, tuple)) or len(given) != 2:
        raise InputError(f"{name} must be a pair: the base model's, then the other's.")
    return given


def auto_diff(
    base_model: Any, raw_model: Any, inputs: Any, loss_fns: Any = None, optimizers: Any = None, **options: Any
) -> bool:
    """Say whether two models agree, and print the first layer that makes an error if they do not.

    ``inputs`` is a pair of keyword dictionaries. ``docs/layers.md`` lists the options.
    """
    options = current_options(loss_fns, optimizers, options)
    loss_fns, optimizers = options.pop("loss_fns", None), options.pop("optimizers", None)
    rules_of(options, _OPTIONS)
    out = options.pop("out", None)
    with contextlib.nullcontext() if out is None else claim(Path(out), force=True) as directory:
        outcome = compare_models(base_model, raw_model, inputs, loss_fns, optimizers, **options)
        result = conclude(outcome)
        if directory is not None:
            publish(result, directory, outcome.runs)
    print_result(result)
    return result.verdict == "match"


def compare_models(
    base_model: Any, raw_model: Any, inputs: Any, loss_fns: Any = None, optimizers: Any = None, **options: Any
) -> Assessment:
    phase = choice("diff_phase", options.get("diff_phase", "both"), PHASES)
    parts = (*PHASES[phase], *([] if phase == FORWARD else [GRADS]), WEIGHTS)
    rules = replace(rules_of(options, _OPTIONS), parts=parts, single_step=bool(options.get("single_step")))
    total, copying = count("steps", options.get("steps", 1)), bool(options.get("auto_init", True))
    losses = (None, None) if loss_fns is None else _two("loss_fns", loss_fns)
    steppers = (None, None) if optimizers is None else _two("optimizers", optimizers)
    if not all(x is None or callable(getattr(x, "step", x)) for x in (*losses, *steppers)):
        raise InputError("each loss function must be callable, and each optimizer callable or an optimizer.")
    proxies = create_model(base_model), create_model(raw_model)
    apply_layer_map(options.get("layer_map"), proxies)
    _map_special_layers(*proxies)
    steppers = steppers if BACKWARD in parts else (None, None)
    base, other = map(ModelRunner, proxies, _two("inputs", inputs), losses, steppers)
    plan = _plan(base, other, rules, bool(options.get("api")))
    if copying and (problem := _copy(base, other)):
        return unpairable(base.empty_trace(), other.empty_trace(), problem)
    steps: list[Assessment] = []
    while len(steps) < total and all(map(is_match, steps[-1:])):
        outcome = _step(base, other, len(steps), plan, copying and not steps)
        steps.append(_look_again(outcome, base, other, plan))
    return merge_steps(steps)


def _plan(base: ModelRunner, other: ModelRunner, rules: LayerRules, api: bool) -> StepPlan:
    sides, stepping = (base, other), base.optimizer is not None or other.optimizer is not None
    shared = set(map(id, base.inventory.all_weights())) & set(map(id, other.inventory.all_weights()))
    if base.proxy.model is other.proxy.model or (shared and stepping):
        raise InputError("the models are one, or share weights that both would train. Pass a deep copy.")
    # If one model's output is [time, batch] and the other's [batch, time], the weights would not line up.
    time_major = {side.inventory.layers[""].time_major for side in sides}
    uneven = rules.mode == "strict" and len(time_major) == 1
    pairing = pair_layers(base.empty_trace(), other.empty_trace())
    return StepPlan(rules, api, stepping or bool(shared), uneven, pairing)


def _step(base: ModelRunner, other: ModelRunner, step: int, plan: StepPlan, copied: bool) -> Assessment:
    left, right = base.empty_trace(step), other.empty_trace(step)
    random_state = base.framework.lib.get_rng_state()
    base.run(left, None, plan)

    def attempt(trace: ModelTrace) -> Exception | None:
        """Run the other model, and return its exception if it raises one.

        A layer whose output has the wrong shape makes a later layer raise. The calls up to there are
        still compared, so that the report names the first of the two.
        """
        base.framework.lib.set_rng_state(random_state)  # within one framework, both draw the same masks
        follower = BaseFollower(left, trace.layers, plan.pairing, plan.rules) if plan.follow else None
        try:
            other.run(trace, follower, plan)
        except InputError:
            raise
        except Exception as error:
            return error
        return None

    error = attempt(right)
    if (as_run := pair_layers(left, right)).weighted != plan.pairing.weighted:
        # Before the run, layers with different names could only be paired in order of definition. They
        # ran in another order, so the first attempt used the wrong weights: set them anew, and rerun.
        if copied:
            copy_weights(left, base.inventory.objects, right, other.inventory)
        else:
            write_paired(right, right.before or {}, other.inventory, pair_layers(right, right))
        right, plan.pairing = other.empty_trace(step), as_run
        error = attempt(right)
    if error is not None:
        outcome = judge_step([(left, right)], replace(plan.rules, parts=(FORWARD, WEIGHTS)))
        if not outcome.findings:
            raise error
        cause = str(error).strip().partition("\n")[0]
        outcome.notices.append(f"{right.name} then raised {type(error).__name__}: {cause}")
        return outcome
    if other.optimizer is not None and plan.optimize:
        share_gradients(left, right, other.inventory, plan.pairing)
    base.finish(left, plan.optimize)
    other.finish(right, plan.optimize)
    return judge_step([(left, right)], plan.rules)


def _look_again(outcome: Assessment, base: ModelRunner, other: ModelRunner, plan: StepPlan) -> Assessment:
    """Repeat a step in another way, to narrow a finding down or to be sure that we have hidden no fault."""

    def again(**changes: Any) -> Assessment:
        with base.inventory.keeping_statistics(), other.inventory.keeping_statistics():
            return _step(base, other, outcome.steps[0], replace(plan, optimize=False, **changes), False)

    if outcome.findings and not (plan.api or other.proxy._api) and explain.is_in_own_code(outcome):
        with contextlib.suppress(Exception):  # the findings stand, even if a model cannot run twice
            explain.add_api_calls(outcome, again(api=True))
    if not is_match(outcome):
        return outcome
    removed_an_error = other.removed_an_error and FORWARD in plan.rules.parts and not plan.rules.single_step
    # We make the inputs need a gradient, so as to compare it. That changes what some code does: Paddle's
    # `recompute` gives its weights no gradient unless an input needs one, and data never does.
    as_given = again(as_given=True) if base.tracking_mattered or other.tracking_mattered else outcome
    if as_given.findings:
        as_given.notices.append("the models agree if their inputs need a gradient, but these need none")
        return as_given
    if removed_an_error:
        alone = again(follow=False, rules=replace(plan.rules, parts=(FORWARD,)))
        if off := [group for group in alone.groups if group.status != "agrees"]:
            outcome.rule_out_match(
                "each layer agrees on the base's inputs, but small differences add up: when the models run "
                f"apart, they differ from {off[0].layer or other.proxy.name} on. Lower rtol to find the cause"
            )
    return outcome
