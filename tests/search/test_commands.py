"""``bisect`` and ``reduce`` on real Paddle."""

import re
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
from support import ACCURACY, BIN, ENV, TESTS, cinnbisect, report, run

from cinnbisect.search import reduce

FAULTS = TESTS / "search" / "scripts" / "faults.py"
PLANT = TESTS / "plugins" / "plant.py"
FIXED = (
    "import paddle, runpy; paddle.pir.PassManager.run = lambda *_: True;"
    "runpy.run_path('repro.py', run_name='__main__')"
)
slow = pytest.mark.slow


def job(command, out, profile, args, *options, status=1, env=None):
    done = cinnbisect(
        command, FAULTS, "--profile", profile, "--out", out, *options, "--", *args.split(), env=env
    )
    assert done.returncode == status, done.stdout + done.stderr
    return report(out)


def reduced(out, *options, env=None):
    """Reduce, move the reproducer away, and return it with what the command printed."""
    done = cinnbisect("reduce", out, *options, env=env)
    assert done.returncode == 0, done.stderr
    moved = shutil.move(out / "repro", out.parent / "别处 moved")
    assert len((moved / "repro.py").read_text().splitlines()) <= 120
    return moved, done.stdout


def profile_file(directory, text):
    (directory / "mine.yaml").write_text(text)
    return directory / "mine.yaml"


def plugin_profile(directory, body):
    """A compiler that runs ``body`` on a program that has an ``exp``."""
    shutil.copy(PLANT, directory)
    (directory / "mine.py").write_text(
        "import os, time\nfrom plant import plant\n\ndef compile(program):\n"
        f"    if any(op.name() == 'pd_op.exp' for op in program.global_block().ops):\n        {body}\n"
    )
    return profile_file(directory, "compiler: mine.py:compile\n")


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """A search among two faults, interrupted in its third trial and run again."""
    out = tmp_path_factory.mktemp("结果 a") / "out"
    words = ["bisect", FAULTS, "--profile", "onednn", "--out", out, "--", "two_faults"]
    with subprocess.Popen([BIN / "cinnbisect", *words], env=ENV, stderr=subprocess.PIPE, text=True) as first:
        for line in first.stderr:
            if line.startswith("trial 2") and line.rstrip().endswith("bad"):
                first.send_signal(signal.SIGTERM)
                break
        said = first.stderr.read()
    assert (first.returncode, "To resume" in said) == (143, True), said
    other = cinnbisect(*words[:-1], "healthy")
    assert (other.returncode, "unfinished search of another" in other.stderr) == (2, True)
    return out, cinnbisect(*words)


def test_the_first_of_two_faults_is_traced_to_its_pass_in_twelve_trials(resumed):
    out, done = resumed
    result = report(out)
    assert (done.returncode, result["stage"], result["passes"]) == (1, "compiler", ["onednn_placement_pass"])
    assert len(result["findings"]) == 2
    details = result["details"]["bisect"]
    assert len(details["trials"]) <= 12
    assert [trial["way"] for trial in details["trials"]].count("script") == 1
    assert (
        details["avoid"]
        == "leave out onednn_placement_pass (tried: this fault goes, and the other wrong groups stay)"
    )
    assert not details["flaky"]


def test_a_resumed_search_records_and_tries_nothing_again(resumed):
    stderr = resumed[1].stderr
    assert "resuming, after" in stderr
    assert "starting" not in stderr
    assert "trial 2," not in stderr


@pytest.mark.parametrize(("name", "status"), [("first_bad", 1), pytest.param("last_good", 0, marks=slow)])
def test_the_printed_commands_do_as_they_say(resumed, tmp_path, name, status):
    command = report(resumed[0])["details"]["bisect"][name]
    assert command in resumed[1].stdout
    assert cinnbisect(*shlex.split(command)[1:], cwd=tmp_path).returncode == status


def test_a_finished_search_is_replaced_only_on_request(resumed):
    done = cinnbisect("bisect", FAULTS, "--profile", "onednn", "--out", resumed[0], "--", "two_faults")
    assert (done.returncode, "--force" in done.stderr) == (2, True)


def test_the_reproducer_is_one_editable_op_that_tracks_the_bug(resumed):
    moved, printed = reduced(resumed[0])
    assert "1, in Python: softplus" in printed
    assert "paddle.nn.functional.softplus(x0, " in (moved / "repro.py").read_text()
    assert "`onednn_placement_pass`" in (moved / "report.md").read_text()
    assert re.search(r"- Python 3\S+, on Linux.*\n- Source: `faults.py:\d", (moved / "report.md").read_text())
    broken = run(sys.executable, moved / "repro.py")
    assert (broken.returncode, "elements off" in broken.stdout) == (1, True)
    assert run(sys.executable, "-c", FIXED, cwd=moved).returncode == 0
    edited = shutil.copytree(moved, resumed[0] / "repro") / "repro.py"
    edited.write_text("mine")
    again = cinnbisect("reduce", resumed[0], "--force")
    assert (again.returncode, "repro/repro.py" in again.stderr, edited.read_text()) == (2, True, "mine")
    shutil.rmtree(edited.parent)


