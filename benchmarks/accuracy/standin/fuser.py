"""A stand-in for CINN's C++ side: fuse a prim-decomposed PIR program into large, opaque kernels.

Call :func:`compile_program` where dy2static would call ``apply_cinn_pass``. Each kernel is a
Python op (Paddle 3.3 or later) that NumPy evaluates in float64, rounding once at the outputs.
Only statically shaped ops of the top-level block are fused.

``FUSER_SEED``   Varies the clustering (default 0). A fault does not affect the clustering.
``FUSER_FAULT``  ``KIND:K[:CALL]`` plants one of :data:`KINDS` in the K-th eligible kernel,
                 modulo their number, from that kernel's CALL-th execution. Both count from 0.
``FUSER_PHASE``  ``forward`` (default) or ``backward``. The first program of that direction
                 with an eligible kernel gets the fault.
``FUSER_TRUTH``  Path of a JSON file that describes the fault; see :class:`Truth`.
"""

from __future__ import annotations

import json
import math
import os
import random
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import paddle

KINDS = ("tail", "unwritten", "reduce", "dropped", "nan", "drift")
SIZES = (7, 11)  # range of a cluster's size limit, before constants and duplicates join it
DUPLICATE, DISGUISE = 0.4, 0.2  # chances per opportunity

DTYPES = {getattr(paddle, n): n for n in ("float32", "float64", "int32", "int64", "bool")}
CONSTANTS = ("full", "full_int_array")
RESHAPES = ("reshape", "squeeze", "unsqueeze", "flatten", "assign", "cast")
REDUCTIONS = {"sum": np.sum, "reduce_as": np.sum, "mean": np.mean, "variance": np.var}
REDUCTIONS |= {"max": np.max, "min": np.min}
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{n: getattr(np, n) for n in "add subtract multiply divide maximum minimum where".split()},
    **{n: getattr(np, n) for n in "exp log sqrt tanh sin cos abs sign greater_equal".split()},
    "greater_than": np.greater,
    "less_than": np.less,
    "less_equal": np.less_equal,
    "elementwise_pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf, otypes=[float]),
}


@dataclass
class Truth:
    """The ground truth, rewritten after each compilation and when the fault takes effect."""

    kernel: str | None = None  # full op name; this and the next six are unset without a fault
    phase: str | None = None
    kind: str | None = None
    members: list[str] = field(default_factory=list)  # omits operands folded into attributes
    member_indices: list[int] = field(default_factory=list)  # positions before compilation
    site: int | None = None  # the faulty member for `reduce` and `dropped`, else the output
    effective_call: int | None = None
    effective: bool = False  # an output element moved by more than 1% of that output's RMS
    kernels: int = 0  # these three count over the whole process
    duplicated: int = 0  # ops, other than constants, that are members of several kernels
    disguised: int = 0  # kernel outputs without a counterpart in the original program

    def write(self) -> None:
        if path := os.environ.get("FUSER_TRUTH"):
            with open(f"{path}.{os.getpid()}", "w", encoding="utf-8") as file:
                json.dump(asdict(self), file, indent=2)
            os.replace(file.name, path)


@dataclass(eq=False)
class Node:
    """A value. If its op can be fused, ``compute`` derives it from ``inputs``."""

    shape: tuple[int, ...]
    dtype: str
    index: int = -1
    name: str = ""
    compute: Callable[..., Any] | None = None
    inputs: Sequence[Node] = ()
    extent: int = 0  # how many elements a reduction folds into one
    disguised: bool = False  # travels between kernels negated, and possibly flattened
    flattened: bool = False

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (math.prod(self.shape),) if self.flattened else self.shape

    def widen(self, array: Any) -> np.ndarray:
        return np.asarray(array, "float64" if "float" in self.dtype else self.dtype)

    def load(self, array: np.ndarray) -> np.ndarray:
        return self.widen(-array if self.disguised else array).reshape(self.shape)

    def store(self, array: np.ndarray) -> np.ndarray:
        stored = np.array(-array if self.disguised else array, self.dtype, order="C")
        return stored.reshape(self.stored_shape)


