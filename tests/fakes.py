"""Fake programs, a fake fusing compiler and a fake replayer in NumPy, for the logic of the walk."""

import random
from pathlib import Path

import numpy as np

from cinnbisect.model.graph import Graph, Node, Source, Value
from cinnbisect.model.run import Call, Program, Run, RunInfo
from cinnbisect.model.tensor import ArrayTensor

SIZE = 24
# Nothing here saturates or cancels, so an error in any value reaches the program's outputs.
OPS = {
    "grow": lambda x: 0.8 * x + 0.3 * np.sin(x) + 0.2,
    "turn": lambda x: np.roll(x, 1) * 0.9,
    "mix": lambda x, y: 0.7 * x + 0.45 * y[::-1],
    "blend": lambda x, y: 0.6 * np.roll(x, 2) - 0.55 * y,
}
FAULTS = {
    "tail": lambda x: np.concatenate([x[:-3], x[-3:] + 3]),
    "zero": np.zeros_like,
    "nan": lambda x: np.where(np.arange(SIZE) == 5, np.nan, x),
    "scale": lambda x: x * 1.5,
    "inverted": lambda x: x * -1.5,
    "shifted": lambda x: np.roll(x, 1),
    "garbage": np.ones_like,
}
# For programs that a test spells out, and for the faults that the walk alone need not find.
MORE_OPS = {"add": lambda x, y: x + y, "zero": lambda x: 0 * x}
MORE_FAULTS = {"sign": np.negative, "slight": lambda x: x * 1.0002}


def fake_program(seed, length):
    """Return a random graph in which each op reads the one before it."""
    rng, nodes = random.Random(seed), []
    for index in range(length):
        name = rng.choice(sorted(OPS))
        inputs = (index + 1, rng.randrange(max(index - 4, 0), index + 1))[: OPS[name].__code__.co_argcount]
        nodes.append(Node(name, inputs, (index + 2,), source=Source("fake.py", index + 1)))
    values = [Value("float32", (SIZE,))] * (length + 2)
    return Graph(nodes, values, {"input:0": 0, "input:1": 1}, {"output:0": length + 1})


def fake_fuse(ops, seed):
    """Cut a program into opaque kernels. Return their graph and each one's ops."""
    rng, bodies, start = random.Random(seed), [], 0
    while start < len(ops.nodes):
        bodies.append(range(start, min(start + rng.randint(1, 4), len(ops.nodes))))
        start = bodies[-1].stop
    kernels = []
    for number, body in enumerate(bodies):
        made = [index + 2 for index in body]
        inputs = dict.fromkeys(v for index in body for v in ops.nodes[index].inputs if v not in made)
        outputs = [v for v in made if max(ops.consumers.get(v, [body.stop])) >= body.stop]
        kernels.append(Node(f"kernel{number}", tuple(inputs), tuple(outputs)))
    return Graph(kernels, ops.values, ops.inputs, ops.outputs), bodies


def _inputs(seed):
    return dict(enumerate(np.random.default_rng(seed).standard_normal((2, SIZE), np.float32)))


def _compute(ops, indices, known):
    for index in indices:
        node = ops.nodes[index]
        known[node.outputs[0]] = (OPS | MORE_OPS)[node.name](*(known[value] for value in node.inputs))
    return known


def _run(name, program, steps):
    tensors = ({value: ArrayTensor(array) for value, array in step.items()} for step in steps)
    return Run(RunInfo(name), [Call(program, found, step) for step, found in enumerate(tensors)])


def fake_base_run(ops, data=(0,)):
    steps = [_compute(ops, range(len(ops.nodes)), _inputs(seed)) for seed in data]
    return _run("base", Program("key", "fake", ops, ops, Path("fake")), steps)


def fake_compiled_run(ops, kernels, bodies, faults=None, data=(0,)):
    """Kernels compute in float64 and round once. ``faults`` maps a kernel's number to a kind."""
    steps = []
    for seed in data:
        known = _inputs(seed)
        for number, (kernel, body) in enumerate(zip(kernels.nodes, bodies)):
            inner = _compute(ops, body, {value: known[value].astype("float64") for value in kernel.inputs})
            if number in (faults or {}):
                inner[kernel.outputs[-1]] = (FAULTS | MORE_FAULTS)[faults[number]](inner[kernel.outputs[-1]])
            known.update({value: inner[value].astype("float32") for value in kernel.outputs})
        steps.append(known)
    return _run("fused", Program("key", "fake", ops, kernels), steps)


def fake_replayer(program, feeds, wanted, wide):
    known, ops = {value: tensor.array() for value, tensor in feeds.items()}, program.ops

    def value_of(value):
        if value not in known:
            node = ops.producer(value)
            known[value] = (OPS | MORE_OPS)[node.name](*map(value_of, node.inputs))
        return known[value]

    return {value: ArrayTensor(value_of(value)) for value in wanted}
