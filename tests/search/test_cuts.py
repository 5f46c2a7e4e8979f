"""Cuts of a made-up program."""

import numpy as np

from cinnbisect.model.graph import Graph, Node, Value
from cinnbisect.model.run import Program
from cinnbisect.model.tensor import ArrayTensor
from cinnbisect.search.cuts import Site


def test_a_cut_around_a_crash_has_a_result_when_it_holds_all_readers_of_the_suspects():
    nodes = [Node(f"pd_op.{name}", (n,), (n + 1,)) for n, name in enumerate(("sqrt", "isnan", "any"))]
    graph = Graph(nodes, [Value("float32", (2,))] * 4, {"input:0": 0}, {"output:0": 3})
    calls = [{0: ArrayTensor(np.ones(2, "float32"))}]
    site = Site(Program("", "", graph, graph), calls, suspects=(0,), block="", crashes=True)
    assert [site.cut(ops, lean=True).judged for ops in site.growing()] == [(1,), (2,), (3,)]
