"""Deployed models that are modelled on public bug reports, in the real Predictor."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from support import TESTS, cinnbisect, report, run

from cinnbisect.runner.profiles import load_profile

REPORTS = TESTS / "data" / "reports"
SINE, FORCE, SCRIPT = (
    REPORTS / name for name in ("layout_sine_cse", "force_field_export", "predictor_script")
)
AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2"}  # oneDNN picks its kernels by processor
ROUNDING = 1e-4  # the outputs are of size one, and the faults move them by more than that size


def truth(case):
    return json.loads((case / "truth.json").read_text())


def on_model(command, case, out, *options, env=None):
    words = [case / "model", "--inputs", case / "inputs.npz", "--out", out, *options]
    done = cinnbisect(command, *words, env=env)
    return SimpleNamespace(done=done, out=out, report=report(out))


def gap(case, *lines):
    done = run(sys.executable, "-B", TESTS / "probe" / "predictor_gap.py", case, *lines)
    assert done.returncode == 0, done.stderr
    return float(done.stdout)


def printed_advice(done):
    return [word for word in done.stdout.split() if word.startswith("config.delete_pass(")]


@pytest.fixture(scope="module")
def sine(tmp_path_factory):
    return on_model("probe", SINE, tmp_path_factory.mktemp("sine") / "out", "--profile", "onednn")


def test_a_fault_that_needs_the_predictors_own_passes_is_found(sine):
    assert (sine.done.returncode, sine.report["verdict"], sine.report["stage"]) == (1, "mismatch", "compiler")
    # The label leaves out the in-place pass, and its explanation names it.
    assert set(sine.report["passes"]) == {*truth(SINE)["passes"], "inplace_pass"}
    (finding,) = sine.report["findings"]
    assert finding["ops"] == ["pd_op.scale", "pd_op.sin", "pd_op.scale", "pd_op.cos"]
    assert finding["kernels"] == ["onednn_op.scale", *truth(SINE)["ops"]]
    assert finding["note"] == "sin overwrites the value 18, which cos reads"


def test_the_printed_advice_cures_the_predictor(sine):
    assert printed_advice(sine.done) == ['config.delete_pass("inplace_pass")']
    assert gap(SINE, *printed_advice(sine.done)) < ROUNDING


def test_the_reproducer_shows_the_fault_with_the_same_passes(sine, tmp_path):
    assert cinnbisect(*shlex.split(sine.report["next_commands"][-1])[1:]).returncode == 0
    moved = shutil.copytree(sine.out / "repro", tmp_path / "elsewhere")
    done = run(sys.executable, "repro.py", cwd=moved)
    assert done.returncode == 1 and re.search(r"(\d+) of \1 elements off", done.stdout)
    ran = {line.split("[")[-2].split("]")[0] for line in done.stderr.splitlines() if "PIR pass [" in line}
    searched = sine.report["details"]["deployed"][0]["faults"][0]["cause"]["searched"]
    assert [name for name in searched if name in ran] == sine.report["passes"]
    assert "cinnbisect" not in (moved / "repro.py").read_text()


def test_show_describes_the_predictors_finding(sine, show):
    assert "sin overwrites the value 18" in show(sine.out, 0)


def test_a_script_is_checked_on_what_it_feeds_its_predictor(tmp_path):
    done = cinnbisect("run", "deploy.py", "--out", tmp_path / "out", cwd=SCRIPT)
    found = report(tmp_path / "out")
    assert (done.returncode, found["verdict"], found["profile"]) == (1, "mismatch", "onednn")
    assert found["passes"] == [*truth(SCRIPT)["passes"], "inplace_pass"]
    assert found["findings"][0]["ops"] == ["pd_op.scale", *truth(SCRIPT)["ops"]]
    (model,) = found["details"]["deployed"]
    assert model["answer"]["comparison"]["max_abs"] == pytest.approx(2.74, abs=0.01)
    assert printed_advice(done) == ['config.delete_pass("inplace_pass")']
    assert "model/inference.json, created at deploy.py:8" in done.stdout


def test_the_force_fields_gradient_is_wrong_under_onednn(tmp_path):
    found = on_model("probe", FORCE, tmp_path / "out", "--profile", "onednn", env=AVX2).report
    assert found["verdict"] == "mismatch"
    assert set(found["findings"][0]["ops"]) & set(truth(FORCE)["ops"])


@pytest.mark.slow
@pytest.mark.skipif("avx512f" not in Path("/proc/cpuinfo").read_text(), reason="needs AVX-512")
def test_with_avx512_the_predictor_gets_the_force_wrong_and_the_advice_cures_it(tmp_path):
    """oneDNN's `matmul_grad` then gives garbage, ahead of the ops that the label names."""
    found = on_model("probe", FORCE, tmp_path / "out")
    assert found.report["findings"][0]["kernels"] == ["onednn_op.matmul_grad"]
    advice = set(printed_advice(found.done))  # it stands under each fault, and then together
    assert sorted(advice) == [f'config.delete_pass("{name}")' for name in truth(FORCE)["passes"]]
    assert gap(FORCE, *advice) < ROUNDING < gap(FORCE)


