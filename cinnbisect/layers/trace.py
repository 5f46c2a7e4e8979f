"""What one model did in one step, whichever framework ran it and whichever tool recorded it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from cinnbisect.model.graph import Source
from cinnbisect.model.tensor import Tensor

STATISTICS = ("_mean", "_variance")  # weights that the forward pass updates

Weights = dict[str, dict[str, Tensor]]  # by the layer's path, then by name, in Paddle's layout


class Layer(Struct, omit_defaults=True):
    """A layer as it was defined."""

    path: str  # such as `encoder.0.norm`; the model's own is empty
    kind: str  # its class
    family: str = ""  # the framework's class that it is or extends
    shapes: dict[str, tuple[int, ...]] = {}  # of its own weights
    settings: dict[str, str] = {}
    place: tuple[int, int] = (0, 1)  # its position among its siblings, and their number
    source: Source | None = None  # its `forward`, if the user wrote it
    built: Source | None = None  # the user's line that assigns it to its parent
    hidden: bool = False  # left out by a black or white list
    assigned: bool = True  # whether `assign_weight` touches it
    mapped: int | None = None  # its index in the layer map, or that of a layer above it
    compiled: bool = False
    identity: tuple[str, ...] = ()  # for a norm: its scale if all ones, and its shift if all zeros
    time_major: bool = False  # it takes sequences as [time, batch, feature]

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def title(self) -> str:
        return f"{self.path} ({self.kind})" if self.path else self.kind

    @property
    def swaps_axes(self) -> bool:
        """Say whether its sequences are recorded batch first, although it takes them time first."""
        return self.time_major and self.source is None


class Slot(Struct, eq=False, omit_defaults=True):
    """A tensor that enters or leaves a call."""

    label: str
    value: Tensor
    grad: Tensor | None = None
    tracked: bool = False  # its gradient was being recorded, so None means zero and not unknown
    # Where `value` or `grad` was wrong and the model was given the base's tensor in its place: that tensor.
    passed: Tensor | None = None
    grad_passed: Tensor | None = None


class LayerCall(Struct, eq=False, omit_defaults=True):
    """One call of a layer, or of an API between layers."""

    path: str  # for an API, its name
    source: Source | None = None
    inputs: list[Slot] = []
    outputs: list[Slot] = []
    children: list[LayerCall] = []
    apis: list[LayerCall] = []
    random: bool = False  # it draws random numbers
    finished: bool = True  # false if it raised


@dataclass(eq=False)
class ModelTrace:
    name: str
    framework: str
    layers: dict[str, Layer]  # in order of definition
    version: str = ""
    step: int = 0
    rank: int = 0
    calls: list[LayerCall] = field(default_factory=list)  # of the model itself
    loss: Tensor | None = None
    before: Weights | None = None  # the weights at the start of the step
    grads: Weights | None = None
    after: Weights | None = None  # the weights at its end
    followed: bool = False  # each layer ran on the base's tensors; see `capture/follow_base.py`
    live: bool = False  # `auto_diff` ran its backward pass, so having no gradient at all is a result too
    from_padiff: bool = False  # so it has no inputs, and no gradients of outputs

    def slots(self) -> Iterator[Slot]:
        return (slot for call in descend(self.calls) for slot in (*call.inputs, *call.outputs))

    @property
    def has_input_gradients(self) -> bool:
        return any(slot.grad for slot in self.slots())

    @property
    def has_backward(self) -> bool:
        return any((self.grads or {}).values()) or self.has_input_gradients


def descend(calls: Iterable[LayerCall]) -> Iterator[LayerCall]:
    """Yield calls and all the calls within them, in the order in which they began."""
    for call in calls:
        yield call
        yield from descend(call.children)


def ancestors(path: str) -> Iterator[str]:
    """Yield a path, then each shorter one, down to the model's."""
    yield path
    while path:
        path = path.rpartition(".")[0]
        yield path


def plain_kind(kind: str) -> str:
    """Return a spelling that both frameworks share."""
    return re.sub(r"convtranspose(\d)d", r"conv\1dtranspose", kind.lower().replace("_", ""))


def counterparts_of(labels: Sequence[str], base: Sequence[Slot]) -> list[Slot | None]:
    """Pair tensors by their keys where both sides have the same ones, and otherwise by position."""
    by_label = {slot.label: slot for slot in base}
    if len(by_label) == len(labels) and by_label.keys() == set(labels):
        return [by_label[label] for label in labels]
    return [base[index] if index < len(base) else None for index in range(len(labels))]


def input_counterparts(labels: Sequence[str], base: Sequence[Slot]) -> list[Slot | None]:
    """Pair two calls' inputs. If their numbers differ, only the first is sure to mean the same in both."""
    return counterparts_of(labels, base if len(labels) == len(base) else base[:1])
