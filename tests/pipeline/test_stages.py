"""Which stages are compared and which is at fault, and the base that replaces one that cannot run."""

import json

import pytest
from support import ACCURACY, TESTS, cinnbisect, report

PINN = TESTS / "data/reports/pinn_second_order"


def test_second_derivatives_are_compared_with_eager_mode(tmp_path):
    truth = json.loads((PINN / "truth.json").read_text())
    done = cinnbisect("run", PINN / "model.py", "--profile", truth["profile"], "--out", tmp_path)
    assert report(tmp_path)["verdict"] == truth["expect"]
    assert (report(tmp_path)["stages"], report(tmp_path)["stages_left_out"]) == (["static", "prim"], [])
    assert "prim vs eager (the default base cannot run)" in done.stdout
    assert "the default base, static, fails: ValueError: op 'pd_op.silu_grad' has no grad op" in done.stdout
    assert "has no grad op" in (tmp_path / "failed-base/log.txt").read_text()


@pytest.mark.slow
def test_a_base_that_the_user_chose_is_kept(tmp_path):
    cinnbisect("run", PINN / "model.py", "--profile", "prim", "--base", "static", "--out", tmp_path)
    assert (report(tmp_path)["verdict"], report(tmp_path)["base"]["profile"]) == ("inconclusive", "static")


@pytest.mark.slow
def test_the_first_failure_is_reported_if_no_base_runs(tmp_path):
    script, out = tmp_path / "train.py", tmp_path / "out"
    script.write_text("import paddle\npaddle.jit.to_static(paddle.nn.Linear(2, 2))(paddle.ones([3, 3]))\n")
    cinnbisect("run", script, "--profile", "prim", "--out", out)
    assert (report(out)["verdict"], report(out)["base"]["profile"]) == ("inconclusive", "static")
    assert not (out / "failed-base").exists()


@pytest.mark.slow
def test_the_compiler_is_not_blamed_for_the_error_of_its_own_base(tmp_path):
    script = TESTS / "data/reports/view_scatter_labels/model.py"
    done = cinnbisect("run", script, "--profile", "onednn", "--out", tmp_path)
    assert (report(tmp_path)["verdict"], report(tmp_path)["base"]["profile"]) == ("crash", "eager")
    assert report(tmp_path)["stage"] == "static"
    assert "So what onednn adds to it is not the cause" in done.stdout


def first_lines(found):
    return [source["line"] for source in found["findings"][0]["sources"]]


@pytest.mark.slow
def test_without_a_profile_a_fault_of_to_static_is_found(tmp_path):
    cinnbisect("run", ACCURACY / "cases/inplace_statement_lost/model.py", "--out", tmp_path)
    found = report(tmp_path)
    assert (found["verdict"], found["stage"], first_lines(found)) == ("mismatch", "static", [23])
    assert (found["stages"], found["stages_left_out"]) == (["static", "compiler"], [])


@pytest.mark.slow
def test_without_a_profile_a_fault_of_cinns_decomposition_is_found(tmp_path):
    script, fake_cinn = TESTS / "data/faults/decomposition_under_cinn/model.py", TESTS / "fake_cinn"
    cinnbisect("run", script, "--out", tmp_path, env={"PYTHONPATH": str(fake_cinn)})
    found = report(tmp_path)
    assert (found["verdict"], found["stage"], first_lines(found)) == ("mismatch", "prim", [11])
    assert found["findings"][0]["ops"] == ["pd_op.p_norm"]


FUNCTION_AND_EXECUTOR = """import numpy as np
import paddle

paddle.jit.to_static(paddle.nn.LayerNorm(8), full_graph=True)(paddle.randn([4, 8]))
paddle.enable_static()
with paddle.static.program_guard(program := paddle.static.Program()):
    norm = paddle.linalg.norm(paddle.static.data("x", [4, 8]), p=float("inf"), axis=-1)
paddle.static.Executor().run(program, {"x": np.arange(32, dtype="float32").reshape(4, 8)}, [norm])
"""


@pytest.mark.slow
def test_an_executors_decomposition_is_checked_beside_a_function(tmp_path):
    (tmp_path / "both.py").write_text(FUNCTION_AND_EXECUTOR)
    cinnbisect(
        "run", tmp_path / "both.py", "--out", tmp_path / "out", env={"PYTHONPATH": str(TESTS / "fake_cinn")}
    )
    found = report(tmp_path / "out")
    assert (found["verdict"], found["stages"]) == ("match", ["static", "prim", "compiler"])
    assert (tmp_path / "out" / "prim" / "launch.json").exists()  # eager mode says nothing about that program


@pytest.mark.slow
def test_the_compilers_symptom_counts_against_an_eager_base_too(tmp_path):
    case, with_kit = ACCURACY / "symptoms/last_batch", {"PYTHONPATH": str(ACCURACY / "symptoms")}
    options = ["--profile", case / "profile.yaml", "--base", "eager", "--out", tmp_path]
    cinnbisect("run", case / "model.py", *options, env=with_kit)
    found = report(tmp_path)
    assert (found["verdict"], found["stage"], found["symptom"]["step"]) == ("mismatch", "compiler", 7)


RAISES_LATE = """import paddle


@paddle.jit.to_static(full_graph=True)
def f(x):
    if x.shape[0] == 3 and not paddle.in_dynamic_mode():
        x = x.reshape([5, 5])
    return x.mean()


for rows in (4, 4, 4, 4, 4, 3):
    f(paddle.randn([rows, 4]))
"""


@pytest.mark.slow
def test_a_late_exception_of_to_static_is_not_put_down_to_the_compiler(tmp_path):
    (tmp_path / "train.py").write_text(RAISES_LATE)
    cinnbisect("run", tmp_path / "train.py", "--out", tmp_path / "out")
    found = report(tmp_path / "out")
    assert (found["verdict"], found["stage"], found["other"]["error_source"]["line"]) == (
        "crash",
        "static",
        7,
    )
