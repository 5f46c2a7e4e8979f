from pathlib import Path

import pytest
from support import cinnbisect

from cinnbisect.cli import main


@pytest.fixture(scope="session")
def mismatch(tmp_path_factory):
    """A real miscompile: group 1 of 4 gives four times what it should, at steps 0 and 1."""
    out = tmp_path_factory.mktemp("report") / "结果 1"
    done = cinnbisect("run", Path(__file__).with_name("scaled_model.py"), "--profile", "onednn", "--out", out)
    assert done.returncode == 1, done.stdout + done.stderr
    return out


@pytest.fixture
def show(capsys, monkeypatch):
    """Run ``cinnbisect show`` in this process. Return its output, or its complaint if it is to fail."""
    monkeypatch.setattr(main.signal, "signal", lambda *_: None)

    def run(*args, status=0):
        ended = main.main(["show", *map(str, args)])
        out, err = capsys.readouterr()
        assert ended == status, out + err
        return err if status else out

    return run
