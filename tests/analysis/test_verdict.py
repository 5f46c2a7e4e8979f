"""The one rule for verdicts."""

import re

import pytest
from support import ROOT

from cinnbisect.agent.common.watch import Symptom
from cinnbisect.analysis.verdict import Assessment, conclude
from cinnbisect.model.reasons import Code, Reason
from cinnbisect.model.result import Finding
from cinnbisect.model.run import RunInfo

FINDING = Finding(0, True, 0, 0, "forward", [], [], [])
GAP = Reason(Code.PARTLY_COMPARED, "one step is missing")


@pytest.mark.parametrize(
    ("base", "other", "fields", "verdict"),
    [
        ("finished", "stopped", {}, "match"),
        ("finished", "stopped", {"rows": (0, 0)}, "inconclusive"),
        ("finished", "stopped", {"rows": (10, 9)}, "inconclusive"),
        ("finished", "stopped", {"obstacles": [GAP]}, "inconclusive"),
        ("finished", "stopped", {"obstacles": [GAP], "findings": [FINDING]}, "mismatch"),
        ("finished", "failed", {"findings": [FINDING]}, "crash"),
        ("failed", "failed", {}, "inconclusive"),
        ("incomplete", "timeout", {}, "inconclusive"),
        ("finished", "incomplete", {}, "inconclusive"),
        ("finished", "stopped", {"symptom": Symptom(7, 0, "forward", "f", "key", "output:0")}, "mismatch"),
        (
            "finished",
            "stopped",
            {"symptom": Symptom(7, 0, "forward", "f", "key", "output:0", call=3)},
            "inconclusive",
        ),
    ],
)
def test_verdicts(base, other, fields, verdict):
    seen = Assessment(RunInfo("a", ending=base), RunInfo("b", ending=other), **{"rows": (10, 10)} | fields)
    assert conclude(seen).verdict == verdict


def test_a_gap_is_told_once_whatever_the_verdict():
    seen = Assessment(RunInfo("a"), RunInfo("b"), obstacles=[GAP], rows=(1, 1))
    assert (conclude(seen).reason, conclude(seen).notices) == (GAP.text, [])
    seen.findings.append(FINDING)
    assert (conclude(seen).reason, conclude(seen).notices) == ("", [GAP.text])


def test_no_other_code_sets_a_verdict():
    """A case of a sweep has a verdict too, which it copies from its result."""
    setter = re.compile(r"\bverdict=|(?<!case)\.verdict(, [\w.]+)? = ")
    files = [path for path in (ROOT / "cinnbisect").rglob("*.py") if setter.search(path.read_text("utf-8"))]
    assert [path.name for path in files] == ["verdict.py"]
