"""Each call's results against the uncompiled program's, and what follows from a symptom."""

import json
import shutil
import sys

import pytest
from support import ACCURACY, ROOT, TESTS, cinnbisect, line_of, report, run

import cinnbisect as package

SCRIPT = TESTS / "agent" / "scripts" / "watched.py"
HARMLESS = TESTS / "plugins" / "harmless.yaml"
slow = pytest.mark.slow


def run_case(tmp_path, name, *options):
    case = ACCURACY / "symptoms" / name
    truth = json.loads((case / "truth.json").read_text())
    shutil.copytree(case, tmp_path, dirs_exist_ok=True)
    shutil.copy(case.parent / "kit.py", tmp_path)
    words = [truth.get("script", "model.py"), "--profile", truth["profile"], *truth.get("options", [])]
    done = cinnbisect("run", *words, *options, "--out", "out", cwd=tmp_path)
    result = report(tmp_path / "out")
    assert result["verdict"] == truth["expect"], done.stdout
    for finding in result["findings"]:
        assert {source["line"] for source in finding["sources"]} & set(truth["lines"]), done.stdout
    return result, done.stdout


def numbers(text):
    return [line for line in text.splitlines() if line.startswith(("loss ", "parameters "))]


def test_watching_changes_no_bit_of_the_losses_statistics_or_arguments(tmp_path):
    plain = numbers(run(sys.executable, SCRIPT, "stateful").stdout)
    cinnbisect("record", SCRIPT, "--profile", HARMLESS, "--out", tmp_path, "--", "stateful")
    watch = json.loads(next(tmp_path.glob("processes/*/watch.json")).read_text())["data"]
    assert (watch["watched"], watch["calls"], watch["symptom"], watch["unwatched"]) == (16, 16, None, {})
    assert numbers((tmp_path / "log.txt").read_text()) == plain
    assert len(plain) == 9


@pytest.mark.parametrize(
    ("name", "step", "turn", "kind"),
    [
        ("last_batch", 7, 0, "value"),
        ("half_precision_mean", 0, 0, "cure"),
        pytest.param("first_iteration", 0, 0, "cure", marks=slow),
        pytest.param("fourth_call", 0, 3, "value", marks=slow),
        pytest.param("eval_after_training", 10, 0, "value", marks=slow),
        pytest.param("masked_logit", 0, 0, "value", marks=slow),
    ],
)
def test_a_symptom_is_followed_to_its_kernel_and_cured(tmp_path, name, step, turn, kind):
    result, _ = run_case(tmp_path, name)
    (finding,) = result["findings"]
    assert (result["symptom"]["step"], result["symptom"]["turn"]) == (step, turn)
    assert (finding["kind"], finding["confirmed"], finding["cured"]) == (kind, True, True)
    if name == "half_precision_mean":  # nothing was watched after the symptom, so passing it proves nothing
        cinnbisect("diff", "out/base", "out/profile", "--rtol", "10", "--out", "loose", cwd=tmp_path)
        assert report(tmp_path / "loose")["verdict"] == "inconclusive"


def test_a_fault_on_the_way_to_a_late_step_is_found(tmp_path):
    result, _ = run_case(tmp_path, "last_batch", "--steps", "9")
    assert (result["symptom"]["step"], result["findings"][0]["step"]) == (7, 7)


def test_the_kernel_that_overwrites_a_returned_value_is_named(tmp_path):
    done = cinnbisect("run", SCRIPT, "--profile", "onednn", "--out", tmp_path, "--", "returned_and_used")
    (finding,) = report(tmp_path)["findings"]
    assert (finding["kernels"], finding["kind"], finding["cured"]) == (["pd_op.sin"], "overwrite", True)
    assert finding["sources"][0]["line"] == line_of(SCRIPT, "# the writer")
    assert "it overwrites output 0" in done.stdout


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("overwritten_input", "it overwrites the result of sin"),
        ("overwritten_logits", "it overwrites output 1"),
        ("dropout_mask", "another distribution"),
        ("launcher_sets_prim", "Symptom: "),
        pytest.param("launcher_sets_pythonpath", "First wrong group", marks=slow),
        pytest.param("small_budget", "First wrong group", marks=slow),
    ],
)
def test_a_fault_that_hides_from_the_taps_is_named(tmp_path, name, words):
    result, text = run_case(tmp_path, name)
    assert len(result["findings"]) == 1
    assert words in text


def test_a_loop_that_amplifies_rounding_matches_and_the_answer_says_why(tmp_path):
    result, text = run_case(tmp_path, "healthy_long_loop")
    assert result["watch"]["amplified"] > 0
    assert "two loss curves can part" in text


def test_a_frozen_parameter_and_a_tensor_given_twice_are_no_symptom(tmp_path):
    cinnbisect("record", SCRIPT, "--profile", HARMLESS, "--out", tmp_path, "--", "frozen_and_shared")
    watch = json.loads(next(tmp_path.glob("processes/*/watch.json")).read_text())["data"]
    assert (watch["watched"], watch["symptom"], watch["unwatched"], watch["undecided"]) == (5, None, {}, "")


@slow
def test_a_script_that_fails_by_itself_after_the_recorded_steps_is_no_crash(tmp_path):
    done = cinnbisect("run", SCRIPT, "--profile", HARMLESS, "--out", tmp_path, "--", "fails_late")
    assert done.returncode == 0, done.stdout
    assert "fails without the compiler too" in done.stdout


def test_a_model_too_large_to_keep_is_judged_in_memory(tmp_path):
    options = ["--profile", "onednn", "--budget", "4MB", "--watch", "0", "--out", tmp_path / "out"]
    cinnbisect("run", ROOT / "examples" / "run_bert.sh", *options, "--", "--one-scale")
    result = report(tmp_path / "out")
    assert (result["verdict"], result["base"]["ended_early"]) == ("match", True)
    assert result["coverage"]["checked"] == result["coverage"]["groups"] > 200
    assert len(package.load(tmp_path / "out").groups) == result["coverage"]["groups"]
    assert cinnbisect("show", tmp_path / "out", 5).returncode == 0
    runs = [tmp_path / "out" / name for name in ("base", "onednn")]
    # The comparisons are all that is left of most tensors, and they show no agreement to this tolerance.
    cinnbisect("diff", *runs, "--rtol", "1e-12", "--out", tmp_path / "tight")
    assert report(tmp_path / "tight")["coverage"]["checked"] < result["coverage"]["checked"]


@slow
def test_a_fault_in_a_very_long_program_is_found_with_taps_that_do_not_copy(tmp_path):
    options = ["--profile", TESTS / "plugins" / "plant.yaml", "--out", tmp_path, "--", "1000"]
    cinnbisect("run", ROOT / "benchmarks" / "many_ops.py", *options, env={"PLANT": "sin_grad:100"})
    result = report(tmp_path)
    assert [(f["ops"], f["confirmed"]) for f in result["findings"]] == [(["pd_op.sin_grad"], True)]
    assert result["coverage"]["checked"] == result["coverage"]["groups"] > 2000
