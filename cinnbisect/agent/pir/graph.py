"""Describe PIR programs in the terms of ``cinnbisect.model.graph``.

A forward program and its backward program make one graph. Blocks are flattened, and the ops that
only pack, name or pass on values leave no node.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..common.op_kinds import is_collective
from . import ir
from .origins import Origin

Json = dict[str, Any]

_INPUTS = ("pd_op.data", "pd_op.feed", "builtin.parameter")
_OUTPUTS = ("builtin.shadow_output", "pd_op.fetch", "builtin.set_parameter")
_CONSTANTS = ("pd_op.full", "pd_op.full_int_array")
RANDOM = re.compile(
    r"uniform|gaussian|rand(int|perm|om)|bernoulli|multinomial|poisson|binomial|exponential|dirichlet"
    r"|standard_gamma|gumbel_softmax|rrelu|dropout|top_p_sampling|class_center_sample|shuffle_batch|\.seed$"
    r"|\.empty(_like)?$"  # whatever was in memory
)
# Fused attention and recurrent ops draw masks too, if their dropout rate is above zero.
_INNER_DROPOUT = re.compile(r"dropout\d?(_p|_prob|_probability|_rate)?=0?\.0*[1-9]")
# Results that only the op's gradient can read: cuDNN's work space, and before Paddle 3.3 the padded
# log-sum-exp of attention.
_HAS_SCRATCH = re.compile(r"pd_op\.(flash\w*|rnn|cudnn_lstm|\w*batch_norm\w*|fused_bn_\w+)")
_SCRATCH = ("softmax_lse", "reserve", "reserve_space", "dropout_state_out", "state_out")
_SHAPE_SLOTS = {
    **dict.fromkeys(("full_like", "empty_like", "shape", "shape64", "numel"), 0),
    **dict.fromkeys(("reduce_as", "expand_as", "expand", "reshape", "full_with_tensor"), 1),
}


@dataclass
class Point:
    """Where a value can be copied: behind an op, or at the start of a block."""

    value: Any
    op: Any
    block: Any
    half: str  # the program that holds it


def _kind(op: Any, attrs: str) -> str:
    name = op.name()
    if op.num_regions():
        return "loop" if name == "pd_op.while" else "branch"
    if name in _CONSTANTS:
        return "constant"
    if (
        (RANDOM.search(name) or _INNER_DROPOUT.search(attrs))
        and not name.endswith("_grad")
        and "is_test=True" not in attrs
    ):
        return "random"
    return "collective" if is_collective(name) else "compute"


class GraphBuilder:
    def __init__(self, origins: dict[int, Origin], survivors: dict[int, int] | None = None) -> None:
        """``survivors`` gives, by op id, the nodes of the graph from before compilation."""
        self._origins, self._survivors = origins, survivors
        self.nodes: list[Json] = []
        self.values: list[tuple[str, list[int]]] = []
        self.named: dict[str, int] = {}
        self.input_names: dict[str, int] = {}
        self.output_names: dict[str, int] = {}
        self.parameters: list[str] = []
        self.positions: dict[int, int] = {}  # node by op id
        self.points: dict[int, Point] = {}
        self.written: dict[int, int] = {}  # an input that is overwritten, and its last new value
        self._storage: dict[int, int] = {}
        self._stacks: dict[int, list[int]] = {}  # what was pushed, by the stack's outlet
        self._outlets: dict[int, int] = {}
        self._ids: dict[int, list[int]] = {}
        self._replaced: dict[int, int] = {}  # by a collective that works in place
        self._half = "forward"
        self._gradients: set[int] = set()

    def add(self, program: Any, half: str) -> None:
        # Hashes are addresses, so they hold only while one program stays unchanged.
        self._ids, self._half = {}, half
        block = program.global_block()
        for name, value in sorted(block.kwargs().items()):
            if name in self.named:
                self._ids[value.hash()] = [self.named[name]]
            else:
                self.input_names[name] = self._new(value, None, block)[0]
        self._add_block(block, half, in_loop=False)

    def ids(self, value: Any) -> list[int]:
        """Return the graph's values behind one of the program that was added last."""
        return self._ids.get(value.hash(), []) if ir.exists(value) else []

    def _flat(self, values: Iterable[Any]) -> list[int]:
        return [self._replaced.get(number, number) for value in values for number in self.ids(value)]

    def _new(self, value: Any, op: Any, block: Any) -> list[int]:
        if not ir.exists(value):
            return []
        count = len(value.type().as_vec_type().as_list()) if value.is_combine() else 1
        numbers = self._ids[value.hash()] = list(range(len(self.values), len(self.values) + count))
        self.values += [ir.type_of(value)] * count
        if ir.is_dense(value):
            self.points[numbers[0]] = Point(value, op, block, self._half)
        return numbers

    def _add_block(self, block: Any, path: str, in_loop: bool) -> list[int]:
        """Add a block's ops, and return what it yields."""
        regions, yielded = 0, []
        for op in block.ops:
            name = op.name()
            if name == "cf.yield":
                yielded = self._flat(op.operands_source())
            elif op.num_regions():
                self._add_region(op, block, path, f"{path}/{regions}", in_loop)
                regions += 1
            elif name in _INPUTS or name in _OUTPUTS:
                self._add_name(op, block)
            elif name.startswith("cf."):
                self._add_stack_op(op, block, path, in_loop)
            elif name in ("builtin.combine", "builtin.split", "builtin.slice"):
                self._add_packing(op, block)
            else:
                self._add_node(op, block, path, self._flat(op.operands_source()))
        return yielded

    def _add_name(self, op: Any, block: Any) -> None:
        attrs = ir.attributes(op)
        name = attrs.get("output_name") or attrs.get("parameter_name") or attrs["name"]
        if op.name() in _INPUTS:
            self.named[name] = self.input_names[name] = number = self._new(op.result(0), op, block)[0]
            self._storage[number] = number
            if op.name() == "builtin.parameter" or op.result(0).persistable:
                self.parameters.append(name)
        else:
            for number in self._flat(op.operands_source())[:1]:
                self.named[name] = self.output_names[name] = number

    def _add_packing(self, op: Any, block: Any) -> None:
        packed = self._flat(op.operands_source())
        if op.name() == "builtin.combine":
            self._ids[op.result(0).hash()] = packed
            return
        if op.name() == "builtin.slice":
            packed = packed[ir.attributes(op)["index"] :]
        for number, result in zip(packed, op.results()):
            if ir.exists(result):
                self._ids[result.hash()] = [number]
                self.values[number] = ir.type_of(result)
                if ir.is_dense(result):
                    self.points.setdefault(number, Point(result, op, block, self._half))

    def _add_stack_op(self, op: Any, block: Any, path: str, in_loop: bool) -> None:
        """Let a pop stand for what was pushed. In a loop it cannot: iterations pop in reverse."""
        operands = self._flat(op.operands_source())
        if op.name() == "cf.tuple_push":
            if operands and operands[0] in self._outlets and not in_loop:
                self._stacks[self._outlets[operands[0]]] = operands[1:]
            return
        pushed = self._stacks.get(operands[0], []) if op.name() == "cf.tuple_pop" and operands else []
        if pushed and len(pushed) == op.num_results():
            self._ids.update({result.hash(): [number] for result, number in zip(op.results(), pushed)})
        elif op.name() == "cf.stack_create":
            _, inlet, outlet = (self._new(result, op, block)[0] for result in op.results())
            self._outlets[inlet] = outlet
        else:
            self._add_node(op, block, path, [])["kind"] = "arguments"

    def _add_region(self, op: Any, block: Any, path: str, inner_path: str, in_loop: bool) -> None:
        inputs = self._flat(op.operands_source())
        for number, inner in enumerate(ir.blocks_of(op)):
            where = f"{inner_path}.{number}"
            arguments = [new for value in inner.args() for new in self._new(value, None, inner)]
            if arguments:
                node = {"name": "block arguments", "kind": "arguments", "outputs": arguments, "block": where}
                self._append(node, -op.id() * 2 - number, self._origins.get(op.id()))
            inputs += self._add_block(inner, where, in_loop or op.name() == "pd_op.while")
        self._add_node(op, block, path, inputs)

    def _add_node(self, op: Any, block: Any, path: str, inputs: list[int]) -> Json:
        attrs = ir.attribute_text(op)
        outputs = [number for value in op.results() for number in self._new(value, op, block)]
        node = {"name": op.name(), "inputs": inputs, "outputs": outputs, "block": path, "attrs": attrs}
        node["kind"] = _kind(op, attrs)
        if _HAS_SCRATCH.fullmatch(op.name()):
            named = zip(op.get_output_names(), op.results())
            node["scratch"] = self._flat(value for name, value in named if name in _SCRATCH)
        slot = _SHAPE_SLOTS.get(op.name().removeprefix("pd_op."), op.num_operands())
        if slot < op.num_operands():
            others = self._flat(v for i, v in enumerate(op.operands_source()) if i != slot)
            node["shape_inputs"] = [n for n in self.ids(op.operand_source(slot)) if n not in others]
        for result, operand in ir.written_operands(op).items():
            for new, old in zip(self.ids(op.result(result)), self.ids(op.operand_source(operand))):
                if old in self._storage and "is_test=True" not in attrs:
                    self._storage[new] = self._storage[old]
                    if op.name() != "pd_op.share_data_":  # `detach()` gives another name, and writes nothing
                        self.written[self._storage[old]] = new
                if node["kind"] == "collective" and op.result(result).use_empty():
                    # Paddle's API drops the result, and later ops read it from the operand.
                    self._replaced[old] = new
                    self.points[new] = Point(op.operand_source(operand), op, block, self._half)
        self._append(node, op.id(), self._origins.get(op.id()))
        return node

    def _append(self, node: Json, identity: int, origin: Origin | None) -> None:
        # A static-graph program holds both directions, and a new kernel in it has no origin.
        reads_gradient = not self._gradients.isdisjoint(node.get("inputs", ()))
        backward = self._half == "backward" or (origin and origin.role) or reads_gradient
        node["phase"] = "backward" if backward else "forward"
        self._gradients.update(node["outputs"] if backward else ())
        if origin is not None:
            node.update(
                origin=f"{origin.number}{origin.role}", source=origin.site.source, layer=origin.site.layer
            )
        self.positions[identity] = len(self.nodes)
        if self._survivors is not None and identity in self._survivors:
            node["op"] = self._survivors[identity]
        self.nodes.append(node)

    def graph(self, inputs: dict[str, int], outputs: dict[str, int]) -> Json:
        nodes = [
            {key: value for key, value in node.items() if value not in (None, "", [])} for node in self.nodes
        ]
        return {"nodes": nodes, "values": self.values, "inputs": inputs, "outputs": outputs}
