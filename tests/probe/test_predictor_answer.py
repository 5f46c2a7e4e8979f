"""What is concluded from the Predictor's outputs. The outputs here are fakes."""

from types import SimpleNamespace

import numpy as np
import pytest

from cinnbisect.analysis.verdict import (
    Assessment,
    conclude,
    inconclusive,
)
from cinnbisect.model.run import RunInfo
from cinnbisect.model.tensor import ArrayTensor
from cinnbisect.probe.job import withhold_match
from cinnbisect.probe.predictor import Predictions, judge
from cinnbisect.runner.profiles import load_profile


def tensor(number):
    return ArrayTensor(np.full(2, number, "float32"))


def fake_result(verdict):
    result = inconclusive(RunInfo("base"), RunInfo("onednn"), "")
    result.verdict, result.findings = verdict, ["a fake finding"] * (verdict == "mismatch")
    return result


def answer(result, optimised, plain=(1, 1, 1), compiled=2):
    outputs = ([{0: tensor(number)} for number in side] for side in (plain, optimised))
    fake_runs = SimpleNamespace(step=0, base_outputs=lambda: [tensor(1)], outputs=lambda: [tensor(compiled)])
    return judge(Predictions([0, 1, 2], *outputs, failure="SIGSEGV"), ["y"], result, fake_runs)


@pytest.mark.parametrize(
    ("optimised", "compiled", "outcome", "shows"),
    [
        ((2, 2, 2), 2, "differs", True),
        ((1, 1, 1), 2, "agrees", False),
        ((3, 3, 3), 2, "differs", None),  # wrong in another way
        ((1, 1, 1), 1, "agrees", None),  # the fault never reached the output
        ((), 2, "crashes", None),
    ],
)
def test_a_finding_shows_only_as_the_same_wrong_outputs(optimised, compiled, outcome, shows):
    found = answer(fake_result("mismatch"), optimised, compiled=compiled)
    assert (found.outcome, found.shows_finding) == (outcome, shows)


def test_a_failing_reference_tells_nothing():
    found = answer(fake_result("crash"), (), plain=(1,))
    assert (found.outcome, found.shows_finding) == ("unknown", None)


@pytest.mark.parametrize(
    ("profile", "optimised", "verdict"),
    [
        ("onednn", (1, 1, 1), "match"),
        ("onednn", (1, 1, 9), "inconclusive"),
        ("onednn", (1,), "inconclusive"),
        ("prim", (9, 9, 9), "match"),  # the question was about decomposition
    ],
)
def test_no_match_while_the_predictor_is_wrong(profile, optimised, verdict):
    seen = Assessment(RunInfo("base"), RunInfo("onednn"), rows=(1, 1))
    withhold_match(seen, answer(conclude(seen), optimised), load_profile(profile))
    assert conclude(seen).verdict == verdict
