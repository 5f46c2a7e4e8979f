"""Speed, memory and disk, each as a ratio to a yardstick measured in the same run.

Usage: python benchmarks/full_size.py [run] [stages] [fault] [budget] [ops] [watch] [diff] [walk] [help]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from cinnbisect.agent.common.store import TensorStore
from cinnbisect.agent.recording.writer import ProcessWriter
from cinnbisect.analysis.diff import diff_runs
from cinnbisect.formats import run_files
from cinnbisect.model.graph import Graph, Node, Value
from cinnbisect.model.run import Call, Program, Run, RunInfo
from cinnbisect.model.tensor import ArrayTensor
from cinnbisect.pipeline.fetch import disk_used

HERE = Path(__file__).resolve().parent
TESTS = HERE.parent / "tests"
BIN = Path(sys.executable).parent
ENV = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
ENV.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed copy has its bytecode, as NumPy does
MISSED = []

# A child's peak counts its parent's memory at the fork, so a small process does the measuring.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:])
print("peak KB", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def timed(*command, **env):
    """Return a command's wall time, and its output."""
    start = time.perf_counter()
    done = subprocess.run([str(word) for word in command], env=ENV | env, capture_output=True, text=True)
    return time.perf_counter() - start, done.stdout


def best_of_turns(*commands, rounds=7):
    """Return each command's best time. They take turns, so that none meets a slow spell alone."""
    times = [[timed(*command)[0] for command in commands] for _ in range(rounds)]
    return map(min, zip(*times))


def peak_mb(output):
    return int(re.findall(r"peak KB (\d+)", output)[-1]) / 1024


def show(what, figure, holds=True):
    print(f"{'ok  ' if holds else 'MISS'} {what}: {figure}", flush=True)
    if not holds:
        MISSED.append(what)


def report(out):
    return json.loads((out / "report.json").read_text())


def run(work):
    """The plain runs come before and after, because a shared machine's speed drifts."""
    before, output = timed(sys.executable, HERE / "bert_base.py")
    whole, _ = timed(BIN / "cinnbisect", "run", HERE / "bert_base.py", "--profile", "onednn", "--out", work)
    os.sync()  # or writing the recordings back would slow the yardstick
    after, _ = timed(sys.executable, HERE / "bert_base.py")
    result, ratio = report(work), whole / (before + after)
    coverage = (
        f"{result['verdict']}, {result['coverage']['checked']} of {result['coverage']['groups']} checked"
    )
    figure = f"{ratio:.2f} ({whole:.0f} s, {before:.0f} + {after:.0f} s; {coverage})"
    show("run / two plain runs", figure, ratio <= 1.5 and result["verdict"] == "match")
    peak = peak_mb((work / "onednn" / "log.txt").read_text())
    ratio = peak / peak_mb(output)
    show(
        "recorded / plain peak memory", f"{ratio:.2f} ({peak:.0f} MB, {peak_mb(output):.0f} MB)", ratio <= 1.4
    )
    show("its disk", f"{disk_used(work) / 1e6:.0f} MB", disk_used(work) <= 2e9)


def stages(work):
    """Without --profile, each call is compared with eager mode too."""
    before, _ = timed(sys.executable, HERE / "bert_base.py")
    whole, _ = timed(BIN / "cinnbisect", "run", HERE / "bert_base.py", "--out", work)
    ratio, verdict = whole / (2 * before), report(work)["verdict"]
    figure = f"{ratio:.2f} ({whole:.0f} s, {before:.0f} s; {verdict})"
    show("run of every stage / two plain runs", figure, ratio <= 2 and verdict == "match")


