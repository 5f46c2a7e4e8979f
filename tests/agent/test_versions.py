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


def test_an_unsupported_release_is_refused(tmp_path):
    fake_paddle = tmp_path / "paddle"
    fake_paddle.mkdir()
    (fake_paddle / "__init__.py").write_text("__version__ = '2.6.2'\ndef seed(_): pass\n")
    (tmp_path / "train.py").write_text("import paddle\n")
    done = cinnbisect("run", "train.py", cwd=tmp_path)
    assert done.returncode == 2
    assert "Paddle 2.6.2 is not supported" in done.stderr
