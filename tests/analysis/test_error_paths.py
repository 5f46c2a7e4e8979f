"""Which groups inherit an error, on fake programs whose kernels are their ops."""

import numpy as np
from fakes import fake_base_run, fake_compiled_run, fake_replayer

from cinnbisect.analysis.diff import diff_runs
from cinnbisect.model.graph import Graph, Node, Source, Value
from cinnbisect.model.run import Call, Program, Run, RunInfo
from cinnbisect.model.tensor import ArrayTensor


def fake_program(name, *nodes):
    """Value 0 is the input and value 1 a parameter. Each node is its input, and then its phase."""
    made = [
        Node("op", (read,), (n + 2,), phase, block=phase, source=Source("m.py", n + 1))
        for n, (read, phase) in enumerate(nodes)
    ]
    graph = Graph(made, [Value("float32", (4,))] * (len(made) + 2), {"input:0": 0, "param:w": 1})
    graph.outputs = {"state:param:w": 1}  # a recording has this also for a parameter that nothing writes
    return Program(name, name, graph, graph)


def compared(*calls):
    """Each call is a program, a step, and the values in which the compiled run differs."""
    base, other = Run(RunInfo("base")), Run(RunInfo("other"))
    for program, step, differing in calls:
        for run, off in ((base, ()), (other, differing)):
            values = range(len(program.ops.values))
            tensors = {v: ArrayTensor(np.full(4, v + 1 + 50 * (v in off), np.float32)) for v in values}
            run.calls.append(Call(program, tensors, step))
    result = diff_runs(base, other)
    return [(group.status, group.cause) for group in result.groups], [f.inherited_by for f in result.findings]


EVAL = fake_program("eval", (0, "forward"), (2, "forward"))
TRAIN = fake_program("train", (1, "forward"), (0, "forward"), (3, "backward"))


def test_an_evaluation_cannot_reach_the_parameters():
    statuses, heirs = compared((EVAL, 0, {2, 3}), (TRAIN, 1, {1, 2}))
    assert [status for status, _ in statuses] == ["wrong", "inherits", "unchecked", "agrees", "agrees"]
    assert heirs == [1]


def test_the_script_passes_an_error_on_as_an_input():
    statuses, heirs = compared((EVAL, 0, {2, 3}), (TRAIN, 0, {0, 3, 4}))
    assert statuses == [("wrong", 0), ("inherits", 0), ("agrees", None), ("inherits", 0), ("inherits", 0)]
    assert heirs == [3]


def test_an_earlier_group_inherits_through_the_parameters_and_is_counted():
    statuses, heirs = compared((TRAIN, 0, {3, 4}), (TRAIN, 1, {1, 2, 3, 4}))
    assert (statuses, heirs) == ([("inherits", 1), ("wrong", 1), ("inherits", 1)], [2])


def test_each_group_inherits_from_the_fault_on_its_own_branch():
    forks = fake_program("forks", (0, "forward"), (1, "forward"), (2, "forward"), (3, "forward"))
    statuses, heirs = compared((forks, 0, {2, 3, 4, 5}))
    assert statuses == [("wrong", 0), ("wrong", 1), ("inherits", 0), ("inherits", 1)]
    assert heirs == [1, 1]


def test_the_same_fault_in_a_second_compilation_is_wrong_there_too():
    again = fake_program("eval of another shape", (0, "forward"), (2, "forward"))
    statuses, heirs = compared((EVAL, 0, {2, 3}), (again, 1, {2, 3}))
    assert (statuses, heirs) == ([("wrong", 0), ("inherits", 0)] * 2, [2])


def test_the_readers_of_a_fault_inherit_it_in_a_call_that_the_base_run_lacks():
    nodes = [Node("grow", (0,), (2,)), Node("grow", (1,), (3,)), Node("add", (2, 3), (4,))]
    ops = Graph(nodes, [Value("float32", (24,))] * 5, {"input:0": 0, "input:1": 1}, {"output:0": 4})
    kernels = Graph(
        [Node(n.name, n.inputs, n.outputs, op=i) for i, n in enumerate(nodes)],
        ops.values,
        ops.inputs,
        ops.outputs,
    )
    compiled = fake_compiled_run(ops, kernels, [range(n, n + 1) for n in range(3)], {0: "tail"}, (0, 1))
    groups = diff_runs(fake_base_run(ops), compiled, replayer=fake_replayer).groups
    late = [(group.checks[1].base_call, group.checks[1].status) for group in groups]
    assert late == [(None, "wrong"), (None, "agrees"), (None, "inherits")]
