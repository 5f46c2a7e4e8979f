"""A model that records itself, within the user's own training loop."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from cinnbisect.layers.capture import api_hooks
from cinnbisect.layers.capture.copy_weights import SPECIAL_INITS, share_gradients
from cinnbisect.layers.capture.follow_base import BaseFollower
from cinnbisect.layers.capture.frameworks import framework_of
from cinnbisect.layers.capture.hooks import LayerRecorder
from cinnbisect.layers.capture.inventory import (
    MODES,
    Inventory,
    LayerList,
    Selection,
    sublayers,
    tracking_variances,
)
from cinnbisect.layers.dumps import native
from cinnbisect.layers.dumps.locate import read_trace, require_dumps
from cinnbisect.layers.match_layers import pair_layers
from cinnbisect.layers.options import LayerRules, choice, count
from cinnbisect.layers.trace import ModelTrace
from cinnbisect.model.errors import InputError
from cinnbisect.model.tensor import ArrayTensor
from cinnbisect.report.terminal import Screen

PathLike = str | os.PathLike[str]

_dump_root = "padiff_dump"  # PaDiff's name, which its users' scripts spell out


def set_dump_root_path(path: PathLike) -> None:
    """Set the directory under which models that are created from now on are dumped."""
    global _dump_root
    _dump_root = os.fspath(path)


def get_dump_root_path() -> str:
    return _dump_root


def create_model(
    model: Any,
    name: str | None = None,
    dump_freq: int = 1,
    *,
    follow: PathLike | None = None,
    api: bool | None = None,
) -> ProxyModel:
    """Wrap a Paddle or torch model, so that every ``dump_freq``-th step is recorded.

    ``follow`` is the base's dump: each layer then runs on the base's tensors, as in ``auto_diff``.
    ``api`` also records the calls between layers.
    """
    return model if isinstance(model, ProxyModel) else ProxyModel(model, name, dump_freq, follow, api)


class ProxyModel:
    """Called like the model. Attributes that it lacks, such as ``parameters``, come from the model."""

    def __init__(
        self, model: Any, name: str | None, dump_freq: int, follow: PathLike | None, api: bool | None
    ) -> None:
        self._framework = framework_of(model)
        self.model, self.framework, self.name = model, self._framework.name, name or type(model).__name__
        self.step, self.dump_freq = 0, count("dump_freq", dump_freq)
        self.dump_path = os.path.join(_dump_root, self.name)
        self._selection = Selection()
        self._api = api_hooks.enabled_by_environment() if api is None else api
        self._followed = None if follow is None else (Path(follow), require_dumps(Path(follow)))
        self._recording: tuple[LayerRecorder, ModelTrace] | None = None

    def __getattr__(self, name: str) -> Any:
        if name == "model":  # not set yet, as while being copied
            raise AttributeError(name)
        return getattr(self.model, name)

    def __repr__(self) -> str:
        return f"Model({self.framework}::{type(self.model).__name__})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.step % self.dump_freq:
            with tracking_variances(self._inventory()):
                return self.model(*args, **kwargs)
        if self._recording is None:
            inventory = self._inventory()
            trace = self._empty_trace(inventory)
            recorder = LayerRecorder(inventory, self._follower(trace), self._api)
            trace.before, trace.calls = inventory.weights(copy=True), recorder.calls
            trace.followed, self._recording = recorder.follower is not None, (recorder, trace)
        return self._recording[0].run(self.model, args, kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)

    def backward(self, loss: Any) -> None:
        """Run the backward pass, and keep the gradients before an optimizer can clear them."""
        loss.backward()
        if self._recording is None:
            return
        recorder, trace = self._recording
        trace.loss = ArrayTensor(self._framework.host(loss).reshape(-1).copy())
        trace.grads = recorder.inventory.gradients(copy=True)
        follower = recorder.follower
        if follower and len(trace.calls) == len(follower.base.calls):
            share_gradients(follower.base, trace, recorder.inventory, follower.matcher.pairing)

    def toggle_dropout(self, enable: bool = False) -> None:
        """Switch dropout on or off, and leave the mode of every other layer alone."""
        inventory = self._inventory()
        for path, live in inventory.objects.items():
            has_a_rate = isinstance(getattr(live, "dropout", None), float)
            if has_a_rate or "Dropout" in inventory.layers[path].family:
                live.training = enable

    def update_black_list(self, layers: Any, mode: str = "all") -> None:
        """Leave layers out of the comparison. ``mode`` is ``self``, ``sublayers`` or ``all``."""
        self._mark(self._selection.black, layers, mode)

    def update_white_list(self, layers: Any, mode: str = "self") -> None:
        """Compare only these layers and the model's outputs. A white list overrides the black list."""
        marks = self._selection.white or LayerList()
        self._mark(marks, layers, mode)
        self._selection.white = marks

    def update_black_list_with_class(self, layer_class: Any, mode: str = "self") -> None:
        self.update_black_list([x for x in sublayers(self.model) if isinstance(x, layer_class)], mode)

    def update_white_list_with_class(self, layer_class: Any, mode: str = "self") -> None:
        self.update_white_list([x for x in sublayers(self.model) if isinstance(x, layer_class)], mode)

    def update_unassigned_weights_list(self, layers: Any, mode: str = "self") -> None:
        """Keep ``assign_weight`` away from these layers."""
        self._mark(self._selection.unassigned, layers, mode)

    def set_layer_map(self, layers: Any) -> None:
        """Pair these layers, in order, with those given to the other model. Each is compared as a whole."""
        self._selection.mapped = self._own(layers)

    def auto_layer_map(self, place: str, show_log: bool = False) -> bool:
        """Map the layers for which ``add_special_init`` was called, as the ``base`` or the ``raw`` model."""
        side = slice(0, 2) if choice("place", place, ("base", "raw")) == "base" else slice(2, 4)
        self._map_classes({key[side][1] for key in SPECIAL_INITS if key[side][0] == self.framework})
        if show_log:
            mapped = ", ".join(type(layer).__name__ for layer in self._selection.mapped)
            Screen().labelled(f"Mapped layers of {self.name}: ", mapped or "none")
        return True

    def clear_report(self) -> None:
        self._recording = None

    def try_dump(self, *args: Any, dump_path: PathLike | None = None, per_step: int | None = None) -> None:
        """End a step, and write it if it was recorded: ``try_dump([per_step,] [dump_path])``."""
        given = list(args)
        if given and isinstance(given[0], int):
            per_step = given.pop(0)
        if len(given) > (dump_path is None):
            raise InputError("try_dump takes a number of steps and a path, as in try_dump(2, 'dumps').")
        path = given[0] if given else dump_path
        every = count("per_step", 1 if per_step is None else per_step)
        if self.step % self.dump_freq == 0 and self.step % every == 0:
            self._dump(path, native.FILES, f"step_{self.step}")
        self.clear_report()
        self.step += 1

    def dump_report(self, dump_path: PathLike | None = None) -> None:
        """Write the calls made since the last ``try_dump`` or ``clear_report``."""
        self._dump(dump_path, ["calls"])

    def dump_params(self, dump_path: PathLike | None = None) -> None:
        self._dump(dump_path, ["weights", "grads"])

    def dump_weights(self, dump_path: PathLike | None = None) -> None:
        self._dump(dump_path, ["weights"])

    def dump_grads(self, dump_path: PathLike | None = None) -> None:
        self._dump(dump_path, ["grads"])

    def _own(self, layers: Any) -> list[Any]:
        single = isinstance(layers, self._framework.layer_class) or not isinstance(layers, Iterable)
        given, ours = [layers] if single else list(layers), set(map(id, sublayers(self.model)))
        for layer in given:
            if id(layer) not in ours:
                raise InputError(f"the {type(layer).__name__} that was given is not a layer of {self.name}.")
        return given

    def _mark(self, marks: LayerList, layers: Any, mode: str) -> None:
        given = self._own(layers)
        marks.own += given if choice("mode", mode, MODES) != "sublayers" else []
        marks.below += given if mode != "self" else []

    def _map_classes(self, names: Collection[str]) -> None:
        mapped = self._selection.mapped
        for layer in sublayers(self.model):
            if type(layer).__name__ in names and not any(layer is x for m in mapped for x in sublayers(m)):
                mapped.append(layer)

    def _inventory(self) -> Inventory:
        return Inventory(self._framework, self.model, self._selection)

    def _empty_trace(self, inventory: Inventory) -> ModelTrace:
        inventory.find_identity_weights()
        facts = str(self._framework.lib.__version__), self.step, self._framework.rank()
        return ModelTrace(self.name, self.framework, inventory.layers, *facts)

    def _follower(self, trace: ModelTrace) -> BaseFollower | None:
        if self._followed is None:
            return None
        path, places = self._followed
        fitting = [at for (s, r), at in places.items() if s in (-1, trace.step) and r in (-1, trace.rank)]
        if not fitting:
            raise InputError(f"{path} has no step {trace.step} to follow. Record the base for more steps.")
        if (base := read_trace(fitting[-1])).from_padiff:
            raise InputError(f"{path} is PaDiff's, and has no inputs to follow. Record it with cinnbisect.")
        return BaseFollower(base, trace.layers, pair_layers(replace(base, calls=[]), trace), LayerRules())

    def _dump(self, path: PathLike | None, parts: Collection[str], step: str = "") -> None:
        inventory = self._inventory()
        trace = self._recording[1] if self._recording else self._empty_trace(inventory)
        trace.after = inventory.weights(copy=False)
        if trace.grads is None or "calls" not in parts:
            trace = replace(trace, grads=inventory.gradients(copy=False))
        directory = Path(self.dump_path, step, f"rank_{trace.rank}") if path is None else Path(path)
        native.write_dump(trace, directory, parts)
