"""Every released command, flag and Python name keeps working. More may be added."""

import itertools
import json

import pytest
from interface import describe
from support import TESTS

from cinnbisect.layers import auto_diff_models
from cinnbisect.layers.options import rules_of

RELEASES = sorted((TESTS / "data").glob("interface-*.json"))
CHANGED_DEFAULTS = {"*steps='0-2'": "*steps=None"}  # each has its upgrade step in CHANGELOG.md


@pytest.fixture(scope="module")
def today():
    return describe()


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text("utf-8"))


def test_commands_and_flags(released, today):
    for command, arguments in released["commands"].items():
        now = today["commands"][command]
        for name, then in arguments.items():
            assert set(then.pop("choices")) <= set(now[name]["choices"]), (command, name)
            assert then.items() <= now[name].items(), (command, name)
        assert [name for name in now if now[name]["required"] and name not in arguments] == []


def test_python_names_and_their_parameters(released, today):
    for name, then in released["python"].items():
        now, then = today["python"][name], [CHANGED_DEFAULTS.get(parameter, parameter) for parameter in then]
        by_place = list(itertools.takewhile(lambda parameter: parameter[0] != "*", then))
        assert now[: len(by_place)] == by_place, name
        assert set(then) <= set(now), name
        assert all("=" in added or added.startswith("**") for added in set(now) - set(then)), name


def test_the_options_of_auto_diff():
    options = {"atol": 0, "rtol": 0, "compare_mode": "abs_mean", "auto_init": True, "diff_phase": "both"}
    options |= {"single_step": False, "steps": 1, "api": False, "out": None}
    assert rules_of(options, auto_diff_models._OPTIONS).mode == "abs_mean"
