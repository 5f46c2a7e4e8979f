"""How source is split into statements. This needs Paddle only because the agent's module imports it."""

import json
import sys

from support import run

SOURCE = """\
def 前向(self, x):
    if x.sum() > self.limit.value:
        y = f(
            x,
        )
    y += x; z = y
    self.cache = x
"""
READ = """
import json, sys
from cinnbisect.agent.eager.lines import statements
found = statements(sys.argv[1])
dotted = lambda names: sorted({".".join(name) for name in names})
print(json.dumps({n: [s.first, s.last, dotted(s.names), dotted(s.stores)] for n, s in found.items()}))
"""


def test_statements_of_a_file_with_bom_and_crlf(tmp_path):
    path = tmp_path / "模型 1.py"
    path.write_text(SOURCE, "utf-8-sig", newline="\r\n")
    found = json.loads(run(sys.executable, "-c", READ, path).stdout)
    assert found["2"] == [2, 2, ["self.limit.value", "x.sum"], []]
    assert found["3"] == found["5"] == [3, 5, ["f", "x", "y"], ["y"]]
    assert found["6"] == [6, 6, ["x", "y", "z"], []]
    assert found["7"] == [7, 7, ["self.cache", "x"], ["self.cache"]]
