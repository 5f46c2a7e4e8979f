"""One meaning for each class name."""

import ast
from collections import Counter

from support import ROOT


def test_no_two_classes_share_a_name():
    files = (ROOT / "cinnbisect").rglob("*.py")
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text("utf-8"))))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    # PaDiff's users know the public `cinn_diff.Env` by this name. It wraps the runner's.
    assert [name for name, count in names.items() if count > 1] == ["Env"]
