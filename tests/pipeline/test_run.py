"""The main job, on real miscompiles of the installed Paddle."""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig

import pytest
from support import ACCURACY, BIN, ENV, ROOT, TESTS, cinnbisect, line_of, report, run

from cinnbisect import cinn_diff
from cinnbisect.formats.run_dir import open_run

EXAMPLE = ROOT / "examples" / "run_bert.sh"
FORMS = TESTS / "scripts" / "forms.py"
VISION = TESTS / "scripts" / "vision.py"
PLANT = TESTS / "plugins" / "plant.yaml"


def bare_python(directory, *paths):
    """Make an environment that has only the given directories on its path, so no cinnbisect."""
    run(sys.executable, "-m", "venv", "--without-pip", directory)
    (site,) = directory.glob("lib/python*/site-packages")
    (site / "paths.pth").write_text("".join(f"{path}\n" for path in paths))
    return directory / "bin" / "python"


def test_the_example_shows_a_real_miscompile_and_its_runs_can_move(tmp_path):
    out, moved = tmp_path / "out", tmp_path / "新 'place'"
    done = cinnbisect("run", EXAMPLE, "--out", out)
    result = report(out)
    (finding,) = result["findings"]
    assert (done.returncode, result["profile"], result["steps"]) == (1, "onednn", [0, 1, 2])
    assert done.stdout.startswith("MISMATCH  onednn vs base (chosen because CINN cannot run")
    assert (finding["kernels"], finding["confirmed"], finding["proof"]["favours"]) == (
        ["onednn_op.fc"],
        True,
        "base",
    )
    assert finding["ops"] == ["pd_op.matmul", "pd_op.add", "pd_op.scale", "pd_op.scale"]
    assert finding["sources"][-1]["line"] == line_of(EXAMPLE.with_name("train_bert.py"), "/ self.temperature")
    worst = finding["output"]["worst"]
    assert float(worst["other"]) / float(worst["base"]) == pytest.approx(8, rel=1e-3)  # the lost 64**-0.5
    assert (result["symptom"]["result"], result["symptom"]["step"], finding["cured"]) == ("output:0", 0, True)
    assert done.stdout.index("Symptom: output 0") < done.stdout.index("First wrong group")
    assert not any("eagerly" in notice for notice in result["notices"])
    assert (result["other"]["ending"], (out / "base" / "log.txt").read_text().count("step ")) == (
        "stopped",
        3,
    )

    shutil.move(out, moved)
    for number, python in enumerate((sys.executable, bare_python(tmp_path / "bare"))):
        again = tmp_path / f"diff{number}"
        done = cinnbisect(
            "diff", moved / "base", moved / "onednn", "--rtol", "1e-3", "--python", python, "--out", again
        )
        found = [(f["group"], f["confirmed"]) for f in report(again)["findings"]]
        assert (done.returncode, found) == (1, [(finding["group"], number == 0)])


def test_with_one_scale_the_example_is_healthy_from_an_environment_without_cinnbisect(tmp_path):
    python = bare_python(tmp_path / "env", sysconfig.get_path("purelib"))
    assert run(python, "-c", "import cinnbisect.cli", cwd=tmp_path).returncode == 1
    (next((tmp_path / "env").glob("lib/*/site-packages")) / "sitecustomize.py").write_text("print('chained')")
    done = cinnbisect(
        "run", EXAMPLE, "--python", python, "--watch", "5", "--out", tmp_path / "out", "--", "--one-scale"
    )
    result = report(tmp_path / "out")
    assert (done.returncode, result["other"]["python"]) == (0, str(python))
    assert result["coverage"]["checked"] == result["coverage"]["groups"] > 200
    assert (result["watch"]["steps"], result["watch"]["unwatched"]) == ([[0, 7]], {})
    assert "the compiler made or changed" in done.stdout
    assert "was stopped after these steps" in done.stdout
    assert "chained" in (tmp_path / "out" / "base" / "log.txt").read_text()


def numbers(text):
    return [line for line in text.splitlines() if line.startswith(("loss ", "parameters "))]


@pytest.mark.parametrize(
    ("form", "steps"), [(["norms"], "0-9"), (["sot"], "0-9"), (["long", "12"], "0,7,20")]
)
def test_recording_changes_no_bit_of_the_losses_or_parameters(tmp_path, form, steps):
    plain = numbers(run(sys.executable, FORMS, *form).stdout)
    cinnbisect(
        "record", FORMS, "--profile", "onednn", "--as-base", "--steps", steps, "--out", tmp_path, "--", *form
    )
    assert numbers((tmp_path / "log.txt").read_text()) == plain
    assert plain[-1].startswith("parameters")


