"""Each way that Paddle compiles a script: once healthy, and once with a planted fault."""

import pytest
from support import TESTS, cinnbisect, line_of, report

from cinnbisect.formats.run_dir import open_run

FORMS = TESTS / "scripts" / "forms.py"
PLANT = TESTS / "plugins" / "plant.yaml"
slow = pytest.mark.slow


class Form:
    """One base run of a form, against which several compiled runs are diffed."""

    def __init__(self, work, form, *options):
        self.work, self.words, self.count = work, [FORMS, "--profile", PLANT, *options], 0
        self.args = form.split()
        done = cinnbisect("record", *self.words, "--as-base", "--out", work / "base", "--", *self.args)
        assert done.returncode == 0, done.stdout

    def diff(self, plant="", **env):
        self.count += 1
        run, out = self.work / f"run{self.count}", self.work / f"diff{self.count}"
        cinnbisect("record", *self.words, "--out", run, "--", *self.args, env={"PLANT": plant, **env})
        done = cinnbisect("diff", self.work / "base", run, "--out", out)
        assert done.returncode != 2, done.stderr
        return report(out)

    def assert_healthy(self):
        result = self.diff()
        assert (result["verdict"], result["findings"]) == ("match", []), result["reason"]
        assert result["coverage"]["checked"] >= 0.95 * result["coverage"]["groups"] > 0, result["coverage"]
        return result

    def assert_found(self, op, mark, **env):
        result = self.diff(op, **env)
        assert result["verdict"] == "mismatch", result["reason"]
        (finding,) = result["findings"]
        assert finding["ops"] == [f"pd_op.{op.partition(':')[0]}"]
        assert [source["line"] for source in finding["sources"]] == [line_of(FORMS, f"# at {mark}\n")]
        assert finding["phase"] == ("backward" if "_grad" in op or mark.endswith("backward") else "forward")
        return finding


@pytest.mark.parametrize(
    ("form", "faults"),
    [
        pytest.param("sot_loop", {"sin_grad": "sot_loop"}, marks=slow),
        pytest.param("pylayer", {"sin": "pylayer forward", "cos": "pylayer backward"}, marks=slow),
        pytest.param("branch", {"sin": "branch", "sin_grad": "branch"}, marks=slow),
        pytest.param("dynamic", {"sin_grad": "plain"}, marks=slow),
        pytest.param("mixed", {"sin": "plain"}, marks=slow),
        pytest.param("fit", {"sin_grad": "plain"}, marks=slow),
        ("executor", {"sin_grad": "plain"}),
        pytest.param("dropout", {"sin": "plain"}, marks=slow),
    ],
)
def test_a_form_matches_when_healthy_and_its_fault_is_located(tmp_path, form, faults):
    runs = Form(tmp_path, form)
    assert runs.assert_healthy()["steps"] == [0, 1, 2]
    for op, mark in faults.items():
        assert runs.assert_found(op, mark)["confirmed"]


@slow
def test_sot_gives_the_line_inside_a_sublayer_and_says_what_ran_eagerly(tmp_path):
    runs = Form(tmp_path, "sot")
    result = runs.assert_healthy()
    assert len({group["program"] for group in result["groups"]}) == 2
    assert any("ran eagerly" in notice for notice in result["notices"])
    runs.assert_found("sin", "sot")


def test_a_loop_is_searched_inside_and_its_early_iterations_are_unchecked(tmp_path):
    runs = Form(tmp_path, "loop")
    (unchecked,) = runs.assert_healthy()["coverage"]["unchecked"]
    assert "last iteration" in unchecked["reason"]
    for call in open_run(tmp_path / "base").calls:  # the loop writes False over its first condition
        (loop,) = [node for node in call.program.ops.nodes if node.kind == "loop"]
        assert call.tensors[loop.inputs[0]].array().all()
    runs.assert_found("sin", "loop")


def test_a_detached_tensor_is_recorded_before_its_buffer_is_reused(tmp_path):
    script, out = TESTS / "scripts" / "detached.py", tmp_path / "base"
    done = cinnbisect("record", script, "--profile", PLANT, "--as-base", "--steps", "0-99", "--out", out)
    assert done.returncode == 0, done.stdout
    digests = [
        (call.tensors[node.inputs[0]].digest, call.tensors[node.outputs[0]].digest)
        for call in open_run(out).calls
        for node in call.program.ops.nodes
        if node.name == "pd_op.share_data_"
    ]
    assert len(digests) == 1200  # a tap that may run late does so about once in a hundred
    assert sum(tensor != detached for tensor, detached in digests) == 0


