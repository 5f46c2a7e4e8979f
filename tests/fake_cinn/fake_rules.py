"""Plan the kernels of any program. Only ops of static shape in the outermost block are fused."""

import random
from collections import defaultdict

import networkx as nx
import numpy as np
import paddle
from fake_dump import TYPES
from fake_kernels import ELEMENTWISE
from fake_plan import Op, Value, fusion

DTYPES = {getattr(paddle, name): name for name in TYPES}
RESHAPES = ("reshape", "squeeze", "unsqueeze")
HELPERS = ("pd_op.full", "pd_op.full_int_array", "builtin.combine")  # these go once nothing reads them


def plan(program, is_denied):
    values, ops = {}, []
    for live in program.global_block().ops:
        op = _lift(live, values)
        members = not is_denied(op.short_name) and _convert(op, values)
        # CINN tests the deny list again under its own names. An op that only then is denied cannot run.
        if members and members[-1].name.startswith("cinn_op.") and is_denied(members[-1].short_name):
            raise RuntimeError(f"(NotFound) The kernel of {members[-1].name} is not registered")
        ops += members or [op]
    return _cluster(_without_dead_ops(ops))


def _value(live, values):
    if paddle.pir.is_fake_value(live):
        return None
    if live.hash() not in values:
        dense = live.is_dense_tensor_type()
        values[live.hash()] = Value(
            list(live.shape) if dense else [], DTYPES.get(live.dtype, "") if dense else "", live
        )
    return values[live.hash()]


def _reads(block):
    for op in block.ops:
        yield from op.operands_source()
        for inner in op.blocks() if op.num_regions() else ():
            yield from _reads(inner)


def _lift(live, values):
    inputs, outputs = ([_value(v, values) for v in side] for side in (live.operands_source(), live.results()))
    attrs = {name: value for name, value in live.attrs().items() if name != "op_callstack"}
    op = Op(live.name(), inputs, outputs, attrs, live)
    for block in live.blocks() if live.num_regions() else ():
        op.captured += [values[read.hash()] for read in _reads(block) if read.hash() in values]
    return op


def _is_plain(value):
    return value is not None and bool(value.dtype) and all(size > 0 for size in value.shape)


def _constant(value):
    op = value.live.get_defining_op()
    return np.ravel(op.attrs()["value"]).tolist() if op and op.name() in HELPERS[:2] else None


def _convert(op, values):
    """Return the op as members of a kernel, or None if it stays outside."""
    if len(op.outputs) != 1 or not _is_plain(out := op.outputs[0]) or out.live.persistable:
        return None
    name, tensors, attrs = op.short_name, op.inputs[:1], op.attrs
    if name in ELEMENTWISE or name in ("transpose", "cast"):
        return _with_broadcasts(op) if all(map(_is_plain, op.inputs)) else None
    if name in ("concat", "add_n"):
        tensors = [_value(part, values) for part in op.inputs[0].live.get_defining_op().operands_source()]
    extra = [_constant(value) for value in op.inputs[1:] if value is not None]
    if not tensors or not all(map(_is_plain, tensors)) or None in extra:
        return None
    if name in RESHAPES:
        return [Op("cinn_op.reshape", tensors, [out], {"shape": out.shape})]
    if name == "expand":
        return [_broadcast(tensors[0], out)]
    if name == "add_n" and len(tensors) > 1:
        sums = [tensors[0], *(Value(out.shape, out.dtype) for _ in tensors[2:]), out]
        return [Op("pd_op.add", [sums[n], part], [sums[n + 1]]) for n, part in enumerate(tensors[1:])]
    if name in ("sum", "max"):
        own = {"axis": list(map(int, extra[0])), "keepdim": attrs["keepdim"]}
        own |= {"dtype": out.live.dtype} if name == "sum" else {}
        return [Op(f"cinn_op.reduce_{name}", tensors, [out], own)]
    if name == "scale":
        own = {
            "scale": float(extra[0][0]),
            "bias": attrs["bias"],
            "bias_after_scale": attrs["bias_after_scale"],
        }
    elif name == "slice":
        own = {key: attrs[key] for key in ("axes", "infer_flags", "decrease_axis")}
        own |= {"starts": list(map(int, extra[0])), "ends": list(map(int, extra[1]))}
    elif name == "concat":
        own = {"axis": int(extra[0][0])}
    else:
        return None
    return [Op(f"cinn_op.{name}", tensors, [out], own)]


