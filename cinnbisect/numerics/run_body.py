"""Run a kernel's body, op by op."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cinnbisect.model.errors import ReplayError
from cinnbisect.model.graph import Graph, Node, Value
from cinnbisect.model.run import Program
from cinnbisect.model.tensor import DTYPES, Array, ArrayTensor, Tensor, is_inexact
from cinnbisect.numerics.body_ops import RULES
from cinnbisect.numerics.compare import widen


def replay_body(
    program: Program, feeds: Mapping[int, Tensor], wanted: Sequence[int], wide: bool
) -> dict[int, Tensor]:
    """A ``Replayer`` for a program whose ops are a kernel's body."""
    found = {value: feeds[value] for value in wanted if value in feeds}
    for node, _, result in run_nodes(program.ops, feeds, wanted, wide):
        if node.outputs[0] in wanted:
            found[node.outputs[0]] = ArrayTensor(np.asarray(result, order="C"))
    return found


def run_nodes(
    body: Graph, feeds: Mapping[int, Tensor], wanted: Sequence[int], wide: bool = False
) -> Iterator[tuple[Node, list[Array], Array]]:
    """Yield each op that ``wanted`` needs, with its operands and its result."""
    arrays = {value: tensor.array() for value, tensor in feeds.items()}
    nodes = _needed(body, wanted)
    last_read = {value: number for number, node in enumerate(nodes) for value in node.inputs}
    for number, node in enumerate(nodes):
        operands, result = [arrays[value] for value in node.inputs], node.outputs[0]
        arrays[result] = run_op(node, operands, body.values[result], wide)
        yield node, operands, arrays[result]
        for value in {value for value in node.inputs if last_read[value] == number}:
            del arrays[value]


def _needed(body: Graph, wanted: Sequence[int]) -> list[Node]:
    values, nodes = set(wanted), []
    for node in reversed(body.nodes):
        if values.intersection(node.outputs[1:]):
            raise ReplayError(f"the second result of {node.name} is not known")
        if values.intersection(node.outputs):
            nodes.append(node)
            values.update(node.inputs)
    return nodes[::-1]


def run_op(node: Node, operands: list[Array], declared: Value, wide: bool = False) -> Array:
    rule = RULES.get(node.name.partition(".")[2])
    if rule is None or declared.dtype not in DTYPES:
        raise ReplayError(f"it holds {node.name}, which cannot run outside CINN")
    # Like Paddle's kernels, compute a narrow float in float32, and round the result.
    operands = [x.astype(np.float32) if is_inexact(x.dtype.name) and x.itemsize < 4 else x for x in operands]
    if node.name == "pd_op.divide" and is_inexact(declared.dtype) and operands[0].dtype.kind in "iub":
        operands = [x.astype(np.float64) for x in operands]  # only the result's type tells this from `//`
    try:
        with np.errstate(all="ignore"):
            result = np.asarray(rule(node.params or {}, *operands))
            if result.dtype == object:
                raise ValueError("the dump does not give its constant exactly")
            if -1 not in declared.shape:
                result = _as_declared(result, declared.shape)
            as_float64 = wide and is_inexact(declared.dtype)
            return widen(result) if as_float64 else result.astype(DTYPES[declared.dtype], copy=False)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, MemoryError) as error:
        raise ReplayError(f"{node.name} failed: {error}") from error


def _as_declared(result: Array, shape: tuple[int, ...]) -> Array:
    """Any other difference than axes of size one means that the op was not understood."""
    if [size for size in result.shape if size != 1] != [size for size in shape if size != 1]:
        raise ValueError(f"it gave the shape {list(result.shape)} for {list(shape)}")
    return result.reshape(shape)
