"""Call a function of the agent in any interpreter: ``python enter.py MODULE FUNCTION [JSON...]``."""

import importlib
import importlib.util
import json
import os
import sys

if __name__ == "__main__":
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    package = os.path.dirname(here)
    spec = importlib.util.spec_from_file_location(
        "_cinnbisect_agent", os.path.join(package, "__init__.py"), submodule_search_locations=[package]
    )
    assert spec is not None
    sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    module = importlib.import_module(f"{spec.name}.{sys.argv[1]}")
    getattr(module, sys.argv[2])(*map(json.loads, sys.argv[3:]))