def planted(work, *options):
    """Return whether a fault in the middle of the backward pass is confirmed, and the figures."""
    command = ["run", HERE / "bert_base.py", "--profile", TESTS / "plugins" / "plant.yaml", *options]
    seconds, _ = timed(BIN / "cinnbisect", *command, "--out", work, PLANT="gelu_grad:5")
    result = report(work)
    found = [(finding["ops"], finding["confirmed"]) for finding in result["findings"]]
    checked = f"{result['coverage']['checked']} of {result['coverage']['groups']} checked"
    return found == [
        (["pd_op.gelu_grad"], True)
    ], f"{found}, {checked}, {disk_used(work) / 1e6:.0f} MB, {seconds:.0f} s"


def fault(work):
    confirmed, figure = planted(work)
    complete = not report(work)["coverage"]["unchecked"]
    show("one planted fault", figure, confirmed and complete and disk_used(work) <= 2e9)


def budget(work):
    confirmed, figure = planted(work, "--budget", "300MB")
    show("the same with --budget 300MB", figure, confirmed and disk_used(work) <= 300e6)


def ops(work):
    """Paddle's own time grows faster than the program does, so two plain runs are taken off each `run`."""
    plain, whole = {}, {}
    for count in (200, 2000):
        out = work / str(count)
        plain[count], output = timed(sys.executable, HERE / "many_ops.py", count)
        command = ["run", HERE / "many_ops.py", "--profile", "onednn", "--out", out, "--", count]
        whole[count], _ = timed(BIN / "cinnbisect", *command)
    result = report(out)
    for side, directory in (("base", "base"), ("other", "onednn")):
        seconds, peak = result[side]["seconds"], peak_mb((out / directory / "log.txt").read_text())
        ratio = seconds / plain[2000]
        show(
            f"2,000 ops, {directory} recording / plain",
            f"{ratio:.2f} ({seconds:.0f} s, {plain[2000]:.0f} s)",
            ratio <= 1.5,
        )
        ratio = peak / peak_mb(output)
        show("the same, peak memory", f"{ratio:.2f} ({peak:.0f} MB, {peak_mb(output):.0f} MB)", ratio <= 1.4)
    own = {count: whole[count] - 2 * plain[count] for count in whole}
    figure = f"{own[2000] / own[200]:.1f} ({own[2000]:.0f} s, {own[200]:.1f} s; {result['verdict']})"
    show(
        "run less two plain runs, 2,000 / 200 ops",
        figure,
        own[2000] <= 10 * own[200] and result["verdict"] == "match",
    )


def write_run(path, arrays):
    """Write a run whose ops each have one large output."""
    writer = ProcessWriter(path, 0, TensorStore(path / "tensors"))
    nodes = [{"name": "op", "outputs": [number]} for number in range(8)]
    graph = {"nodes": nodes, "values": [["float32", [1 << 26]]] * 8}
    call = writer.start_call(writer.add_program({"key": "key", "name": "large", "ops": graph}), 0)
    for number, array in enumerate(arrays):
        call.add(number, array, "float32")
    call.save()
    (path / run_files.MARKER).write_text('{"cinnbisect_run": 1}')
    run_files.write(path / "launch.json", run_files.LaunchFile(RunInfo(path.name), [writer.directory.name]))
    return list(json.loads((writer.directory / "call-0.json").read_text())["data"]["tensors"].values())


def diff(work):
    first = np.random.default_rng(0).standard_normal(1 << 26, np.float32)
    files = []
    for side, factor in (("base", 1), ("other", np.float32(1 + 2e-7))):
        entries = write_run(work / side, ((first + number) * factor for number in range(8)))
        files.append([str(work / side / "tensors" / entry["digest"]) for entry in entries])
    os.sync()
    loop = f"import numpy as np\nfor a, b in {list(zip(*files))}:\n "
    command = [BIN / "cinnbisect", "diff", work / "base", work / "other", "--out", work / "out", "--force"]
    naive, read, ours = best_of_turns(
        [sys.executable, "-c", loop + "np.allclose(np.fromfile(a, 'f4'), np.fromfile(b, 'f4'), 1e-3)"],
        [sys.executable, "-c", loop + "np.fromfile(a, 'f4'), np.fromfile(b, 'f4')"],
        command,
    )
    holds = naive / ours >= 3 and report(work / "out")["verdict"] == "match"
    show("diff speed / load and np.allclose", f"{naive / ours:.1f} ({ours:.2f} s, {naive:.2f} s)", holds)
    show("diff speed / plain read", f"{read / ours:.2f} ({read:.2f} s)")
    peak = peak_mb(timed(sys.executable, "-c", PEAK, *command)[1])
    show("diff peak memory", f"{peak:.0f} MB", peak < 300)


