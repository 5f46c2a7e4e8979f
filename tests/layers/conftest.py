import importlib.util

import pytest

# The other test files here need neither framework.
if not all(importlib.util.find_spec(name) for name in ("paddle", "torch")):
    collect_ignore_glob = ["test_live_*.py"]


@pytest.fixture(autouse=True)
def _dumps_stay_out_of_the_checkout(own_directory):
    pass
