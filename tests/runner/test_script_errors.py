"""A script's own failure is shown, however its launcher hides it."""

import json
import shutil
import sys
import venv

import pytest
from support import TESTS, cinnbisect, report

from cinnbisect.agent.common.error_text import lines_after_error
from cinnbisect.runner.script_errors import died_unrecorded
from cinnbisect.runner.status import ProcessStatus


@pytest.fixture
def behind_tee(tmp_path):
    return shutil.copytree(TESTS / "data/reports/crash_behind_tee", tmp_path / "case")


def test_an_error_behind_tee_is_shown(behind_tee):
    done = cinnbisect("run", "run.sh", "--profile", "onednn", "--out", "out", cwd=behind_tee)
    found = report(behind_tee / "out")
    assert found["verdict"] == json.loads((behind_tee / "truth.json").read_text())["expect"]
    assert "FileNotFoundError: [Errno 2] No such file or directory: 'data/train.txt'" in found["reason"]
    assert 'train.py:2   open("data/train.txt")' in done.stdout


@pytest.mark.parametrize(
    ("code", "shown"),
    [("import no_such_module", "failed: ModuleNotFoundError"), ("exit('no --config')", "no --config")],
)
def test_so_is_one_from_before_paddle_is_imported(behind_tee, code, shown):
    (behind_tee / "train.py").write_text(code)
    done = cinnbisect("run", "run.sh", "--out", "out", cwd=behind_tee)
    assert (done.returncode, shown in done.stdout) == (125, True)


@pytest.mark.parametrize("script", ["train.py", "run.sh"])
def test_a_missing_paddle_is_named(behind_tee, tmp_path, script):
    venv.create(tmp_path / "bare", symlinks=sys.platform != "win32")
    python = tmp_path / "bare/bin/python"
    if script == "train.py":
        (behind_tee / script).write_text("import numpy, paddle")
    done = cinnbisect("run", script, "--python", python, "--out", "out", cwd=behind_tee)
    assert done.returncode == 125
    assert f"Paddle is not installed for {python}" in done.stdout
    assert "CINN" not in done.stdout


def test_a_helper_of_the_launcher_may_fail():
    helper = ProcessStatus(1, error="ModuleNotFoundError: No module named 'apex'")
    assert died_unrecorded([helper])
    assert not died_unrecorded([helper, ProcessStatus(2, paddle="3.3.1", exited=True)])


def test_the_hints_after_an_error_are_kept():
    error = (
        "ValueError: In user code:\n  File x\n\n  InvalidArgumentError: Bad shape.\n  [Hint: Expected 2.]\n"
    )
    assert lines_after_error(error) == "[Hint: Expected 2.]"
    assert lines_after_error("KeyError: 'a'") == ""
    assert lines_after_error("ValueError: (InvalidArgument) No.\n  [operator < run_program > error]") == ""
