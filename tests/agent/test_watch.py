"""Each call's results against the uncompiled program's, and what follows from a symptom."""

import json
import shutil
import sys

import pytest
from support import ACCURACY, ENV, ROOT, TESTS, cinnbisect, line_of, report, run

import cinnbisect as package
from cinnbisect.runner import options

SCRIPT = TESTS / "agent" / "scripts" / "watched.py"
HARMLESS = TESTS / "plugins" / "harmless.yaml"
FAULTS = TESTS / "data" / "faults"
slow = pytest.mark.slow


def run_copy(tmp_path, case, script, *words, env=None):
    """Run a case from a copy, through a launcher that counts how often it is started."""
    shutil.copytree(case, tmp_path, dirs_exist_ok=True)
    shutil.copy(case.parent / "kit.py", tmp_path)
    start = "bash" if script.endswith(".sh") else "python"
    (tmp_path / "count.sh").write_text(f'echo >> launches\n{start} {script} "$@"\n')
    done = cinnbisect("run", "count.sh", "--out", "out", *words, cwd=tmp_path, env=env)
    return report(tmp_path / "out") | {
        "launches": (tmp_path / "launches").read_text().count("\n")
    }, done.stdout


def run_case(tmp_path, name, *options, env=None):
    case = ACCURACY / "symptoms" / name
    truth = json.loads((case / "truth.json").read_text())
    words = [truth.get("script", "model.py"), "--profile", truth["profile"], *truth.get("options", [])]
    result, text = run_copy(tmp_path, case, *words, *options, env=env)
    assert result["verdict"] == truth["expect"], text
    assert bool(result["findings"]) == (truth["expect"] == "mismatch"), text
    for finding in result["findings"]:
        assert {source["line"] for source in finding["sources"]} & set(truth["lines"]), text
    assert result["launches"] == 2, text
    return result, text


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
        ("caught_exception", 5, 0, "raises"),
        ("unscaled_million_gradient", 0, 0, "cure"),
        pytest.param("compiled_update_lost", 0, 0, "cure", marks=slow),
        pytest.param("forked_evaluation", 0, 0, "value", marks=slow),
        pytest.param("collective_last_batch", 5, 0, "value", marks=slow),
        pytest.param("train_then_evaluate", 0, 0, "value", marks=slow),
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
        pytest.param("two_views_workspace", "the gradient of parameter", marks=slow),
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


def test_a_flaky_kernel_is_named_with_its_rate(tmp_path):
    result, _ = run_case(tmp_path, "flaky_forward")
    assert 1 <= result["symptom"]["wrong_calls"] < result["symptom"]["calls"] / 2


def test_a_loaders_thread_draws_the_numbers_of_a_plain_run(tmp_path):
    run_case(tmp_path, "healthy_noisy_loader")

    def data(text):
        return [line.partition(" data ")[2] for line in numbers(text)]

    plain = data(run(sys.executable, "model.py", cwd=tmp_path).stdout)
    assert data((tmp_path / "out/profile/log.txt").read_text()) == plain
    assert len(plain) == 200


@slow
def test_loading_does_not_use_up_the_default_watch_and_a_longer_script_is_no_match(
    tmp_path, command, monkeypatch
):
    for name in ("PATH", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, ENV[name])
    monkeypatch.setattr(options, "DEFAULT_WATCH", options.WatchLimit(seconds=2))
    monkeypatch.setenv("LOAD_SECONDS", "0.4")  # 4 s in all
    shutil.copytree(ACCURACY / "symptoms/slow_loader", tmp_path, dirs_exist_ok=True)
    shutil.copy(FAULTS / "kit.py", tmp_path)
    words = [tmp_path / "model.py", "--profile", tmp_path / "profile.yaml", "--out", tmp_path / "out"]
    assert "(step 12, forward)" in command("run", *words, status=1)
    words = [
        TESTS / "scripts/forms.py",
        "--profile",
        HARMLESS,
        "--out",
        tmp_path / "long",
        "--",
        "long",
        10**7,
    ]
    assert "Give --watch all" in command("run", *words, status=125)


@slow
def test_cancellation_among_whole_numbers_is_rounding(tmp_path):
    assert run_case(tmp_path, "healthy_count_variance")[0]["watch"]["amplified"] > 0


@pytest.mark.parametrize(
    ("name", "words", "verdict", "step"),
    [
        ("reordered_draws", [], "match", None),
        pytest.param("fresh_language_model", ["--", "70000"], "match", None, marks=slow),
        pytest.param("bfloat16_excuse", ["--", "bf16"], "mismatch", 4, marks=slow),
        pytest.param("unwatched_nan", [], "mismatch", 5, marks=slow),
    ],
)
def test_what_one_part_of_a_program_does_neither_excuses_nor_blames_another(
    tmp_path, name, words, verdict, step
):
    result, text = run_copy(tmp_path, FAULTS / name, "model.py", "--profile", "profile.yaml", *words)
    assert (result["verdict"], result["launches"]) == (verdict, 2), text
    assert [(finding["step"], finding["cured"]) for finding in result["findings"]] == [(step, True)] * bool(
        step
    )
    assert step or result["watch"]["covered"] == result["watch"]["calls"] > 0


