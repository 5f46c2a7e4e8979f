"""Which stages a profile has, and which profiles a search tries."""

import pytest

from cinnbisect.model.run import RunInfo
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.runner.environment import script_variables
from cinnbisect.runner.launch import CinnUnavailable
from cinnbisect.runner.profiles import load_profile, stages_between
from cinnbisect.search.bisect.summary import references_for, runs_alike
from cinnbisect.search.replay_trials import switches
from cinnbisect.search.worker import on_the_runs_card


@pytest.mark.parametrize(
    ("base", "profile", "names"),
    [
        ("eager", "static", []),
        ("eager", "prim", ["static"]),
        ("eager", "onednn", ["static"]),
        ("eager", "cinn", ["prim", "static"]),
        ("static", "cinn", ["prim"]),
        ("cinn-unfused", "cinn", []),
    ],
)
def test_the_stages_between_two_profiles(base, profile, names):
    assert [stage.name for stage in stages_between(load_profile(base), load_profile(profile))] == names


def test_cinn_is_off_at_the_lower_stages_and_the_other_variables_stay():
    profile = load_profile("cinn").with_env({"FLAGS_cudnn_deterministic": "1"})
    prim, static = stages_between(load_profile("eager"), profile)
    assert (static.cinn_backend, static.env) == (False, {"FLAGS_cudnn_deterministic": "1"})
    assert (prim.cinn_backend, prim.compiler) == (True, "none")


def test_a_written_profile_loads_as_it_was(tmp_path):
    onednn = load_profile("onednn")
    profile = onednn.replace(passes=onednn.passes[-2:], prim=True, env={"NAME": "no: 中文 #"})
    written, base = references_for(profile, load_profile("static"), OutDir(tmp_path), "bad")
    assert (written, base) == (str(tmp_path / "bad.yaml"), "static")
    assert runs_alike(load_profile(written), profile)
    assert load_profile(written).skip_in_training == ("onednn_placement_pass",)


def test_a_run_from_elsewhere_sets_only_switches():
    named = {"FLAGS_deny_cinn_ops": "a;b", "LD_PRELOAD": "x.so", "FLAGS_mkl_dir": "here", "FLAGS_x": "/etc"}
    assert switches(named) == {"FLAGS_deny_cinn_ops": "a;b"}


def test_reduce_uses_the_card_of_the_run_unless_the_user_chose_one(monkeypatch):
    info = RunInfo("cinn", flags={"CUDA_VISIBLE_DEVICES": "3"})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert script_variables(on_the_runs_card("python", info)) == {"CUDA_VISIBLE_DEVICES": "3"}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert script_variables(on_the_runs_card("python", info)) == {}


@pytest.mark.parametrize(("device", "profile"), [("cpu", "onednn"), ("gpu:0", "prim")])
def test_without_cinn_a_gpu_gets_no_passes_for_the_cpu(device, profile):
    assert CinnUnavailable(load_profile("cinn"), "it was built without CINN", device).fallback == profile
