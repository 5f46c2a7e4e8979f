"""``--to-static`` compiles a layer class of a script that does not."""

import pytest
from support import TESTS, cinnbisect, line_of, report

from cinnbisect.runner.named_layer import why_not_compiled
from cinnbisect.runner.status import ProcessStatus

SCRIPT = TESTS / "scripts/eager_suite.py"
FULL_GRAPH = {"ENABLE_FALL_BACK": "False"}


def with_class(command, name, out, *rest):
    options = "--profile", "static", "--to-static", name, "--out", out
    return cinnbisect(command, SCRIPT, *options, *rest, env=FULL_GRAPH)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run", "bisect"])
def test_the_class_is_compiled_and_passed_on(tmp_path, command):
    done = with_class(command, "Block", tmp_path)
    (finding,) = report(tmp_path)["findings"]
    assert [source["line"] for source in finding["sources"]] == [line_of(SCRIPT, "clip_")]
    # `bisect OUT` takes the class from the result, and prints it in its commands.
    search = (
        done if command == "bisect" else cinnbisect("bisect", tmp_path, cwd=tmp_path.parent, env=FULL_GRAPH)
    )
    assert f"{SCRIPT} --profile static --to-static Block" in search.stdout


@pytest.mark.parametrize("command", ["record", pytest.param("run", marks=pytest.mark.slow)])
def test_other_functions_do_not_stand_in_for_a_class_that_is_never_called(tmp_path, command):
    done = with_class(command, "__main__.Unused", tmp_path, "--", "--metric")
    assert done.returncode == 125
    assert "made a __main__.Unused, but did not call its forward" in done.stdout


def test_a_class_that_is_never_made_gets_suggestions():
    made = ["paddle.nn.layer.common.Linear", "zoo.bert.Pooler", "zoo.bert.BertModel"]
    why = why_not_compiled("BertModle", [ProcessStatus(1, paddle="3.3.1", layer_classes=made)])
    assert why.startswith("the script made no layer of the class BertModle.")
    assert why.endswith("such as BertModel, Pooler")


def test_what_is_no_name_is_refused(tmp_path):
    done = with_class("run", "model.py:Block", tmp_path / "out")
    assert (done.returncode, "is not the name of a class" in done.stderr) == (2, True)