@slow
def test_parallel_dropouts_match_when_the_compiler_reorders_them(tmp_path):
    result, text = run_copy(
        tmp_path, FAULTS / "parallel_dropouts", "model.py", env={"PYTHONPATH": str(TESTS / "fake_cinn")}
    )
    assert (result["verdict"], result["profile"], result["watch"]["covered"]) == ("match", "cinn", 12), text


@slow
@pytest.mark.parametrize(("steps", "verdict"), [("0-2", "inconclusive"), ("0-11", "match")])
def test_steps_that_a_loss_scaler_skips_cover_nothing(tmp_path, steps, verdict):
    cinnbisect("run", SCRIPT, "--profile", HARMLESS, "--steps", steps, "--out", tmp_path, "--", "overflowing")
    assert (report(tmp_path)["verdict"], "NaN or Inf" in report(tmp_path)["reason"]) == (
        verdict,
        steps == "0-2",
    )


@slow
def test_one_kernel_that_is_wrong_many_times_is_one_finding_with_one_cure(tmp_path):
    words = ["--profile", TESTS / "plugins/plant.yaml", "--out", tmp_path]
    cinnbisect("run", SCRIPT, *words, "--", "repeating", env={"PLANT": "sin:all"})
    assert [(f["ops"], f["occurrences"], f["cured"]) for f in report(tmp_path)["findings"]] == [
        (["pd_op.sin"], 5, True)
    ]


@slow
@pytest.mark.parametrize(
    ("script", "rounds", "verdict"),
    [
        ("ranking", "uneven_tanh", "match"),
        ("saturated", "uneven_tanh", "match"),
        ("mixed_precision", "keeps_precision", "match"),
        ("one_tanh", "through_float16", "mismatch"),
    ],
)
def test_other_rounding_is_told_from_lost_precision(tmp_path, script, rounds, verdict):
    words = ["--profile", TESTS / "plugins/rounds.yaml", "--out", tmp_path, "--", script]
    done = cinnbisect("run", SCRIPT, *words, env={"ROUNDS": rounds})
    result = report(tmp_path)
    assert result["verdict"] == verdict, done.stdout
    assert result["watch"]["rounded"] if verdict == "match" else result["symptom"]["within_tolerance"]


@slow
def test_a_top_k_whose_values_are_a_threshold_excuses_no_error(tmp_path):
    words = ["--profile", TESTS / "plugins/plant.yaml", "--out", tmp_path, "--", "threshold"]
    cinnbisect("run", SCRIPT, *words, env={"PLANT": "exp"})
    assert (report(tmp_path)["symptom"]["result"], report(tmp_path)["watch"]["rounded"]) == ("output:0", 0)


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
@pytest.mark.parametrize("script", ["long_sum", "indices"])
def test_onednn_raises_no_alarm_for_its_order_of_adding_or_an_integer_output(tmp_path, script):
    filled = {"MALLOC_PERTURB_": "165"}  # so that a freed op cannot pass for a live one
    done = cinnbisect("run", SCRIPT, "--profile", "onednn", "--out", tmp_path, "--", script, env=filled)
    assert done.returncode == 0, done.stdout


@slow
def test_the_compiler_is_not_blamed_where_only_the_uncompiled_program_overwrites_its_input(tmp_path):
    done = cinnbisect("run", SCRIPT, "--profile", "onednn", "--out", tmp_path, "--", "detached")
    assert (done.returncode, "overwrites input 0, which is a fault of to_static" in done.stdout) == (0, True)


@slow
def test_a_batch_norm_that_updates_its_arguments_is_known_to_write_them(tmp_path):
    done = cinnbisect("run", SCRIPT, "--out", tmp_path, "--profile", "prim", "--", "statistics_as_arguments")
    assert done.returncode == 0, done.stdout
    options = ["--out", tmp_path, "--force", "--profile", TESTS / "plugins/plant.yaml"]
    done = cinnbisect("run", SCRIPT, *options, "--", "statistics_as_arguments", env={"PLANT_STATISTICS": "1"})
    assert (report(tmp_path)["symptom"]["result"], "fault of to_static" in done.stdout) == (
        "state:input:1",
        False,
    )


def test_a_network_in_which_every_layer_is_wrong_gets_one_finding_and_one_cure(tmp_path):
    """Paddle folds a batch norm that uses the batch's statistics as if it used the running ones."""
    cinnbisect("run", SCRIPT, "--profile", "onednn", "--out", tmp_path, "--", "folded_batch_norms")
    first = report(tmp_path)["findings"][0]
    assert first["ops"] == [f"pd_op.{name}" for name in ("conv2d", "add", "batch_norm_", "relu")]
    assert (first["occurrences"], first["confirmed"], first["cured"]) == (4, True, True)


@slow
def test_a_fault_in_a_very_long_program_is_found_with_taps_that_do_not_copy(tmp_path):
    options = ["--profile", TESTS / "plugins" / "plant.yaml", "--out", tmp_path, "--", "1000"]
    cinnbisect("run", ROOT / "benchmarks" / "many_ops.py", *options, env={"PLANT": "sin_grad:100"})
    result = report(tmp_path)
    assert [(f["ops"], f["confirmed"]) for f in result["findings"]] == [(["pd_op.sin_grad"], True)]
    assert result["coverage"]["checked"] == result["coverage"]["groups"] > 2000
