"""What ``reduce`` offers for a public tracker, on real Paddle."""

import shutil
import sys

import numpy as np
import pytest
from support import ACCURACY, TESTS, cinnbisect, run

FAULTS = TESTS / "data" / "faults"
FIXED = (
    "import paddle, runpy; paddle.pir.PassManager.run = lambda *_: True;"
    "runpy.run_path({!r}, run_name='__main__')"
)
slow = pytest.mark.slow


def reduced(case, directory, *options, profile="onednn"):
    """Return what ``run`` and ``reduce`` print, and the text of each file that is handed over."""
    shutil.copytree(case, directory, dirs_exist_ok=True)
    shutil.copy(FAULTS / "kit.py", directory)
    ran = cinnbisect("run", "model.py", "--out", "out", "--profile", profile, *options, cwd=directory)
    assert ran.returncode == 1, ran.stdout + ran.stderr
    done = cinnbisect("reduce", "out", "--profile", profile, cwd=directory)
    assert done.returncode == 0, done.stderr
    files = {path.name: path.read_text("latin-1") for path in (directory / "out/repro").glob("*.*")}
    return ran.stdout + ran.stderr + done.stderr, done.stdout, files


def test_a_fault_of_any_input_is_handed_over_without_data_or_secrets_and_with_a_unit_test(tmp_path):
    secrets = "--token", "FAKE_TOKEN_123", "--data", "https://me:FAKE_PASSWORD@example.org/a"
    log, answer, files = reduced(FAULTS / "private_batch", tmp_path, "--", *secrets)
    assert set(files) == {"repro.py", "report.md", "test_matmul_add_scale.py"}
    assert (answer[:7], files["report.md"][0]) == ("REDUCED", "#")
    assert "The result with the compiler is the wrong one" in files["report.md"]
    reports = [(tmp_path / "out" / name).read_text() for name in ("report.json", "report.html")]
    assert "FAKE_" not in "".join([log, answer, *reports, *files.values()])
    assert [word for word in ("71234", "PROPRIETARY", "np.load") if word in "".join(files.values())] == []
    # `reduce` has seen the test fail. It needs no other file, and passes once the passes do nothing.
    alone = shutil.copy(tmp_path / "out/repro/test_matmul_add_scale.py", tmp_path)
    fixed = run(sys.executable, "-c", FIXED.format(str(alone)))
    assert (fixed.returncode, "Ran 1 test" in fixed.stderr) == (0, True), fixed.stderr


@slow
def test_recorded_values_stay_only_where_the_fault_needs_them_and_that_is_said_first(tmp_path):
    _, answer, files = reduced(TESTS / "search/scripts/one_salary", tmp_path, profile="profile.yaml")
    assert answer.startswith("PRIVATE  This reproducer holds your own data")
    assert files["report.md"].startswith("> **This reproducer holds your own data")
    kept = np.load(tmp_path / "out/repro/inputs.npz")
    assert (list(kept), kept["x0"].shape, 71234 in kept["x0"]) == (["x0"], (2, 2), True)
    assert "13579" not in files["repro.py"]  # a constant of the program


@slow
def test_an_error_beside_an_attention_mask_is_reduced(tmp_path):
    _, answer, files = reduced(ACCURACY / "symptoms/masked_logit", tmp_path, profile="profile.yaml")
    assert ("1, in Python: add" in answer, "inputs.npz" in files) == (True, False)


@slow
def test_a_fault_of_the_base_is_filed_against_the_base(tmp_path):
    _, _, files = reduced(FAULTS / "prod_base_nan", tmp_path, profile="prim")
    assert "The result without the compiler is the wrong one" in files["report.md"]
    assert "only the result without the compiler is NaN" in files["report.md"]
    assert ("Workaround" in files["report.md"], "inputs.npz" in files) == (False, False)


@slow
def test_a_saved_model_is_handed_over_without_its_weights(tmp_path):
    (tmp_path / "export.py").write_text(
        "import paddle\nclass Net(paddle.nn.Linear):\n    def forward(self, x):\n"
        "        return (x @ self.weight + self.bias) * 0.25 * 1.5\n"
        "paddle.jit.save(Net(16, 12), 'net/model', [paddle.static.InputSpec([-1, 16], name='x')])"
    )
    assert run(sys.executable, "export.py", cwd=tmp_path).returncode == 0
    assert cinnbisect("probe", "net", "--out", "out", cwd=tmp_path).returncode == 1
    done = cinnbisect("reduce", "out", cwd=tmp_path)
    assert "x0 float32[2,4] generated" in done.stdout, done.stderr
    names = {path.name for path in (tmp_path / "out/repro").iterdir()}
    assert names == {"repro.py", "report.md", "test_matmul_add_scale.py"}
