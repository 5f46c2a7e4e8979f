"""Pair the layers of two models, and then their calls.

1. Layers with weights are paired first, by the weights' shapes, since weights must be copied before
   anything runs.
2. Those layers, the containers that hold the same ones, and the entries of the user's layer map are
   the *landmarks*: pairs that are known before the run.
3. Any other call is paired while the model runs, with the most similar call of the base that lies
   between the last landmark and the next.

A call with no counterpart, such as a ReLU layer against a ReLU function, is compared as part of the
code of the layer around it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from cinnbisect.layers import layouts
from cinnbisect.layers.trace import Layer, LayerCall, ModelTrace, ancestors, descend, plain_kind
from cinnbisect.report import wording

# The values of `likeness`, from the weakest evidence to the strongest.
UNLIKE, SAME_PLACE, SAME_NAME, SAME_CLASS, SAME_CLASS_AND_NAME = range(5)


@dataclass
class LayerPairing:
    """Which layers belong together. Each dictionary maps a path in the other model to one in the base."""

    weighted: dict[str, str] = field(default_factory=dict)  # the layers with weights
    landmarks: dict[str, str] = field(default_factory=dict)  # those, their containers, and mapped layers
    unpaired_base: list[Layer] = field(default_factory=list)  # layers with weights and no counterpart
    unpaired_other: list[Layer] = field(default_factory=list)
    map_problem: str = ""
    # The ones and zeros of norms that only the base has, and those that only the other model has.
    set_aside: tuple[layouts.SetAside, layouts.SetAside] = ({}, {})


def pair_layers(base: ModelTrace, other: ModelTrace) -> LayerPairing:
    pairing = LayerPairing()
    entries = [map_entries(trace) for trace in (base, other)]
    if entries[0].keys() != entries[1].keys():
        pairing.map_problem = f"the layer maps have {len(entries[0])} and {len(entries[1])} entries"
    buckets: dict[object, tuple[list[Layer], list[Layer]]] = defaultdict(lambda: ([], []))
    ordered = _in_running_order(base), _in_running_order(other)
    pairing.set_aside = layouts.one_sided(*ordered)
    for side, (layers, set_aside) in enumerate(zip(ordered, pairing.set_aside)):
        for layer in layers:
            shapes = {n: shape for n, shape in layer.shapes.items() if n not in set_aside.get(layer.path, ())}
            if shapes:
                bucket = buckets[layer.mapped, tuple(sorted(shapes.values()))]
                bucket[side].append(msgspec.structs.replace(layer, shapes=shapes))
    for left, right in buckets.values():
        pairs = _pair_same_shapes(left, right)
        pairing.weighted.update(pairs)
        pairing.unpaired_base += [layer for layer in left if layer.path not in pairs.values()]
        pairing.unpaired_other += [layer for layer in right if layer.path not in pairs]
    pairing.landmarks = _containers(base, other, pairing.weighted) | pairing.weighted
    pairing.landmarks |= {path: entries[0][n] for n, path in entries[1].items() if n in entries[0]}
    return pairing


def map_entries(trace: ModelTrace) -> dict[int, str]:
    """Return the path of each entry of the layer map."""
    inward = reversed(trace.layers.values())
    return {layer.mapped: layer.path for layer in inward if layer.mapped is not None}


def _in_running_order(trace: ModelTrace) -> list[Layer]:
    """Return the norms and the layers with weights. Those that did not run stay where they were defined."""
    wanted = {path: x for path, x in trace.layers.items() if x.shapes or layouts.norm_kind(x)}
    ran = dict.fromkeys(call.path for call in descend(trace.calls) if call.path in wanted)
    queue = iter(ran)
    return [wanted[next(queue)] if path in ran else layer for path, layer in wanted.items()]


def _pair_same_shapes(base: list[Layer], other: list[Layer]) -> dict[str, str]:
    """Pair layers whose weights have the same shapes: by name, or else by class and order.

    Names decide only if one side has all the names of the other. With fc0, fc1 against fc1, fc2, the
    two called fc1 do not belong together.
    """
    if len(base) != len(other):
        wanted = [[layer for layer in side if layer.assigned and not layer.hidden] for side in (base, other)]
        base, other = wanted if len(wanted[0]) == len(wanted[1]) else (base, other)
    paths = [{layer.path for layer in side} for side in (base, other)]
    if paths[0] <= paths[1] or paths[1] <= paths[0]:
        return {layer.path: layer.path for layer in other if layer.path in paths[0]}
    if sorted(map(_kind, base)) == sorted(map(_kind, other)):
        base, other = sorted(base, key=_kind), sorted(other, key=_kind)
    return {right.path: left.path for left, right in zip(base, other)}


def _kind(layer: Layer) -> str:
    return plain_kind(layer.kind)


def _containers(base: ModelTrace, other: ModelTrace, weighted: dict[str, str]) -> dict[str, str]:
    """Pair containers that hold the same paired layers, and also share a name, a class or a position."""

    def holders(pairs: Iterable[tuple[str, str]]) -> dict[frozenset[str], list[str]]:
        held, found = defaultdict(set), defaultdict(list)
        for path, key in pairs:
            for holder in list(ancestors(path))[1:-1]:
                held[holder].add(key)
        for holder, keys in held.items():
            found[frozenset(keys)].append(holder)
        return found

    candidates, taken, pairs = holders((path, path) for path in weighted.values()), set(weighted.values()), {}
    for keys, paths in holders(weighted.items()).items():
        left = [base.layers[path] for path in candidates[keys] if path in base.layers and path not in taken]
        right = [other.layers[path] for path in paths if path in other.layers and path not in weighted]
        for layer in right:
            counterpart = max(left, key=lambda found: likeness(found, layer), default=None)
            alone = len(left) == 1 == len(right)
            if counterpart is not None and (
                counterpart.path == layer.path or (alone and likeness(counterpart, layer))
            ):
                pairs[layer.path] = counterpart.path
                left.remove(counterpart)
    return pairs


def likeness(base: Layer, other: Layer) -> int:
    """Return the evidence that two layers without weights do the same job."""
    same_place = base.place == other.place
    same_name = base.name == other.name and (same_place or not base.name.isdigit())
    if _kind(base) == _kind(other) and (base.family != "Sequential" or same_name):
        return SAME_CLASS_AND_NAME if same_name else SAME_CLASS
    if same_name:
        return SAME_NAME
    return SAME_PLACE if same_place and not base.family and not other.family else UNLIKE


def pair_weights(base: Layer, other: Layer) -> dict[str, str]:
    """Map the names of the other layer's weights to the base's, for two layers that have been paired."""
    pairs = {name: name for name, shape in other.shapes.items() if base.shapes.get(name) == shape}
    if len(base.shapes) != len(other.shapes):  # the rest are a norm's ones and zeros, which were set aside
        return pairs
    for name, shape in other.shapes.items():
        if name not in pairs:
            pairs[name] = next(n for n, s in base.shapes.items() if s == shape and n not in pairs.values())
    return pairs


def unpaired_weights(base: Sequence[Layer], other: Sequence[Layer]) -> str:
    """Explain the layers that are left over, if any are."""

    def described(layer: Layer) -> str:
        shapes = ", ".join(f"{name} {list(shape)}" for name, shape in layer.shapes.items())
        return f"{layer.title} with {shapes}"

    sides = [
        f"only {name} has {wording.listed([described(layer) for layer in layers], '; ')}"
        for name, layers in (("the base", base), ("the other", other))
        if layers
    ]
    advice = "Fix the model, or pair such layers with set_layer_map and add_special_init"
    return f"the weights cannot be paired: {', and '.join(sides)}. {advice}" if sides else ""


class CallScope:
    """Pairs the other model's calls, one at a time as it makes them, with those inside one of the base's."""

    def __init__(self, matcher: CallMatcher, call: LayerCall) -> None:
        self._matcher = matcher
        self._calls = list(descend(call.children))
        self._free: dict[str, list[int]] = defaultdict(list)  # each layer's calls that are still unpaired
        for index, inner in enumerate(self._calls):
            self._free[inner.path].append(index)
        self._taken: set[int] = set()
        self._cursor = 0  # the index in `_calls` that follows the last paired landmark

    def counterpart_of(self, path: str) -> LayerCall | None:
        landmark = self._matcher.pairing.landmarks.get(path)
        if landmark is None:
            index = self._best_before_next_landmark(self._matcher.other[path])
        else:
            index = self._free[landmark][0] if self._free[landmark] else None
        if index is None:
            return None
        end = index + sum(1 for _ in descend([self._calls[index]]))
        for inner in set(range(index, end)) - self._taken:
            self._taken.add(inner)
            self._free[self._calls[inner].path].remove(inner)
        if landmark is not None:
            self._cursor = end
        return self._calls[index]

    def _best_before_next_landmark(self, layer: Layer) -> int | None:
        matcher, best, found = self._matcher, UNLIKE, None
        if layer.path in matcher.other_holders:  # pairing it would hide the landmarks inside it
            return None
        while self._cursor in self._taken and self._calls[self._cursor].path not in matcher.base_landmarks:
            self._cursor += 1
        for index in range(self._cursor, len(self._calls)):
            path = self._calls[index].path
            if path in matcher.base_landmarks or best == SAME_CLASS_AND_NAME:
                break
            if index not in self._taken and path not in matcher.base_holders:
                score = likeness(matcher.base[path], layer)
                best, found = (score, index) if score > best else (best, found)
        return found


class CallMatcher:
    def __init__(self, base: dict[str, Layer], other: dict[str, Layer], pairing: LayerPairing) -> None:
        self.base, self.other, self.pairing = base, other, pairing
        self.base_landmarks = set(pairing.landmarks.values())
        self.base_holders = {holder for path in self.base_landmarks for holder in ancestors(path)}
        self.other_holders = {holder for path in pairing.landmarks for holder in ancestors(path)}

    def pair(self, base: LayerCall, other: LayerCall, parent: LayerCallPair | None = None) -> LayerCallPair:
        pair, scope = LayerCallPair(base, other, parent), CallScope(self, base)

        def visit(calls: list[LayerCall]) -> None:
            for call in calls:
                if (counterpart := scope.counterpart_of(call.path)) is not None:
                    pair.children.append(self.pair(counterpart, call, pair))
                else:
                    visit(call.children)

        visit(other.children)
        return pair


@dataclass(eq=False)
class LayerCallPair:
    base: LayerCall
    other: LayerCall
    parent: LayerCallPair | None = None
    children: list[LayerCallPair] = field(default_factory=list)

    @cached_property
    def draws(self) -> bool:
        """Say whether the call's own code draws random numbers, on either side."""
        return any(call.random for side in (0, 1) for call in self.own_calls(side))

    def own_calls(self, side: int) -> list[LayerCall]:
        """Return this call on one side, then the calls within it that have no counterpart."""
        paired = {(child.base, child.other)[side] for child in self.children}

        def own(call: LayerCall) -> list[LayerCall]:
            return [call, *(found for inner in call.children if inner not in paired for found in own(inner))]

        return own((self.base, self.other)[side])