@slow
@pytest.mark.parametrize(
    ("model", "op"), [("lerp", "lerp"), ("soft_labels", "sigmoid_cross_entropy_with_logits")]
)
def test_a_gradient_that_only_prim_computes_is_reduced(tmp_path, model, op):
    job("run", tmp_path / "out", "prim", f"{model} train")
    assert f"the gradient of {op} with prim decomposition" in reduced(tmp_path / "out")[1]


@slow
def test_a_larger_case_is_kept_where_the_smallest_fails_only_in_the_trials(tmp_path, command, monkeypatch):
    def fake_verify(subject, directory):
        has_idle_pass = "fc_onednn_enable_pass" in (directory / "repro.py").read_text()
        return verify(subject, directory) if has_idle_pass else []

    job("run", tmp_path / "out", "onednn", "threshold")
    verify = reduce._verify
    monkeypatch.setattr(reduce, "_verify", fake_verify)
    command("reduce", tmp_path / "out")
    assert run(sys.executable, tmp_path / "out" / "repro" / "repro.py").returncode == 1
    assert "fc_onednn_enable_pass" in (tmp_path / "out" / "repro" / "repro.py").read_text()


@slow
def test_a_segfault_in_a_pass_is_bisected_and_reduced(tmp_path):
    result = job("bisect", tmp_path / "out", "onednn", "segfault", "--base", "static")
    assert result["verdict"] == "crash"
    assert result["passes"] == ["conv2d_bias_fuse_pass", "conv_activation_onednn_fuse_pass"]
    printed = reduced(tmp_path / "out")[1]
    assert "conv2d → add → leaky_relu" in printed
    assert "killed by SIGSEGV" in printed


def test_bad_input_gets_one_error(tmp_path):
    for words, said in [
        (["reduce", tmp_path], "has no report.json"),
        (["bisect", FAULTS, "--seed", "1"], "for a saved model"),
        (["bisect", FAULTS, "--profile", "eager"], "nothing lies below"),
    ]:
        done = cinnbisect(*words, cwd=tmp_path)
        assert (done.returncode, said in done.stderr) == (2, True), done.stderr


@slow
def test_a_healthy_script_matches_and_has_nothing_to_reduce(tmp_path):
    assert job("bisect", tmp_path / "out", "onednn", "healthy", status=0)["stage"] is None
    assert cinnbisect("reduce", tmp_path / "out").returncode == 125


@slow
def test_a_fault_of_to_static_is_found_below_the_profile(tmp_path):
    result = job("bisect", tmp_path / "out", "onednn", "lost_statement")
    assert (result["stage"], result["passes"]) == ("static", None)
    assert cinnbisect("reduce", tmp_path / "out").returncode == 0


@slow
def test_a_group_that_only_the_cure_names_is_named_as_by_run(tmp_path):
    case = shutil.copytree(ACCURACY / "symptoms" / "first_iteration", tmp_path / "case")
    shutil.copy(ACCURACY / "symptoms" / "kit.py", case)
    cinnbisect(
        "bisect", "model.py", "--profile", "profile.yaml", "--steps", "3-5", "--out", "../out", cwd=case
    )
    result = report(tmp_path / "out")
    assert (result["stage"], result["findings"][0]["cured"]) == ("compiler", True)


@slow
def test_a_prim_fault_is_avoided_by_the_blacklist(tmp_path):
    result = job("bisect", tmp_path / "out", "prim", "lerp train")
    assert (result["stage"], result["passes"]) == ("prim", None)
    assert result["details"]["bisect"]["avoid"].startswith("FLAGS_prim_forward_blacklist='pd_op.lerp' (tried")


@slow
def test_an_exception_is_reduced(tmp_path):
    job("run", tmp_path / "out", "onednn", "raises")
    moved, printed = reduced(tmp_path / "out")
    assert "Crash in nearest_interp with onednn_placement_pass" in printed
    assert run(sys.executable, "-c", FIXED, cwd=moved).returncode == 0


@slow
def test_a_fault_that_needs_its_neighbours_takes_them_in(tmp_path):
    profile = profile_file(
        tmp_path, "prim: true\ncompiler: passes\npasses: [matmul_elementwise_add_fuse_pass]\n"
    )
    assert job("run", tmp_path / "out", profile, "overwritten")["findings"][0]["ops"] == ["pd_op.multiply"]
    assert "matmul → add → multiply" in reduced(tmp_path / "out")[1]


def test_an_overwritten_output_is_reduced_with_its_writer(tmp_path):
    script, out = TESTS / "agent" / "scripts" / "watched.py", tmp_path / "out"
    cinnbisect("run", script, "--profile", "onednn", "--out", out, "--", "returned_and_used")
    assert report(out)["findings"][0]["kind"] == "overwrite"
    assert f"cinnbisect reduce {out}" in report(out)["next_commands"]
    moved, printed = reduced(out)
    assert "scale → sin" in printed
    assert run(sys.executable, "repro.py", cwd=moved).returncode == 1


