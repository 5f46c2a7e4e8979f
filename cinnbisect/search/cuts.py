"""Where in a recording a fault lies, and the parts of the program around it that can be cut out."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import networkx as nx

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.agent.common.minimize import Choice
from cinnbisect.analysis.align.calls import CallPair, pair_calls
from cinnbisect.model.errors import ReplayError
from cinnbisect.model.graph import Graph, Node, Source
from cinnbisect.model.result import Finding, Result
from cinnbisect.model.run import Program, Run
from cinnbisect.model.tensor import Tensor, View, is_inexact
from cinnbisect.numerics.compare import compare

# Some kernels go wrong only once they have cached something. Every such fault seen so far showed by
# the third call.
MAX_CALLS = 3


@dataclass(frozen=True)
class ProgramPart:
    """A part of a program that can run alone: its ops, by position, and the values that enter and leave."""

    ops: Choice  # with the constants, and the producers of what was not recorded
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    judged: tuple[int, ...]  # the outputs that must show the fault; the others are only kept alive
    # Results of writes in place that nothing reads. Those among the outputs are read from the written input.
    written: tuple[int, ...] = ()


@dataclass(eq=False)
class Site:
    """The place of a fault: a program, the recorded values of its calls, and the ops to start from."""

    program: Program
    calls: list[Mapping[int, Tensor]]  # by value of the program's ops; the faulty call comes last
    suspects: Choice
    target: int | None = None  # the wrong value
    block: str = "forward"
    # Set if the fault is in how forward ops are differentiated: the incoming gradient of each result.
    gradients: dict[int, int] | None = None
    given: frozenset[int] = frozenset()  # dropout masks, which are fed and never drawn
    crashes: bool = False  # so no value has to be compared
    overwrites: bool = False  # the suspects compute their own results rightly, but destroy another value
    barred: set[int] = field(default_factory=set)  # ops that a growing cut must not take in

    @property
    def graph(self) -> Graph:
        return self.program.ops

    @cached_property
    def _constants(self) -> set[int]:
        return self._computed_from(set())

    @cached_property
    def parameters(self) -> set[int]:
        """Return the values that a reproducer must declare as parameters.

        Some passes fuse an op only if its weight is a parameter. A value that is computed from parameters
        alone counts too, since constant folding turns it into one.
        """
        named = {value for label, value in self.graph.inputs.items() if label.startswith("param:")}
        return self._computed_from(named) - self._constants

    def _computed_from(self, roots: set[int]) -> set[int]:
        found = set(roots)
        for node in self.graph.nodes:
            if node.kind in ("compute", "constant") and found.issuperset(node.inputs):
                found.update(node.outputs)
        return found

    def _is_recorded(self, value: int) -> bool:
        return all(value in call and call[value].stored for call in self.calls)

    def cut(self, chosen: Choice, lean: bool) -> ProgramPart:
        """Cut some ops out. An operand that was recorded becomes an input; any other brings its op along.

        A value that is read both inside and outside the cut is an output, unless the cut is ``lean``.
        """
        graph, ops, inputs = self.graph, set(chosen), set()
        waiting = [value for index in chosen for value in graph.nodes[index].inputs]
        while waiting:
            value = waiting.pop()
            producer = graph.producers.get(value)
            if producer in ops:
                continue
            if value not in self._constants and self._is_recorded(value):
                inputs.add(value)
            elif producer is None or graph.nodes[producer].kind not in ("compute", "constant"):
                raise ReplayError("an input was not recorded, or did not fit the disk budget")
            else:
                ops.add(producer)
                waiting += graph.nodes[producer].inputs
        made = [value for index in chosen for value in graph.nodes[index].outputs]
        inputs |= self.given.intersection(made)
        leaving = [value for value in made if value not in inputs and self._leaves(value, ops)]
        # Nothing reads the result of a running statistic's update. As an output it would fuse otherwise.
        written = tuple(v for v in leaving if (self.crashes or v == self.target) and self._is_only_written(v))
        leaving = [value for value in leaving if value not in written or value == self.target]
        judged = self._judged(made, leaving)
        kept = [v for v in leaving if not (lean and ops.intersection(graph.consumers.get(v, ())))]
        outputs = tuple(dict.fromkeys([*judged, *kept]))
        return ProgramPart(tuple(sorted(ops)), tuple(sorted(inputs)), outputs, judged, written)

    def _is_only_written(self, value: int) -> bool:
        labels = [label for label, found in self.graph.outputs.items() if found == value]
        return value not in self.graph.consumers and all(label.startswith("state:") for label in labels)

    def _leaves(self, value: int, ops: set[int]) -> bool:
        return value in self.graph.output_values or not ops.issuperset(self.graph.consumers.get(value, ()))

    def _judged(self, made: list[int], leaving: list[int]) -> tuple[int, ...]:
        """Choose the outputs to compare: the wrong value, or once its op is dropped the suspects' others.

        A neighbour's output is not compared, or the reduction could end at another fault than it began.
        But an overwrite shows only in its neighbours, so all outputs count while the writer is in the cut.
        """
        if self.overwrites:
            has_writer = any(self.graph.producers[value] in self.suspects for value in made)
            return tuple(leaving) if has_writer else ()
        if self.target in made:
            return (self.target,)
        own = [value for value in leaving if self.graph.producers[value] in self.suspects]
        if self.gradients is not None:
            seeded = [value for value in made if value in self.gradients]
            return tuple([value for value in seeded if value in own] or seeded)
        if self.target is None:  # a cut may hold all readers of the suspects, where a crash needs them
            return tuple(own or (leaving if self.crashes else ()))
        # If the wrong value is a float, compare only floats: mere rounding can flip an element of a mask.
        inexact = is_inexact(self.graph.values[self.target].dtype)
        return tuple(value for value in own if is_inexact(self.graph.values[value].dtype) or not inexact)

    def usable(self) -> list[int]:
        """Constants come along with their readers, unless the fault lies among them, as in a fixed table."""
        among_constants = any(self._constants.issuperset(self.graph.nodes[i].outputs) for i in self.suspects)
        return [
            index
            for index, node in enumerate(self.graph.nodes)
            if node.block == self.block
            and node.kind == "compute"
            and index not in self.barred
            and (self.gradients is None or node.phase == "forward")
            and (among_constants or not self._constants.issuperset(node.outputs))
        ]

    def growing(self) -> Iterator[Choice]:
        """Yield the suspects, then with neighbours at twice the distance each time, then the whole block."""
        everything = sorted({*self.usable(), *self.suspects})
        links: nx.Graph[object] = nx.Graph()
        links.add_edges_from(("start", index) for index in self.suspects)
        for index in everything:
            node = self.graph.nodes[index]
            values = (value for value in (*node.inputs, *node.outputs) if value not in self._constants)
            links.add_edges_from((index, ("value", value)) for value in values)
        distances = nx.single_source_shortest_path_length(links, "start")
        # The graph links ops through their values, so an op `radius` ops away is `2 * radius + 1` links away.
        last, radius = self.suspects, 1
        yield last
        while len(last) < len(everything):
            near = tuple(i for i in everything if i in distances and distances[i] <= 2 * radius + 1)
            last, radius = near if near != last else tuple(everything), radius * 2
            yield last


def crash_sites(base: Run, decomposes: bool, lines: Collection[Source]) -> list[Site]:
    """A crash leaves no finding, so each block of each program is a suspect, in order of execution.

    Where the compiler has named the ``lines`` of the group that it failed on, a cut grows from their ops.
    """
    named = {(source.file, source.line) for source in lines}
    sites = []
    for program in dict.fromkeys(call.program for call in base.calls):
        if program.replay is not None and program.kernels is program.ops:
            calls = [call.tensors for call in base.calls if call.program is program][:MAX_CALLS]
            for block in dict.fromkeys(node.block for node in program.ops.nodes):
                site = Site(program, calls, (), block=block, crashes=True)
                sources = {index: program.ops.nodes[index].source for index in site.usable()}
                near = (i for i, source in sources.items() if source and (source.file, source.line) in named)
                site.suspects = tuple(near) or tuple(sources)
                if decomposes and block == "backward":
                    with contextlib.suppress(ReplayError):
                        _move_to_forward_ops(site)
                sites.append(site)
    return sites


def finding_site(result: Result, base: Run, other: Run, decomposes: bool) -> Site:
    """Return the site of the first finding. With ``decomposes``, the base holds undecomposed ops."""
    finding, pairs = result.findings[0], pair_calls(base, other)[0]
    pair = next((pair for pair in pairs if pair.index == finding.call), None)
    if pair is None or not _fits(finding, pair.programs.base.ops):
        raise ReplayError("the report does not describe these runs")
    program = pair.programs.base
    if program.replay is None:
        raise ReplayError("its program was not saved for replay")
    graph = program.ops
    target = finding.value.base_value if finding.value else None
    suspects = {*finding.op_nodes, *([graph.producers[target]] if target in graph.producers else [])}
    suspects = {index for index in suspects if graph.nodes[index].kind != "constant"} or suspects
    if not suspects:
        raise ReplayError("the finding names no op")
    site = Site(program, _calls(finding, pair, pairs), tuple(sorted(suspects)), target)
    site.block, site.overwrites = graph.nodes[max(suspects)].block, finding.kind == "overwrite"
    fed = {feed.base_value for feed in finding.feeds}
    masks = (
        graph.nodes[index].outputs[-1] for index in suspects if graph.nodes[index].name == "pd_op.dropout"
    )
    site.given = frozenset(mask for mask in masks if mask in fed)
    same = {other.index for other in pairs if other.programs is pair.programs}
    site.barred = {i for later in result.findings[1:] if later.call in same for i in later.op_nodes}
    if decomposes and finding.phase == "backward":
        _move_to_forward_ops(site)
    return site


def _fits(finding: Finding, graph: Graph) -> bool:
    values = [pair.base_value or 0 for pair in (*finding.feeds, *filter(None, [finding.value]))]
    return all(0 <= index < len(graph.nodes) for index in finding.op_nodes) and all(
        0 <= value < len(graph.values) for value in values
    )


def _calls(finding: Finding, pair: CallPair, pairs: list[CallPair]) -> list[Mapping[int, Tensor]]:
    """Return the values of the faulty call, after those of up to two earlier calls of its program.

    The group's inputs are the compiled run's own, on which it went wrong. All others are the base run's.
    """
    values = dict(pair.base_values)
    for feed in finding.feeds:
        if feed.base_value is not None and feed.value in pair.call.tensors:
            own = _as_the_base_has_it(pair.call.tensors[feed.value], values.get(feed.base_value))
            values.update({feed.base_value: own} if own else {})
    earlier = [
        other.base_values if any(tensor.stored for tensor in other.base_values.values()) else values
        for other in pairs[: pairs.index(pair)]
        if other.programs is pair.programs and other.call.rank == pair.call.rank
    ]
    # With a late `--steps` the earlier calls ran unrecorded, so the faulty call's values stand in for them.
    count = min(max(len(earlier), finding.step) + 1, MAX_CALLS)
    return [*[values] * count, *earlier, values][-count:]


def _as_the_base_has_it(tensor: Tensor, base: Tensor | None) -> Tensor | None:
    """A compiler may pass a value on in another shape, or negated."""
    if not tensor.stored or (base is not None and (base.dtype, base.size) != (tensor.dtype, tensor.size)):
        return None
    if base is None:
        return tensor
    views = [View(tensor, base.shape, negated) for negated in (False, True)[: 1 + is_inexact(base.dtype)]]
    return min(views, key=lambda view: compare(base, view, Tolerance()).mean_abs)


def _move_to_forward_ops(site: Site) -> None:
    """Make the suspects the forward ops behind a wrong gradient.

    Decomposition splits a forward op and differentiates the pieces. It never sees the base's gradient op,
    so a cut that holds only that op would not show the fault.
    """
    graph = site.graph
    origins = {graph.nodes[index].origin.partition(".")[0] for index in site.suspects} - {""}
    origins |= _origins_of_terms(graph, site.suspects)
    forward = [i for i, node in enumerate(graph.nodes) if node.origin in origins and node.kind != "constant"]
    if not forward:
        raise ReplayError("the forward op of its gradient is unknown")
    site.suspects, site.target, site.block = tuple(forward), None, graph.nodes[forward[-1]].block
    site.gradients, by_origin = {}, defaultdict(list)
    for node in graph.nodes:
        by_origin[node.origin].append(node)
    for origin in origins:
        site.gradients |= _incoming_gradients(site, by_origin[origin], by_origin[f"{origin}.grad"])


def _origins_of_terms(graph: Graph, suspects: Choice) -> set[str]:
    """Any reader of a value may add a term to its gradient, even one that adds none in the base."""
    summed = {graph.nodes[i].origin.removesuffix(".sum") for i in suspects if ".sum" in graph.nodes[i].origin}
    values = (value for node in graph.nodes if node.origin in summed for value in node.outputs)
    readers = {graph.nodes[index].origin for value in values for index in graph.consumers.get(value, ())}
    return readers & {node.origin.removesuffix(".grad") for node in graph.nodes if ".grad" in node.origin}


def _incoming_gradients(site: Site, forward: list[Node], backward: list[Node]) -> dict[int, int]:
    """Pair an op's outputs, in order, with the gradients of their type that its backward ops read."""
    graph, tensors = site.graph, site.calls[-1]
    seeds = {value for label, value in graph.inputs.items() if label.startswith("grad:")}

    def comes_in(value: int) -> bool:
        node = graph.producer(value)
        inner = node is None or node.phase == "forward" or node in backward
        return value in tensors and (value in seeds or not inner)

    read = (value for node in backward for value in node.inputs)
    incoming, found = list(filter(comes_in, dict.fromkeys(read))), {}
    for output in (value for node in forward for value in node.outputs):
        kind = tensors.get(output) or graph.values[output]
        for value in incoming:
            if (tensors[value].dtype, tensors[value].shape) == (kind.dtype, kind.shape):
                found[output] = value
                incoming.remove(value)
                break
    return found