@pytest.mark.slow
def test_advice_that_is_half_taken_is_no_match_and_is_completed(tmp_path):
    """Deleting the placement alone leaves the force field a Predictor that raises."""
    kept = [name for name in load_profile("onednn").passes if name != "onednn_placement_pass"]
    (tmp_path / "half.yaml").write_text(yaml.safe_dump({"compiler": "passes", "passes": kept}))
    found = on_model("bisect", FORCE, tmp_path / "out", "--profile", tmp_path / "half.yaml")
    assert (found.done.returncode, found.report["verdict"]) == (1, "crash")
    assert found.report["passes"] == [
        "elementwise_act_onednn_fuse_pass",
        "common_subexpression_elimination_pass",
    ]
    advice = printed_advice(found.done)
    assert sorted(advice) == [f'config.delete_pass("{name}")' for name in truth(FORCE)["passes"]]
    assert gap(FORCE, *advice) < ROUNDING


@pytest.mark.slow
@pytest.mark.parametrize("deleted", [[], ["elementwise_act_onednn_fuse_pass"]])
def test_the_force_fields_verdict_is_that_of_this_processors_predictor(deleted, tmp_path):
    """oneDNN picks its kernels by processor. With AVX2 alone, these two Predictors were seen to be right."""
    (tmp_path / "avoid.yaml").write_text(yaml.safe_dump({"extends": "onednn", "delete_passes": deleted}))
    options = ["--profile", tmp_path / "avoid.yaml"] if deleted else []
    is_right = gap(FORCE, *(f"config.delete_pass({name!r})" for name in deleted)) < ROUNDING
    found = on_model("probe", FORCE, tmp_path / "out", *options).report
    assert found["verdict"] == ("match" if is_right else "mismatch")


@pytest.mark.slow
def test_the_commands_that_bisect_prints_give_what_they_promise(tmp_path):
    found = on_model("bisect", SINE, tmp_path / "out")
    assert set(found.report["passes"]) == {*truth(SINE)["passes"], "inplace_pass"}
    answer = found.report["details"]["bisect"]
    for name, status in (("first_bad", 1), ("last_good", 0)):
        assert cinnbisect(*shlex.split(answer[name])[1:], "--out", tmp_path / name).returncode == status
    assert (
        on_model("probe", SINE, tmp_path / "cured", "--profile", answer["avoid_profile"]).done.returncode == 0
    )


@pytest.mark.slow
def test_bisect_takes_a_script_and_its_profile_cures_that_script(tmp_path):
    assert cinnbisect("bisect", "deploy.py", "--out", tmp_path / "out", cwd=SCRIPT).returncode == 1
    avoid = report(tmp_path / "out")["details"]["bisect"]["avoid_profile"]
    for force in ([], ["--force"]):
        done = cinnbisect(
            "run", "deploy.py", "--profile", avoid, "--out", tmp_path / "cured", *force, cwd=SCRIPT
        )
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_a_crash_of_the_predictor_has_a_reproducer(models, tmp_path):
    assert cinnbisect("bisect", models / "leaky", "--out", tmp_path / "out").returncode == 1
    done = cinnbisect("reduce", tmp_path / "out")
    assert done.returncode == 0 and "killed by SIGSEGV" in done.stdout
    assert (
        report(tmp_path / "out")["details"]["deployed"][0]["faults"][0]["place"]["ops"][-1]
        == "pd_op.leaky_relu"
    )