@slow
def test_an_overwrite_among_constants_is_reduced(tmp_path):
    assert job("run", tmp_path / "out", "onednn", "table")["findings"][0]["kind"] == "overwrite"
    assert "arange → scale → sin" in reduced(tmp_path / "out")[1]


@slow
def test_a_fault_of_a_later_call_keeps_its_calls(tmp_path):
    filled = {"MALLOC_PERTURB_": "165"}  # the kernel reads freed memory, which may otherwise be intact
    assert job("run", tmp_path / "out", "onednn", "later_call thrice", env=filled)["findings"][0]["step"] > 0
    for _ in range(2):  # the heap varies from run to run, and now and then misleads a search
        printed = cinnbisect("reduce", tmp_path / "out", "--force").stdout
        if "  passes   conv2d_bias_fuse_pass\n" in printed:
            break
    assert re.search("[2-9] of the same executor", printed)  # the heap decides which later call goes wrong
    assert "  passes   conv2d_bias_fuse_pass\n" in printed  # and no idle pass that merely stirs the heap


@slow
@pytest.mark.parametrize("op", ["tanh", "multiply_grad"])
def test_a_plugin_is_loaded_only_when_named_and_travels_with_the_reproducer(tmp_path, op):
    profile = profile_file(tmp_path, f"compiler: {PLANT}:compile_program\nenv: {{PLANT: {op}}}\n")
    job("run", tmp_path / "out", profile, "healthy train")
    refused = cinnbisect("reduce", tmp_path / "out")
    assert (refused.returncode, "--profile" in refused.stderr) == (2, True)
    moved, printed = reduced(tmp_path / "out", "--profile", profile)
    assert f"Different values from {op} with plant.py" in printed
    assert run(sys.executable, moved / "repro.py").returncode == 1


@slow
def test_nothing_is_written_when_nothing_reproduces(tmp_path):
    profile = TESTS / "plugins" / "plant.yaml"
    job("run", tmp_path / "out", profile, "healthy", env={"PLANT": "exp"})
    done = cinnbisect("reduce", tmp_path / "out", "--profile", profile)
    assert (done.returncode, "nothing reproduces" in done.stderr) == (125, True)
    assert not (tmp_path / "out" / "repro").exists()


@slow
def test_a_hang_is_reduced_with_the_plugins_own_modules(tmp_path):
    profile = plugin_profile(tmp_path, "time.sleep(1000)")
    job("run", tmp_path / "out", profile, "healthy", "--timeout", 15)
    moved, printed = reduced(tmp_path / "out", "--profile", profile, "--timeout", 4)
    assert "Hang in exp with" in printed
    assert (moved / "compiler" / "plant.py").exists()


@slow
def test_a_fault_that_does_not_come_back_is_called_flaky(tmp_path):
    seen = repr(str(tmp_path / "seen"))
    once = f"os.path.exists({seen}) or (os.mkdir({seen}), plant(program, 'exp'))"
    result = job("bisect", tmp_path / "out", plugin_profile(tmp_path, once), "healthy", "--base", "static")
    assert (result["stage"], result["details"]["bisect"]["flaky"]) == ("compiler", True)


@slow
@pytest.mark.parametrize(("copied", "ways"), [(False, {"replay", "script"}), (True, {"replay"})])
def test_the_result_of_a_run_is_bisected_without_recording_it_again(tmp_path, copied, ways):
    job("run", tmp_path / "out", "onednn", "threshold")
    start = shutil.copytree(tmp_path / "out", tmp_path / "copy") if copied else tmp_path / "out"
    assert cinnbisect("bisect", start, "--out", tmp_path / "search").returncode == 1
    result = report(tmp_path / "search")
    assert (result["stage"], result["passes"]) == ("compiler", ["onednn_placement_pass"])
    assert {trial["way"] for trial in result["details"]["bisect"]["trials"]} == ways


@slow
def test_a_saved_model_is_bisected_and_reduced(tmp_path):
    save = (
        "import paddle, sys; from paddle import nn;"
        "net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Softplus(threshold=0.1));"
        "paddle.jit.save(net, sys.argv[1], [paddle.static.InputSpec([-1, 8], name='x')])"
    )
    assert run(sys.executable, "-c", save, tmp_path / "net" / "model").returncode == 0
    done = cinnbisect(
        "bisect", tmp_path / "net" / "model.json", "--shape", "x=5,8", "--out", tmp_path / "out"
    )
    result = report(tmp_path / "out")
    assert (done.returncode, result["passes"]) == (1, ["onednn_placement_pass"])
    assert result["details"]["bisect"]["first_bad"].startswith("cinnbisect probe")
    assert "1, in Python: softplus" in cinnbisect("reduce", tmp_path / "out").stdout
