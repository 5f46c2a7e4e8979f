"""The size of report.html, and the time to write and open it, for a made-up model of many groups.

python benchmarks/report_size.py [--groups 20000] [--steps 3] [--ranks 1]
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from cinnbisect.analysis.diff import diff_runs
from cinnbisect.model.graph import Graph, Node, Source, Value
from cinnbisect.model.run import Call, Program, Run, RunInfo
from cinnbisect.model.tensor import ArrayTensor
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.pipeline.publish import publish

OPS = ("add", "multiply", "scale", "cast", "matmul", "transpose", "reshape", "layer_norm", "softmax", "gelu")
OPS_PER_GROUP = 3
SHAPE = (4, 16)


def made_up_program(groups, rng):
    """Names, attributes and edges are random, so that the page compresses no better than a real one."""
    ops, kernels = [], []
    for group in range(groups):
        first = group * OPS_PER_GROUP
        earlier = max(group - int(rng.integers(1, 30)), 0) * OPS_PER_GROUP
        for value in range(first, first + OPS_PER_GROUP):
            line = int(rng.integers(1, 900))
            source = Source(f"/models/block_{line % 7}.py", line, f"hidden = self.part_{line}(hidden, mask)")
            name, attrs = f"pd_op.{OPS[rng.integers(len(OPS))]}", f"axis=-1, scale={rng.random():.4f}"
            layer = f"/Encoder/Layer_{group // 40}/Linear_{group // 4}/"
            ops.append(Node(name, (value, earlier), (value + 1,), source=source, layer=layer, attrs=attrs))
        kernels.append(Node("made_up.kernel", (first, earlier), (first + OPS_PER_GROUP,)))
    values, ends = [Value("float32", SHAPE)] * (len(ops) + 1), ({"input:0": 0}, {"output:0": len(ops)})
    return Graph(ops, values, *ends), Graph(kernels, values, *ends)


def made_up_result(groups, steps, ranks):
    """Diff the kernels as if they were ops, which needs no replay, and then give each group its ops."""
    rng = np.random.default_rng(0)
    ops, kernels = made_up_program(groups, rng)
    base, other = Run(RunInfo("base")), Run(RunInfo("made-up"))
    program = Program("key", "model", kernels, kernels)
    for rank, step in np.ndindex(ranks, steps):
        left = rng.standard_normal((groups + 1, *SHAPE), np.float32)
        noise = 10 ** rng.uniform(-7, -5, (groups + 1, 1, 1)) * rng.standard_normal(left.shape)
        noise[groups // 2 :, :, -3:] *= 1e5
        noise[groups // 2, :, -3:] = 1
        for run, arrays in ((base, left), (other, left + noise.astype(np.float32))):
            tensors = {place * OPS_PER_GROUP: ArrayTensor(array) for place, array in enumerate(arrays)}
            run.calls.append(Call(program, tensors, step, rank))
    result = diff_runs(base, other)
    for group in result.groups:
        group.op_nodes = list(range(group.id * OPS_PER_GROUP, (group.id + 1) * OPS_PER_GROUP))
        nodes = [ops.nodes[index] for index in group.op_nodes]
        group.ops, group.sources, group.layer = (
            [n.name for n in nodes],
            [n.source for n in nodes],
            nodes[0].layer,
        )
    unfused = Program("key", "model", ops, ops)
    for call in base.calls:
        call.program = unfused
    return result, (base, other)


def time_in_browser(path):
    """Return wall and CPU seconds, to open the page and for a search."""
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        session = page.context.new_cdp_session(page)
        page.goto(path.parent.as_uri())  # starts the renderer
        session.send("Performance.enable")

        def clocks():
            metrics = {m["name"]: m["value"] for m in session.send("Performance.getMetrics")["metrics"]}
            return np.array([time.perf_counter(), metrics["ProcessTime"]])

        start = clocks()
        page.goto(path.as_uri())
        page.wait_for_selector("#graph a")
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        opened = clocks()
        page.fill("#search", "softmax gelu")
        return opened - start, clocks() - opened


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("groups", 20_000), ("steps", 3), ("ranks", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--keep", type=Path, help="copy the page here")
    args = parser.parse_args()
    start = time.process_time()
    result, runs = made_up_result(args.groups, args.steps, args.ranks)
    compared = time.process_time()
    with tempfile.TemporaryDirectory() as directory:
        publish(result, OutDir(Path(directory)), runs)
        writing, page = time.process_time() - compared, Path(directory, "report.html")
        print(f"{len(result.groups):,} groups, {args.steps} steps, {args.ranks} ranks: {result.verdict}")
        print(f"size     {page.stat().st_size / 1e6:.1f} MB")
        print(f"writing  {writing:.1f} CPU s, {writing / (compared - start):.0%} of making and diffing them")
        for name, (wall, cpu) in zip(("opening", "search"), time_in_browser(page)):
            print(f"{name:8} {wall:.2f} s, {cpu:.2f} CPU s in the renderer")
        if args.keep:
            shutil.copy(page, args.keep)


if __name__ == "__main__":
    main()
