"""Kernels against their own bodies, on runs that were recorded on real CINN."""

import json
import sys
import tarfile

import numpy as np
import pytest
from support import ACCURACY

from cinnbisect.agent.common.generated_source import source_of
from cinnbisect.analysis.diff import diff_runs
from cinnbisect.formats.run_dir import open_run
from cinnbisect.model.comparison import Tolerance
from cinnbisect.model.graph import Node, Value
from cinnbisect.numerics.run_body import run_op
from cinnbisect.pipeline.diff import compare_directories


@pytest.fixture(scope="module", params=["llama", "bert", "convnet"])
def runs(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    with tarfile.open(ACCURACY / "cinn" / f"{request.param}.tar.xz") as file:
        file.extractall(directory, filter="data")
    return directory


def test_a_planted_fault_is_named_exactly_without_paddle(runs):
    truths = json.loads((runs / "truth.json").read_text())
    for name in list(filter(truths.get, truths))[::3]:
        result = diff_runs(open_run(runs / "base"), open_run(runs / name))
        (finding,) = result.findings
        assert [result.groups[number].kernel_nodes for number in finding.groups] == [[truths[name]["node"]]]
        assert (finding.kind, finding.confirmed) == ("value", True)


def test_each_kernel_lists_only_what_it_holds(runs):
    result = compare_directories(runs / "base", runs / "healthy", Tolerance(), sys.executable)
    kernels = [group for group in result.groups if group.members]
    assert result.verdict == "match"
    assert all(group.sources and bool(group.ops) != bool(group.role) for group in kernels)
    assert not any(name in ("pd_op.matmul", "pd_op.conv2d") for group in kernels for name in group.ops)
    for joiner in (group for group in kernels if "weights" in group.role):
        (matmul,) = [group for group in result.groups if joiner.id in group.parents]
        assert set(matmul.ops) == {"pd_op.matmul"}
        assert len(matmul.ops) == len(joiner.inputs)
        assert joiner.sources == matmul.sources


def test_a_dump_that_is_cut_short_is_left_out_with_a_notice(runs):
    (dump,) = (runs / "fault-02").glob("processes/*/program-0.forward.cinn.txt")
    dump.write_bytes(dump.read_bytes()[:5000])
    (notice,) = [text for text in open_run(runs / "fault-02").info.notices if "dump" in text]
    assert "judged as black boxes" in notice


def test_a_dynamic_shape_is_worked_out_from_its_symbols():
    bindings = [["ShapeSymbolBinding", "S0", 0, 0], ["DataSymbolBinding", "S1", 1, 1]]
    sizes = ["S0", ["Div", ["Mul", "S0", "S1"], 2], ["Add", "S1", ["Negative", 1]], 768]
    node = Node("cinn_op.generate_shape", params={"symbol_bindings": bindings, "output_dim_exprs": sizes})
    found = run_op(node, [np.zeros((4, 9)), np.array([0, 6])], Value("int64", (4,)))
    assert found.tolist() == [4, 12, 5, 768]


def test_integers_are_scaled_exactly():
    node = Node("cinn_op.scale", params={"scale": 1.0, "bias": 1.0, "bias_after_scale": True})
    assert run_op(node, [np.array([2**60])], Value("int64", (1,))).tolist() == [2**60 + 1]


def test_a_kernels_source_is_not_that_of_one_whose_name_starts_alike():
    def function(name):
        return f"void __launch_bounds__(256) {name}__COND_true__kernel(float* x)\n{{\n  x[0] = 1;\n}}"

    source = "\n".join(map(function, ["fn_add__0", "fn_add_", "fn_add_exp_"]))
    assert source_of("fn_add_", source) == function("fn_add_")
