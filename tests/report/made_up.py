"""Made-up runs of a chain of ops, for reports that no small real model gives."""

import json

import msgspec
import numpy as np

from cinnbisect.agent.common.store import TensorStore
from cinnbisect.agent.recording.writer import ProcessWriter
from cinnbisect.analysis.diff import diff_runs
from cinnbisect.formats import run_files
from cinnbisect.formats.run_dir import open_run
from cinnbisect.model.graph import Graph, Node, Source, Value
from cinnbisect.model.run import Call, Program, Run, RunInfo
from cinnbisect.model.tensor import ArrayTensor
from cinnbisect.pipeline.out_dir import claim
from cinnbisect.pipeline.publish import publish


def tail_fault(array):
    array.reshape(-1)[-5:] += 100
    return array


def fake_runs(length=6, wrong=3, shape=(4, 8), steps=1, ranks=1, text="", dtype="float32", fault=tail_fault):
    """Op ``wrong`` errs on the last rank at the last step; a dict gives an op for each rank.

    ``text`` goes into every name.
    """
    faults = wrong if isinstance(wrong, dict) else {ranks - 1: wrong}
    nodes = [
        Node(
            f"pd_op.add{n}{text}",
            (n,),
            (n + 1,),
            source=Source(f"/m/{text}f.py", n + 1, f"x += 1{text}"),
            layer=text,
        )
        for n in range(length)
    ]
    values = [Value(np.dtype(dtype).name, shape)] * (length + 1)
    graph = Graph(nodes, values, {"input:0": 0}, {"output:0": length})
    program, runs = Program("key", f"net{text}", graph, graph), []
    for name in ("base", "other"):
        runs.append(Run(RunInfo(name + text, flags={"FLAGS_same": "1", f"FLAGS_own{text}": name})))
        for rank, step in np.ndindex(ranks, steps):
            arrays = [np.full(shape, step + 10 * rank, dtype)]
            for number in range(length):
                arrays.append(arrays[-1] + np.ones((), dtype))
                if (name, number, step) == ("other", faults.get(rank), steps - 1):
                    arrays[-1] = fault(arrays[-1])
            tensors = {value: ArrayTensor(array) for value, array in enumerate(arrays)}
            runs[-1].calls.append(Call(program, tensors, step, rank))
    return tuple(runs)


def save(run, path, budget=float("inf")):
    store, writers = TensorStore(path / "tensors", budget), {}
    for call in run.calls:
        if call.rank not in writers:
            writers[call.rank] = ProcessWriter(path, call.rank, store)
            writers[call.rank].facts["flags"] = run.info.flags
            writers[call.rank].add_program(
                {"key": "key", "name": call.program.name, "ops": msgspec.to_builtins(call.program.ops)}
            )
        writer = writers[call.rank].start_call(0, call.step)
        for value, tensor in call.tensors.items():
            writer.add(value, tensor.array(), tensor.dtype)
        writer.save()
    (path / run_files.MARKER).write_text(json.dumps({"cinnbisect_run": run_files.RUN_FORMAT}))
    run_files.write(
        path / "launch.json", run_files.LaunchFile(run.info, [w.directory.name for w in writers.values()])
    )
    return open_run(path)


def published(out, runs, budget=float("inf"), edit=None):
    """Write ``out`` as ``cinnbisect run`` would. ``edit`` may change the result first."""
    with claim(out) as directory:
        stored = [save(run, directory.own(name), budget) for name, run in zip(("base", "other"), runs)]
        result = diff_runs(*stored)
        if edit:
            edit(result)
        publish(result, directory)
    return out
