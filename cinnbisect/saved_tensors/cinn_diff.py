"""Compare two directories of PaDiff's ``cinn_diff``, in topological order."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import networkx as nx

from cinnbisect.agent.common.compare import Comparison, Tolerance
from cinnbisect.analysis.diff import walk_runs
from cinnbisect.analysis.synthetic import Assembly
from cinnbisect.analysis.verdict import Assessment
from cinnbisect.analysis.walk.judge import THREADED_ELEMENTS
from cinnbisect.formats.foreign.padiff_cinn import (
    Cluster,
    Computation,
    SavedTensor,
    read_clusters,
    read_saved_tensors,
)
from cinnbisect.model.reasons import Code
from cinnbisect.model.run import Run, RunInfo
from cinnbisect.model.tensor import Tensor
from cinnbisect.numerics.compare import compare
from cinnbisect.numerics.identical import identical, identical_sets
from cinnbisect.report import wording

_LIMITS = "these dumps hold the last step alone, and nothing in them can be replayed"

T = TypeVar("T")
Tensors = TypeVar("Tensors", bound=tuple[Tensor, ...])


@dataclass(eq=False)
class _VariablePair:
    """A variable in both runs. One that is written in place has several of these."""

    name: str
    base: Tensor
    other: Tensor


@dataclass(eq=False)
class _Producer:
    """What can be blamed: a fusion group, a whole cluster, or an op outside CINN."""

    name: str
    ops: list[str]
    inputs: list[_VariablePair]
    outputs: list[_VariablePair]
    guessed: list[_VariablePair] = field(default_factory=list)  # inputs that it may or may not read


class _SavedDirectory:
    def __init__(self, root: Path) -> None:
        self.all = read_saved_tensors(root)
        self._by_variable: dict[str, list[SavedTensor]] = defaultdict(list)
        for saved in self.all:
            self._by_variable[saved.variable].append(saved)

    def find(self, names: Sequence[str], ops: Sequence[str], written: bool) -> Tensor | None:
        """Prefer the file of one of ``ops``: an optimizer, say, saves a later state under the same name."""
        files = [saved for name in names for saved in self._by_variable.get(name, ())]

        def fit(saved: SavedTensor) -> tuple[bool, bool]:
            return saved.op in ops or saved.op.startswith("cinn_"), saved.written == written

        return max(files, key=fit).tensor if files else None


class _VariableGraph:
    def __init__(self, base: Path, other: Path, tolerance: Tolerance) -> None:
        self._base, self._other, self._tolerance = _SavedDirectory(base), _SavedDirectory(other), tolerance
        self._merge_identical_files()
        self.compared: dict[tuple[Tensor, Tensor], Comparison] = {}  # so that the walk need not read again
        self.clusters = read_clusters(other) or read_clusters(base)
        self.missing: list[str] = []  # results that one run alone has saved
        self._written: dict[str, _VariablePair] = {}
        self.producers = [producer for cluster in self.clusters for producer in self._cluster(cluster)]
        self.producers += self._plain_ops()

    def _merge_identical_files(self) -> None:
        files, by_variable = [*self._base.all, *self._other.all], defaultdict(list)
        for saved in files:
            by_variable[saved.variable].append(saved.tensor)
        first = representatives(by_variable.values())
        for saved in files:
            saved.tensor = first[saved.tensor]

    def _pair(self, name: str, cluster: Cluster, written: bool) -> _VariablePair | None:
        names = [name, cluster.cinn_names.get(name, name)]
        ops = [cluster.makers[name]] if written and name in cluster.makers else cluster.ops
        base, other = (side.find(names, ops, written) for side in (self._base, self._other))
        return _VariablePair(name, base, other) if base and other else None

    def _cluster(self, cluster: Cluster) -> list[_Producer]:
        paddle = {cinn: name for name, cinn in cluster.cinn_names.items()}
        parts = [
            Computation(g.name, g.ops, *([paddle.get(n, n) for n in side] for side in (g.inputs, g.outputs)))
            for g in cluster.groups
        ] or [cluster]
        makers = {name: part for part in parts for name in part.outputs}
        saved = {name: found for name in makers if (found := self._pair(name, cluster, True))}
        self.missing += [name for name in cluster.outputs if name not in saved]
        self._written.update(saved)
        producers = []
        for part in (part for part in parts if any(name in saved for name in part.outputs)):
            # A group whose result was not saved can only be judged together with the one that reads it.
            chain, inputs = [part], {}
            for member in chain:
                for name in member.inputs:
                    if name in makers and name not in saved and makers[name] is not member:
                        chain += [makers[name]] * (makers[name] not in chain)
                    elif name not in inputs:
                        made = saved.get(name) if makers.get(name, member) is not member else None
                        inputs[name] = made or self._pair(name, cluster, False)
            chain.reverse()
            name = cluster.name if part is cluster else f"{cluster.name}/{'+'.join(p.name for p in chain)}"
            ops, outputs = [op for p in chain for op in p.ops], [saved[n] for n in part.outputs if n in saved]
            producers.append(_Producer(name, ops, [found for found in inputs.values() if found], outputs))
        return producers

    def _plain_ops(self) -> list[_Producer]:
        """Return the ops outside CINN.

        A file's name has an op's type, but not which op of that type it was. So an output of `relu`
        may have been computed from any saved input of a `relu`.
        """
        base = {(saved.op, saved.written, saved.variable): saved.tensor for saved in self._base.all}
        covered = set(self._written)
        known = [{saved.variable for saved in side.all} for side in (self._base, self._other)]
        inner = {name for c in self.clusters for name in (*c.makers, *c.cinn_names.values())}
        inner |= {name for c in self.clusters for group in c.groups for name in group.outputs}
        fused = any(saved.op.startswith("cinn_") for saved in self._other.all) or self.clusters
        self.missing += sorted(known[1] - known[0] - inner if fused else known[0] ^ known[1])
        reads: dict[str, list[_VariablePair]] = defaultdict(list)
        producers = []
        for saved in self._other.all:
            name, key = saved.variable, (saved.op, saved.written, saved.variable)
            counterpart = base.get(key) or self._base.find([name], [], saved.written)
            if counterpart is None or (saved.written and name in covered and saved.op.startswith("cinn_")):
                continue
            pair = _VariablePair(name, counterpart, saved.tensor)
            if saved.written:
                self._written.setdefault(name, pair)
                producers.append(_Producer(saved.op, [saved.op], [], [pair], guessed=reads[saved.op]))
            else:
                reads[saved.op].append(pair)
        read = [pair for found in reads.values() for pair in found]
        inputs = (*read, *(pair for producer in self.producers for pair in producer.inputs))
        given = {pair.name: pair for pair in inputs if pair.name not in self._written}
        pairs = ((pair.base, pair.other) for pair in read)
        self.compared = _for_each(partial(compare, tolerance=self._tolerance), pairs)
        seen = {pair: self.compared[pair.base, pair.other] for pair in read}
        # An op is blamed only if none of its possible inputs explains its error, so the worst one decides.
        for producer in producers:
            others = [pair for pair in producer.guessed if pair.name != producer.outputs[0].name]
            producer.inputs = heapq.nlargest(1, others, lambda p: (not seen[p].agrees, seen[p].error))
        return [*(_Producer("input", [], [], [pair]) for pair in given.values()), *producers]

    def in_order(self) -> list[_Producer]:
        """Sort topologically. Guessed inputs and writes in place make cycles, which keep the files' order."""
        writers: dict[str, int] = {}
        for index, producer in enumerate(self.producers):
            for pair in producer.outputs:
                writers.setdefault(pair.name, index)
        graph: nx.DiGraph[int] = nx.DiGraph()
        graph.add_nodes_from(range(len(self.producers)))
        for index, producer in enumerate(self.producers):
            graph.add_edges_from((writers[p.name], index) for p in producer.inputs if p.name in writers)
        merged = nx.condensation(graph)
        members = {node: sorted(merged.nodes[node]["members"]) for node in merged}
        order = nx.lexicographical_topological_sort(merged, lambda node: members[node][0])
        return [self.producers[index] for node in order for index in members[node]]


