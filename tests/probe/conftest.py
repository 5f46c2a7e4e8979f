import sys

import pytest
from support import TESTS, run


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    def save(*scripts):
        directory = tmp_path_factory.mktemp("模型 models")
        done = run(sys.executable, "-B", TESTS / "probe" / "export_models.py", directory, *scripts)
        assert done.returncode == 0, done.stderr
        return directory

    return save


@pytest.fixture(scope="session")
def models(export):
    return export()
