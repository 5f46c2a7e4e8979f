from pathlib import Path

import pytest
from support import cinnbisect


@pytest.fixture(scope="session")
def mismatch(tmp_path_factory):
    """A real miscompile: group 1 of 4 gives four times what it should, at steps 0 and 1."""
    out = tmp_path_factory.mktemp("report") / "结果 1"
    done = cinnbisect("run", Path(__file__).with_name("scaled_model.py"), "--profile", "onednn", "--out", out)
    assert done.returncode == 1, done.stdout + done.stderr
    return out