def compare_directories(base: Path, other: Path, tolerance: Tolerance) -> Assessment:
    graph, assembly = _VariableGraph(base, other, tolerance), Assembly()
    producers, latest = graph.in_order(), dict[str, int]()
    for producer in producers:
        inputs = [_read(assembly, latest, pair) for pair in producer.inputs]
        outputs = [assembly.value(pair.base, pair.other, pair.name) for pair in producer.outputs]
        latest.update(zip((pair.name for pair in producer.outputs), outputs))
        assembly.node(producer.name, inputs, outputs)
    calls = assembly.calls("cinn_diff")
    left, right = (Run(RunInfo(p.resolve().name, str(p), ""), [c]) for p, c in zip((base, other), calls))
    result = walk_runs(left, right, tolerance, compared=graph.compared)
    for group in result.groups:
        group.ops = producers[group.kernel_nodes[0]].ops or group.ops
    for finding in result.findings:
        finding.ops = result.groups[finding.group].ops
        finding.note = f"the variable is {assembly.labels[finding.value.value]}" if finding.value else ""
    result.steps, result.notices = [], [*result.notices, _LIMITS]
    if not producers:
        text = "the two directories have no saved variable in common. Give two runs of the same script"
        result.rule_out_match(text, first=True)
    elif result.unchecked:
        name = result.groups[min(result.unchecked)].kernels[0]
        text = f"{name} differs and cannot be blamed. To rerun its ops, use `cinnbisect run` on the script"
        result.rule_out_match(text, first=True)
    if graph.missing:
        text = f"only one run saved {wording.listed(graph.missing)}. Save the same variables in both"
        result.rule_out_match(text, Code.PARTLY_COMPARED)
    return result


def _read(assembly: Assembly, latest: dict[str, int], pair: _VariablePair) -> int:
    """Return an input's value: its last writer's, unless the variable has been overwritten since."""
    number = latest.get(pair.name)
    if number is not None and all(
        identical(side[number], tensor) for side, tensor in zip(assembly.tensors, (pair.base, pair.other))
    ):
        return number
    return assembly.value(pair.base, pair.other, pair.name)


def representatives(candidates: Iterable[Sequence[Tensor]]) -> dict[Tensor, Tensor]:
    """Map each tensor to the first in its list that is identical to it. Comparing those two is then free.

    Paddle saves a variable for the op that writes it, and again for each kind of op that reads it.
    """
    found = _for_each(lambda *tensors: identical_sets(tensors), map(tuple, candidates))
    return {tensor: same[0] for sets in found.values() for same in sets for tensor in same}


def _for_each(job: Callable[..., T], items: Iterable[Tensors]) -> dict[Tensors, T]:
    """Read large files on two threads, the largest first, so that both end at about the same time."""
    ordered = sorted(dict.fromkeys(items), key=lambda tensors: -tensors[0].size)
    large = [tensors for tensors in ordered if tensors[0].size >= THREADED_ELEMENTS]
    with ThreadPoolExecutor(2) as pool:
        found = dict(zip(large, pool.map(lambda tensors: job(*tensors), large)))
    return found | {tensors: job(*tensors) for tensors in ordered[len(large) :]}