def chain(count):
    """Return two runs of a chain of ops. The second fuses them in fours, and has a fault near the end."""
    rng, values = np.random.default_rng(0), [Value("float32", (8,))] * (count + 1)
    tensors = {number: ArrayTensor(rng.standard_normal(8, np.float32)) for number in range(count + 1)}
    ends = {"input:0": 0}, {"output:0": count}
    ops = Graph([Node(f"op{n % 8}", (n,), (n + 1,)) for n in range(count)], values, *ends)
    nodes = []
    for n in range(0, count, 10):  # two opaque kernels that feed each other, then two surviving ops
        nodes += [Node("kernel", (n,), (n + 4,)), Node("kernel", (n + 4,), (n + 8,))]
        nodes += [Node(ops.nodes[at].name, (at,), (at + 1,), op=at) for at in (n + 8, n + 9)]
    compiled = {
        number: ArrayTensor(tensor.array() * np.float32(1 + 2e-7)) for number, tensor in tensors.items()
    }
    compiled[count] = ArrayTensor(tensors[count].array() + 1)
    base = Run(RunInfo("base"), [Call(Program("key", "chain", ops, ops), tensors)])
    return base, Run(
        RunInfo("fused"), [Call(Program("key", "chain", ops, Graph(nodes, values, *ends)), compiled)]
    )


def walk(_):
    times = []
    for count in (10_000, 100_000):
        runs, start = chain(count), time.process_time()
        result = diff_runs(*runs)
        times.append(time.process_time() - start)
        assert [finding.group for finding in result.findings] == [len(result.groups) - 1]
    ratio = times[1] / times[0]
    show("100,000 / 10,000 ops", f"{ratio:.1f} ({times[1]:.1f} s, {times[0]:.1f} s)", ratio < 15)


def watch(work):
    """Each launch times its own steps, which leaves start-up out."""
    script = HERE / "timed_example.py"
    record = [BIN / "cinnbisect", "record", script, "--profile", "onednn", "--force", "--out", work / "run"]
    rounds = []
    for _ in range(3):
        times = [timed(sys.executable, script)[1]]
        for options in (["--watch", "all"], ["--steps", "500"]):
            timed(*record, *options)
            times.append((work / "run" / "log.txt").read_text())
        rounds.append([float(re.search(r"steps took ([\d.]+)", text)[1]) for text in times])
    plain, watched, sampled = map(min, zip(*rounds))
    show(
        "a watched step / a plain one",
        f"{watched / plain:.2f} ({watched:.1f} s, {plain:.1f} s)",
        watched <= 2.5 * plain,
    )
    show("the steps before --steps 500 / plain ones", f"{sampled / plain:.2f}", sampled <= 1.25 * plain)


def help_(_):
    ours, numpy = best_of_turns([BIN / "cinnbisect", "--help"], [sys.executable, "-c", "import numpy"])
    show("--help / import numpy", f"{ours / numpy:.2f} ({ours * 1000:.0f} ms)", ours <= 2 * numpy)


if __name__ == "__main__":
    benchmarks = {
        part.__name__.rstrip("_"): part
        for part in (run, stages, fault, budget, ops, watch, diff, walk, help_)
    }
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as scratch:
            benchmarks[name](Path(scratch))
    sys.exit(bool(MISSED))
