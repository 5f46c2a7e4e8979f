"""An op that outlives a harmless rewrite may read or write another tensor, and must not be blamed for it."""

from pathlib import Path

from fake_build import fake_cinn
from support import cinnbisect, report

SCRIPTS = Path(__file__).parent / "scripts"


def test_a_kernel_before_two_merged_reshapes_is_not_blamed(tmp_path):
    script, profile, out = SCRIPTS / "merged_reshapes.py", tmp_path / "merge.yaml", tmp_path / "out"
    profile.write_text(f"compiler: {script}:compile_program\n")
    done = cinnbisect("run", script, "--profile", profile, "--out", out)
    assert report(out)["verdict"] == "match", done.stdout
    kernels = [name for group in report(out)["groups"] for name in group["kernels"]]
    assert sum("reshape" in name for name in kernels) == 1


def test_channels_last_is_not_compared_with_channels_first_of_the_same_shape(tmp_path):
    profile, out = tmp_path / "front.yaml", tmp_path / "out"
    profile.write_text("extends: cinn\ncompiler: none\nbase: static\n")
    done = cinnbisect(
        "run", SCRIPTS / "channels_last.py", "--profile", profile, "--out", out, env=fake_cinn()
    )
    assert report(out)["verdict"] == "match", done.stdout
    assert any("transpose" in name for group in report(out)["groups"] for name in group["kernels"])
