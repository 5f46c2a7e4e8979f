"""A source file is shown with enough of its path to say which it is."""

from pathlib import PurePath

from hypothesis import given, settings
from hypothesis import strategies as st

from cinnbisect.analysis.source_names import short_names
from cinnbisect.analysis.verdict import Assessment, conclude
from cinnbisect.model.graph import Source
from cinnbisect.model.result import Group
from cinnbisect.model.run import RunInfo
from cinnbisect.report import wording


def test_a_file_is_named_from_the_top_of_its_package(tmp_path):
    (tmp_path / "zoo/bert").mkdir(parents=True)
    for package in ("zoo", "zoo/bert"):
        (tmp_path / package / "__init__.py").touch()
    files = [f"{tmp_path}/zoo/bert/modeling.py", "/v/site-packages/nlp/gpt/modeling.py", "/else/train.py"]
    assert list(short_names(files).values()) == ["zoo/bert/modeling.py", "nlp/gpt/modeling.py", "train.py"]


def test_a_result_shows_the_names():
    files = ["/job/train.py", "/job/models/net.py", "/a/x/modeling.py", "/b/x/modeling.py"]
    group = Group(0, "program", "forward", [], [], [Source(file, 7) for file in files])
    info = RunInfo("base", command=["/bin/python", "/job/train.py"])
    (shown,) = conclude(Assessment(info, info, groups=[group])).groups
    assert (
        wording.places(shown.sources) == "train.py:7, models/net.py:7, a/x/modeling.py:7, b/x/modeling.py:7"
    )


@settings(derandomize=True, max_examples=50)
@given(st.sets(st.lists(st.sampled_from("ab"), max_size=4).map(lambda parts: "/".join(["", *parts, "m.py"]))))
def test_no_two_files_share_a_name(files):
    names = short_names(files, PurePath("/a"))
    assert len(set(names.values())) == len(files)
    assert all(file.endswith(name) for file, name in names.items())
