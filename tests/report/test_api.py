import sys

import networkx as nx
import numpy as np
import pytest
from report.made_up import fake_runs, published
from support import run

import cinnbisect


def test_a_result_in_a_notebook(mismatch):
    report = cinnbisect.load(str(mismatch))
    graph, wrong = report.graph(), report.findings[0].group
    assert (report.verdict, wrong, report.groups[wrong].kernels) == ("mismatch", 1, ["onednn_op.fc"])
    assert [graph.nodes[number]["status"] for number in nx.descendants(graph, wrong)] == ["inherits"] * 2
    tensors = report.tensors(wrong)
    np.testing.assert_allclose(tensors["output_0"], 4 * tensors["base_output_0"], atol=1e-5)
    assert "output_0: float32[8,16]" in repr(tensors)
    assert repr(report).endswith("mismatch, 4 groups>")


def test_a_single_run_has_no_verdict(mismatch):
    report = cinnbisect.load(mismatch / "base")
    assert (report.verdict, report.findings) == (None, [])
    assert {group.status for group in report.groups} == {"unchecked"}
    assert not any("error" in facts for _, facts in report.graph().nodes(data=True))
    expected = np.random.default_rng(1).standard_normal((8, 12)).astype("float32")
    np.testing.assert_array_equal(report.tensors(0, step=1)["input_0"], expected)


def test_choosing_the_call(tmp_path):
    report = cinnbisect.load(published(tmp_path / "out", fake_runs(steps=3, ranks=2)))
    choices = {}, {"rank": 0}, {"step": 1, "rank": 1}, {"rank": 0, "call": 2}
    assert [report.tensors(3, **choice)["input_0"][0, 0] for choice in choices] == [15, 3, 14, 5]
    with pytest.raises(cinnbisect.InputError, match="only at steps 0-2 on ranks 0-1"):
        report.tensors(3, rank=2)


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, cinnbisect; print({'numpy', 'networkx', 'rich', 'jinja2'} & set(sys.modules))"
    assert run(sys.executable, "-c", code).stdout == "set()\n"
