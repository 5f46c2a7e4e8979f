"""See the gradients of the script's own backward passes, without changing them.

A hook on a tensor sees the sum over all of the tensor's uses. That sum is what some calls of ``to_static``
functions gave only if nothing else uses the tensor, which a walk over the autograd graph can tell.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ..pir import ir

_register = ir.core.eager.Tensor._register_grad_hook  # from before the watch wraps it to see the script's


def observe(tensor: Any, take: Callable[[Any], None]) -> int:
    """Have ``take`` called with a tensor's gradient. Return the number by which to remove that hook."""
    # Paddle gives None for an output that the pass does not need. A hook that returns None changes nothing.
    return int(_register(tensor, lambda gradient: None if gradient is None else take(gradient)))


def node_of(tensor: Any) -> int:
    """Return the address of a tensor's autograd node, or 0. Holding the node would keep its graph alive."""
    return 0 if tensor.grad_fn is None else int(tensor.grad_fn.node_ptr())


@dataclass
class Pass:
    """One call of ``backward`` or of ``paddle.grad``."""

    roots: list[Any]
    targets: list[Any] | None  # what `paddle.grad` was asked for; it computes no other leaf's gradient
    retains_graph: bool
    creates_graph: bool
    gradients: dict[object, Any] = field(default_factory=dict)  # by what the hook was registered for
    calls: dict[Any, None] = field(default_factory=dict)  # those that it went through, the last first
    has_inner_pass: bool = False  # as `recompute` makes; the graph does not show what such a pass uses

    def reached_from_outside(self, outputs: set[int], inputs: Iterable[Any]) -> set[int]:
        """Return the nodes that get a gradient from elsewhere than the calls.

        The calls lie between the nodes ``outputs`` and the tensors ``inputs``.
        """
        reached: set[int] = set()
        stack = [tensor.grad_fn for tensor in self.roots]
        before = (tensor.grad_fn for tensor in inputs if node_of(tensor) not in {0, *outputs})
        stack += [earlier for node in before for earlier in node.next_functions]
        while stack:
            if (node := stack.pop()) is not None and (address := node.node_ptr()) not in reached:
                reached.add(address)
                stack += [] if address in outputs else node.next_functions
        return reached
