"""The CINN adapter, driven through Paddle's real Python path with a fake behind it."""

import json
import sys

import pytest
from support import ROOT, TESTS, cinnbisect, report, run

FORMS = TESTS / "scripts" / "forms.py"
FAKE = {"PYTHONPATH": str(TESTS / "fake_cinn")}


def under_fake_cinn(out, *options, form="norms", **env):
    done = cinnbisect("run", FORMS, "--out", out, *options, "--", *form.split(), env=FAKE | env)
    return done, report(out)


def fused(result):
    return [group for group in result["groups"] if "jit_kernel" in group["kernels"][0]]


def test_cinn_is_refused_with_the_reason_on_a_build_without_it(tmp_path):
    done = cinnbisect("run", FORMS, "--profile", "cinn", "--out", tmp_path / "out", "--", "norms")
    assert done.returncode == 2
    assert "built without CINN" in done.stderr
    assert not (tmp_path / "out").exists()


def test_cinn_is_chosen_and_its_dump_names_each_kernels_members(tmp_path):
    log, out = tmp_path / "log", tmp_path / "out"
    done, result = under_fake_cinn(out, FAKE_CINN_LOG=str(log), CUDA_VISIBLE_DEVICES="3")
    assert (done.returncode, result["profile"], result["notices"]) == (0, "cinn", []), done.stdout
    assert result["coverage"]["checked"] == result["coverage"]["groups"]
    assert len(fused(result)) > 10
    assert all(group["members"] for group in fused(result))
    assert {group["phase"] for group in fused(result)} == {"forward", "backward"}
    assert (
        log.read_text().count("compiled") == 2
    )  # forward and backward, once each, and never in the base run
    assert (out / "cinn" / "kernels.cu").exists()
    for side in ("base", "other"):
        assert result[side]["flags"]["CUDA_VISIBLE_DEVICES"] == "3"
        assert result[side]["flags"]["NVIDIA_TF32_OVERRIDE"] == "0"
    base, compiled = (
        json.loads((out / name / "processes" / "rank-0.0" / "program-0.json").read_text())["data"]["ops"]
        for name in ("base", "cinn")
    )
    assert base == compiled
    assert "pd_op.gelu" not in [node["name"] for node in base["nodes"]]


@pytest.mark.parametrize(
    ("fault", "phase", "dump"),
    [
        ("tail:3", "forward", ""),
        ("dropped:4", "backward", ""),
        ("unwritten:5", "backward", "missing"),
        ("reduce:1:2", "forward", "short"),
    ],
)
def test_a_faulty_kernel_is_named_with_or_without_the_dump(tmp_path, fault, phase, dump):
    truth = tmp_path / "truth.json"
    env = {"FUSER_FAULT": fault, "FUSER_PHASE": phase, "FUSER_TRUTH": str(truth), "FAKE_CINN_DUMP": dump}
    _, result = under_fake_cinn(tmp_path / "out", **env)
    planted = json.loads(truth.read_text())
    (finding,) = result["findings"]
    assert (finding["kernels"], finding["phase"]) == ([planted["kernel"]], phase)
    assert (finding["step"], finding["confirmed"]) == (planted["effective_call"], True)
    assert finding["workaround"].startswith("FLAGS_deny_cinn_ops='")
    assert any("black boxes" in notice for notice in result["notices"]) == bool(dump)


def test_the_executors_call_of_cinn_is_covered_too(tmp_path):
    _, result = under_fake_cinn(tmp_path, form="executor 5 4", FUSER_FAULT="drift:0")
    (finding,) = result["findings"]
    assert result["groups"][finding["group"]]["members"]


def test_cinn_unfused_makes_no_kernels_and_an_overridden_flag_is_reported(tmp_path):
    script = tmp_path / "train.sh"
    script.write_text(f'NVIDIA_TF32_OVERRIDE=1 python "{FORMS}" norms\n')
    cinnbisect("run", script, "--profile", "cinn-unfused", "--out", tmp_path / "out", env=FAKE)
    result = report(tmp_path / "out")
    assert (result["verdict"], fused(result)) == ("match", [])
    assert any("overrides NVIDIA_TF32_OVERRIDE" in notice for notice in result["notices"])


def test_a_function_that_paddle_does_not_give_to_cinn_is_no_match(tmp_path):
    script = tmp_path / "train.sh"
    script.write_text(f'ENABLE_CINN_IN_DY2ST=0 python "{FORMS}" norms\n')
    done = cinnbisect("run", script, "--profile", "cinn", "--out", tmp_path / "out", env=FAKE)
    assert done.returncode == 125
    assert "did not choose CINN" in done.stdout


def test_doctor_on_this_wheel():
    done = cinnbisect("doctor")
    assert done.returncode == 0, done.stdout
    assert "built without CINN" in done.stdout
    assert done.stdout.count(" ok: ") == 2


def test_doctor_finds_its_fault_inside_a_fused_kernel():
    done = cinnbisect("doctor", env=FAKE)
    assert done.returncode == 0, done.stdout
    assert "under the cinn profile" in done.stdout
    assert done.stdout.count(" ok: ") == 3


@pytest.fixture(scope="module")
def real_cinn():
    code = "import paddle; assert paddle.is_compiled_with_cinn() and paddle.device.cuda.device_count()"
    if run(sys.executable, "-c", code).returncode:
        pytest.skip("needs a Paddle build with CINN, and a GPU")


@pytest.mark.cinn
def test_doctor_on_real_cinn(real_cinn):
    done = cinnbisect("doctor", timeout=3600)
    assert done.returncode == 0, done.stdout
    assert "dump was not used" not in done.stdout


@pytest.mark.cinn
@pytest.mark.parametrize("profile", ["cinn", "cinn-unfused"])
def test_the_example_matches_on_real_cinn(real_cinn, tmp_path, profile):
    script = ROOT / "examples" / "run_bert.sh"
    done = cinnbisect("run", script, "--profile", profile, "--out", tmp_path, timeout=3600)
    assert done.returncode == 0, done.stdout
    assert bool(fused(report(tmp_path))) == (profile == "cinn")
