"""Python imports this at start-up, because the runner puts its directory on ``PYTHONPATH``.

Any interpreter that the script starts comes through here, however old, so the syntax stays plain.
"""

import os
import sys


def _load_agent(here):  # type: (str) -> None
    import importlib
    import importlib.util

    package = os.path.dirname(here)
    spec = importlib.util.spec_from_file_location(
        "_cinnbisect_agent", os.path.join(package, "__init__.py"), submodule_search_locations=[package]
    )
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module("_cinnbisect_agent.start").start()


def _chain(here):  # type: (str) -> None
    """Import the ``sitecustomize`` that this one hides."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop("sitecustomize")
    _kept.append(ours)
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


_kept = []  # type: list[object]
_here = os.path.dirname(os.path.abspath(__file__))
try:
    if {"CINNBISECT_AGENT", "CINNBISECT_FILES"} & set(os.environ) and sys.version_info >= (3, 9):
        _load_agent(_here)
finally:
    _chain(_here)
