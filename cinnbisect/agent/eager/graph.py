"""One call of a ``to_static`` function as a graph: its inputs, what its statements made, and its results.

Inputs and results are labelled ``input:0``, ``param:PATH``, ``output:0``, ``grad:LABEL`` and
``state:LABEL``, the last for the contents after the call. ``generator`` and ``state:generator`` are
digests of the random generator before and after. A gradient's node has the forward value as its first
input, only for its shape. A node's *place* is its source line and its layer, and its members are
the ops that the statement ran.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ..common.eager_format import GRADIENT_OF, STOPPED
from ..common.labels import GRAD, OUTPUT, PARAM, STATE
from ..pir.ir import Copy
from ..recording.writer import CallWriter, Json
from .passes import observe
from .reachable import copy_of, is_tensor, made_dense

_PLACE = ("source", "attrs", "layer", "members")


class FunctionGraph:
    def __init__(self, own_work: Callable[[], Any]) -> None:
        """``own_work`` marks our code, so that its errors are not taken for the script's."""
        self._own_work = own_work
        self.nodes: list[Json] = []
        self.values: list[tuple[str, list[int]]] = []
        self.inputs: dict[str, int] = {}
        self.outputs: dict[str, int] = {}
        self.saw_backward = False  # a backward pass has gone through this call
        self._copies: dict[int, Copy] = {}
        self._gradients: dict[int, int] = {}
        self._unnamed: dict[int, Json] = {}  # by value, the nodes that `rename` may still name
        self._makers: dict[int, Json] = {}
        self._hooked: set[int] = set()
        self._results: set[int] = set()
        self._hooks: list[tuple[Any, int]] = []  # those on leaf tensors, which outlive the call
        self._writer: CallWriter | None = None
        # While the function runs, this is told of each gradient that it computes itself, by `paddle.grad`.
        self.on_inner_gradient: Callable[[int], None] | None = None
        self._inner_gradients: dict[int, int] = {}

    def _new_value(self, copy: Copy) -> int:
        self._copies[len(self.values)] = copy
        self.values.append((copy[1], list(copy[0].shape)))
        return len(self.values) - 1

    def add_input(self, label: str, copy: Copy) -> int:
        self.inputs[label] = self._new_value(copy)
        return self.inputs[label]

    def add_node(self, name: str, copy: Copy, inputs: Iterable[int], place: Json, label: str = "") -> int:
        value = self._new_value(copy)
        self.nodes.append({"name": name, "inputs": sorted(set(inputs)), "outputs": [value], **place})
        self.nodes[-1]["block"] = "forward"
        self._unnamed[value] = self._makers[value] = self.nodes[-1]
        if label:
            self.outputs[label] = value
        return value

    def rename(self, value: int, name: str) -> None:
        """Name a value after the first of the user's variables that holds it. Later names are ignored."""
        if value in self._unnamed:
            self._unnamed.pop(value)["name"] = name

    def add_result(self, number: int, result: Any, inputs: Iterable[int], place: Json) -> None:
        copy = copy_of(result)
        if copy is not None:
            name = f"{'output' if is_tensor(result) else 'number'} {number}"
            value = self.add_node(name, copy, inputs, place, f"{OUTPUT}{number}")
            self._results.add(value)
            self.hook_gradient(value, result)

    def hook_gradient(self, value: int, tensor: Any) -> None:
        """Record a tensor's gradient when a backward pass computes it.

        The hook is attached to the tensor's current autograd node. So after a later write in place, it
        still gets the gradient of this value, and not that of the new contents.
        """
        if is_tensor(tensor) and not tensor.stop_gradient:
            self._hooked.add(value)
            hook = observe(tensor, lambda gradient: self._take_gradient(value, gradient))
            if tensor.is_leaf:
                self._hooks.append((tensor, hook))

    def _take_gradient(self, value: int, gradient: Any) -> None:
        def copied() -> Copy | None:
            return made_dense(gradient, self.values[value][1]) or copy_of(gradient)

        with self._own_work():
            if self.on_inner_gradient is not None and (copy := copied()):
                self.on_inner_gradient(self._add_inner_gradient(value, copy))
            elif self._writer is not None and value in self._gradients:
                # An input's hook also fires for backward passes through other calls that use it. A pass is
                # this call's only once it has reached a value that this call made.
                self.saw_backward |= value not in self.inputs.values()
                if self.saw_backward and (copy := copied()):
                    self._writer.add(self._gradients[value], *copy)

    def _add_inner_gradient(self, value: int, copy: Copy) -> int:
        """It is computed by the backward ops of the statements that read the value."""
        known = self._inner_gradients
        readers = [node for node in self.nodes if value in node["inputs"] and node["outputs"][0] in known]
        statement = readers[0] if readers else self._makers.get(value, {})
        place = {key: statement[key] for key in _PLACE if key in statement}
        later = [known[node["outputs"][0]] for node in readers]
        known[value] = self.add_node(GRADIENT_OF + self._name_of(value), copy, [value, *later], place)
        self._unnamed.pop(known[value])
        return known[value]

    def _name_of(self, value: int) -> str:
        label = next((label for label, known in self.inputs.items() if known == value), "")
        maker = self._makers.get(value, {"name": label.removeprefix(PARAM).replace(":", " ")})
        return str(maker["name"]).removeprefix("value of ")

    def add_gradients(self) -> None:
        """Add a gradient node for every floating-point value, in reverse order.

        The graph is written before the backward pass, so some of these nodes will never get a tensor.
        """
        readers: dict[int, list[Json]] = {}
        for node in self.nodes:
            for value in node["inputs"]:
                readers.setdefault(value, []).append(node)
        labels = {value: label for label, value in (*self.inputs.items(), *self.outputs.items())}
        for value in reversed(range(len(self.values))):
            dtype, label = self.values[value][0], labels.get(value, "")
            if ("float" not in dtype and "complex" not in dtype) or label.startswith(STATE):
                continue
            gradient = self._gradients[value] = len(self.values)
            self.values.append(self.values[value])
            if value in self._results:
                self.inputs[GRAD + label] = gradient
                continue
            self._add_gradient_node(value, readers.get(value, []))
            if label:
                self.outputs[GRAD + label] = gradient

    def _add_gradient_node(self, value: int, readers: list[Json]) -> None:
        later = [
            self._gradients[made] for node in readers for made in node["outputs"] if made in self._gradients
        ]
        node = dict(readers[0]) if readers else {}
        node.update(
            name=GRADIENT_OF + self._name_of(value),
            phase="backward",
            block="backward",
            shape_inputs=[value],
        )
        if value not in self._hooked:
            node["attrs"] = STOPPED
        self.nodes.append(node | {"inputs": [value, *later], "outputs": [self._gradients[value]]})

    def as_json(self) -> Json:
        return {"nodes": self.nodes, "values": self.values, "inputs": self.inputs, "outputs": self.outputs}

    def write(self, writer: CallWriter) -> None:
        """Store the forward half, and from now on each gradient as it comes."""
        while self._copies:
            value, copy = self._copies.popitem()
            writer.add(value, *copy)
        writer.save()
        self._writer = writer

    def close(self) -> None:
        if self._writer is not None and self.saw_backward:
            self._writer.save()
        self._writer = None
        for tensor, hook in self._hooks:
            # Otherwise Paddle cannot remove the hook. It is harmless, as it does nothing without a writer.
            if tensor.is_leaf and not tensor.stop_gradient:
                tensor._remove_grad_hook(hook)
        self._hooks.clear()
