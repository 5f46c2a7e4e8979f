"""Other Paddle releases, each in an environment without cinnbisect. ``make test-versions`` installs them."""

import pytest
from support import ROOT, TESTS, cinnbisect, line_of, report

FORMS = TESTS / "scripts" / "forms.py"
PLANT = TESTS / "plugins" / "plant.yaml"


@pytest.fixture(params=["3.0.0", "3.1.1", "3.2.2"])
def python(request):
    path = ROOT / f".venv-paddle-{request.param}" / "bin" / "python"
    if not path.exists():
        pytest.skip("run `make test-versions`")
    return path


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["onednn", "prim"])
def test_the_healthy_example_matches(tmp_path, python, profile):
    options = ["--python", python, "--profile", profile, "--watch", "5", "--out", tmp_path]
    done = cinnbisect("run", ROOT / "examples" / "run_bert.sh", *options, "--", "--one-scale")
    result = report(tmp_path)
    assert done.returncode == 0, done.stdout
    assert result["other"]["paddle"] in str(python)
    assert result["watch"]["watched"] > 0
    assert result["coverage"]["checked"] >= 0.95 * result["coverage"]["groups"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "mark", "steps"), [("long", "plain", "0,20"), ("sot", "sot", "0"), ("executor", "plain", "0")]
)
def test_a_planted_fault_is_confirmed_at_its_line(tmp_path, python, form, mark, steps):
    options = ["--python", python, "--profile", PLANT, "--steps", steps, "--out", tmp_path]
    done = cinnbisect("run", FORMS, *options, "--", form, env={"PLANT": "sin_grad"})
    assert done.returncode == 1, done.stdout
    (finding,) = report(tmp_path)["findings"]
    assert (finding["ops"], finding["confirmed"]) == (["pd_op.sin_grad"], True)
    assert finding["cured"]
    assert finding["sources"][0]["line"] == line_of(FORMS, f"# at {mark}\n")


@pytest.mark.slow
@pytest.mark.parametrize("python", ["3.0.0"], indirect=True)
def test_two_builds_differ_at_the_op_that_changed(tmp_path, python):
    script = TESTS / "data/faults/two_builds/model.py"
    cinnbisect("record", script, "--profile", "static", "--python", python, "--out", tmp_path / "a")
    cinnbisect("record", script, "--profile", "static", "--out", tmp_path / "b")
    commands = {
        "diff": ["diff", tmp_path / "a", tmp_path / "b"],
        "run": ["run", script, "--profile", "onednn", "--base-python", python],
    }
    for name, command in commands.items():
        done = cinnbisect(*command, "--out", tmp_path / name)
        assert (done.returncode, "3.0.0" in done.stdout, "3.3.1" in done.stdout) == (1, True, True), (
            done.stdout
        )
        (finding,) = report(tmp_path / name)["findings"]
        assert (finding["ops"], finding["sources"][0]["line"]) == (["pd_op.round"], 8)


def test_an_unsupported_release_is_refused(tmp_path):
    fake_paddle = tmp_path / "paddle"
    fake_paddle.mkdir()
    (fake_paddle / "__init__.py").write_text("__version__ = '2.6.2'\ndef seed(_): pass\n")
    (tmp_path / "train.py").write_text("import paddle\n")
    done = cinnbisect("run", "train.py", cwd=tmp_path)
    assert done.returncode == 2
    assert "Paddle 2.6.2 is not supported" in done.stderr