@dataclass(eq=False)
class Kernel:
    """The body of one opaque op."""

    members: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    fault: str = ""
    site: int = 0
    first_faulty_call: int = 0
    calls: int = 0

    def sites(self, kind: str) -> list[int]:
        """Return the members or outputs that could carry this kind of fault."""
        if kind == "reduce":
            return [i for i, node in enumerate(self.members) if node.extent > 1]
        if kind == "dropped":
            return [i for i, node in enumerate(self.members) if _bypass(node)]
        floats = [(i, n) for i, n in enumerate(self.outputs) if "float" in n.dtype]
        return [i for i, n in floats if math.prod(n.shape) >= (8 if kind == "tail" else 1)]

    def evaluate(self, arrays: list[np.ndarray], fault: str = "") -> list[np.ndarray]:
        known = {node: node.load(array) for node, array in zip(self.inputs, arrays)}
        for i, node in enumerate(self.members):
            operands = [known[source] for source in node.inputs]
            if (fault, self.site) == ("dropped", i):
                result = known[_bypass(node)]
            elif (fault, self.site) == ("reduce", i):
                result = node.compute(*operands, stop=-1)
            else:
                result = node.compute(*operands)
            known[node] = node.widen(result).reshape(node.shape)
        outputs = [node.store(known[node]) for node in self.outputs]
        if fault in ("tail", "unwritten", "nan", "drift"):
            flat = outputs[self.site].reshape(-1)
            if fault == "tail":
                flat[-3:] += _rms(flat) or 1
            elif fault == "nan":
                flat[flat.size // 2] = np.nan
            else:
                flat[:] = flat * 1.02 if fault == "drift" else 0
        return outputs

    def __call__(self, *tensors: paddle.Tensor) -> tuple[paddle.Tensor, ...]:
        arrays = [tensor.numpy() for tensor in tensors]
        with np.errstate(all="ignore"):
            outputs = self.evaluate(arrays)
            if self.fault and self.calls >= self.first_faulty_call:
                healthy, outputs = outputs, self.evaluate(arrays, self.fault)
                if not _TRUTH.effective and any(map(_differs, healthy, outputs)):
                    _TRUTH.effective, _TRUTH.effective_call = True, self.calls
                    _TRUTH.write()
        self.calls += 1
        # The raw constructor copies, and needs no switch to dynamic mode on executor threads.
        return tuple(paddle.base.core.eager.Tensor(a, paddle.CPUPlace()) for a in outputs)


_TRUTH = Truth()
_CALLBACKS: list[object] = []  # the ops refer to these by address


def _rms(array: np.ndarray) -> float:
    finite = array[np.isfinite(array)].astype("float64")
    return math.sqrt(np.mean(finite**2)) if finite.size else 0.0


def _differs(healthy: np.ndarray, faulty: np.ndarray) -> bool:
    return not np.allclose(faulty, healthy, rtol=0, atol=0.01 * _rms(healthy), equal_nan=True)


def _bypass(node: Node) -> Node | None:
    """Return the input that an arithmetic op would pass on if it were dropped."""
    if node.name not in (*ELEMENTWISE, "scale", "pow", "add_n"):
        return None
    return next((n for n in node.inputs if (n.shape, n.dtype) == (node.shape, node.dtype)), None)


def _name(op: Any) -> str:
    return op.name().removeprefix("pd_op.") if op else ""


def _constant(value: Any) -> list[int] | None:
    op = value.get_defining_op()
    return np.ravel(op.attrs()["value"]).astype(int).tolist() if _name(op) in CONSTANTS else None


def _is_plain(value: Any) -> bool:
    dense = value.initialized() and value.is_dense_tensor_type()
    return dense and value.dtype in DTYPES and all(size > 0 for size in value.shape)


def _translate(op: Any) -> tuple[Callable[..., Any], list[Any]] | None:
    """Return an op's NumPy equivalent, right up to a reshape, and the operands it reads."""
    name, values = _name(op), op.operands_source()
    if name in ELEMENTWISE:
        return ELEMENTWISE[name], values
    if name in RESHAPES:
        return (lambda x: x), values[:1]
    others = ("expand", "pow", "scale", "transpose", "slice", "add_n", "concat")
    if name not in (*CONSTANTS, *REDUCTIONS, *others):
        return None
    attrs, shape, dtype = op.attrs(), op.result(0).shape, DTYPES[op.result(0).dtype]
    if name in CONSTANTS:
        return (lambda: np.full(shape, attrs["value"], dtype)), []
    if name == "expand":
        return (lambda x: np.broadcast_to(x, shape)), values[:1]
    if name == "pow":
        return (lambda x: x ** attrs["y"]), values
    if name == "scale" and attrs["bias_after_scale"]:
        return (lambda x, factor: x * factor + attrs["bias"]), values
    if name == "transpose":
        return (lambda x: x.transpose(attrs["perm"])), values
    extra = [_constant(value) for value in values[1:]]
    if name == "scale" or (None in extra and name != "reduce_as"):
        return None
    if name in ("add_n", "concat"):
        if _name(combine := values[0].get_defining_op()) != "builtin.combine":
            return None
        join = sum if name == "add_n" else lambda parts: np.concatenate(parts, extra[0][0])
        return (lambda *parts: join(parts)), combine.operands_source()
    if not _is_plain(values[0]):
        return None
    source = values[0].shape
    if name == "slice":
        index = [slice(None)] * len(source)
        for axis, start, end in zip(attrs["axes"], *extra):
            index[axis] = slice(start, end)
        return (lambda x: x[tuple(index)]), values[:1]
    if name == "reduce_as":
        axes = [i for i, n in enumerate([1] * (len(source) - len(shape)) + shape) if n == 1]
    else:
        axes = (extra[0] if extra else attrs["axis"]) or list(range(len(source)))

    def reduce(x: np.ndarray, stop: int | None = None) -> np.ndarray:
        rows = np.moveaxis(x, axes, range(len(axes))).reshape(-1, math.prod(shape))
        return REDUCTIONS[name](rows[:stop], axis=0)

    return (reduce, values[:1]) if source else None


def _lift(ops: list[Any]) -> tuple[dict[int, Node], dict[Node, Any]]:
    """Return the fusible ops by position, and the PIR value behind every node."""
    nodes: dict[int, Node] = {}  # by value hash, which is safe until the program changes
    fusible, values = {}, {}

    def node_of(value: Any) -> Node:
        if value.hash() not in nodes:
            nodes[value.hash()] = Node(tuple(value.shape), DTYPES[value.dtype])
            values[nodes[value.hash()]] = value
        return nodes[value.hash()]

    for index, op in enumerate(ops):
        if op.num_results() == 1 and _is_plain(op.result(0)) and not op.result(0).persistable:
            if (translation := _translate(op)) and all(map(_is_plain, translation[1])):
                node = fusible[index] = node_of(op.result(0))
                node.index, node.name, node.compute = index, _name(op), translation[0]
                node.inputs = [node_of(value) for value in translation[1]]
                if node.name in REDUCTIONS:
                    node.extent = math.prod(node.inputs[0].shape) // math.prod(node.shape)
    return fusible, values


def _dependencies(ops: list[Any], fusible: dict[int, Node]) -> tuple[list[set[int]], set[int]]:
    """Return what must precede each op, and the ops that read a value written in place."""
    position = {op.id(): i for i, op in enumerate(ops)}
    before: list[set[int]] = [set() for _ in ops]
    pinned: set[int] = set()
    previous: list[int] = []
    for i, op in enumerate(ops):
        for result in op.results():
            for user in result.all_used_ops() if result.initialized() else ():
                if user.id() in position:
                    before[position[user.id()]].add(i)
        if i in fusible or _name(op) == "builtin.combine":
            continue
        before[i].update(previous)  # unfused ops keep their order, so random draws do too
        previous = [i]
        rivals: Sequence[int] = range(len(ops)) if op.num_regions() else ()
        if _name(op).endswith("_"):
            written = op.operands_source()[_name(op) == "assign_out_" :]
            users = [user for v in written if v.initialized() for user in v.all_used_ops()]
            rivals = [position.get(user.id(), i) for user in users]
        for rival in set(rivals) - {i}:
            before[max(i, rival)].add(min(i, rival))
            pinned.add(rival)
    return before, pinned


def _cluster(fusible: dict[int, Node], before: list[set[int]], rng: random.Random) -> list[list]:
    """Merge ops with their producers. Return groups of positions, in an executable order."""
    groups, owner = {i: [i] for i in range(len(before))}, list(range(len(before)))

    def parents(group: int) -> set[int]:
        return {owner[j] for i in groups[group] for j in before[i]} - {group}

    def ancestors(frontier: set[int]) -> set[int]:
        seen = set(frontier)
        while frontier := set().union(*map(parents, frontier)) - seen:
            seen |= frontier
        return seen

    limits = [rng.randint(*SIZES) for _ in before]
    for i, node in fusible.items():
        producers = [n.index for n in node.inputs if n.compute and n.name not in CONSTANTS]
        for j in rng.sample(producers, len(producers)):
            mine, theirs = owner[i], owner[j]
            fits = mine != theirs and len(groups[mine]) + len(groups[theirs]) <= limits[theirs]
            if fits and theirs not in ancestors(parents(mine) - {theirs}):
                for member in groups.pop(mine):
                    owner[member] = theirs
                    groups[theirs].append(member)
    order: list[list[int]] = []
    waiting = {group: parents(group) for group in sorted(groups, key=lambda g: max(groups[g]))}
    while waiting:
        ready = next(group for group, needs in waiting.items() if not waiting.keys() & needs)
        order.append(groups[ready])
        del waiting[ready]
    return order


def _plan(ops: list[Any], rng: random.Random) -> tuple[list[Kernel | int], dict[Node, Any]]:
    """Return the new program, as kernels and positions of ops that are not fused."""
    fusible, values = _lift(ops)
    before, pinned = _dependencies(ops, fusible)
    groups = _cluster(fusible, before, rng)
    lone = {g[0] for g in groups if len(g) == 1 and _name(ops[g[0]]) in (*RESHAPES, *CONSTANTS)}
    fused = {ops[i].id() for i in fusible.keys() - lone}
    readers = Counter(source for node in fusible.values() for source in set(node.inputs))

    def stays(op: Any) -> bool:
        if _name(op) == "builtin.combine":
            return any(map(stays, op.result(0).all_used_ops()))
        return op.id() not in fused

    public = {n for n in fusible.values() if any(map(stays, values[n].all_used_ops()))}
    needed, steps = set(public), []
    for group in reversed(groups):  # consumers first: they decide what a producer must write
        if ops[group[0]].id() not in fused:
            steps.append(group[0])
            continue
        body = {fusible[i] for i in group}
        # A maximum must equal one of the stored elements exactly, so never recompute those.
        exact = any(node.name in ("max", "min") for node in body)
        for source in [s for i in sorted(group) for s in fusible[i].inputs if s.compute]:
            cheap = readers[source] > 1 and not source.extent and source.index not in pinned
            if cheap and not exact and len(body) <= SIZES[1] and rng.random() < DUPLICATE:
                body.add(source)
        body |= {s for node in body for s in node.inputs if s.name in CONSTANTS}
        outputs = [fusible[i] for i in sorted(group) if fusible[i] in needed]
        live, members = set(outputs), []
        for node in sorted(body, key=lambda node: -node.index):
            if node in live:
                live.update(node.inputs)
                members.insert(0, node)
        inputs = list(dict.fromkeys(s for node in members for s in node.inputs if s not in body))
        needed.update(inputs)
        for node in outputs:
            if node not in public and "float" in node.dtype and rng.random() < DISGUISE:
                node.disguised, node.flattened = True, rng.random() < 0.5
        if outputs:
            steps.append(Kernel(members, inputs, outputs))
    return steps[::-1], values


def _plant(kernels: list[Kernel], phase: str) -> None:
    """Plant the requested fault, unless it belongs elsewhere or is already planted."""
    request, wanted = os.environ.get("FUSER_FAULT"), os.environ.get("FUSER_PHASE") or "forward"
    if not request:
        return
    match = re.fullmatch(rf"({'|'.join(KINDS)}):(\d+)(?::(\d+))?", request)
    if not match or wanted not in ("forward", "backward"):
        raise ValueError(f"bad FUSER_FAULT or FUSER_PHASE: {request!r}, {wanted!r}")
    eligible = [kernel for kernel in kernels if kernel.sites(match[1])]
    if eligible and phase == wanted and _TRUTH.kind is None:
        kernel = eligible[int(match[2]) % len(eligible)]
        kernel.fault, kernel.first_faulty_call = match[1], int(match[3] or 0)
        kernel.site = random.Random(int(match[2])).choice(kernel.sites(kernel.fault))
        _TRUTH.phase, _TRUTH.kind, _TRUTH.site = phase, kernel.fault, kernel.site
        _TRUTH.members = [f"pd_op.{node.name}" for node in kernel.members]
        _TRUTH.member_indices = [node.index for node in kernel.members]


def _emit(kernel: Kernel, values: dict[Node, Any]) -> None:
    """Create the kernel's op at the insertion point and redirect its outputs' users to it."""
    types = [(list(node.stored_shape), values[node].dtype) for node in kernel.outputs]
    callbacks = {
        "fn_ptr": lambda *tensors: kernel(*tensors),
        "infer_meta_fn_ptr": lambda *_: tuple(
            paddle.static.MetaTensor(shape=shape, dtype=dtype) for shape, dtype in types
        ),
    }
    _CALLBACKS.append(callbacks)
    results = paddle._C_ops._run_python_op(
        *(values[node] for node in kernel.inputs),
        name=f"jit_kernel_{_TRUTH.kernels}",
        input_names=[f"x{i}" for i in range(len(kernel.inputs))],
        output_names=[f"y{i}" for i in range(len(kernel.outputs))],
        attrs=callbacks,
        inplace_map={},
    )
    op = results[0].get_defining_op()
    for name in ("op_callstack", "struct_name"):  # the builder adds these
        if op.has_attr(name):
            op.erase_attr(name)
    for node, result in zip(kernel.outputs, results):
        values[node].replace_all_uses_with(result)
        values[node] = result
    _TRUTH.kernels += 1
    if kernel.fault:
        _TRUTH.kernel = op.name()


@paddle.base.dygraph.base.switch_to_static_graph
def compile_program(program: paddle.pir.Program) -> list[Kernel]:
    """Fuse a program in place. One whose block has keyword arguments counts as backward."""
    block = program.global_block()
    ops = list(block.ops)
    steps, values = _plan(ops, random.Random(int(os.environ.get("FUSER_SEED") or 0)))
    kernels = [step for step in steps if isinstance(step, Kernel)]
    _plant(kernels, "backward" if block.kwargs() else "forward")
    with paddle.static.program_guard(program):
        for step in steps:  # rebuild the program behind the ops that are about to go
            if isinstance(step, Kernel):
                paddle.pir.set_insertion_point_to_block_end(block)
                _emit(step, values)
            else:
                block.move_op_to_block_end(ops[step])
    kept = {step for step in steps if isinstance(step, int)}
    for i, op in reversed(list(enumerate(ops))):
        helper = _name(op) in (*CONSTANTS, "builtin.combine")
        if i not in kept or (helper and op.result(0).use_empty()):
            block.remove_op(op)
    copies = Counter(n for kernel in kernels for n in kernel.members if n.name not in CONSTANTS)
    _TRUTH.duplicated += sum(count > 1 for count in copies.values())
    _TRUTH.disguised += sum(node.disguised for kernel in kernels for node in kernel.outputs)
    _TRUTH.write()
    return kernels
