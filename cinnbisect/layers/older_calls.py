"""The arguments of PaDiff's earlier releases, which public scripts still use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from cinnbisect.layers.capture.inventory import sublayers
from cinnbisect.layers.proxy import ProxyModel
from cinnbisect.model.errors import InputError

_NEWER_NAMES = {
    "auto_weights": "auto_init",
    "loss_fn": "loss_fns",
    "optimizer": "optimizers",
    "layer_mapping": "layer_map",
}


def current_options(loss_fns: Any, optimizers: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the optional arguments of ``auto_diff`` as one flat dictionary, under today's names."""
    # Up to PaDiff 0.2, the fourth and fifth arguments were `auto_weights` and `options`.
    fourth, fifth = ("auto_weights", "options") if isinstance(loss_fns, bool) else ("loss_fns", "optimizers")
    given = [(fourth, loss_fns), (fifth, optimizers), *keywords.items()]
    for nested in [value for name, value in given if name == "options" and value is not None]:
        if not isinstance(nested, Mapping):
            raise InputError(f"options must be a dictionary, such as {{'atol': 1e-4}}, not {nested!r}.")
        given += nested.items()
    found: dict[str, Any] = {}
    for spelling, value in given:
        name = _NEWER_NAMES.get(spelling, spelling)
        if name == "options" or (value is None and name in ("loss_fns", "optimizers", "layer_map")):
            continue
        if found.setdefault(name, value) != value:
            raise InputError(f"{name} was given twice, once as {spelling}={value!r}. Remove one.")
    return found


class LayerMap:
    """Which layers of two models belong together, and which to leave out, as in PaDiff 0.2.

    Assign a dictionary of layers to ``map``. Either model's layer may be the key.
    """

    def __init__(self) -> None:
        self._pairs: dict[Any, Any] = {}
        self._ignored: list[tuple[Any, str]] = []  # each with its mode for the black list

    @property
    def map(self) -> dict[Any, Any]:
        return self._pairs

    @map.setter
    def map(self, pairs: Mapping[Any, Any]) -> None:
        self._pairs.update(pairs)

    def ignore(self, layers: Any) -> None:
        """Leave out these layers, but not their sublayers."""
        self._ignored += [(layer, "self") for layer in _as_list(layers)]

    def ignore_recursively(self, layers: Any) -> None:
        """Leave out these layers and their sublayers."""
        self._ignored += [(layer, "all") for layer in _as_list(layers)]

    def ignore_class(self, layer: Any, ign_cls: Any = ()) -> None:
        """Leave out the layers of a class, or of a tuple of classes, within ``layer``."""
        self.ignore([inner for inner in sublayers(layer) if isinstance(inner, ign_cls or ())])

    def auto(self, base_model: Any, raw_model: Any) -> bool:
        """There is nothing to search for: the layers that PaDiff finds here are paired without a map."""
        return True


def _as_list(layers: Any) -> list[Any]:
    return list(layers) if isinstance(layers, (list, tuple, set)) else [layers]


def apply_layer_map(layer_map: Any, proxies: Sequence[ProxyModel]) -> None:
    """Turn a ``LayerMap``, or a dictionary of layers, into each model's own map and black list."""
    if layer_map is None:
        return
    if not isinstance(layer_map, (LayerMap, Mapping)):
        raise InputError(f"layer_map must be a LayerMap or a dictionary of layers, not {layer_map!r}.")
    pairs = layer_map.map if isinstance(layer_map, LayerMap) else layer_map
    owners = {id(layer): proxy for proxy in proxies for layer in sublayers(proxy.model)}

    def owner(layer: Any) -> ProxyModel:
        if id(layer) not in owners:
            raise InputError(f"the {type(layer).__name__} in layer_map is a layer of neither model.")
        return owners[id(layer)]

    if any(owner(key) is owner(value) for key, value in pairs.items()):
        raise InputError("layer_map pairs two layers of the same model. Pair a layer of each.")
    for proxy in proxies if pairs else ():
        proxy.set_layer_map([key if owner(key) is proxy else value for key, value in pairs.items()])
    for layer, mode in layer_map._ignored if isinstance(layer_map, LayerMap) else ():
        owner(layer).update_black_list(layer, mode)
