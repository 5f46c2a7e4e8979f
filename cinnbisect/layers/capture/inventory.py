"""A live model's layers and weights, and which of them the user wants watched."""

from __future__ import annotations

import contextlib
import functools
import inspect
import linecache
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np

from cinnbisect.layers import layouts
from cinnbisect.layers.capture.frameworks import RUNNING, Framework, patched
from cinnbisect.layers.trace import STATISTICS, Layer, Weights, ancestors
from cinnbisect.model.graph import Source
from cinnbisect.model.tensor import Array, ArrayTensor, Tensor

MODES = ("self", "sublayers", "all")


@dataclass
class LayerList:
    """A black, white or unassigned list. It covers the layers in ``own``, and the sublayers of ``below``."""

    own: list[Any] = field(default_factory=list)
    below: list[Any] = field(default_factory=list)

    def covers(self, layer: Any, above: list[Any]) -> bool:
        return id(layer) in map(id, self.own) or not set(map(id, self.below)).isdisjoint(map(id, above))


@dataclass
class Selection:
    black: LayerList = field(default_factory=LayerList)
    white: LayerList | None = None
    unassigned: LayerList = field(default_factory=LayerList)
    mapped: list[Any] = field(default_factory=list)

    def hides(self, layer: Any, above: list[Any]) -> bool:
        if not above:
            return False
        return self.black.covers(layer, above) if self.white is None else not self.white.covers(layer, above)


def sublayers(layer: Any) -> Iterator[Any]:
    yield layer
    for _, child in layer.named_children():
        yield from sublayers(child)


def _is_internal(module: str) -> bool:
    return module.startswith(("torch.", "paddle.", "cinnbisect.")) and not module.startswith("paddle.vision.")


def _source(file: str, line: int) -> Source:
    return Source(file, line, linecache.getline(file, line).strip())


def caller() -> Source | None:
    """Return the innermost line of the user's that is running."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and _is_internal(str(frame.f_globals.get("__name__"))):
        frame = frame.f_back
    return _source(frame.f_code.co_filename, frame.f_lineno) if frame else None


def definition(function: Any) -> Source | None:
    function = inspect.unwrap(getattr(function, "dygraph_function", function))
    code = getattr(function, "__code__", None)
    if code is None or _is_internal(str(function.__module__)):
        return None
    return _source(code.co_filename, code.co_firstlineno)


@functools.cache
def _assignments(kind: Any) -> dict[str, Source]:
    """Return the line of a class's constructor that assigns each attribute, if the user wrote it."""
    with contextlib.suppress(OSError):
        if start := definition(kind.__init__):
            lines = enumerate(*inspect.getsourcelines(kind.__init__))
            found = ((re.match(r"\s*self\.(\w+) *=", line), number) for number, line in lines)
            return {name[1]: _source(start.file, number) for name, number in found if name}
    return {}