def test_every_dtype_is_compared(tmp_path):
    runs = Form(tmp_path, "dtypes")
    assert not runs.assert_healthy()["notices"]
    kinds = {"transpose": "float16", "concat": "bfloat16", "cos": "float64", "conj": "complex64"}
    kinds |= {"argmax": "int64", "logical_and": "bool", "max": "float32"}
    result = runs.diff(",".join(kinds))
    found = {finding["ops"][0].removeprefix("pd_op."): finding for finding in result["findings"]}
    assert {op: finding["output"]["dtype"] for op, finding in found.items()} == kinds
    assert found["max"]["output"]["shape"] == []
    assert found["concat"]["sources"][0]["line"] == line_of(FORMS, "# at bfloat16")
    assert all(finding["confirmed"] for finding in found.values())


def test_a_nan_is_traced_to_the_group_that_makes_it(tmp_path):
    finding = Form(tmp_path, "long").assert_found("sin", "plain", PLANT_KIND="nan")
    assert (finding["step"], finding["output"]["other_nan"]) == (0, 32)


@slow
def test_runs_on_different_data_are_judged_by_replay(tmp_path):
    runs = Form(tmp_path, "unseeded")
    assert any("different data" in notice for notice in runs.assert_healthy()["notices"])
    assert runs.assert_found("sin_grad", "plain")["confirmed"]


@pytest.mark.parametrize("form", ["long", pytest.param("executor 100000", marks=slow)])
def test_a_late_step_is_searched_although_the_runs_have_parted(tmp_path, form):
    runs = Form(tmp_path, form, "--steps", "0,500")
    finding = runs.assert_found("sin_grad", "plain")
    assert finding["steps"] == [0, 500]


@slow
def test_a_kernel_that_goes_wrong_on_a_later_call_is_found_at_a_late_step(tmp_path):
    """Which calls go wrong changes from run to run, so many late steps are recorded."""
    cinnbisect("run", FORMS, "--profile", "onednn", "--steps", "0,8-19", "--out", tmp_path, "--", "conv")
    first = report(tmp_path)["findings"][0]
    assert first["kernels"][-1] == "onednn_op.fused_conv2d"
    assert 0 not in first["steps"]
    assert max(first["steps"]) >= 8


@pytest.mark.parametrize(
    "form",
    [
        "norms",
        "branch",
        *(pytest.param(form, marks=slow) for form in ("pylayer", "sot", "dynamic", "executor")),
    ],
)
def test_decomposition_raises_no_alarm(tmp_path, form):
    done = cinnbisect("run", FORMS, "--profile", "prim", "--out", tmp_path, "--", form)
    coverage = report(tmp_path)["coverage"]
    assert done.returncode == 0, done.stdout
    assert coverage["checked"] >= 0.95 * coverage["groups"]


@slow
def test_faults_that_hide_behind_a_mask_or_in_a_write_are_found(tmp_path):
    profile = tmp_path / "meddle.yaml"
    profile.write_text(f"compiler: {PLANT.with_suffix('.py')}:meddle")
    cinnbisect("run", FORMS, "--profile", profile, "--out", tmp_path / "out", "--", "hidden")
    lines = [finding["sources"][-1]["line"] for finding in report(tmp_path / "out")["findings"]]
    assert sorted(lines) == [
        line_of(FORMS, f"# at {mark}\n") for mark in ("input write", "mask", "stray write")
    ]
    swapped = cinnbisect("diff", tmp_path / "out" / "meddle", tmp_path / "out" / "base", cwd=tmp_path)
    assert (swapped.returncode, "Swap the two" in swapped.stderr) == (2, True)


@slow
def test_a_whole_step_inside_sot_with_uninitialized_memory_matches_and_is_stopped(tmp_path):
    done = cinnbisect(
        "run", FORMS, "--profile", PLANT, "--watch", "2", "--out", tmp_path, "--", "backward_inside"
    )
    result = report(tmp_path)
    assert (done.returncode, result["steps"], result["other"]["ending"]) == (0, [0, 1, 2], "stopped"), (
        done.stdout
    )
