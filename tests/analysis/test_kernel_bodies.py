"""Kernels against their own bodies, on runs that were recorded on real CINN."""

import json
import sys
import tarfile

import numpy as np
import pytest
from support import ACCURACY, TESTS, run

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.agent.common.generated_source import source_of
from cinnbisect.analysis.diff import walk_runs
from cinnbisect.formats.run_dir import open_run
from cinnbisect.model.graph import Graph, Node, Value
from cinnbisect.model.run import Call, Program, Run, RunInfo
from cinnbisect.model.tensor import ArrayTensor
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
        result = walk_runs(open_run(runs / "base"), open_run(runs / name))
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


@pytest.mark.slow
def test_the_reader_of_a_wrong_value_is_not_blamed_for_a_rewrite(tmp_path):
    """A later kernel sums the wrong value, and its ops compute that value afresh from right inputs."""
    with tarfile.open(ACCURACY / "cinn" / "lstm.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    result = compare_directories(tmp_path / "base", tmp_path / "fault-01", Tolerance(), sys.executable)
    assert [result.groups[finding.group].kernel_nodes for finding in result.findings] == [[23]]


def test_the_ops_of_a_body_compute_what_paddles_do():
    found = json.loads(run(sys.executable, TESTS / "numerics" / "body_ops_in_paddle.py").stdout)
    without_arithmetic = ["assign_out_", "assign_value", "full_int_array", "generate_shape", "share_data_"]
    assert found == {"wrong": [], "untested": without_arithmetic}


@pytest.mark.parametrize(
    ("op", "dtype", "x", "in_paddle", "in_kernel", "blamed"),
    [
        ("relu", "float32", [np.nan, 2], [np.nan, 2], [0, 2], False),
        ("cast", "int32", [np.inf, 2], [-(2**31), 2], [2**31 - 1, 2], False),
        ("relu", "float32", [-np.inf, 2], [0, 2], [0, 3], True),
        ("round", "float32", [2.5, 1], [3, 1], [3, 1], False),  # as an older Paddle rounds
        ("round", "float32", [2.5, 1], [2, 1], [3, 1], True),
    ],
)
def test_a_kernel_is_not_blamed_for_what_its_ops_leave_open(op, dtype, x, in_paddle, in_kernel, blamed):
    def graph(node):
        return Graph([node], [Value("float32", (2,)), Value(dtype, (2,))], {"input:0": 0}, {"output:0": 1})

    def run_of(program, result):
        tensors = {0: ArrayTensor(np.float32(x)), 1: ArrayTensor(np.array(result, dtype))}
        return Run(RunInfo("made up"), [Call(program, tensors)])

    ops = graph(Node(f"pd_op.{op}", (0,), (1,)))
    kernels = graph(Node("cinn_runtime.jit_kernel", (0,), (1,), yields=(f"pd_op.{op}",)))
    base, other = Program("key", "f", ops, ops), Program("key", "f", ops, kernels, bodies={0: ops})
    assert bool(walk_runs(run_of(base, in_paddle), run_of(other, in_kernel)).findings) == blamed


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
