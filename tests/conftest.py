import functools

import pytest
from hypothesis import HealthCheck, Phase, settings

from cinnbisect.cli import main

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture
def command(capsys, monkeypatch):
    """Run a command in this process. Return its output, or its complaint if the status is to be 2."""
    monkeypatch.setattr(main.signal, "signal", lambda *_: None)

    def run(*args, status=0):
        ended = main.main(list(map(str, args)))
        out, err = capsys.readouterr()
        assert ended == status, out + err
        return err if status == 2 else out

    return run


@pytest.fixture
def show(command):
    return functools.partial(command, "show")


@pytest.fixture
def own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
