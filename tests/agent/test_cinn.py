"""The CINN adapter, driven through Paddle's real Python path with a fake behind it."""

import json
import sys

import pytest
from fake_build import SCRIPTS, fake_cinn, planted
from support import ROOT, TESTS, cinnbisect, report

from cinnbisect.jobs.doctor import anonymous, check, describe_build
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.runner.profiles import load_profile

FORMS = TESTS / "scripts" / "forms.py"
HABITS = SCRIPTS / "gpu_habits.py"
slow = pytest.mark.slow


def under_fake_cinn(out, *options, form="norms", env):
    done = cinnbisect("run", FORMS, "--out", out, *options, "--", *form.split(), env=env)
    return done, report(out)


def fused(result):
    return [group for group in result["groups"] if "jit_kernel" in group["kernels"][0]]


def programs(run_directory):
    paths = sorted(run_directory.glob("processes/*/program-?.json"))
    return [json.loads(path.read_text())["data"] for path in paths]


def test_cinn_is_refused_with_the_reason_on_a_build_without_it(tmp_path):
    done = cinnbisect("run", FORMS, "--profile", "cinn", "--out", tmp_path / "out", "--", "norms")
    assert done.returncode == 2
    assert "built without CINN" in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def habits(tmp_path_factory):
    """A launcher that changes one of the profile's variables."""
    home = tmp_path_factory.mktemp("habits")
    (home / "train.sh").write_text(f'ENABLE_CINN_IN_DY2ST=0 python "{HABITS}"\n')
    env = fake_cinn(FAKE_CINN_LOG=home / "log", CUDA_VISIBLE_DEVICES=3)
    done = cinnbisect("run", home / "train.sh", "--profile", "cinn", "--out", home / "out", env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return home, report(home / "out")


@slow
def test_a_helper_without_a_card_does_not_turn_the_check_into_another(tmp_path):
    (tmp_path / "train.sh").write_text(
        f'FAKE_CINN_NO_GPU=1 python -c "import paddle"\npython "{FORMS}" norms\n'
    )
    cinnbisect("run", tmp_path / "train.sh", "--out", tmp_path / "out", env=fake_cinn())
    result = report(tmp_path / "out")
    assert (result["profile"], result["verdict"], result["stages_left_out"]) == ("cinn", "match", [])


def test_a_loop_a_written_input_and_each_shape_under_sot_are_recorded(habits):
    found = programs(habits[0] / "out" / "cinn")
    names = [{node["name"] for node in program["ops"]["nodes"]} for program in found]
    assert len(found) == 4
    assert "pd_op.while" in names[0]
    assert "state:input:0" in found[1]["ops"]["outputs"]


def test_both_runs_hand_over_the_same_decomposed_programs_and_one_compiles(habits):
    home, result = habits
    base, compiled = ([program["ops"] for program in programs(home / "out" / n)] for n in ("base", "cinn"))
    assert base == compiled
    assert "pd_op.layer_norm" not in [node["name"] for graph in base for node in graph["nodes"]]
    assert len((home / "log").read_text().splitlines()) == 8  # each program's two halves, once
    assert all(group["members"] for group in fused(result))
    assert {group["phase"] for group in fused(result)} == {"forward", "backward"}


def test_the_accuracy_check_names_each_function_and_leaves_no_op_behind(habits):
    assert all(group["function"].startswith("fn_") for group in fused(habits[1]))
    left = {node["name"] for node in programs(habits[0] / "out" / "cinn")[0]["kernels"]["nodes"]}
    assert not left & {"pd_op.accuracy_check", "pd_op.tanh"}


def test_the_first_launch_changes_no_setting_that_could_hide_a_fault(habits):
    assert set(habits[1]["other"]["settings"]["env"]) == {"ENABLE_CINN_IN_DY2ST", "FLAGS_use_cinn"}


def test_the_run_keeps_its_variables_and_says_where_the_profile_overruled_the_script(habits):
    result = habits[1]
    for side in ("base", "other"):
        assert result[side]["flags"]["CUDA_VISIBLE_DEVICES"] == "3"
    assert any("sets ENABLE_CINN_IN_DY2ST to 0" in notice for notice in result["notices"])
    assert any("backend=None" in notice for notice in result["notices"])


@slow
def test_a_build_with_cinn_and_no_card_falls_back(tmp_path):
    done, result = under_fake_cinn(tmp_path / "out", env=fake_cinn(FAKE_CINN_NO_GPU=1))
    assert (result["profile"], "CINN needs a GPU" in done.stderr) == ("onednn", True)


@slow
def test_each_rank_keeps_its_generated_code(tmp_path):
    line = f'python "{FORMS}" norms'
    (tmp_path / "train.sh").write_text(f"PADDLE_TRAINER_ID=0 {line} &\nPADDLE_TRAINER_ID=1 {line}\nwait\n")
    cinnbisect("record", tmp_path / "train.sh", "--out", tmp_path / "out", env=fake_cinn())
    code = (tmp_path / "out" / "kernels.cu").read_text()
    assert ("on rank 0" in code, "on rank 1" in code) == (True, True)


@pytest.mark.parametrize(
    ("phase", "dump"), [("backward", "missing"), pytest.param("forward", "short", marks=slow)]
)
def test_a_faulty_kernel_is_named_without_a_usable_dump(tmp_path, phase, dump):
    fault, log = {"kind": "tail", "phase": phase, "seed": 1}, tmp_path / "log"
    env = fake_cinn(fault, FAKE_CINN_DUMP=dump, FAKE_CINN_LOG=log)
    for name, options in (("base", ["--as-base"]), ("cinn", [])):
        cinnbisect("record", FORMS, *options, "--out", tmp_path / name, "--", "norms", env=env)
    cinnbisect("diff", tmp_path / "base", tmp_path / "cinn", "--out", tmp_path / "out")
    result = report(tmp_path / "out")
    (finding,) = result["findings"]
    assert ({finding["kernels"][0]: finding["phase"]}, finding["confirmed"]) == (planted(log), True)
    assert any("black boxes" in notice for notice in result["notices"])


@slow
def test_the_executors_call_of_cinn_is_covered_too(tmp_path):
    _, result = under_fake_cinn(tmp_path, form="executor 5 4", env=fake_cinn({"kind": "scale", "seed": 0}))
    (finding,) = result["findings"]
    assert result["groups"][finding["group"]]["members"]


@slow
def test_cinn_unfused_makes_no_kernels(tmp_path):
    _, result = under_fake_cinn(tmp_path, "--profile", "cinn-unfused", env=fake_cinn())
    assert (result["verdict"], fused(result)) == ("match", [])


@slow
def test_a_function_that_paddle_does_not_give_to_cinn_is_no_match(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: cinn\nenv: {ENABLE_CINN_IN_DY2ST: 0}\n")
    done, _ = under_fake_cinn(tmp_path / "out", "--profile", tmp_path / "mine.yaml", env=fake_cinn())
    assert (done.returncode, "did not choose CINN" in done.stdout) == (125, True)


@slow
@pytest.mark.parametrize("env", [{}, fake_cinn()], ids=["wheel", "fake"])
def test_doctor_passes_and_leaves_one_file_to_attach(tmp_path, env):
    done = cinnbisect("doctor", cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stdout
    (path,) = tmp_path.glob("cinnbisect-runs/1/[!.]*")
    checks = json.loads(path.read_text())["checks"]
    assert [found["outcome"] for found in checks] == ["ok", "ok", "ok", "skipped", "ok"]
    assert ("built without CINN" in done.stdout, "(tried: " in checks[-1]["text"]) == (not env, bool(env))
    assert str(ROOT) not in path.read_text()


@slow
def test_doctors_check_of_two_ranks_passes_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    found = check("ranks", sys.executable, load_profile("onednn"), OutDir(tmp_path), lambda _: None)
    assert found.outcome == "ok", found


def test_doctors_file_names_no_directory_machine_user_or_token(monkeypatch):
    monkeypatch.setattr("platform.node", lambda: "gpu7.corp.example")
    monkeypatch.setenv("LOGNAME", "lin")
    text = 'lin@gpu7 (10.1.2.3): File "/data/项目/net.py", in linear: --token=abcd1234efgh ~/job 3.3.1'
    assert anonymous({"log": [text]}) == {
        "log": ['NAME@NAME (ADDRESS): File ".../net.py", in linear: --token=REDACTED ... 3.3.1']
    }


@pytest.fixture(scope="module")
def real_cinn():
    if no_cinn := describe_build(sys.executable).no_cinn:
        pytest.skip(no_cinn)


@pytest.mark.cinn
def test_doctor_on_real_cinn(real_cinn, tmp_path):
    done = cinnbisect("doctor", cwd=tmp_path, timeout=3600)
    assert done.returncode == 0, done.stdout


@pytest.mark.cinn
@pytest.mark.parametrize("profile", ["cinn", "cinn-unfused"])
def test_the_example_matches_on_real_cinn(real_cinn, tmp_path, profile):
    script = ROOT / "examples" / "run_bert.sh"
    done = cinnbisect("run", script, "--profile", profile, "--watch", "20", "--out", tmp_path, timeout=3600)
    assert done.returncode == 0, done.stdout
    assert bool(fused(report(tmp_path))) == (profile == "cinn")


@pytest.mark.cinn
@pytest.mark.parametrize("words", [[HABITS], [FORMS, "--", "executor", "5", "4"]])
def test_a_loop_sot_and_the_executor_match_on_real_cinn(real_cinn, tmp_path, words):
    done = cinnbisect("run", "--profile", "cinn", "--out", tmp_path, *words, timeout=3600)
    assert done.returncode == 0, done.stdout
    assert all(group["members"] for group in fused(report(tmp_path)))


@pytest.mark.cinn
@pytest.mark.parametrize("profile", ["cinn", "cinn-unfused"])
def test_the_accuracy_check_leaves_no_second_write_in_place_behind(real_cinn, tmp_path, profile):
    cinnbisect(
        "record", SCRIPTS / "running_average.py", "--profile", profile, "--out", tmp_path, timeout=3600
    )
    nodes = programs(tmp_path)[0]["kernels"]["nodes"]
    names = [name for node in nodes for name in node.get("members", [node["name"]])]
    assert (names.count("pd_op.assign_out_"), names.count("pd_op.accuracy_check")) == (1, 0)