def test_the_python_api_of_padiff(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("PATH", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, ENV[name])
    env = cinn_diff.Env(FORMS, cinn_env={"PLANT": "sin"}, args=["long"], profile=PLANT)
    env.run_base_model()
    env.run_cinn_model()
    (record,) = cinn_diff.auto_diff(env.base_path, env.cinn_path, 1e-3, 1e-6)
    assert (record["type"], record["ops"], record["confirmed"]) == ("group_output_diff", ["pd_op.sin"], True)
    with pytest.raises(cinn_diff.InconclusiveError, match="stopped before its end"):
        cinn_diff.auto_diff(env.base_path, env.base_path, rtol=1e-6, atol=1e-6)

    (tmp_path / "idle.sh").write_text("true\n")
    idle = cinn_diff.Env("idle.sh")
    with pytest.raises(cinn_diff.InconclusiveError, match="saw no Python"):
        idle.run_base_model()
    with pytest.raises(cinn_diff.InconclusiveError):
        cinn_diff.auto_diff(env.base_path, idle.base_path)


@pytest.mark.parametrize(("plant", "code", "ops"), [("", 0, []), ("sin", 1, [["pd_op.sin"]])])
def test_float8_is_recorded_as_its_own_bytes(tmp_path, plant, code, ops):
    script = tmp_path / "narrow.py"
    script.write_text(
        "import paddle\n"
        "def f(x):\n    return paddle.sin(x).astype('float8_e4m3fn').astype('float32') + 1\n"
        "paddle.jit.to_static(f, full_graph=True)(paddle.full([64, 64], 0.5236))\n"
    )
    out = tmp_path / "out"
    done = cinnbisect(
        "run", script, "--profile", PLANT if plant else "onednn", "--out", out, env={"PLANT": plant}
    )
    assert done.returncode == code, done.stdout + done.stderr
    assert [finding["ops"] for finding in report(out)["findings"]] == ops
    (narrow,) = [t for t in open_run(out / "base").calls[0].tensors.values() if t.dtype == "float8_e4m3fn"]
    assert set(narrow.array().astype("float32").flat) == {0.5}


def test_a_profiles_variables_win_and_unseeded_generators_agree(tmp_path):
    script, profile = tmp_path / "draw.py", tmp_path / "p.yaml"
    profile.write_text("compiler: none\nenv: {WHO: profile}")
    script.write_text(
        "import os, random, numpy as np, paddle\n"
        "draws = random.random(), np.random.rand(), np.random.default_rng().random()\n"
        "draws += (float(paddle.rand([])),)\n"
        "print('loss ', os.environ['WHO'], draws, hash('text'))\n"
        "def f(x):\n    return x + 1\n"
        "paddle.jit.to_static(f, full_graph=True)(paddle.ones([2]))\n"
    )
    cinnbisect(
        "run",
        script,
        "--profile",
        profile,
        "--out",
        tmp_path / "out",
        env={"WHO": "ambient", "SECRET": "hush"},
    )
    base, other = (numbers((tmp_path / "out" / side / "log.txt").read_text()) for side in ("base", "p"))
    assert base == other
    assert "profile" in base[0]
    assert not any(b"hush" in path.read_bytes() for path in (tmp_path / "out").rglob("*.json"))


@pytest.mark.parametrize(
    "case",
    [
        "cast_round_trip",
        "prim_lerp_weight",
        "prim_inf_norm",
        pytest.param("unsqueeze_axis_order", marks=pytest.mark.slow),
    ],
)
def test_a_real_fault_is_blamed_on_its_own_ops(tmp_path, case):
    folder = ACCURACY / f"cases/{case}"
    truth = json.loads((folder / "truth.json").read_text())
    cinnbisect("run", "model.py", "--profile", truth["profile"], "--out", tmp_path, cwd=folder)
    (finding,) = report(tmp_path)["findings"]
    lines = {source["line"] for source in finding["sources"]}
    # Deleted ops show in the next kernel, so its line is named with theirs.
    assert lines == set(truth["lines"]) | ({24} if case == "cast_round_trip" else set())
    assert finding["phase"] == truth["phase"]


def test_a_folded_batch_norm_is_healthy_and_does_not_swallow_its_neighbours(tmp_path):
    done = cinnbisect(
        "run", ACCURACY / "cases/control_cnn/model.py", "--profile", "onednn", "--out", tmp_path
    )
    assert done.returncode == 0
    assert report(tmp_path)["groups"][-1]["ops"] == ["pd_op.matmul", "pd_op.add"]


def test_a_gradient_that_only_the_base_computes_is_a_finding(tmp_path):
    script = ACCURACY / "cases/prim_lerp_weight/model.py"
    cinnbisect("run", script, "--profile", "static", "--base", "prim", "--out", tmp_path)
    (finding,) = report(tmp_path)["findings"]
    assert "only the base run computes a gradient" in finding["note"]
    assert [source["line"] for source in finding["sources"]] == [24]


def test_a_lost_write_in_place_is_a_finding(tmp_path):
    profile = tmp_path / "lose.yaml"
    profile.write_text(f"prim: true\ncompiler: {PLANT.with_suffix('.py')}:lose_writes")
    cinnbisect("run", FORMS, "--profile", profile, "--out", tmp_path / "out", "--", "norms")
    first = report(tmp_path / "out")["findings"][0]
    assert (first["kernels"], first["ops"][-1], first["confirmed"]) == (
        ["no write"],
        "pd_op.assign_out_",
        True,
    )


@pytest.mark.slow
def test_past_the_budget_a_fault_is_still_found_and_confirmed(tmp_path):
    options = ["--profile", PLANT, "--budget", "9MB", "--out", tmp_path, "--", "--one-scale"]
    done = cinnbisect("run", EXAMPLE, *options, env={"PLANT": "gelu_grad:1"})
    assert "compared in memory" in done.stdout
    assert [(f["ops"], f["confirmed"]) for f in report(tmp_path)["findings"]] == [(["pd_op.gelu_grad"], True)]
    sizes = {path.stat().st_ino: path.stat().st_blocks * 512 for path in tmp_path.rglob("*")}
    assert sum(sizes.values()) <= 9e6


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


GLOO = {"GLOO_SOCKET_IFNAME": "lo", "POD_IP": "127.0.0.1", "PADDLE_DISTRI_BACKEND": "gloo"}


def test_the_rank_that_makes_an_error_is_named_and_not_the_one_that_receives_it(tmp_path):
    script = tmp_path / "launch.sh"
    launcher = "python -m paddle.distributed.launch --nproc_per_node 2 --host 127.0.0.1"
    script.write_text(f'{launcher} --master 127.0.0.1:{free_port()} "{FORMS}" parallel\n')
    env = GLOO | {"PLANT": "sin_grad", "PLANT_RANK": "1"}
    cinnbisect("run", script, "--profile", PLANT, "--out", tmp_path / "out", cwd=tmp_path, env=env)
    result = report(tmp_path / "out")
    assert (result["verdict"], result["ranks"], result["steps"]) == ("mismatch", [0, 1], [0, 1, 2])
    assert [(f["ops"], f["ranks"]) for f in result["findings"]] == [(["pd_op.sin_grad"], [1])]


@pytest.mark.slow
def test_two_machines_record_into_one_directory(tmp_path):
    for name in ("base", "other"):
        ends = [f"127.0.0.1:{free_port()}" for _ in range(2)]
        shared_env = ENV | GLOO | {"PADDLE_TRAINERS_NUM": "2", "PADDLE_TRAINER_ENDPOINTS": ",".join(ends)}
        command = [
            BIN / "cinnbisect",
            "record",
            FORMS,
            "--profile",
            PLANT,
            "--out",
            tmp_path / name,
            "--",
            "parallel",
        ]
        nodes = [
            subprocess.Popen(
                command, env=shared_env | {"PADDLE_TRAINER_ID": str(n), "PADDLE_CURRENT_ENDPOINT": end}
            )
            for n, end in enumerate(ends)
        ]
        assert [node.wait(300) for node in nodes] == [0, 0]
    done = cinnbisect("diff", tmp_path / "base", tmp_path / "other", "--out", tmp_path / "out")
    assert (done.returncode, report(tmp_path / "out")["ranks"]) == (0, [0, 1])
    os.remove(tmp_path / "other" / "launch-1.json")
    shutil.rmtree(tmp_path / "other" / "processes" / "rank-1.0")
    assert cinnbisect("diff", tmp_path / "base", tmp_path / "other", cwd=tmp_path).returncode == 125


@pytest.mark.slow
def test_a_vision_model_matches_once_and_its_fused_convolution_fails_on_a_later_call(tmp_path):
    model = "mobilenet_v3_small"
    assert (
        cinnbisect("run", VISION, "--profile", "onednn", "--out", tmp_path / "1", "--", model, 1).returncode
        == 0
    )
    # Which call goes wrong first depends on what lies in freed memory, so there are several.
    cinnbisect("run", VISION, "--profile", "onednn", "--out", tmp_path / "2", "--", model, 8)
    first = report(tmp_path / "2")["findings"][0]
    assert (first["kernels"][-1], first["confirmed"]) == ("onednn_op.fused_conv2d", True)
    assert first["step"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("words", [[VISION, "mobilenet_v3_small", "train"], [EXAMPLE]])
def test_three_adam_steps_match_under_decomposition(tmp_path, words):
    done = cinnbisect(
        "run", words[0], "--profile", "prim", "--steps", "0-2", "--out", tmp_path, "--", *words[1:]
    )
    coverage = report(tmp_path)["coverage"]
    assert done.returncode == 0, done.stdout
    assert coverage["checked"] >= 0.95 * coverage["groups"]


def test_with_a_budget_too_small_for_summaries_the_watch_alone_answers(tmp_path):
    options = [
        "--profile",
        "prim",  # under which nothing is judged in memory
        "--budget",
        "1kB",
        "--steps",
        "0",
        "--out",
        tmp_path,
        "--",
        "--one-scale",
    ]
    done = cinnbisect("run", EXAMPLE, *options)
    result = report(tmp_path)
    assert (result["findings"], done.returncode, result["watch"]["covered"]) == (
        [],
        0,
        result["watch"]["calls"],
    )
    assert "disk budget" in result["coverage"]["unchecked"][0]["reason"]