class Inventory:
    def __init__(self, framework: Framework, model: Any, selection: Selection) -> None:
        self.framework, self._selection = framework, selection
        self.layers: dict[str, Layer] = {}
        self.objects: dict[str, Any] = {}
        self.reachable: list[str] = []  # not inside a compiled layer
        self.watched: list[str] = []  # those of them whose calls are recorded
        self.tensors: dict[str, dict[str, Any]] = {}  # each layer's weights, under the framework's names
        self._seen: set[int] = set()
        self._visit("", model, (0, 1), [])

    def _visit(self, path: str, live: Any, place: tuple[int, int], above: list[Any]) -> None:
        outer = [self.layers[holder] for holder in list(ancestors(path))[1:] if holder in self.layers]
        self._seen.add(id(live))
        framework, selection = self.framework, self._selection
        family = self._family(live)
        whole = layouts.counts_as_one_layer(framework.name, family)
        entry = next((n for n, item in enumerate(selection.mapped) if item is live), None)
        layer = Layer(path, type(live).__name__, family, place=place, compiled=framework.is_compiled(live))
        layer.settings = layouts.settings_of(framework.name, family, live)
        layer.source = definition(getattr(type(live), "forward", None))
        layer.built = _assignments(above[-1].__class__).get(layer.name) if above else None
        layer.time_major = layouts.time_major(framework.name, family, live)
        layer.hidden = selection.hides(live, above)
        layer.assigned = not selection.unassigned.covers(live, above)
        mapped = outer[0].mapped if outer else None
        layer.mapped = entry if mapped is None else mapped
        self.layers[path], self.objects[path], self.tensors[path] = layer, live, self._weights(live, whole)
        blanks = {name: np.broadcast_to(False, list(t.shape)) for name, t in self.tensors[path].items()}
        layer.shapes = {name: view.shape for name, view in self.in_common_layout(path, blanks).items()}
        if not any(holder.compiled for holder in outer):
            self.reachable.append(path)
            self.watched += [path] if path and not layer.hidden and mapped is None else []
        children = [] if whole else list(live.named_children())
        for number, (name, child) in enumerate(children):
            if id(child) not in self._seen:
                self._visit(f"{path}.{name}".lstrip("."), child, (number, len(children)), [*above, live])

    def _family(self, live: Any) -> str:
        if original := getattr(live, "original_name", ""):  # what a TorchScript layer was
            return str(original)
        prefix, root = f"{self.framework.name}.nn.", self.framework.layer_class
        ours = (kind for kind in type(live).__mro__ if kind.__module__.startswith(prefix))
        return next((kind.__name__ for kind in ours if kind is not root and issubclass(kind, root)), "")

    def _weights(self, live: Any, whole: bool, prefix: str = "") -> dict[str, Any]:
        """A weight that layers share belongs to the first of them."""
        found = {}
        for name, tensor in self.framework.own_weights(live).items():
            if id(tensor) not in self._seen:
                self._seen.add(id(tensor))
                found[prefix + name] = tensor
        for name, child in live.named_children() if whole else ():
            found.update(self._weights(child, whole, f"{prefix}{name}."))
        return found

    def in_common_layout(self, path: str, arrays: dict[str, Array]) -> dict[str, Array]:
        return layouts.common_layout(self.framework.name, self.layers[path].family, arrays)

    def find_identity_weights(self) -> None:
        for path, layer in self.layers.items():
            if layer.shapes and layouts.norm_kind(layer):
                arrays = {name: self.framework.host(tensor) for name, tensor in self.tensors[path].items()}
                layer.identity = layouts.identity_names(self.in_common_layout(path, arrays))

    def asks_about_gradients(self) -> bool:
        """Say whether one of the user's ``forward`` methods looks at whether a tensor needs a gradient."""
        forwards = (inspect.unwrap(type(self.objects[p]).forward) for p, x in self.layers.items() if x.source)
        codes = (getattr(forward, "__code__", None) for forward in forwards)
        return any({"stop_gradient", "requires_grad"} & set(code.co_names) for code in codes if code)

    @contextlib.contextmanager
    def keeping_statistics(self) -> Iterator[None]:
        """Undo what a forward pass does to the running statistics."""
        running = [t for own in self.tensors.values() for name, t in own.items() if name in RUNNING]
        arrays, excess = [self.framework.host(tensor).copy() for tensor in running], dict(_EXCESS)
        try:
            yield
        finally:
            _EXCESS.update(excess)
            for tensor, array in zip(running, arrays):
                self.framework.overwrite(tensor, array)

    def all_weights(self) -> list[Any]:
        return [tensor for own in self.tensors.values() for tensor in own.values()]

    def weights(self, copy: bool) -> Weights:
        """Without ``copy``, the result shares the model's memory, and an optimizer's step changes it."""
        found = self._read(self.framework.host, copy)
        for path, own in found.items():
            if "_variance" in own and self.framework.name == "torch":
                variance = own["_variance"].array()
                own["_variance"] = ArrayTensor(variance - _excess(self.objects[path], variance))
        return found

    def gradients(self, copy: bool) -> Weights:
        return self._read(self.framework.gradient, copy)

    def _read(self, read: Callable[[Any], Array | None], copy: bool) -> Weights:
        found: Weights = {}
        for path, own in self.tensors.items():
            arrays = {name: array for name, tensor in own.items() if (array := read(tensor)) is not None}
            if arrays:
                found[path] = {
                    name: ArrayTensor(array.copy() if copy or name in STATISTICS else array)
                    for name, array in self.in_common_layout(path, arrays).items()
                }
        return found

    def write(self, path: str, values: dict[str, Tensor], gradients: bool = False) -> None:
        """Set some of a layer's weights, or their gradients, from tensors in the common layout."""
        framework = self.framework
        for name, weight in self.tensors[path].items():
            tensor = weight.grad if gradients else weight
            if not framework.is_tensor(tensor):
                continue
            array = framework.host(tensor)
            for part, view in self.in_common_layout(path, {name: array}).items():
                if part in values:
                    view[...] = values[part].array()
            if not (framework.on_cpu(tensor) and tensor.is_contiguous()):  # `array` is a copy
                framework.overwrite(tensor, array)
        if not gradients:
            _EXCESS.pop(self.objects[path], None)


# A batch norm updates its running variance from each batch of n samples. torch divides that batch's sum
# of squares by n - 1 and Paddle by n, so torch's running variance is larger. We call the difference the
# excess, and subtract it before comparing. For each torch layer, this holds the running variance that we
# last saw and its excess. If the variance has been set from outside since, the excess counts as zero.
_EXCESS: weakref.WeakKeyDictionary[Any, tuple[Array, Array]] = weakref.WeakKeyDictionary()


def _excess(layer: Any, variance: Array) -> Array:
    known = _EXCESS.get(layer)
    return known[1] if known and np.array_equal(known[0], variance) else np.zeros_like(variance)


def _tracking(framework: Framework, layer: Any) -> Callable[..., Any]:
    """Wrap a torch batch norm, so that its running variance can be stated in Paddle's terms."""
    forward = layer.forward

    @functools.wraps(forward)
    def tracked(*args: Any, **kwargs: Any) -> Any:
        if not layer.training or layer.running_var is None:
            return forward(*args, **kwargs)
        before = framework.host(layer.running_var).copy()
        output = forward(*args, **kwargs)
        after = framework.host(layer.running_var).copy()
        kept = 1 - (1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum)
        samples = max(output.numel() // after.size, 1)
        excess = kept * _excess(layer, before) + (after - kept * before) / samples
        _EXCESS[layer] = after, excess.astype(after.dtype)
        return output

    return tracked


@contextlib.contextmanager
def tracking_variances(inventory: Inventory) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for path in inventory.reachable if inventory.framework.name == "torch" else ():
            live, layer = inventory.objects[path], inventory.layers[path]
            if "BatchNorm" in layer.family and not layer.compiled:
                stack.enter_context(patched(live, "forward", _tracking(inventory.framework, live)))
        yield