def _broadcast(value, out):
    axes = list(range(len(out.shape) - len(value.shape), len(out.shape)))
    return Op("cinn_op.broadcast", [value], [out], {"broadcast_axes": axes, "out_shape": out.shape})


def _with_broadcasts(op):
    added, inputs, shape = [], list(op.inputs), op.outputs[0].shape
    for slot, value in enumerate(op.inputs if len(op.inputs) > 1 else ()):
        if value.shape != shape:
            inputs[slot] = Value(shape, value.dtype)
            added.append(_broadcast(value, inputs[slot]))
    return [*added, Op(op.name, inputs, op.outputs, op.attrs)]


def _without_dead_ops(ops):
    read, kept = set(), []
    for op in reversed(ops):
        if read.intersection(op.outputs) or (op.live is not None and op.name not in HELPERS):
            read.update(filter(None, [*op.inputs, *op.captured]))
            kept.append(op)
    return kept[::-1]


def _stages(ops):
    """Give each member the position of the plain op behind which its kernel runs.

    That is the last plain op whose result it needs. No member crosses an op that writes in place.
    """
    stages, made_at, barrier = {}, {}, -1
    for position, op in enumerate(ops):
        if op.live is None:
            stages[op] = max([barrier, *(made_at.get(value, -1) for value in op.inputs)])
        elif op.name.endswith("_") or op.live.num_regions():
            barrier = position
        made_at.update(dict.fromkeys(op.outputs, stages.get(op, position)))
    # What merely prepares a weight or a mask joins the kernel that reads it.
    needed_at, barrier = {}, len(ops)
    for position, op in reversed(list(enumerate(ops))):
        if op.live is None:
            stages[op] = (
                needed_at[op.outputs[0]] if stages[op] <= needed_at[op.outputs[0]] < barrier else stages[op]
            )
        elif op.name.endswith("_") or op.live.num_regions():
            barrier = position
        for value in (*op.inputs, *op.captured):
            needed_at[value] = min(needed_at.get(value, len(ops)), stages.get(op, -2))
    return stages


def _cluster(ops):
    stages, makers = _stages(ops), {value: op for op in ops for value in op.outputs}
    links = nx.Graph()
    links.add_nodes_from(stages)
    for op in stages:
        links.add_edges_from((op, makers[v]) for v in op.inputs if stages.get(makers.get(v)) == stages[op])
    order, behind = {op: position for position, op in enumerate(ops)}, defaultdict(list)
    for members in nx.connected_components(links):
        outside = {value for op in ops if op not in members for value in (*op.inputs, *op.captured)}
        members = sorted(members, key=order.get)
        behind[stages[members[0]]].append(_kernel(members, outside, makers))
    planned = list(behind[-1])
    for position, op in enumerate(ops):
        planned += [op, *behind[position]] if op.live is not None else []
    return _without_dead_ops(planned)


def _kernel(members, read_outside, makers):
    """Each kernel makes its own copy of the constants that it reads."""
    copies, body = {}, []
    for op in members:
        for value in op.inputs:
            maker = makers.get(value)
            if value not in copies and maker and maker.name == "pd_op.full":
                copies[value] = Value(value.shape, value.dtype)
                body.append(Op(maker.name, [], [copies[value]], maker.attrs))
        body.append(Op(op.name, [copies.get(value, value) for value in op.inputs], op.outputs, op.attrs))
    outputs = [value for op in members for value in op.outputs if value in read_outside]
    stores = [Op("cinn_op.yield_store", [value], [Value(value.shape, value.dtype)]) for value in outputs]
    # CINN orders a kernel's outputs by their addresses, which differ between launches.
    order = random.SystemRandom().sample(range(len(outputs)), len(outputs))
    yielded = Op("cf.yield", [stores[n].outputs[0] for n in order], [])
    return fusion([*body, *stores, yielded], [outputs[n] for n in order])
